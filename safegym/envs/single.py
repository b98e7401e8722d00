"""A ``System`` as a Gymnasium environment."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from safegym.envs.system import System, make_system
from safegym.frames import Layout


class SystemEnv(gymnasium.Env[Any, Any]):
    """Plays one episode at a time. ``reset(options={"state": x})`` starts it at ``x``.

    Args:
        entry: The registered id, which ``gymnasium.make`` passes; or a system that has none.
        render_mode: ``"rgb_array"`` or ``None``.
        **keywords: Values that override the ``[constants]`` of the environment's TOML file.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, entry: str | System, render_mode: str | None = None, **keywords: Any) -> None:
        self.system = entry if isinstance(entry, System) else make_system(entry, **keywords)
        self.observation_space = self.system.observation_space
        self.action_space = self.system.action_space
        self.state_names = self.system.state_names
        self.render_mode = render_mode
        self._layout = Layout.of(self.observation_space)
        self._action_layout = Layout.of(self.action_space)
        self._states = np.zeros((1, self._layout.size), self._layout.dtype)

    def __str__(self) -> str:
        return super().__str__() if hasattr(self.system, "entry") else str(self.system)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        start = (options or {}).get("state")
        self._states = self.system.starts(1, self.np_random) if start is None else self.system.admit(start, 1)
        return self._observation(), self.start_info()

    def start_info(self) -> dict[str, Any]:
        """The ``info`` that ``reset`` would return at the current state."""
        return _first_row(self.system.start_info(self._states))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.system.step(self._states, self._action_layout.from_user(action, "action"), self.np_random)
        self._states = step.states
        return self._observation(), float(step.reward[0]), bool(step.terminated[0]), False, _first_row(step.info)

    def render(self) -> Any:
        return self.system.render(self._states[0]) if self.render_mode == "rgb_array" else None

    def _observation(self) -> Any:
        return self._layout.unstack(self._states.copy())[0]


def _first_row(info: dict[str, np.ndarray]) -> dict[str, Any]:
    return {key: values[0].item() for key, values in info.items()}
