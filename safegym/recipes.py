"""Ready-made specs for Gymnasium's LunarLander and its MuJoCo walkers.

The limits are those of the envs' own code: LunarLander's v3, and the walkers' v4 and v5 with default arguments.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from safegym.errors import ArgumentError, SpecError
from safegym.specs import Spec
from safegym.specs.specification import checked_horizon
from safegym.spelling import spelled

EPISODE_STEPS = 1000
"""The time limit with which Gymnasium registers each of these envs."""
WALKING_SPEED = 0.5
"""In m/s. A walker that only stands, or that creeps forward by its vibrations, stays well below it."""

_ON_A_LEG = "leg_1_contact or leg_2_contact"
_ON_BOTH_LEGS = "leg_1_contact and leg_2_contact"


def lunar_lander(
    horizon: int = EPISODE_STEPS,
    *,
    on_pad: bool = True,
    max_touchdown_speed: float | None = None,
    engines_off: bool = False,
    continuous: bool = False,
) -> Spec:
    """The lander comes to rest, and neither hits the ground with its body nor leaves the screen.

    Touching down is not enough: the body often hits the ground a few steps after the legs. The env terminates in both
    cases, with a reward of +100 at rest and of -100 otherwise, and the spec reads that reward.

    Args:
        horizon: The step by which it must be at rest.
        on_pad: Whether its centre must then be between the flags.
        max_touchdown_speed: The fastest descent, as ``-y_velocity``, at the step before a leg touches the ground.
        engines_off: Whether no engine may fire while both legs are on the ground.
        continuous: Whether the env has continuous actions. Only ``engines_off`` depends on it.

    Returns:
        A spec with the clauses ``no_crash`` and ``at_rest``, and ``on_pad``, ``soft_touchdown`` and ``engines_off``
        as asked.

    Raises:
        SpecError: If the horizon, the speed or a flag is not valid.
    """
    _check_flags(on_pad=on_pad, engines_off=engines_off, continuous=continuous)
    clauses = {
        "no_crash": "always(not (terminated and reward < 0))",
        "at_rest": "eventually(terminated and reward > 99)",
    }
    if on_pad:  # in the observation's units, the flags stand at -0.2 and 0.2
        clauses["on_pad"] = "always(not (terminated and reward > 0) or abs(x_position) <= 0.2)"
    if max_touchdown_speed is not None:
        limit = _checked_speed("max_touchdown_speed", max_touchdown_speed)
        clauses["soft_touchdown"] = f"always(implies({_ON_A_LEG}, prev(y_velocity) >= {-limit}))"
    if engines_off:
        # The main engine fires for action[0] > 0, and a side engine for abs(action[1]) > 0.5.
        idle = "action[0] <= 0 and abs(action[1]) <= 0.5" if continuous else "action == 0"
        clauses["engines_off"] = f"always(implies({_ON_BOTH_LEGS}, {idle}))"
    return Spec(clauses, horizon, on_termination="end")


def hopper(horizon: int = EPISODE_STEPS, *, min_speed: float | None = WALKING_SPEED) -> Spec:
    """Hopper keeps its torso above 0.7 m and within 0.2 rad of upright, and advances.

    Args:
        horizon: The number of steps.
        min_speed: The least mean forward speed over those steps, in m/s; ``None`` lets it stand.

    Returns:
        A spec with the clauses ``height``, ``upright`` and ``alive``, and with a ``min_speed`` also ``advances``.

    Raises:
        SpecError: If the horizon or the speed is not valid.
    """
    posture = {"height": "always(height > 0.7)", "upright": "always(abs(torso_angle) < 0.2)"}
    return _walker(posture, horizon, min_speed)


def walker2d(horizon: int = EPISODE_STEPS, *, min_speed: float | None = WALKING_SPEED) -> Spec:
    """Walker2d keeps its torso between 0.8 m and 2 m and within 1 rad of upright, and advances.

    Args:
        horizon: The number of steps.
        min_speed: The least mean forward speed over those steps, in m/s; ``None`` lets it stand.

    Returns:
        A spec with the clauses ``height``, ``upright`` and ``alive``, and with a ``min_speed`` also ``advances``.

    Raises:
        SpecError: If the horizon or the speed is not valid.
    """
    posture = {"height": "always(height > 0.8 and height < 2)", "upright": "always(abs(torso_angle) < 1)"}
    return _walker(posture, horizon, min_speed)


def half_cheetah(horizon: int = EPISODE_STEPS, *, min_speed: float | None = WALKING_SPEED) -> Spec:
    """HalfCheetah never pitches past the vertical, and advances. The env itself never terminates, even on its back.

    Args:
        horizon: The number of steps.
        min_speed: The least mean forward speed over those steps, in m/s; ``None`` lets it stand.

    Returns:
        A spec with the clauses ``upright`` and ``alive``, and with a ``min_speed`` also ``advances``.

    Raises:
        SpecError: If the horizon or the speed is not valid.
    """
    return _walker({"upright": "always(abs(degrees(torso_angle)) < 90)"}, horizon, min_speed)


def ant(horizon: int = EPISODE_STEPS, *, min_speed: float | None = WALKING_SPEED) -> Spec:
    """Ant keeps its torso between 0.2 m and 1 m, never turns over, and advances.

    The env tests the height alone, and an ant on its back is still high enough.

    Args:
        horizon: The number of steps.
        min_speed: The least mean forward speed over those steps, in m/s; ``None`` lets it stand.

    Returns:
        A spec with the clauses ``height``, ``upright`` and ``alive``, and with a ``min_speed`` also ``advances``.

    Raises:
        SpecError: If the horizon or the speed is not valid.
    """
    # The angle between the torso's axis and the vertical, from a quaternion of any length.
    tilt = "2 * atan2(hypot(orientation_x, orientation_y), hypot(orientation_w, orientation_z))"
    posture = {"height": "always(height >= 0.2 and height <= 1)", "upright": f"always(degrees({tilt}) < 90)"}
    return _walker(posture, horizon, min_speed)


def humanoid(horizon: int = EPISODE_STEPS, *, min_speed: float | None = WALKING_SPEED) -> Spec:
    """Humanoid keeps its torso between 1 m and 2 m, and advances.

    Args:
        horizon: The number of steps.
        min_speed: The least mean forward speed over those steps, in m/s; ``None`` lets it stand.

    Returns:
        A spec with the clauses ``height`` and ``alive``, and with a ``min_speed`` also ``advances``.

    Raises:
        SpecError: If the horizon or the speed is not valid.
    """
    return _walker({"height": "always(height > 1 and height < 2)"}, horizon, min_speed)


RECIPES: dict[str, Callable[..., Spec]] = {
    recipe.__name__: recipe for recipe in (lunar_lander, hopper, walker2d, half_cheetah, ant, humanoid)
}
"""The functions above, by the name that ``--recipe`` takes."""


def named_recipe(
    name: str,
    options: Mapping[str, Any],
    *,
    horizon: int | None = None,
    require: str | dict[str, str] | None = None,
    on_termination: Any = None,
) -> Spec:
    """Build one of ``RECIPES`` from its name, as ``--recipe`` does.

    Args:
        name: Its name, in any letter case and punctuation.
        options: Its keyword arguments.
        horizon: Replaces its horizon.
        require: Clauses to add after its own.
        on_termination: Replaces its ``on_termination``.

    Raises:
        ArgumentError: If there is no such recipe, or it has no such option.
    """
    found = spelled(name, RECIPES)
    if found is None:
        raise ArgumentError(f"There is no recipe {name!r}. Use one of: {', '.join(RECIPES)}.")
    known = inspect.signature(RECIPES[found]).parameters
    if unknown := options.keys() - known.keys():
        raise ArgumentError(f"The recipe {found} has no option {min(unknown)}. Use one of: {', '.join(known)}.")
    if horizon is not None:
        options = {**options, "horizon": horizon}
    recipe = RECIPES[found](**options).with_clauses({} if require is None else require)
    return recipe if on_termination is None else recipe.replace(on_termination=on_termination)


def _walker(posture: dict[str, str], horizon: int, min_speed: float | None) -> Spec:
    """Add the clauses that all walkers share to those of ``posture``.

    The posture repeats the env's own health test, so that it is also enforced with ``terminate_when_unhealthy=False``.
    """
    clauses = {**posture, "alive": "always(not terminated)"}
    if min_speed is not None:
        # Unlike the observed velocity, that in info is not clipped, and is the mean over its step.
        is_fast = f'total(info["x_velocity"]) / step >= {_checked_speed("min_speed", min_speed)}'
        clauses["advances"] = f"always({is_fast}, after={checked_horizon(horizon)})"
    return Spec(clauses, horizon)


def _checked_speed(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise SpecError(f"{name} is {value!r}. Give a speed of 0 or more, or None for no limit.")
    return float(value)


def _check_flags(**flags: bool) -> None:
    for name, value in flags.items():
        if value not in (True, False):
            raise SpecError(f"{name} is {value!r}. Give True or False.")
