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
_PASSIVE_WRAPPERS = {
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
    """Iterate over the layers of an environment.

    Args:
        env: A Gymnasium env or vector env, or ``None``, which has no layers.

    Yields:
        Each wrapper from the outside in, and then the base environment.
    """
    while env is not None:
        yield env
        env = env.env if isinstance(env, gymnasium.Wrapper | VectorWrapper) else None


def class_name(item: Any) -> str:
    """The ``module.Class`` of an object, by which a class is recognised without importing its package."""
    return f"{getattr(type(item), '__module__', '')}.{type(item).__qualname__}"


def is_patched(layer: Any) -> bool:
    """Whether ``step`` or ``reset`` is monkey-patched on this one instance."""
    return bool({"step", "reset"} & vars(layer).keys())


def is_passive_wrapper(layer: Any) -> bool:
    """Whether a layer is a known library wrapper that changes no observation, action or reward."""
    return class_name(layer) in _PASSIVE_WRAPPERS and not is_patched(layer)


def is_checker(layer: Any) -> bool:
    """Whether it is one of the wrappers with which ``gymnasium.make`` checks the use of the API."""
    return class_name(layer) in _CHECKERS and not is_patched(layer)


def time_limit_of(layer: Any) -> int | None:
    """The step at which a stock ``TimeLimit`` truncates; ``None`` for any other layer."""
    if class_name(layer) not in _TIME_LIMITS or is_patched(layer):
        return None
    return int(getattr(layer, "lifted_to", layer._max_episode_steps))


def changing_wrapper(env: Any) -> str | None:
    """The name of the outermost layer that may change the base environment's behaviour, or ``None`` if none may."""
    for layer in layers(env):
        if is_patched(layer):
            return f"a patched {type(layer).__name__}"
        if isinstance(layer, gymnasium.Wrapper) and not is_passive_wrapper(layer):
            return type(layer).__name__
    return None
