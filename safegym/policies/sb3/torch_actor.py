"""Any SB3 policy, run through its own ``predict``."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch.overrides import TorchFunctionMode

from safegym.errors import PolicyError
from safegym.policies.policy import Memory
from safegym.policies.sb3.actor import Actor, episode_noise
from safegym.policies.sb3.inputs import Parts, joined
from safegym.policies.sb3.network_spec import NOISELESS_FAMILIES, family_of, is_stock

_TORCH = threading.RLock()
"""Threads share torch's generator, and an SB3 policy keeps its last distribution on itself."""


class TorchActor(Actor):
    """Takes over ``policy``, which must be a private copy."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy.cpu()
        self.policy.set_training_mode(False)
        family = family_of(type(policy))
        if family is None or _overrides_acting(policy):
            self.samples = None
        else:
            self.samples = family not in NOISELESS_FAMILIES
        self.recurrent = family == "RecurrentPPO"
        self.masked = family == "MaskablePPO"
        self.holds_users_code = not all(map(_is_library_module, policy.modules()))

    @property
    def parameters(self) -> int:
        """Of the actor or the Q-network where the policy has one apart, and otherwise with the value function's."""
        network = getattr(self.policy, "actor", getattr(self.policy, "q_net", self.policy))
        return sum(weights.numel() for weights in network.parameters())

    def act(self, parts: Parts, masks: np.ndarray | None, rng: np.random.Generator | None, memory: Memory) -> Any:
        count = len(next(iter(parts.values())))
        keywords: dict[str, Any] = {"action_masks": masks} if self.masked else {}
        if "hidden" in memory:
            keywords["state"] = tuple(np.ascontiguousarray(memory[name].swapaxes(0, 1)) for name in ("hidden", "cell"))
        with own_generator(rng) if rng else _TORCH:
            if rng:
                self._set_noise(count, rng, memory)
            actions, state = self.policy.predict(joined(parts), deterministic=rng is None, **keywords)
        if state is not None and not self.recurrent:
            raise PolicyError(
                f"{type(self.policy).__name__} returns a state of its own kind. To have it carried for each episode, "
                "give types.SimpleNamespace(predict=model.predict) as the agent."
            )
        if self.recurrent:  # torch keeps it as (layers, n, size)
            hidden, cell = state
            memory["hidden"] = hidden.swapaxes(0, 1)
            memory["cell"] = cell.swapaxes(0, 1)
        return actions

    def probabilities(self, parts: Parts, masks: np.ndarray | None) -> np.ndarray | None:
        if family_of(type(self.policy)) not in ("PPO", "MaskablePPO") or self.samples is None:
            return None
        with _TORCH, torch.no_grad():
            observations, _ = self.policy.obs_to_tensor(joined(parts))
            distribution = self.policy.get_distribution(observations, *([masks] if self.masked else []))
            return torch.softmax(distribution.distribution.logits.double(), dim=1).numpy()

    def _set_noise(self, count: int, rng: np.random.Generator, memory: Memory) -> None:
        """Under gSDE, give the policy each episode's own exploration matrix."""
        owner = getattr(self.policy, "actor", self.policy)
        distribution = getattr(owner, "action_dist", None)
        if isinstance(distribution, StateDependentNoiseDistribution):
            std = distribution.get_std(owner.log_std).detach().numpy()
            distribution.exploration_matrices = torch.tensor(episode_noise(std, count, rng, memory))
            distribution.exploration_mat = distribution.exploration_matrices[0]  # what SB3 uses for a batch of one


def _is_library_module(module: Any) -> bool:
    """Whether it is SB3's or torch's own, with no method replaced and no hook."""
    is_known = is_stock(type(module)) or type(module).__module__.startswith("torch.nn.")
    is_patched = any(callable(getattr(type(module), attribute, None)) for attribute in vars(module))
    return is_known and not (is_patched or module._forward_hooks or module._forward_pre_hooks)


def _overrides_acting(policy: Any) -> bool:
    """Whether the user's own code stands between the policy's distribution and its action."""
    return not (is_stock(policy.predict) and is_stock(policy._predict))


@contextmanager
def own_generator(rng: np.random.Generator | None = None) -> Iterator[None]:
    """Let torch draw from ``rng``, and leave its global generator as it was."""
    with _TORCH, torch.random.fork_rng(devices=[]):
        if rng:
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
        yield


class _Detach(TorchFunctionMode):
    """A trained policy holds tensors from its last gradient step, which ``deepcopy`` refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def frozen_copy(policy: Any) -> Any:
    """A copy of an SB3 policy on the CPU, without its optimisers."""
    optimizers = (getattr(module, "optimizer", None) for module in policy.modules())
    memo = {id(optimizer): None for optimizer in optimizers if optimizer}  # deepcopy takes None for their copies
    with _Detach():
        return copy.deepcopy(policy, memo).cpu()


def arrays_of(state: Any) -> dict[str, np.ndarray]:
    """The tensors of a state dict as NumPy arrays. bfloat16, which NumPy lacks, becomes float32."""
    tensors = {name: value.detach().cpu() for name, value in state.items() if isinstance(value, torch.Tensor)}
    return {
        name: (value.float() if value.dtype == torch.bfloat16 else value).numpy() for name, value in tensors.items()
    }
