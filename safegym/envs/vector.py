"""A ``System`` as a native Gymnasium vector environment."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from safegym.envs.single import SystemEnv
from safegym.envs.system import make_system
from safegym.frames import Layout


class SystemVectorEnv(VectorEnv[Any, Any, Any]):
    """Steps many episodes in one call, with next-step autoreset.

    ``reset(options={"state": x})`` takes one state ``(d,)`` for all sub-envs, or ``(num_envs, d)``.

    Args:
        entry: The registered id, which ``gymnasium.make_vec`` passes.
        num_envs: The number of sub-envs.
        max_episode_steps: The time limit. ``None``, zero or a negative number means no limit.
        render_mode: ``"rgb_array"`` or ``None``.
        **keywords: Values that override the ``[constants]`` of the environment's TOML file.
    """

    metadata = {**SystemEnv.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        entry: str,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        **keywords: Any,
    ) -> None:
        self.system = make_system(entry, **keywords)
        self.num_envs = num_envs
        self.max_episode_steps = max_episode_steps
        self.render_mode = render_mode
        self.state_names = self.system.state_names
        self.single_observation_space = self.system.observation_space
        self.single_action_space = self.system.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._layout = Layout.of(self.single_observation_space)
        self._action_layout = Layout.of(self.single_action_space)
        self._states = np.zeros((num_envs, self._layout.size), self._layout.dtype)
        self._steps = np.zeros(num_envs, int)
        self._ended = np.zeros(num_envs, bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        start = (options or {}).get("state")
        count = self.num_envs
        initial_states = self.system.starts(count, self.np_random) if start is None else self.system.admit(start, count)
        mask = (options or {}).get("reset_mask", np.ones(count, bool))
        self._states[mask] = initial_states[mask]
        self._steps[mask] = 0
        self._ended[mask] = False
        return self._layout.unflatten(self._states.copy()), _masked(self.system.start_info(self._states), mask)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        step = self.system.step(self._states, self._action_layout.flatten(actions), self.np_random)
        # A sub-env whose episode ended on the previous step is reset now, and the result of its step is discarded.
        live = ~self._ended
        self._states = step.states
        if self._ended.any():
            self._states[self._ended] = self.system.starts(int(self._ended.sum()), self.np_random)
        self._steps = (self._steps + 1) * live
        terminated = step.terminated & live
        limit = self.max_episode_steps
        truncated = self._steps >= (limit if limit is not None and limit > 0 else np.inf)
        self._ended = terminated | truncated
        observations = self._layout.unflatten(self._states.copy())
        return observations, np.where(live, step.reward, 0.0), terminated, truncated, _masked(step.info, live)

    def render(self) -> Any:
        return tuple(map(self.system.render, self._states)) if self.render_mode == "rgb_array" else None


def _masked(info: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    """Gymnasium's vector ``info``: each key is zero outside the ``(n,)`` mask ``rows``, which ``_key`` holds."""
    columns = {key: np.where(rows, values, values.dtype.type(0)) for key, values in info.items()}
    return columns | {f"_{key}": rows.copy() for key in info}
