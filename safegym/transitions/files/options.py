"""The options of ``Transitions.load``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from safegym.errors import ArgumentError

Names = str | int | Sequence[str | int] | None
COLUMNS = "states", "actions", "next_states", "rewards", "terminated", "truncated", "episode"
LOG_KINDS = "an .npz, CSV, gzipped CSV or Parquet file of steps, a Minari dataset, or an SB3 replay buffer"
CHOICES = {"ends": ("terminated", "truncated"), "results": ("leaving", "arriving")}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The first nine name columns of a table or arrays of an ``.npz``.

    Give a name, a list of names, or names with commas between them. ``""`` says that the file has no such column.
    In a CSV file with no header, the names are the positions, from 0.
    """

    states: Names = None
    actions: Names = None
    next_states: Names = None
    rewards: Names = None
    terminated: Names = None
    truncated: Names = None
    episode: Names = None
    """In a CSV file, several columns may name an episode together, as in ``"run,episode"``."""
    time: Names = None
    """The column that orders the rows of an episode."""
    info: Names = None
    """The columns to keep as ``info``; by default, all that have no other use."""
    info_before: Names = None
    """The keys of ``info`` that were recorded before each step, and not after it. By default the values show it."""
    header: Names = None
    """A name for each column of a table, in order, for a file that has no header or in place of its own."""
    max_gap: float | str | None = None
    """The longest time between two rows that is still one step; in seconds, if the column holds dates."""
    decimal: str | None = None
    """``"."`` or ``","``, where the numbers of a CSV file do not show it."""
    results: str | None = None
    """With a time step a row: whether reward, ends and info belong to the step "leaving" or "arriving" at the state."""
    ends: str | None = None
    """How to read an end that the source records only in part: "terminated" or "truncated"."""
    clip_obs: float | str | None = None
    """For a replay buffer: the ``clip_obs`` of the ``VecNormalize`` that it was filled under, or inf for none."""
    trust: bool = False
    """Let a file run code. Only a custom replay buffer, or a Minari dataset that lacks its spaces, needs it."""

    @classmethod
    def of(cls, given: Mapping[str, Any], kind: str, allowed: Sequence[str]) -> Options:
        """The options for a source of this kind, which can use those in ``allowed``."""
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name not in (known := [option.name for option in fields(cls)]):
                raise ArgumentError(f"A log has no option {name!r}. Use one of: {', '.join(known)}.")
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
