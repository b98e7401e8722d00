"""Dynamics written once, for a batch. The single env, the vector env and the rollout loop all step a ``System``."""

from __future__ import annotations

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from safegym.envs.catalog import Entry, entries
from safegym.errors import EnvError
from safegym.specs import ReachAvoid


class Step(NamedTuple):
    """The result of one step of n states.

    Attributes:
        states: ``(n, d)`` next states.
        reward: ``(n,)`` rewards.
        terminated: ``(n,)`` booleans. Truncation is left to the caller, which counts the steps.
        info: ``(n,)`` arrays by key, including ``cost`` (floats) and ``is_success`` (booleans).
    """

    states: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    info: dict[str, np.ndarray]


class System(ABC):
    """The dynamics of an environment, as functions of a batch of states.

    States are ``(n, d)`` and actions ``(n, m)``; a ``Discrete`` space is one integer column. A system holds no episode
    state and no random generator, so one instance serves any number of episodes.

    A subclass sets the two spaces in its constructor, and implements ``starts``, ``step`` and ``render``. Its
    constructor's arguments are the ``[constants]`` of its TOML file.

    Attributes:
        observation_space: The space of one state. The observation is the whole state.
        action_space: The space of one action.
        state_names: A name for each state column, which conditions can use; or empty.
        entry: The contents of its TOML file. ``make_system`` sets it after the constructor has run.
        constants: The arguments of its constructor, which ``make_system`` also sets.
        batched_constants: Those of them that ``with_columns`` takes. Varying any other constructs a system for each
            distinct value.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    state_names: tuple[str, ...] = ()
    entry: Entry
    constants: dict[str, Any]
    batched_constants: tuple[str, ...] = ()

    @abstractmethod
    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample the initial state distribution.

        Args:
            count: The number of states.
            rng: The only source of randomness that may be used.

        Returns:
            ``(count, d)`` independent initial states.
        """

    @abstractmethod
    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Step:
        """Sample one transition from each state, without modifying the arguments.

        Args:
            states: ``(n, d)`` current states.
            actions: ``(n, m)`` actions.
            rng: The only source of randomness that may be used.

        Returns:
            The next states, rewards, termination flags and info.
        """

    @abstractmethod
    def render(self, state: np.ndarray) -> np.ndarray:
        """Draw one state.

        Args:
            state: ``(d,)``.

        Returns:
            A ``(height, width, 3)`` RGB image of type ``uint8``.
        """

    def start_info(self, states: np.ndarray) -> dict[str, np.ndarray]:
        """The ``info`` that a reset returns.

        Args:
            states: ``(n, d)`` initial states.

        Returns:
            ``(n,)`` arrays for ``cost`` and ``is_success``. By default there is no cost and no success.
        """
        return {"cost": np.zeros(len(states)), "is_success": np.zeros(len(states), bool)}

    def with_columns(self, columns: Mapping[str, np.ndarray]) -> System:
        """A system for exactly n episodes, each with constants of its own. Its methods take n rows.

        Args:
            columns: ``(n, 1)`` floats for some of ``batched_constants``.

        Raises:
            EnvError: If a value is out of range.
        """
        raise NotImplementedError

    @property
    def keywords(self) -> tuple[str, ...]:
        """The names of the constants that ``vary=`` can change."""
        return constant_names(self.entry)

    def code_hash(self) -> str:
        """A hash of the user's code that it runs. Our own systems run none."""
        return ""

    def default_spec(self) -> ReachAvoid:
        """The spec that ``certify`` uses when it is given none. By default, the ``[spec]`` table of the TOML file."""
        return ReachAvoid(**self.entry.spec)

    def adapted_spec(self, **changes: Any) -> ReachAvoid:
        """The default spec, with some of its arguments replaced.

        Args:
            **changes: Any arguments of ``ReachAvoid``, such as ``horizon=10``.
        """
        return self.default_spec().replace(**changes)

    def admit(self, states: Any, count: int) -> np.ndarray:
        """Validate initial states that the user chose.

        Args:
            states: One state ``(d,)`` for all episodes, or ``(count, d)`` with one for each.
            count: The number of episodes.

        Returns:
            A new ``(count, d)`` array with the dtype of the observation space.

        Raises:
            EnvError: If a state has the wrong size, is not finite, or is outside a ``Discrete`` space.
        """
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


def constant_names(entry: Entry) -> tuple[str, ...]:
    """The keywords that a registered environment takes."""
    return tuple(inspect.signature(pkgutil.resolve_name(entry.system)).parameters)


def make_system(env_id: str, /, **keywords: Any) -> System:
    """Construct the system of a registered environment.

    Args:
        env_id: Its full Gymnasium id.
        **keywords: Values that override the ``[constants]`` of its TOML file.

    Raises:
        EnvError: If the system has no such argument, or rejects its value.
    """
    entry = entries()[env_id]
    factory = pkgutil.resolve_name(entry.system)
    known = constant_names(entry)
    if unknown := [key for key in keywords if key not in known]:
        raise EnvError(f"{env_id} has no argument {unknown[0]!r}. It takes: {', '.join(known)}.")
    constants = {**entry.constants, **keywords}
    system: System = factory(**constants)
    system.entry = entry
    system.constants = constants
    return system
