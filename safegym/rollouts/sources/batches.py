"""What the episode loop steps: a batch of environments in lock step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from safegym.envs.system import System
from safegym.envs.variants import Remade, Variants
from safegym.errors import EnvError
from safegym.frames import Frame, InfoColumns, Layout
from safegym.introspection.fingerprint import Fingerprint
from safegym.rollouts.sources.attributes import unreadable
from safegym.rollouts.sources.env_parameters import EnvValues
from safegym.rollouts.sources.setters import Setter

T = TypeVar("T")

# Stored certificates depend on these.
_NUMBERS_PER_SYSTEM_BATCH = 2**20
_MIN_SYSTEM_WIDTH = 16
_MAX_SYSTEM_WIDTH = 4096
"""A ``SystemBatch`` is as wide as fits that many state entries, within these limits."""
_SEEDS_PER_WAVE = 8
"""All rows of a ``SystemBatch`` share one generator, which is seeded from this many of their seeds."""


class Batch(ABC):
    """Environments that play one episode in each of up to ``rows`` rows. All rows reset together, never on their own.

    Attributes:
        layout: The layout of the observations.
        action_layout: The layout of the actions.
        width: The number of episodes in a full block. Stored certificates depend on it.
        setter: The user's ``set_state``, if any.
        portable: Whether another process can make the same batch.
        attributes: The env attributes that each frame's ``info`` also holds, such as ``"env.vehicle.speed"``.
    """

    layout: Layout
    action_layout: Layout
    width: int
    setter: Setter | None = None
    portable: bool = True
    attributes: tuple[str, ...] = ()

    @property
    def rows(self) -> int:
        """How many episodes can run at once."""
        return self.width

    def describe_spaces(self, observations: Any, actions: Any, names: Any = ()) -> None:
        """Set the layouts from one env's observation and action spaces. ``names`` are used if each column has one."""
        self.layout = Layout.of(observations)
        self.action_layout = Layout.of(actions)
        if len(names) == self.layout.size:
            self.layout = Layout.of(observations, names)

    def copy_layouts_from(self, other: Batch) -> None:
        """Use the layouts of another batch of the same environment."""
        self.layout = other.layout
        self.action_layout = other.action_layout

    def read_attributes(self, names: tuple[str, ...]) -> None:
        """From now on, put these attributes of each environment in ``info``. Raises ``SpecError`` if it cannot."""
        raise unreadable(names, "has no env of its own for each episode")

    def reserve(self, count: int) -> None:  # noqa: B027
        """Make the environments for ``count`` rows. It precedes seeding, since a constructor may seed the globals."""

    @abstractmethod
    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        """Start a wave of n episodes.

        Args:
            seeds: ``(n,)`` reset seeds.
            starts: ``(n, d)`` initial states, or ``None`` for the environment's own.

        Returns:
            The frame x_0.
        """

    def reset_with(self, values: EnvValues, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        """As ``reset``, where each episode has parameters of its own. Call ``restore`` when the wave is over."""
        raise NotImplementedError

    def restore(self) -> None:  # noqa: B027
        """Give the environments their nominal parameters back."""

    def narrow_to_one(self) -> None:
        """From now on, play one episode at a time, in the smallest blocks."""
        self.width = 1

    @abstractmethod
    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        """Advance the episodes that are still running.

        Args:
            rows: ``(k,)`` their indices in the wave, in increasing order.
            actions: ``(k, m)`` actions.
            step: The number of the state that this step leads to, counting x_0 as 0.

        Returns:
            A frame of k rows. Its arrays are never modified afterwards.
        """

    def masks(self, rows: np.ndarray) -> np.ndarray:
        """The ``action_masks()`` of these rows, as one row of booleans each. Raises ``EnvError`` if there are none."""
        raise EnvError("The agent needs action masks, and the environment has no action_masks(). Add that method.")

    def render(self, row: int) -> np.ndarray:
        """An RGB image of one row's current state. Raises ``EnvError`` if a single episode cannot be drawn."""
        raise EnvError("A vector environment cannot draw one episode. Give an id or a plain environment.")

    def members(self) -> list[Any]:
        """The Gymnasium or SB3 environments that it steps in this process."""
        return []

    def for_each_env(self, function: Callable[[Any], T]) -> list[T]:
        """``function(env)`` for each of its environments, in whichever process that lives."""
        return [function(env) for env in self.members()]

    def fingerprint(self) -> Fingerprint:
        """Checksums of everything that its environments hold."""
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
    """Steps a ``System`` directly, with no Gymnasium env around it.

    Args:
        system: The dynamics.
        limit: The step at which episodes are truncated, or ``inf``.
    """

    def __init__(self, system: System, limit: float) -> None:
        self.system = system
        self.limit = limit
        self.describe_spaces(system.observation_space, system.action_space, system.state_names)
        self.width = int(np.clip(_NUMBERS_PER_SYSTEM_BATCH // self.layout.size, _MIN_SYSTEM_WIDTH, _MAX_SYSTEM_WIDTH))
        self._remade: Remade = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_remade": {}, "_dynamics": self.system, "_rng": None}

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        return self._begin(self.system, seeds, starts, None)

    def reset_with(self, values: EnvValues, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        dynamics = Variants.of(self.system, values.keywords, self._remade) if values.keywords else self.system
        return self._begin(dynamics, seeds, starts, values.generators and values.generators.of_batch(0))

    def _begin(self, dynamics: System | Variants, seeds: np.ndarray, starts: np.ndarray | None, rng: Any) -> Frame:
        self._dynamics = dynamics
        self._rng = rng or np.random.default_rng(seeds[:_SEEDS_PER_WAVE])
        count = len(seeds)
        self._rows = np.arange(count)
        self._states = dynamics.starts(count, self._rng) if starts is None else self.system.admit(starts, count)
        return Frame(self._states, self.layout, info=InfoColumns(dynamics.start_info(self._states), self._rows))

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        states = self._states
        if len(rows) < len(self._rows):
            running = self._rows.searchsorted(rows)
            states = states[running]
            if isinstance(self._dynamics, Variants):
                self._dynamics = self._dynamics.take(running)
        result = self._dynamics.step(states, actions, self._rng)
        self._rows = rows
        self._states = result.states
        truncated = np.full(len(rows), step >= self.limit)
        info = InfoColumns(result.info, np.arange(len(rows)))
        return Frame(result.states, self.layout, step, result.reward, result.terminated, truncated, info)

    def render(self, row: int) -> np.ndarray:
        return self.system.render(self._states[self._rows.searchsorted(row)])
