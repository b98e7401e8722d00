"""Episodes in lock step, over a ``System`` or over copies of a plain environment."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from safegym.envs.system import System
from safegym.errors import EnvError
from safegym.frames import Frame, InfoColumns, InfoRows, Layout
from safegym.frames.layers import is_patched
from safegym.rollouts.sources.setters import Setter, reset_to


class Batch(ABC):
    """Runs one episode in each of up to ``rows`` rows. A row is never reset until all are."""

    layout: Layout
    action_layout: Layout
    width: int
    """The size of a full block. A stored certificate depends on it."""
    most_rows: int = 2**62
    """Where not all of those can run at once."""
    setter: Setter | None = None
    renews: bool = False
    """Whether each episode gets a new environment."""
    remote: bool = False
    """Whether its environments live in other processes."""
    portable: bool = True
    """Whether a copy in another process gives the same episodes."""

    @property
    def rows(self) -> int:
        return min(self.width, self.most_rows)

    def describe_spaces(self, observations: Any, actions: Any, names: Any = ()) -> None:
        self.layout, self.action_layout = Layout.of(observations), Layout.of(actions)
        if len(names) == self.layout.size:
            self.layout = Layout.of(observations, names)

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

    def narrow(self) -> None:
        """From now on, run one copy in sequence."""
        self.width, self.portable = 1, False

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


class CopiesBatch(Batch):
    """``given`` are environments to use as they are, and ``make`` gives more. Finished rows are not stepped."""

    def __init__(
        self, given: list[Any], make: Callable[[], Any] | None, *, owned: bool, names: Any, setter: Setter | None
    ) -> None:
        self.make, self.setter = make, setter
        self.describe_spaces(given[0].observation_space, given[0].action_space, names)
        self._envs, self._borrowed = list(given), 0 if owned else len(given)
        self._inner = [peel(env) for env in given]
        self.portable = make is not None
        self.constructs = make is not None and getattr(make, "func", None) is not copy.deepcopy
        """Whether ``make`` builds an environment, and does not copy the user's instance."""
        # A physics engine or an image makes each copy costly, and its step dwarfs the loop's overhead.
        heavy = isinstance(given[0].unwrapped, gymnasium.utils.EzPickle)
        self.width = len(given) if make is None else 8 if self.layout.size > 2048 else 32 if heavy else 256

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_envs": [], "_inner": [], "_borrowed": 0}

    def reserve(self, count: int) -> None:
        while self.make is not None and len(self._envs) < count:
            self._envs.append(self.make())
            self._inner.append(peel(self._envs[-1]))

    def only(self, row: int) -> CopiesBatch:
        """A batch of one of its environments."""
        return CopiesBatch([self._envs[row]], None, owned=False, names=self.layout.names, setter=self.setter)

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        if self.renews:
            self.close()
            self._envs, self._inner, self._borrowed = [], [], 0
            self.reserve(len(seeds))
        pairs = zip(self._envs, seeds.tolist(), strict=False)
        if starts is None:
            results = [env.reset(seed=seed) for env, seed in pairs]
        else:
            results = [reset_to(env, x, seed, self.setter) for (env, seed), x in zip(pairs, starts, strict=True)]
        if not (isinstance(results[0], tuple) and len(results[0]) == 2 and isinstance(results[0][1], dict)):
            raise EnvError("reset must return (observation, info). Update the environment to the Gymnasium API.")
        observations, infos = zip(*results, strict=True)
        self._limits = np.array([limit for _, limit in self._inner])
        return Frame(self.layout.stack(observations), self.layout, info=InfoRows(infos))

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        layout, inner, copied = self.action_layout, self._inner, actions.copy()  # an env may clip in place
        moves = layout.unstack(copied) if layout.nested else layout.unflatten(copied)
        results = [inner[row][0].step(move) for row, move in zip(rows.tolist(), moves, strict=True)]
        if len(results[0]) == 6:  # Safety-Gymnasium puts the cost third
            results = [(x, reward, *ends, {**info, "cost": cost}) for x, reward, cost, *ends, info in results]
        elif len(results[0]) != 5:
            raise EnvError(f"step returned {len(results[0])} values. Update the environment to the Gymnasium API.")
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        return Frame(
            self.layout.stack(observations),
            self.layout,
            step,
            _column(rewards, float),
            _column(terminated, bool),
            _column(truncated, bool) | (step >= self._limits[rows]),
            InfoRows(infos),
        )

    def masks(self, rows: np.ndarray) -> np.ndarray:
        if not self._envs[0].has_wrapper_attr("action_masks"):
            return super().masks(rows)
        return np.array([np.hstack(self._envs[row].get_wrapper_attr("action_masks")()) for row in rows], bool)

    def render(self, row: int) -> np.ndarray:
        return np.array(self._envs[row].render())

    def members(self) -> list[Any]:
        return self._envs

    def close(self) -> None:
        for env in self._envs[self._borrowed :]:
            env.close()
        del self._envs[self._borrowed :], self._inner[self._borrowed :]


def peel(env: Any) -> tuple[Any, float]:
    """The env under the outer wrappers that ``gymnasium.make`` adds, and the time limit that they set."""
    limit = np.inf
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker) and not is_patched(env):
        if isinstance(env, TimeLimit):
            limit = min(limit, env._max_episode_steps)
        env = env.env
    return env, limit


def _column(values: tuple[Any, ...], dtype: type) -> np.ndarray:
    try:
        return np.array(values, dtype).reshape(len(values))
    except ValueError:  # some rows are arrays of one number and some are plain numbers
        return np.array([np.asarray(value).item() for value in values], dtype)
