"""A torch module as a ``Policy``. It is the user's code, so it gets the checks that a function does."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from safegym.frames import Frame, Layout
from safegym.introspection.generators import global_generators, rewound
from safegym.policies.batching import act_on_batch
from safegym.policies.deployed.interface import Network
from safegym.policies.deployed.policy import NetworkPolicy, Signature
from safegym.policies.deployed.torch_network import TorchNetwork, private_copy
from safegym.policies.functions import FunctionPolicy
from safegym.policies.policy import Memory, Policy
from safegym.policies.sb3.inputs import Normalize


class ModulePolicy(NetworkPolicy, FunctionPolicy):
    """Takes the arguments of ``NetworkPolicy``, with a ``torch.nn.Module`` for the network.

    A module that maps NumPy states to actions by itself is a function, and is called and hashed as one.
    """

    network: TorchNetwork

    def __init__(
        self,
        module: Any,
        signature: Signature,
        *,
        normalize: Normalize | None,
        frame_stack: int | None,
        deterministic: bool,
        may_be_function: bool,
    ) -> None:
        network = TorchNetwork(module, deterministic=deterministic)
        FunctionPolicy.__init__(self, network.module)
        super().__init__(network, signature, normalize=normalize, frame_stack=frame_stack, deterministic=deterministic)
        self.function: Any = network  # the checks of a run watch this for memory
        self.stochastic = None
        self._candidate = module if may_be_function else None

    @property
    def _is_function(self) -> bool:
        return self.function is not self.network

    def sampled(self) -> NetworkPolicy:
        other: Any = super().sampled()
        other.network = copy.copy(self.network)
        other.network.deterministic = False
        if not self._is_function:
            other.function = other.network
        return other

    def for_env(self, env: Any, normalizes: bool) -> Policy:
        fitted: Any = super().for_env(env, normalizes)
        if env is not None:
            fitted._try_as_function(Layout.of(env.observation_space), Layout.of(env.action_space))
        return FunctionPolicy(fitted.function) if fitted._is_function else fitted

    def check(self, states: Layout, actions: Layout | None) -> None:
        self._try_as_function(states, actions)
        FunctionPolicy.check(self, states, actions)
        if not self._is_function:
            super().check(states, actions)

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        self._try_as_function(frame.layout, layout)
        owner = FunctionPolicy if self._is_function else NetworkPolicy
        return owner.actions(self, frame, layout, rng, memory)

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        return (FunctionPolicy if self._is_function else NetworkPolicy).act(self, frame, rng, memory)

    def describe(self) -> dict[str, Any]:
        return (FunctionPolicy if self._is_function else NetworkPolicy).describe(self)

    def sha256(self) -> str | None:
        return self.describe()["sha256"] if self._is_function else super().sha256()

    def _trial_network(self) -> Network:
        """A copy, since trials may change a module's memory."""
        network = copy.copy(self.network)
        network.module = private_copy(self.network.module)
        if self.episode_reset is not None:
            network.module.reset()
        return network

    def _try_as_function(self, states: Layout, actions: Layout | None) -> None:
        """Once, give a copy of the user's module one NumPy state, to see whether it returns an action."""
        module = self._candidate
        if module is None or actions is None:
            return
        self._candidate = None
        trial = FunctionPolicy(private_copy(module))
        frame = Frame(np.zeros((1, states.size), states.dtype), states)
        try:
            with rewound(global_generators()):
                if trial.episode_reset is not None:
                    trial.episode_reset()
                act_on_batch(trial, frame, actions, np.random.default_rng(0), {})
        except Exception:  # as any layer does that is given an array
            return
        FunctionPolicy.__init__(self, module)
