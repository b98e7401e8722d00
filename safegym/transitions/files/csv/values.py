"""From the columns of a table to the arrays of a log."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from safegym.errors import DataError
from safegym.frames import Field, Layout
from safegym.spelling import key
from safegym.storage.tables import arrays, printed_dicts
from safegym.storage.tables.table import Table
from safegym.transitions.info_dicts import InfoDicts

MAX_INFO_TEXT = 200
"""A column with longer text holds notes, not info. An array of text gives every cell the room of the longest."""


MAX_EXACT_INTEGER = 2**53
"""A float64 holds every integer up to this one."""


@dataclass(frozen=True)
class ColumnGroup:
    """The table columns that share a role, such as the states, flattened into one array. Cells may hold arrays."""

    values: np.ndarray
    """``(n, size)``."""
    columns: Sequence[int]
    shapes: list[tuple[int, ...]]
    """The shape of a cell in each column; ``()`` for a number."""

    @classmethod
    def read(cls, table: Table, columns: Sequence[int], blank: float | None) -> ColumnGroup:
        """Read ``columns`` of ``table``. An empty cell is ``blank``, or an error if that is ``None``."""
        parts = [arrays.values(table, column, blank=blank) for column in columns]
        # In float64, a float32 state of 0.1 would break the condition x <= 0.1, which it met in the environment.
        dtype = np.float32 if all(map(table.cells.is_float32, columns)) else np.float64
        by_column = np.concatenate([part.reshape(len(table), -1).T for part in parts], dtype=dtype)
        values = by_column.T.copy()
        return cls(values, columns, [part.shape[1:] for part in parts])

    @property
    def sources(self) -> list[int]:
        """For each column of ``values``, the table's column that it is from."""
        return np.repeat(self.columns, list(map(math.prod, self.shapes))).tolist()

    @property
    def _is_one_matrix(self) -> bool:
        return len(self.shapes) == 1 and len(self.shapes[0]) > 1

    def layout(self, dtype: np.dtype) -> Layout | None:
        """One column of matrices keeps their shape. Anything else is a flat vector, which needs no layout."""
        return Layout((Field((), self.shapes[0], dtype.name),)) if self._is_one_matrix else None

    def names(self, column_names: Sequence[str]) -> list[str]:
        """A column "obs" of arrays gives ``obs_0``, ``obs_1``, ... Matrices are indexed instead, as in ``x[1][0]``."""
        if self._is_one_matrix:
            return []
        if all(name.isdecimal() for name in column_names):  # positions, in a file with no header
            return [f"x{index}" for index in range(self.values.shape[1])]
        names = []
        for name, shape in zip(column_names, self.shapes, strict=True):
            names += [f"{name}_{index}" for index in range(math.prod(shape))] if shape else [name]
        return names


def is_whole(values: np.ndarray) -> bool:
    """Whether all are whole numbers that a float64 holds exactly."""
    return bool((values == np.rint(values)).all() and np.abs(values).max(initial=0) < MAX_EXACT_INTEGER)


def flag(table: Table, column: int) -> np.ndarray:
    """``(n,)`` booleans. An empty cell is false, and anything but 0 and 1 is a ``DataError``."""
    values = arrays.scalars(table, column, blank=0.0)
    if (wrong := (values != 0) & (values != 1)).any():
        raise table.error(int(wrong.argmax()), column, "is not a flag. Write 0 or 1, false or true.")
    return values == 1


def labels(table: Table, columns: Sequence[int]) -> np.ndarray:
    """``(n,)`` integers, equal for the rows that agree in all these columns."""
    numbers = [_column_labels(table, column) for column in columns]
    return numbers[0] if len(numbers) == 1 else np.unique(numbers, axis=1, return_inverse=True)[1].ravel()


def _column_labels(table: Table, column: int) -> np.ndarray:
    """Whole numbers as they are. Other labels count as text, since 1.1 and 1.10 may be two episodes."""
    with suppress(DataError):
        values = table.numbers(column, blank=np.nan, finite=False)
        if is_whole(values):
            return values.astype(np.int64)
    texts = table.text(column)
    if "" in texts:
        raise table.error(texts.index(""), column, "is empty. Name the episode in every row.")
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(text, len(numbers)) for text in texts])


def info(table: Table, columns: Sequence[int]) -> dict[str, np.ndarray]:
    """The info in these columns. ``info/key[0]``, ``info/key[1]``, ..., as an export writes them, make one vector."""
    found: dict[str, np.ndarray] = {}
    vectors: dict[str, dict[int, np.ndarray]] = {}
    for column in columns:
        name = table.header[column]
        table.find(name)  # refuses a name that two columns have
        if key(name) == "cost":  # a budget sums it, so one stray cell must not turn it into text
            found["cost"] = arrays.values(table, column, blank=np.nan)
            continue
        if key(name) in ("info", "infos") and (dicts := printed_dicts.parse(table, column)) is not None:
            collected = InfoDicts()
            for row, step_info in enumerate(dicts):
                collected.add(row, step_info)
            found |= collected.columns(len(table))
            continue
        values = _numbers_or_text(table, column)
        if values is None:
            continue
        entry = re.fullmatch(r"info/(.+)\[([0-9]{1,9})\]", name)
        if entry and values.dtype.kind != "U":
            vectors.setdefault(entry[1], {})[int(entry[2])] = values
        else:
            found[re.sub("^infos?/", "", name)] = values
    return found | {name: np.column_stack([parts[i] for i in sorted(parts)]) for name, parts in vectors.items()}


def _numbers_or_text(table: Table, column: int) -> np.ndarray | None:
    """``(n, ...)`` numbers if every cell is numeric, or else ``(n,)`` text; ``None`` if the text is too long."""
    try:
        values = arrays.values(table, column, blank=np.nan)
    except DataError:
        texts = table.text(column)
        return np.array(texts) if max(map(len, texts)) <= MAX_INFO_TEXT else None
    return values.astype(np.float32) if table.cells.is_float32(column) else values


def exported_keys(table: Table) -> set[str]:
    """The keys of info under the prefix that ``to_csv`` writes. They are what each step returned."""
    return {re.sub(r"^info/|\[\d+\]$", "", name) for name in table.header if name.startswith("info/")}
