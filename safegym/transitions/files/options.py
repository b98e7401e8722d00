"""The options of ``Transitions.load``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from safegym.errors import ArgumentError

Names = str | int | Sequence[str | int] | None
"""Columns, by name or position: one, a list, or several with commas between them."""
COLUMNS = "states", "actions", "next_states", "rewards", "terminated", "truncated", "episode"
LOG_KINDS = "an .npz, CSV, gzipped CSV or Parquet file of steps, a Minari dataset, or an SB3 replay buffer"
CHOICES = {
    "ends": ("terminated", "truncated"),
    "results": ("leaving", "arriving"),
    "action_timing": ("leaving", "arriving"),
}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The checked options of one call. ``Transitions.load`` describes each; ``None`` means not given."""

    states: Names = None
    actions: Names = None
    next_states: Names = None
    rewards: Names = None
    terminated: Names = None
    truncated: Names = None
    episode: Names = None
    time: Names = None
    info: Names = None
    info_before: Names = None
    header: Names = None
    max_gap: float | str | None = None
    decimal: str | None = None
    results: str | None = None
    action_timing: str | None = None
    ends: str | None = None
    clip_obs: float | str | None = None
    trust: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any], kind: str, allowed: Sequence[str]) -> LoadOptions:
        """Check the user's options against the kind of source.

        Args:
            given: The options by name.
            kind: The source in error messages, such as "a replay buffer".
            allowed: The options that apply to it. ``trust`` always does.

        Raises:
            ArgumentError: If an option does not apply, or has an invalid value.
        """
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name not in (*allowed, "trust"):
                raise ArgumentError(f"The option {name!r} does not apply to {kind}. Leave it out.")
            if name in CHOICES and value not in CHOICES[name]:
                raise ArgumentError(f"{name}={value!r} is not known. Give {' or '.join(map(repr, CHOICES[name]))}.")
            if name in (*COLUMNS, "time", "info", "info_before", "header") and not _is_names(value):
                raise ArgumentError(f"{name}={value!r} does not name columns. Give a name, or a list of names.")
        if not isinstance(given.get("trust", False), bool):
            raise ArgumentError(f"trust={given['trust']!r} is not known. Give True or False.")
        return cls(**given)

    def names(self, option: str) -> list[str] | None:
        """The names that an option gives, or ``None`` if it is not given."""
        value = getattr(self, option)
        if value is None:
            return None
        if isinstance(value, str | int):
            value = str(value).split(",")
        return [str(name).strip() for name in value if str(name).strip()]

    def positive(self, option: str, remedy: str) -> float | None:
        """The number that an option gives, or ``None``. If it is not above 0, the error ends with ``remedy``."""
        value = getattr(self, option)
        if value is None:
            return None
        with suppress(TypeError, ValueError):
            if float(value) > 0:
                return float(value)
        raise ArgumentError(f"{option}={value!r} is not a positive number. {remedy}")


def _is_names(value: Any) -> bool:
    parts = value if isinstance(value, Sequence) else [value]
    return all(isinstance(part, str | int) and not isinstance(part, bool) for part in parts)
