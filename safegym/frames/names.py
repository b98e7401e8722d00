"""The names of an environment's state columns, which conditions can use.

Those of Gymnasium's envs follow the code that builds each observation (``_get_obs``, in MuJoCo's v4 and v5), and the
table under "Observation Space" in each env's docstring.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv


def _each(pattern: str, parts: Iterable[object]) -> tuple[str, ...]:
    """``_each("leg_{}", "12")`` is ``("leg_1", "leg_2")``."""
    return tuple(pattern.format(part) for part in parts)


_CART_POLE = ("cart_position", "cart_velocity", "pole_angle", "pole_velocity")
_WALKER_LEG = ("hip_{}_angle", "hip_{}_velocity", "knee_{}_angle", "knee_{}_velocity", "leg_{}_contact")
_CLASSIC_AND_BOX2D = {
    "CartPoleEnv": _CART_POLE,
    "CartPoleVectorEnv": _CART_POLE,
    "MountainCarEnv": ("position", "velocity"),
    "Continuous_MountainCarEnv": ("position", "velocity"),
    "PendulumEnv": ("cos_angle", "sin_angle", "angular_velocity"),
    "LunarLander": (
        *("x_position", "y_position", "x_velocity", "y_velocity", "angle", "angular_velocity"),
        *_each("leg_{}_contact", "12"),
    ),
    "BipedalWalker": (
        *("hull_angle", "hull_angular_velocity", "x_velocity", "y_velocity"),
        *(name.format(leg) for leg in "12" for name in _WALKER_LEG),
        *_each("lidar_{}", range(10)),
    ),
}


@dataclass(frozen=True)
class _Robot:
    """The observation of a MuJoCo env, for Gymnasium's own model of it."""

    model: str
    """The name of its XML file, less the ``_v5`` that some have."""
    columns: tuple[str, ...]
    """Those that every version has."""
    position: tuple[str, ...] = ()
    """They come first if ``exclude_current_positions_from_observation`` is false."""
    last_in_v4: tuple[str, ...] = ()
    """Those that v5 dropped."""


def _planar(model: str, joints: tuple[str, ...]) -> _Robot:
    """A robot that moves in the x-z plane: its positions, and then its velocities."""
    angles = _each("{}_angle", ("torso", *joints))
    rates = _each("{}_angular_velocity", ("torso", *joints))
    return _Robot(model, ("height", *angles, "x_velocity", "z_velocity", *rates), ("x_position",))


def _spatial(model: str, joints: tuple[str, ...]) -> _Robot:
    """A robot with a free torso in 3D, whose orientation is a quaternion: its positions, and then its velocities."""
    pose = ("height", *_each("orientation_{}", "wxyz"), *_each("{}_angle", joints))
    rates = (*_each("{}_velocity", "xyz"), *_each("{}_angular_velocity", (*"xyz", *joints)))
    return _Robot(model, (*pose, *rates), ("x_position", "y_position"))


_LEG = ("thigh", "leg", "foot")
_SIDES = ("right", "left")
_HUMANOID = (
    *_each("abdomen_{}", "zyx"),
    *(f"{side}_{joint}" for side in _SIDES for joint in ("hip_x", "hip_z", "hip_y", "knee")),
    *(f"{side}_{joint}" for side in _SIDES for joint in ("shoulder_1", "shoulder_2", "elbow")),
)
_ARM = ("shoulder_pan", "shoulder_lift", "upper_arm_roll", "elbow_flex", "forearm_roll", "wrist_flex", "wrist_roll")
_SWIMMER = ("tip", "rotor_1", "rotor_2")
_MUJOCO = {
    "InvertedPendulumEnv": _Robot(
        "inverted_pendulum", ("cart_position", "pole_angle", "cart_velocity", "pole_velocity")
    ),
    "InvertedDoublePendulumEnv": _Robot(
        "inverted_double_pendulum",
        (
            *("cart_position", "sin_angle_1", "sin_angle_2", "cos_angle_1", "cos_angle_2"),
            *("cart_velocity", "angular_velocity_1", "angular_velocity_2", "cart_constraint_force"),
        ),
        last_in_v4=_each("constraint_torque_{}", "12"),
    ),
    "ReacherEnv": _Robot(
        "reacher",
        (
            *("cos_angle_1", "cos_angle_2", "sin_angle_1", "sin_angle_2", "target_x", "target_y"),
            *("angular_velocity_1", "angular_velocity_2", "tip_offset_x", "tip_offset_y"),
        ),
        last_in_v4=("tip_offset_z",),
    ),
    "PusherEnv": _Robot(
        "pusher",
        (
            *_each("{}_angle", _ARM),
            *_each("{}_angular_velocity", _ARM),
            *(f"{body}_{axis}" for body in ("tip", "object", "goal") for axis in "xyz"),
        ),
    ),
    "SwimmerEnv": _Robot(
        "swimmer",
        (*_each("{}_angle", _SWIMMER), "x_velocity", "y_velocity", *_each("{}_angular_velocity", _SWIMMER)),
        ("x_position", "y_position"),
    ),
    "HopperEnv": _planar("hopper", _LEG),
    "Walker2dEnv": _planar("walker2d", (*_each("right_{}", _LEG), *_each("left_{}", _LEG))),
    "HalfCheetahEnv": _planar(
        "half_cheetah", tuple(f"{end}_{joint}" for end in ("back", "front") for joint in ("thigh", "shin", "foot"))
    ),
    "AntEnv": _spatial("ant", tuple(f"{joint}_{leg}" for leg in "1234" for joint in ("hip", "ankle"))),
    "HumanoidEnv": _spatial("humanoid", _HUMANOID),
    "HumanoidStandupEnv": _spatial("humanoidstandup", _HUMANOID),
}
_ARRAYS = {"cinert": 10, "cvel": 6, "qfrc_actuator": 6, "cfrc_ext": 6}
"""MuJoCo's arrays that can end an observation, in order, each with the count of leading numbers that v5 leaves out."""
_ASSETS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"


def state_names(env: Any) -> tuple[str, ...]:
    """The names of an environment's observation columns.

    Args:
        env: A Gymnasium env or vector env, with any wrappers.

    Returns:
        The base env's ``state_names`` attribute, or the names for one of Gymnasium's own envs. Empty if they are
        unknown, or if a wrapper has replaced the observation space.
    """
    base = env.unwrapped
    space = "single_observation_space" if isinstance(env, VectorEnv) else "observation_space"
    if getattr(env, space) is not getattr(base, space):
        return ()
    if hasattr(base, "state_names"):
        return tuple(base.state_names)
    names = _gymnasium_names(base)
    return names if getattr(base, space).shape == (len(names),) else ()


def _gymnasium_names(env: Any) -> tuple[str, ...]:
    """The names for one of Gymnasium's own classes. A subclass gets none, since it may build another observation."""
    kind = type(env)
    if kind.__module__.startswith("gymnasium.envs.mujoco.") and kind.__name__ in _MUJOCO:
        return _robot_names(env, _MUJOCO[kind.__name__], kind.__module__.rpartition("_")[2])
    if kind.__module__.startswith("gymnasium."):
        return _CLASSIC_AND_BOX2D.get(kind.__name__, ())
    return ()


def _robot_names(env: Any, robot: _Robot, version: str) -> tuple[str, ...]:
    """No names for a version that was not checked, or for an ``xml_file`` that may have other joints."""
    own_files = [_ASSETS / f"{robot.model}{suffix}.xml" for suffix in ("", "_v5")]
    if version not in ("v4", "v5") or Path(getattr(env, "fullpath", "")) not in own_files:
        return ()
    names = robot.columns
    if not getattr(env, "_exclude_current_positions_from_observation", True):
        names = robot.position + names
    if version == "v4":
        names += robot.last_in_v4
    for array, left_out in _ARRAYS.items():
        if _observes(env, robot, version, array):
            first = left_out if version == "v5" else 0
            names += _each(array + "_{}", range(first, getattr(env.data, array).size))
    return names


def _observes(env: Any, robot: _Robot, version: str, array: str) -> bool:
    """Whether the env's options append this array of ``_ARRAYS`` to its observation."""
    if version == "v5":
        return bool(getattr(env, f"_include_{array}_in_observation", False))
    if robot.model == "ant":
        return array == "cfrc_ext" and bool(getattr(env, "_use_contact_forces", False))
    return robot.model.startswith("humanoid")
