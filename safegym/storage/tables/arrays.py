"""Columns of a table whose cells are whole arrays."""

from __future__ import annotations

import re

import numpy as np

from safegym.storage.tables import numerals
from safegym.storage.tables.table import Table

SAMPLED_ROWS = 12
"""So many rows, spread over the table, show whether a column holds arrays."""
_ARRAY = re.compile(r"\s*(?:\[|\([^)]*[,(\[]|(?:\w+\.)?(?:[aA]rray|tensor|float\d*|u?int\d*|bool_?)\(|np\.[TF])")
"""How a printed array begins: ``[``, a tuple, ``array(``, ``tensor(``, ``np.float32(`` or ``np.True_``."""
_BRACKETED_NUMBER = re.compile(r"\s*\(([\d.]+,[\d.,]*\d)\)\s*")
"""``(1,5)`` is a tuple, or minus 1.5 as accountants write it with a decimal comma."""


def holds_arrays(table: Table, column: int) -> bool:
    """Whether the cells of a column are arrays, lists or tuples.

    Raises:
        DataError: If they are as ``(1,5)``, and the file does not show its decimal mark.
    """
    stride = max(1, len(table) // SAMPLED_ROWS) | 1  # odd, or it could meet only the last rows of episodes
    cells = [cell for cell in table.cells.raw(column, np.arange(0, len(table), stride)) if cell.strip()]
    arrays = [cell for cell in cells if _ARRAY.match(cell)]
    if not arrays:
        return False
    if not all(map(_may_be_negative, arrays)):
        return True
    if len(arrays) < len(cells) or table.decimal_mark == ",":
        return False
    if table.decimal_mark is None:
        problem = 'may be a tuple or a negative number. Give decimal="." for a tuple, or decimal="," for a number.'
        raise table.error(0, column, problem)
    return True


def _may_be_negative(cell: str) -> bool:
    match = _BRACKETED_NUMBER.fullmatch(cell)
    return match is not None and numerals.is_number(match[1])


def values(table: Table, column: int, *, blank: float | None = None) -> np.ndarray:
    """The numbers of a column, whether each cell holds one number or an array. They need not be finite.

    Args:
        table: The table.
        column: The index of the column.
        blank: The value of an empty cell. Without it, an empty cell is an error, or NaN among arrays.

    Returns:
        ``(n, *shape)`` floats, or ``(n,)`` if each cell holds one number.

    Raises:
        DataError: For a cell that is neither a number nor an array of the column's shape.
    """
    if not holds_arrays(table, column):
        return table.numbers(column, blank=blank, finite=False)
    found = table.cells.arrays(column)
    if found is None:
        from safegym.storage.tables.printed_arrays import parse  # which imports Polars

        found = parse(table, column)
    if found.size == len(table):
        found = found.reshape(len(table))
    if blank is not None and not np.isnan(blank):
        found[np.isnan(found)] = blank
    return found


def scalars(table: Table, column: int, *, blank: float | None = None) -> np.ndarray:
    """As ``values``, for a column that must hold one number a row, such as ``0.5`` or ``[0.5]``."""
    found = values(table, column, blank=blank)
    if found.ndim > 1:
        raise table.error(0, column, "holds several numbers, where one is expected. Give each env its own rows.")
    return found
