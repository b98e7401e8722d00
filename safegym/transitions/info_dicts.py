"""From one ``info`` dict a step to the columns of a log."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from safegym.frames.info import as_array
from safegym.transitions import checks

MAX_INFO_SIZE = 64
"""Larger arrays in ``info``, such as rendered frames, are not kept."""
BOOKKEEPING = {"terminal_observation", "TimeLimit.truncated", "episode"}
"""What SB3's vector envs and episode monitors add to ``info``."""


class InfoDicts:
    """Collects the ``info`` dict of each step, keeping copies of its numbers, text and small arrays."""

    def __init__(self) -> None:
        self._values: dict[str, dict[int, Any]] = {}

    def add(self, row: int, info: Mapping[str, Any]) -> None:
        """Store the ``info`` of the step that is row ``row`` of the log."""
        for key, value in _entries(info):
            self._values.setdefault(key, {})[row] = value

    def columns(self, count: int) -> dict[str, np.ndarray]:
        """``(count, ...)`` values of each key that keeps one shape, with NaN or empty text in rows that lack it."""
        return {key: column for key, values in self._values.items() if (column := _column(values, count)) is not None}


def _entries(info: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The values worth keeping, by key. Nested keys are joined with "/"."""
    for path, value in checks.leaves({key: value for key, value in info.items() if key not in BOOKKEEPING}):
        if isinstance(value, list | tuple) and all(isinstance(part, int | float | np.number) for part in value):
            value = np.array(value)
        if isinstance(value, int | float | str | np.number | np.bool_):
            yield "/".join(path), value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and 0 < value.size <= MAX_INFO_SIZE:
            yield "/".join(path), value.copy()


def _column(values: dict[int, Any], count: int) -> np.ndarray | None:
    """The values by row, with NaN or empty text between them; ``None`` if they are not all of one form."""
    if len({(getattr(value, "shape", ()), isinstance(value, str)) for value in values.values()}) > 1:
        return None
    present = as_array(list(values.values()))
    if present.dtype.kind not in "biufU":
        return None
    if len(present) == count:
        return present
    shape = (count, *present.shape[1:])
    column = np.full(shape, "", present.dtype) if present.dtype.kind == "U" else np.full(shape, np.nan)
    column[list(values)] = present
    return column
