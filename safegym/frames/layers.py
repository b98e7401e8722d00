"""The wrappers around a Gymnasium environment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import VectorWrapper

_TIME_LIMITS = {
    "gymnasium.wrappers.common.TimeLimit",
    "rl_zoo3.gym_patches.PatchedTimeLimit",  # importing rl_zoo3 puts it in the place of Gymnasium's
    "safegym.rollouts.sources.time_limits.LiftedTimeLimit",
}
_CHECKERS = {"gymnasium.wrappers.common.OrderEnforcing", "gymnasium.wrappers.common.PassiveEnvChecker"}
_ONLOOKERS = {
    *_TIME_LIMITS,
    *_CHECKERS,
    "gymnasium.wrappers.common.RecordEpisodeStatistics",
    "gymnasium.wrappers.rendering.RecordVideo",
    "gymnasium.wrappers.rendering.RenderCollection",
    "gymnasium.wrappers.rendering.HumanRendering",
    "gymnasium.wrappers.vector.common.RecordEpisodeStatistics",
    "stable_baselines3.common.monitor.Monitor",
}


def layers(env: Any) -> Iterator[Any]:
    """Its wrappers from the outside in, and then the environment itself. ``None`` has no layer."""
    while env is not None:
        yield env
        env = env.env if isinstance(env, gymnasium.Wrapper | VectorWrapper) else None


def class_name(item: Any) -> str:
    """The full name of its class."""
    return f"{getattr(type(item), '__module__', '')}.{type(item).__qualname__}"


def is_patched(layer: Any) -> bool:
    """Whether this instance has a ``step`` or a ``reset`` of its own, in place of its class's."""
    return bool({"step", "reset"} & vars(layer).keys())


def is_onlooker(layer: Any) -> bool:
    """Whether it is a stock wrapper that changes no state and no reward."""
    return class_name(layer) in _ONLOOKERS and not is_patched(layer)


def is_checker(layer: Any) -> bool:
    """Whether it is one of the wrappers with which ``gymnasium.make`` checks the use of the API."""
    return class_name(layer) in _CHECKERS and not is_patched(layer)


def time_limit_of(layer: Any) -> int | None:
    """The step at which a stock ``TimeLimit`` truncates; ``None`` for any other layer."""
    if class_name(layer) not in _TIME_LIMITS or is_patched(layer):
        return None
    return int(getattr(layer, "lifted_to", layer._max_episode_steps))


def changing_wrapper(env: Any) -> str | None:
    """The name of a layer that may change what the base environment does, if there is one."""
    for layer in layers(env):
        if is_patched(layer):
            return f"a patched {type(layer).__name__}"
        if isinstance(layer, gymnasium.Wrapper) and not is_onlooker(layer):
            return type(layer).__name__
    return None
