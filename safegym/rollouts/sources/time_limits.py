"""Lifting an environment's time limit to the horizon, without changing what its wrappers show the agent."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from safegym.frames.layers import is_checker, layers, time_limit_of


class LiftedTimeLimit(TimeLimit[Any, Any]):
    """Truncates at ``lifted_to``, and still states its first limit to a wrapper such as ``TimeFeatureWrapper``."""

    _elapsed_steps: Any
    lifted_to: int
    replaces: type

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._elapsed_steps += 1
        return observation, reward, terminated, truncated or self._elapsed_steps >= self.lifted_to, info


def lift(env: Any, steps: int) -> None:
    """Let an env that ``gymnasium.make`` has just made run for at least this many steps."""
    for layer in layers(env):
        limit = time_limit_of(layer)
        if limit is not None and limit < steps:
            layer.replaces = type(layer)
            layer.lifted_to = steps
            layer.__class__ = LiftedTimeLimit


def peel(env: Any) -> tuple[Any, float]:
    """The env under the outer wrappers that ``gymnasium.make`` adds, and the time limit that they set."""
    limit = np.inf
    while is_checker(env) or time_limit_of(env) is not None:
        limit = min(limit, time_limit_of(env) or np.inf)
        env = env.env
    return env, limit
