"""Extends an environment's time limit to the horizon, without changing what its wrappers show the agent."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from safegym.frames.layers import is_checker, layers, time_limit_of


class LiftedTimeLimit(TimeLimit[Any, Any]):
    """A ``TimeLimit`` that truncates later, but reports its original limit to wrappers like ``TimeFeatureWrapper``.

    Attributes:
        lifted_to: The step at which it truncates.
        replaces: The wrapper's original class.
    """

    _elapsed_steps: Any
    lifted_to: int
    replaces: type

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._elapsed_steps += 1
        return observation, reward, terminated, truncated or self._elapsed_steps >= self.lifted_to, info


def extend_time_limit(env: Any, steps: int) -> None:
    """Let an env that ``gymnasium.make`` has just made run for at least this many steps."""
    for layer in layers(env):
        limit = time_limit_of(layer)
        if limit is not None and limit < steps:
            layer.replaces = type(layer)
            layer.lifted_to = steps
            layer.__class__ = LiftedTimeLimit


def strip_outer_wrappers(env: Any) -> tuple[Any, float]:
    """Skip the outer wrappers that ``gymnasium.make`` adds, so that the loop can step the env without their overhead.

    Returns:
        The env inside them, and the time limit that they set, or ``inf``. The caller must apply that limit itself.
    """
    limit = np.inf
    while is_checker(env) or time_limit_of(env) is not None:
        limit = min(limit, time_limit_of(env) or np.inf)
        env = env.env
    return env, limit
