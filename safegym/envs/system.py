"""Dynamics written once, for a batch. The single env, the vector env and the rollout loop all step a ``System``."""

from __future__ import annotations

import inspect
import pkgutil
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from safegym.envs.catalog import Entry, entries
from safegym.errors import EnvError
from safegym.specs import ReachAvoid


class Step(NamedTuple):
    states: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    info: dict[str, np.ndarray]
    """Holds ``cost`` (floats) and ``is_success`` (booleans)."""


class System(ABC):
    """States are ``(n, d)`` and actions ``(n, m)``; a ``Discrete`` space is one integer column.

    A system holds no state of any episode, and no generator.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    state_names: tuple[str, ...] = ()
    entry: Entry

    @abstractmethod
    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Step:
        """Leaves its arguments unchanged."""

    @abstractmethod
    def render(self, state: np.ndarray) -> np.ndarray:
        """An RGB image of one state ``(d,)``."""

    def start_info(self, states: np.ndarray) -> dict[str, np.ndarray]:
        """The ``info`` of a reset, with the keys that a step has."""
        return {"cost": np.zeros(len(states)), "is_success": np.zeros(len(states), bool)}

    def default_spec(self) -> ReachAvoid:
        return ReachAvoid(**self.entry.spec)

    def adapted_spec(self, **changes: Any) -> ReachAvoid:
        """The default spec, with some of its arguments replaced."""
        return self.default_spec().replace(**changes)

    def admit(self, states: Any, count: int) -> np.ndarray:
        """One start for all, or one each, as a new, checked ``(count, d)`` array."""
        space = self.observation_space
        size = int(np.prod(space.shape or 1))
        try:
            rows = np.broadcast_to(np.array(states, dtype=float).reshape(-1, size), (count, size))
        except (TypeError, ValueError):
            raise EnvError(f"The start {states!r:.80} is not a state of {space}. Give {size} numbers.") from None
        wrong = ~np.isfinite(rows)
        if isinstance(space, spaces.Discrete):
            wrong |= (rows < 0) | (rows >= space.n) | (rows != np.floor(rows))
        if wrong.any():
            raise EnvError(f"The start {rows[wrong.any(axis=1)][0].tolist()} is not in {space}. Give one that is.")
        return rows.astype(space.dtype)


def make_system(env_id: str, /, **keywords: Any) -> System:
    """The system of a registered id, with the user's keywords over the constants of its file."""
    entry = entries()[env_id]
    factory = pkgutil.resolve_name(entry.system)
    known = list(inspect.signature(factory).parameters)
    if unknown := [key for key in keywords if key not in known]:
        raise EnvError(f"{env_id} has no argument {unknown[0]!r}. It takes: {', '.join(known)}.")
    system: System = factory(**{**entry.constants, **keywords})
    system.entry = entry
    return system
