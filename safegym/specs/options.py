"""The spec that a command's options state, with what they leave out taken from the environment's default spec."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from typing import Any, Protocol

from safegym.errors import ArgumentError
from safegym.specs.reach_avoid import ReachAvoid
from safegym.specs.specification import Specification
from safegym.specs.temporal.spec import Spec

_GIVE_HORIZON = "Give --horizon, the number of steps, as in --horizon 200."


class HasDefaultSpec(Protocol):
    """What is needed of an ``envs.system.System``."""

    def default_spec(self) -> ReachAvoid: ...

    def adapted_spec(self, **changes: Any) -> ReachAvoid: ...


def check_compatible(names: Set[str]) -> None:
    """Raise ``ArgumentError`` if the options with these names give both formulas and the sets of a ``ReachAvoid``."""
    formulas = names & {"recipe", "require"}
    sets = names & {"safe", "target", "hitting"}
    if formulas and sets:
        raise ArgumentError(
            f'--{min(formulas)} does not go with --{min(sets)}. Write a safe set as --require "safe: always(...)", '
            'and a target as --require "goal: eventually(...)".'
        )


def spec_from_options(given: Mapping[str, Any], find_system: Callable[[], HasDefaultSpec | None]) -> Specification:
    """Build the spec that some options state.

    Formulas and a safe set take only a missing horizon from the default spec. Other options change that spec.

    Args:
        given: Arguments of ``ReachAvoid``; or ``require``, the clauses of a ``Spec``, with its other arguments.
        find_system: Gives the environment's system, or ``None`` if it has no default spec. Since that opens the
            environment, it is called only if the options do not suffice.

    Returns:
        A ``Spec`` for ``require``, and otherwise a ``ReachAvoid``.

    Raises:
        ArgumentError: If an option is missing, and there is no default for it.
    """
    if "require" in given or "safe" in given:
        horizon = given.get("horizon")
        if horizon is None:
            horizon = _default_horizon(find_system())
        if "require" in given:
            return Spec(given["require"], horizon, on_termination=given.get("on_termination"))
        return ReachAvoid(**{**given, "horizon": horizon})

    system = find_system()
    if system is not None:
        return system.adapted_spec(**given)
    if "target" not in given:
        missing = "--safe" if "horizon" in given else "--safe and --horizon"
        raise ArgumentError(
            f'Give {missing}, as in --safe "not terminated" --horizon 200. For a goal alone, --target replaces --safe.'
        )
    if "horizon" not in given:
        raise ArgumentError(_GIVE_HORIZON)
    return ReachAvoid(**given)


def _default_horizon(system: HasDefaultSpec | None) -> int:
    if system is None:
        raise ArgumentError(_GIVE_HORIZON)
    return system.default_spec().horizon
