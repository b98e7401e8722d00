"""Episodes in lock step over a vector environment.

Only the first episode of each sub-env after a reset is read. So no autoreset mode can add a false step, and
short episodes are not favoured.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from safegym.errors import EnvError
from safegym.frames import Frame, Info, InfoColumns, InfoRows
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.setters import confirm


class VectorBatch(Batch):
    """A Gymnasium vector env, in any autoreset mode."""

    def __init__(self, env: Any, names: Any) -> None:
        self.env, self.width, self.portable = env, env.num_envs, False
        self.describe_spaces(env.single_observation_space, env.single_action_space, names)
        self.remote = isinstance(env.unwrapped, AsyncVectorEnv)

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        env, count = self.env, len(seeds)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._ended = np.zeros(env.num_envs, bool)
        one_each = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        seed = np.resize(seeds, env.num_envs).tolist() if one_each else int(seeds[0])
        with _exact_infos(env):
            observations, info = self._reset(seed, starts)
            info = _as_columns(env, info)
        states = self.layout.flatten(observations)[:count]
        if starts is not None:
            confirm(states, starts)
        return Frame(states, self.layout, info=InfoColumns(info, np.arange(count)))

    def _reset(self, seed: Any, starts: np.ndarray | None) -> tuple[Any, dict[str, Any]]:
        if starts is None:
            return self.env.reset(seed=seed)
        same = (starts == starts[0]).all()
        state = starts[0] if same else np.resize(starts, (self.env.num_envs, starts.shape[1]))
        return self.env.reset(seed=seed, options={"state": state})

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        env = self.env
        with _exact_infos(env):
            if self._mode is AutoresetMode.DISABLED and self._ended.any():
                env.reset(options={"reset_mask": self._ended})
            observations, reward, terminated, truncated, info = env.step(self._padded(rows, actions, env.num_envs))
            info = _as_columns(env, info)
        self._ended = np.logical_or(terminated, truncated)
        states = self.layout.flatten(observations)
        infos: Info = InfoColumns(info, rows)
        if self._mode is AutoresetMode.SAME_STEP and self._ended[rows].any():
            ended = rows[self._ended[rows]]
            if "final_obs" not in info:
                raise EnvError('The vector env resets in the same step but gives no info["final_obs"]. Use plain envs.')
            states[ended] = self.layout.stack([info["final_obs"][row] for row in ended])
            final = info.get("final_info", {})
            infos = InfoRows([_row(final if self._ended[row] else info, row) for row in rows])
        return self._frame(rows, step, states, reward, terminated, truncated, infos)

    def _padded(self, rows: np.ndarray, actions: np.ndarray, count: int) -> Any:
        """Actions for every sub-env: those that nobody reads repeat a valid one."""
        if len(rows) == count:
            return self.action_layout.unflatten(actions.copy())
        full = np.repeat(actions[:1], count, axis=0)
        full[rows] = actions
        return self.action_layout.unflatten(full)

    def _frame(self, rows: np.ndarray, step: int, states: np.ndarray, *results: Any) -> Frame:
        reward, terminated, truncated, info = results
        pick = slice(None) if len(rows) == len(states) else rows
        ends = np.array(terminated, bool)[pick], np.array(truncated, bool)[pick]
        return Frame(states[pick], self.layout, step, np.array(reward, float)[pick], *ends, info)

    def masks(self, rows: np.ndarray) -> np.ndarray:
        try:
            return np.array([np.hstack(mask) for mask in self._call("action_masks")], bool)[rows]
        except AttributeError:
            return super().masks(rows)

    def _call(self, method: str) -> Any:
        return self.env.unwrapped.call(method)

    def members(self) -> list[Any]:
        return [self.env]


class NativeBatch(VectorBatch):
    """A registered native vector env, made anew at the size of each block."""

    def __init__(self, make: Callable[..., Any], names: Any) -> None:
        super().__init__(make(num_envs=1), names)
        self.make, self.portable = make, True
        self.width = int(np.clip(2**16 // self.layout.size, 8, 4096))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "env": None}

    def reserve(self, count: int) -> None:
        if self.env is None or self.env.num_envs != count:
            self.close()
            self.env = self.make(num_envs=count)

    def close(self) -> None:
        if self.env is not None:
            self.env.close()
        self.env = None


class CartPoleBatch(NativeBatch):
    """Gymnasium's vector CartPole, whose state can be set and drawn."""

    def _reset(self, seed: Any, starts: np.ndarray | None) -> tuple[Any, dict[str, Any]]:
        observations, info = self.env.reset(seed=seed)
        if starts is None or starts.shape[1] != self.layout.size:
            return observations, info
        self.env.unwrapped.state = starts.T.astype(float)
        return starts.astype(np.float32), info

    def render(self, row: int) -> np.ndarray:
        single: Any = gymnasium.make("CartPole-v1", render_mode="rgb_array").unwrapped
        single.state = self.env.unwrapped.state[:, row]
        return np.array(single.render())


class VecEnvBatch(VectorBatch):
    """An SB3 ``VecEnv``, which hides an episode's end in ``info["terminal_observation"]``."""

    def __init__(self, env: Any, names: Any) -> None:
        self.env, self.width, self.portable = env, env.num_envs, False
        self.describe_spaces(env.observation_space, env.action_space, names)
        self.remote = True

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        self.env.seed(int(seeds[0]))
        if starts is not None:
            self.env.set_options([{"state": starts[row % len(starts)]} for row in range(self.env.num_envs)])
        states = self.layout.flatten(self.env.reset())[: len(seeds)]
        if starts is not None:
            confirm(states, starts)
        return Frame(states, self.layout, info=InfoRows(self.env.unwrapped.reset_infos[: len(seeds)]))

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        observations, reward, done, infos = self.env.step(self._padded(rows, actions, self.env.num_envs))
        states = self.layout.flatten(observations)
        if done.any():
            states[done] = self.layout.stack([infos[row]["terminal_observation"] for row in np.flatnonzero(done)])
        truncated = done & np.array([info.get("TimeLimit.truncated", False) for info in infos])
        own = [{k: v for k, v in infos[row].items() if k not in _ADDED_BY_SB3} for row in rows]
        return self._frame(rows, step, states, reward, done & ~truncated, truncated, InfoRows(own))

    def _call(self, method: str) -> Any:
        if not self.env.has_attr(method):  # a subprocess would die of the error
            raise AttributeError(method)
        return self.env.env_method(method)


_ADDED_BY_SB3 = ("terminal_observation", "TimeLimit.truncated")


@contextmanager
def _exact_infos(env: Any) -> Iterator[None]:
    """Gymnasium types an info column after its first sub-env, so costs of 0 and 0.7 become 0 and 0. Use floats."""
    base = env.unwrapped

    def add_info(infos: dict[str, Any], info: dict[str, Any], row: int) -> dict[str, Any]:
        return type(base)._add_info(base, infos, {key: _as_float(value) for key, value in info.items()}, row)

    base._add_info = add_info
    try:
        yield
    finally:
        del base._add_info


def _as_columns(env: Any, info: Any) -> dict[str, Any]:
    """Under ``DictInfoToList``, the info is a dict for each sub-env."""
    if isinstance(info, dict):
        return info
    columns: dict[str, Any] = {}
    for row, own in enumerate(info):
        columns = env.unwrapped._add_info(columns, own, row)
    return columns


def _as_float(value: Any) -> Any:
    return float(value) if isinstance(value, int | np.integer | np.bool_) else value


def _row(info: dict[str, Any], row: int) -> dict[str, Any]:
    """One sub-env's dict, from a vector env's columns."""
    return {
        key: _row(values, row) if isinstance(values, dict) else values[row]
        for key, values in info.items()
        if f"_{key}" in info and info[f"_{key}"][row]
    }
