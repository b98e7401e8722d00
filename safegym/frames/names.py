"""The names of an environment's state columns, which conditions can use."""

from __future__ import annotations

from typing import Any

from gymnasium.vector import VectorEnv

_GYMNASIUM = {
    "CartPoleEnv": ("cart_position", "cart_velocity", "pole_angle", "pole_velocity"),
    "CartPoleVectorEnv": ("cart_position", "cart_velocity", "pole_angle", "pole_velocity"),
    "MountainCarEnv": ("position", "velocity"),
    "Continuous_MountainCarEnv": ("position", "velocity"),
    "PendulumEnv": ("cos_angle", "sin_angle", "angular_velocity"),
}


def state_names(env: Any) -> tuple[str, ...]:
    """Its ``state_names``, or those of a Gymnasium env; none where a wrapper has changed the observation's space."""
    base = env.unwrapped
    stock = _GYMNASIUM.get(type(base).__name__, ()) if type(base).__module__.startswith("gymnasium.") else ()
    space = "single_observation_space" if isinstance(env, VectorEnv) else "observation_space"
    return tuple(getattr(base, "state_names", stock)) if getattr(env, space) is getattr(base, space) else ()
