"""The wrappers around a Gymnasium environment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium

_ONLOOKERS = {
    "gymnasium.wrappers.common": {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"},
    "gymnasium.wrappers.rendering": {"RecordVideo", "RenderCollection", "HumanRendering"},
    "gymnasium.wrappers.vector.common": {"RecordEpisodeStatistics"},
    "stable_baselines3.common.monitor": {"Monitor"},
}


def layers(env: Any) -> Iterator[Any]:
    """Its wrappers from the outside in, and then the environment itself. ``None`` has no layer."""
    while env is not None:
        yield env
        env = env.env if isinstance(env, gymnasium.Wrapper) else None


def is_patched(layer: Any) -> bool:
    """Whether this instance has a ``step`` or a ``reset`` of its own, in place of its class's."""
    return bool({"step", "reset"} & vars(layer).keys())


def is_onlooker(layer: Any) -> bool:
    """Whether it is a stock wrapper that changes no state and no reward."""
    return type(layer).__name__ in _ONLOOKERS.get(type(layer).__module__, ()) and not is_patched(layer)


def changing_wrapper(env: Any) -> str | None:
    """The name of a layer that may change what the base environment does, if there is one."""
    for layer in layers(env):
        if is_patched(layer):
            return f"a patched {type(layer).__name__}"
        if isinstance(layer, gymnasium.Wrapper) and not is_onlooker(layer):
            return type(layer).__name__
    return None
