"""Episodes in lock step over a vector environment.

Only the first episode of each sub-env after a reset is read. So no autoreset mode can add a false step, and
short episodes are not favoured.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from safegym.errors import EnvError
from safegym.frames import Frame, Info, InfoColumns, InfoRows
from safegym.introspection.fingerprint import Fingerprint
from safegym.introspection.object_graph import is_instance_of
from safegym.rollouts.sources.assignment import CART_POLE_INPUTS, assign
from safegym.rollouts.sources.attributes import read_attributes, read_watched, stop_watching, watch_reset
from safegym.rollouts.sources.batches import Batch, T
from safegym.rollouts.sources.env_parameters import EnvValues
from safegym.rollouts.sources.setters import confirm_starts
from safegym.rollouts.sources.subprocesses import (
    call_in_subprocesses,
    clear_pending_resets,
    fingerprint_with_globals,
    has_subprocesses,
)

_FINAL_OBSERVATION = ("final_obs", "final_observation")
"""Where an env that resets in the same step puts an episode's last observation; the second is the older name."""
Attributes = list[dict[str, Any]] | None
"""For each sub-env, the attributes that the spec reads; ``None`` if it reads none."""
_NUMBERS_PER_NATIVE_BATCH = 2**16
_MIN_NATIVE_WIDTH = 8
_MAX_NATIVE_WIDTH = 4096
"""A ``NativeBatch`` is as wide as fits that many state entries, within these limits. Stored certificates need them."""
_ADDED_BY_SB3 = ("terminal_observation", "TimeLimit.truncated")
_DUMMY_VEC_ENV = "stable_baselines3.common.vec_env.dummy_vec_env.DummyVecEnv"


class VectorBatch(Batch):
    """A Gymnasium vector env, in any autoreset mode.

    Args:
        env: The vector env.
        names: The names of the observation's columns, or empty.
        shuffles: Whether each wave assigns its episodes to sub-envs at random, which is needed if they may differ.
            Otherwise row i is sub-env i.
    """

    def __init__(self, env: Any, names: Any, *, shuffles: bool = True) -> None:
        self.env = env
        self.width = env.num_envs
        self.portable = False
        self.shuffles = shuffles
        self._ended: np.ndarray | None = None
        self._read_spaces(names)

    def assign_in_order(self) -> None:
        """From now on, row i is sub-env i."""
        self.shuffles = False

    def _read_spaces(self, names: Any) -> None:
        self.describe_spaces(self.env.single_observation_space, self.env.single_action_space, names)

    def read_attributes(self, names: tuple[str, ...]) -> None:
        if not self._has_sub_envs():
            super().read_attributes(names)
        self.attributes = names

    def _has_sub_envs(self) -> bool:
        return isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)

    def _in_sub_envs(self, function: Callable[[Any], T]) -> list[T]:
        base = self.env.unwrapped
        return call_in_subprocesses(base, function) if has_subprocesses(base) else list(map(function, base.envs))

    def _attributes_now(self) -> Attributes:
        return self._in_sub_envs(partial(read_attributes, self.attributes)) if self.attributes else None

    def _step_env(self, actions: Any, *, resets_in_same_step: bool) -> tuple[Any, Attributes]:
        """What the env's ``step`` returns, and the attributes as they were before any reset within it."""
        if not (self.attributes and resets_in_same_step):
            return self.env.step(actions), self._attributes_now()
        self._in_sub_envs(partial(watch_reset, self.attributes))
        try:
            results = self.env.step(actions)
        except BaseException:
            if not has_subprocesses(self.env.unwrapped):  # a subprocess still owes its reply
                self._in_sub_envs(stop_watching)
            raise
        return results, self._in_sub_envs(read_watched)

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        env = self.env
        self._assign_sub_envs(seeds)
        self._mode = _autoreset_mode(env)
        seed = self._pad_to_all_sub_envs(seeds, self._sub_envs).tolist() if self._has_sub_envs() else int(seeds[0])
        if self._mode is AutoresetMode.NEXT_STEP:
            clear_pending_resets(env.unwrapped, self._ended, partial(self._reset, seed, starts))
        self._ended = np.zeros(env.num_envs, bool)
        with _exact_infos(env):
            observations, info = self._reset(seed, starts)
            info = _as_columns(env, info)
        states = self.layout.flatten(observations)[self._sub_envs]
        if starts is not None:
            confirm_starts(states, starts)
        return Frame(states, self.layout, info=_info(info, self._sub_envs, self._attributes_now()))

    def _assign_sub_envs(self, seeds: np.ndarray) -> None:
        """Choose the sub-env of each row."""
        count = self.env.num_envs
        order = np.random.default_rng(seeds).permutation(count) if self.shuffles else np.arange(count)
        self._sub_envs = order[: len(seeds)]

    def _pad_to_all_sub_envs(self, values: np.ndarray, sub_envs: np.ndarray) -> np.ndarray:
        """Spread ``(k, ...)`` values for ``sub_envs`` to ``(num_envs, ...)``. Other sub-envs get the first value."""
        if not self.shuffles and len(values) == self.env.num_envs:
            return values
        full = np.repeat(values[:1], self.env.num_envs, axis=0)
        full[sub_envs] = values
        return full

    def _reset(self, seed: Any, starts: np.ndarray | None) -> tuple[Any, dict[str, Any]]:
        if starts is None:
            return self.env.reset(seed=seed)
        same = (starts == starts[0]).all()
        state = starts[0] if same else self._pad_to_all_sub_envs(starts, self._sub_envs)
        return self.env.reset(seed=seed, options={"state": state})

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        env = self.env
        sub_envs = self._sub_envs[rows] if self.shuffles else rows
        with _exact_infos(env):
            if self._mode is AutoresetMode.DISABLED and self._ended is not None and self._ended.any():
                env.reset(options={"reset_mask": self._ended})
            all_actions = self.action_layout.for_env(self._pad_to_all_sub_envs(actions, sub_envs))
            results, attributes = self._step_env(all_actions, resets_in_same_step=self._mode is AutoresetMode.SAME_STEP)
            observations, reward, terminated, truncated, info = results
            info = _as_columns(env, info)
        self._ended = has_ended = np.logical_or(terminated, truncated)
        states = self.layout.flatten(observations)
        infos = _info(info, sub_envs, attributes)
        # In same-step mode, a finished sub-env returns its next episode's first observation. The last one is in info.
        final_key = next((key for key in _FINAL_OBSERVATION if key in info), None)
        if (final_key or self._mode is AutoresetMode.SAME_STEP) and has_ended[sub_envs].any():
            if final_key is None:
                raise EnvError('The vector env resets in the same step but gives no info["final_obs"]. Use plain envs.')
            ended = sub_envs[has_ended[sub_envs]]
            states[ended] = self.layout.stack([info[final_key][index] for index in ended])
            final = info.get("final_info", {})
            row_infos = [_row(final if has_ended[index] else info, index) for index in sub_envs]
            infos = _info_rows(row_infos, sub_envs, attributes)
        return self._frame(sub_envs, step, states, reward, terminated, truncated, infos)

    def _frame(
        self,
        sub_envs: np.ndarray,
        step: int,
        states: np.ndarray,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Info,
    ) -> Frame:
        """The frame of these sub-envs. The arrays cover all sub-envs, while ``info`` already covers only these."""
        selected = slice(None) if len(sub_envs) == len(states) and not self.shuffles else sub_envs
        return Frame(
            states[selected],
            self.layout,
            step,
            np.array(reward, float)[selected],
            np.array(terminated, bool)[selected],
            np.array(truncated, bool)[selected],
            info,
        )

    def masks(self, rows: np.ndarray) -> np.ndarray:
        try:
            return np.array([np.hstack(mask) for mask in self._call("action_masks")], bool)[self._sub_envs[rows]]
        except AttributeError:
            return super().masks(rows)

    def _call(self, method: str) -> Any:
        return self.env.unwrapped.call(method)

    def members(self) -> list[Any]:
        return [self.env]

    def for_each_env(self, function: Callable[[Any], T]) -> list[T]:
        """The vector env with its own wrappers comes first, and then each sub-env that can be reached."""
        base = self.env.unwrapped
        if has_subprocesses(base):
            return [function(self.env), *call_in_subprocesses(base, function)]
        return [function(env) for env in (self.env, *getattr(base, "envs", ()))]

    def fingerprint(self) -> Fingerprint:
        if not has_subprocesses(self.env.unwrapped):
            return super().fingerprint()
        return Fingerprint.merged(call_in_subprocesses(self.env.unwrapped, fingerprint_with_globals))

    def recover(self) -> bool:
        return not has_subprocesses(self.env.unwrapped)  # the reply to the last call is still due


class NativeBatch(VectorBatch):
    """A registered native vector env, which is made again whenever the size of the block changes.

    Args:
        make: Makes the vector env, given ``num_envs``.
        names: The names of the observation's columns, or empty.
    """

    def __init__(self, make: Callable[..., Any], names: Any) -> None:
        super().__init__(make(num_envs=1), names, shuffles=False)
        self.make = make
        self.portable = True
        self.width = int(np.clip(_NUMBERS_PER_NATIVE_BATCH // self.layout.size, _MIN_NATIVE_WIDTH, _MAX_NATIVE_WIDTH))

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
    """Gymnasium's vector CartPole, whose state can be set and drawn, and whose constants can be arrays."""

    CONSTANTS = frozenset({*CART_POLE_INPUTS, "gravity", "force_mag", "tau", "x_threshold", "theta_threshold_radians"})
    """The attributes that its ``step`` broadcasts over the sub-envs."""

    def reset_with(self, values: EnvValues, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        sub_envs = np.arange(len(seeds))
        columns = {key: self._pad_to_all_sub_envs(each, sub_envs) for key, each in values.attributes.items()}
        assign(self.env.unwrapped, columns, ExitStack())
        if values.generators is None:
            return self.reset(seeds, starts)
        # Its reset draws (4, n) uniform numbers. Its step draws only for sub-envs whose episodes are over.
        drawing = self.make(num_envs=len(seeds))
        drawing.np_random = values.generators.of_batch(-1)
        return self.reset(seeds, drawing.reset()[0].astype(float) if starts is None else starts)

    def restore(self) -> None:
        count = self.env.num_envs
        self.close()
        self.reserve(count)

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

    def _read_spaces(self, names: Any) -> None:
        self.describe_spaces(self.env.observation_space, self.env.action_space, names)

    def _has_sub_envs(self) -> bool:
        base = self.env.unwrapped
        return has_subprocesses(base) or is_instance_of(base, _DUMMY_VEC_ENV)

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        self._assign_sub_envs(seeds)
        self.env.seed(int(seeds[0]))
        if starts is not None:
            self.env.set_options([{"state": start} for start in self._pad_to_all_sub_envs(starts, self._sub_envs)])
        states = self.layout.flatten(self.env.reset())[self._sub_envs]
        if starts is not None:
            confirm_starts(states, starts)
        infos = self.env.unwrapped.reset_infos
        row_infos = [infos[index] for index in self._sub_envs]
        return Frame(states, self.layout, info=_info_rows(row_infos, self._sub_envs, self._attributes_now()))

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        sub_envs = self._sub_envs[rows]
        all_actions = self.action_layout.for_env(self._pad_to_all_sub_envs(actions, sub_envs))
        (observations, reward, done, infos), attributes = self._step_env(all_actions, resets_in_same_step=True)
        states = self.layout.flatten(observations)
        if done.any():
            states[done] = self.layout.stack([infos[index]["terminal_observation"] for index in np.flatnonzero(done)])
        truncated = done & np.array([info.get("TimeLimit.truncated", False) for info in infos])
        row_infos = [{k: v for k, v in infos[index].items() if k not in _ADDED_BY_SB3} for index in sub_envs]
        info = _info_rows(row_infos, sub_envs, attributes)
        return self._frame(sub_envs, step, states, reward, done & ~truncated, truncated, info)

    def _call(self, method: str) -> Any:
        if not self.env.has_attr(method):  # a subprocess would die of the error
            raise AttributeError(method)
        return self.env.env_method(method)


def _info(columns: dict[str, Any], sub_envs: np.ndarray, attributes: Attributes) -> Info:
    if attributes is None:
        return InfoColumns(columns, sub_envs)
    return _info_rows([_row(columns, index) for index in sub_envs], sub_envs, attributes)


def _info_rows(infos: list[dict[str, Any]], sub_envs: np.ndarray, attributes: Attributes) -> Info:
    """The infos of these sub-envs, each with its attributes."""
    if attributes is None:
        return InfoRows(infos)
    return InfoRows([{**info, **attributes[index]} for info, index in zip(infos, sub_envs, strict=True)])


def _autoreset_mode(env: Any) -> AutoresetMode:
    """Gymnasium 1.1 to 1.3 keep the metadata on the class, where the last env that was made overwrites it."""
    stated = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(stated or AutoresetMode.NEXT_STEP)


@contextmanager
def _exact_infos(env: Any) -> Iterator[None]:
    """A context in which a vector env stores integers and booleans in ``info`` as floats.

    Gymnasium gives an info column the dtype of its first sub-env's value, so costs of 0 and 0.7 would become 0 and 0.
    """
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
    for row, row_infos in enumerate(info):
        columns = env.unwrapped._add_info(columns, row_infos, row)
    return columns


def _as_float(value: Any) -> Any:
    return float(value) if isinstance(value, int | np.integer | np.bool_) else value


def _row(info: Any, row: int) -> dict[str, Any]:
    """One sub-env's dict, from a vector env's columns."""
    if not isinstance(info, dict):  # before Gymnasium 1.0, final_info held a dict for each sub-env
        return dict(info[row])
    return {
        key: _row(values, row) if isinstance(values, dict) else values[row]
        for key, values in info.items()
        if f"_{key}" in info and info[f"_{key}"][row]
    }
