"""What the episode loop steps: a batch of environments in lock step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from safegym.envs.system import System
from safegym.errors import EnvError
from safegym.frames import Frame, InfoColumns, Layout
from safegym.introspection.fingerprint import Fingerprint
from safegym.rollouts.sources.attributes import unreadable
from safegym.rollouts.sources.setters import Setter

T = TypeVar("T")


class Batch(ABC):
    """Runs one episode in each of up to ``rows`` rows. A row is never reset until all are."""

    layout: Layout
    action_layout: Layout
    width: int
    """The size of a full block. A stored certificate depends on it."""
    setter: Setter | None = None
    portable: bool = True
    """Whether another process can make the same batch."""
    attributes: tuple[str, ...] = ()
    """Those of the environment that each frame's ``info`` also holds, such as ``"env.vehicle.speed"``."""

    @property
    def rows(self) -> int:
        """How many episodes can run at once."""
        return self.width

    def describe_spaces(self, observations: Any, actions: Any, names: Any = ()) -> None:
        self.layout = Layout.of(observations)
        self.action_layout = Layout.of(actions)
        if len(names) == self.layout.size:
            self.layout = Layout.of(observations, names)

    def read_attributes(self, names: tuple[str, ...]) -> None:
        """From now on, put these attributes of each environment in ``info``. Raises ``SpecError`` if it cannot."""
        raise unreadable(names, "has no env of its own for each episode")

    def reserve(self, count: int) -> None:  # noqa: B027
        """Make the environments for ``count`` rows. It precedes seeding, since a constructor may seed the globals."""

    @abstractmethod
    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        """Start one episode for each seed."""

    @abstractmethod
    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        """Advance these rows to x_step. The frame's arrays are never changed afterwards."""

    def masks(self, rows: np.ndarray) -> np.ndarray:
        raise EnvError("The agent needs action masks, and the environment has no action_masks(). Add that method.")

    def render(self, row: int) -> np.ndarray:
        raise EnvError("A vector environment cannot draw one episode. Give an id or a plain environment.")

    def members(self) -> list[Any]:
        """The users' objects that it steps in this process."""
        return []

    def for_each_env(self, function: Callable[[Any], T]) -> list[T]:
        """``function(env)`` for each of its environments, in whichever process that lives."""
        return [function(env) for env in self.members()]

    def fingerprint(self) -> Fingerprint:
        """Of all that its environments hold."""
        return Fingerprint.of(self.members())

    def singles(self) -> list[Batch]:
        """The smallest batches that it consists of, which can be reset and stepped alone."""
        return [self]

    def recover(self) -> bool:
        """After an episode was cut off in the middle of a call: make the next one possible, and say whether it is."""
        return True

    def close(self) -> None:  # noqa: B027
        """Close the environments that it made itself."""


class SystemBatch(Batch):
    def __init__(self, system: System, limit: float) -> None:
        self.system, self.limit = system, limit
        self.describe_spaces(system.observation_space, system.action_space, system.state_names)
        self.width = int(np.clip(2**20 // self.layout.size, 16, 4096))

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        self._rng, count = np.random.default_rng(seeds[:8]), len(seeds)
        self._rows = np.arange(count)
        self._states = self.system.starts(count, self._rng) if starts is None else self.system.admit(starts, count)
        return Frame(self._states, self.layout, info=InfoColumns(self.system.start_info(self._states), self._rows))

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        states = self._states if len(rows) == len(self._rows) else self._states[self._rows.searchsorted(rows)]
        result = self.system.step(states, actions, self._rng)
        self._rows, self._states = rows, result.states
        truncated, info = np.full(len(rows), step >= self.limit), InfoColumns(result.info, np.arange(len(rows)))
        return Frame(result.states, self.layout, step, result.reward, result.terminated, truncated, info)

    def render(self, row: int) -> np.ndarray:
        return self.system.render(self._states[self._rows.searchsorted(row)])
