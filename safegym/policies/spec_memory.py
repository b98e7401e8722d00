"""An agent that sees, beside each observation, what a spec's monitor remembers of the episode."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.policies.policy import Memory, Policy
from safegym.policies.sb3.agent import SB3Policy
from safegym.specs import Specification, decode_spec
from safegym.specs.following import advance_leniently, widened

KEY = "spec_memory"
"""The key of the memory in the agent's ``Dict`` observation."""
_OBSERVATION = "observation"
_LARGEST = 1e6
"""An infinite number in the memory is shown as this."""


def space_with_memory(space: spaces.Space[Any], width: int) -> spaces.Dict:
    """The ``Dict`` space of an observation and of ``width`` numbers of memory, with the elapsed time after them."""
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {_OBSERVATION: space}
    return spaces.Dict({**parts, KEY: spaces.Box(-np.inf, np.inf, (width + 1,), np.float32)})


def with_memory(observations: Any, memory: np.ndarray, elapsed: np.ndarray, space: Any) -> dict[str, np.ndarray]:
    """A batch of ``space``, which ``space_with_memory`` made.

    Args:
        observations: A batch of n observations, as a vector env gives it.
        memory: ``(n, w)`` the monitor's memory.
        elapsed: ``(n,)`` the step over the horizon, at most 1.
        space: It fixes the number of columns.
    """
    width = space[KEY].shape[0] - 1
    finite = np.nan_to_num(widened(memory, width)[:, :width], posinf=_LARGEST, neginf=-_LARGEST)
    parts = observations if isinstance(observations, Mapping) else {_OBSERVATION: observations}
    return {**parts, KEY: np.column_stack([finite, elapsed]).astype(np.float32)}


class SpecMemoryPolicy(Policy):
    """Runs the spec's monitor on what the agent observes, and shows the network its memory.

    Args:
        network: An SB3 agent whose observation space came from ``space_with_memory``.
        spec: The spec that it was trained for.
    """

    remembers = True
    time_varying = True

    def __init__(self, network: SB3Policy, spec: Specification) -> None:
        self.network = network
        self.spec = spec
        self.stochastic = network.stochastic
        self.needs_masks = network.needs_masks
        self._monitor = spec.monitor()
        self._input_layout = Layout.of(network.observation_space)

    @property
    def foreign(self) -> bool:
        return self.network.foreign

    def check(self, states: Layout, actions: Layout | None) -> None:
        if states.space is not None:
            width = self.network.observation_space[KEY].shape[0] - 1  # type: ignore[index]
            self.network.check(Layout.of(space_with_memory(states.space, width)), actions)

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        if frame.step and KEY not in memory:
            raise PolicyError("This agent remembers its episode, so it cannot be asked about a later step alone.")
        if frame.step <= self.spec.horizon:
            _, memory[KEY] = advance_leniently(self._monitor, memory.get(KEY, np.empty(0)), frame)
        elapsed = np.full(len(frame), min(frame.step / max(self.spec.horizon, 1), 1))
        inputs = with_memory(frame.layout.unflatten(frame.states), memory[KEY], elapsed, self.network.observation_space)
        seen = Frame(self._input_layout.from_user(inputs), self._input_layout, frame.step, masks=frame.masks)
        return self.network.act(seen, rng, memory)

    def describe(self) -> dict[str, Any]:
        description = self.network.describe()
        hashed = description["sha256"] + json.dumps(self.spec.encode(), sort_keys=True)
        return {**description, "sha256": hashlib.sha256(hashed.encode()).hexdigest()}


def with_its_monitor(policy: Policy) -> Policy:
    """The policy as it is, unless it was trained to see a spec's memory. Then it is given that spec's monitor."""
    if not isinstance(policy, SB3Policy) or not policy.spec_seen:
        return policy
    return SpecMemoryPolicy(policy, decode_spec(policy.spec_seen))
