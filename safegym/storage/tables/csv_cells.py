"""The cells of a CSV file, as ``csv_rows`` splits them. Importing this module imports Polars.

Cells stay text until a column is asked for, so that an error can quote the cell at fault. Polars only holds that text,
more compactly than Python's strings, and converts it to numbers. Its expressions, such as ``Series.str``,
are not used: they need its thread pool, which deadlocks in a forked worker if the parent has used it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from safegym.storage.tables.cells import Cells
from safegym.storage.tables.csv_rows import checked_rows, lines_from
from safegym.storage.tables.header import HeaderLine

_BATCH_ROWS = 2**11
"""So many rows are held as Python strings at a time."""
_FLAGS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class CsvCells(Cells):
    """Columns of text. ``decimal_mark`` is ``None`` if the file does not show it."""

    columns: list[pl.Series]
    decimal_mark: str | None

    def raw(self, column: int, rows: np.ndarray) -> list[str]:
        if not len(rows):
            return []
        first = int(rows.min())
        span = self.columns[column].slice(first, int(rows.max()) - first + 1).to_list()
        return [span[row] for row in (rows - first).tolist()]

    def plain_numbers(self, column: int) -> np.ndarray:
        has_points = self.decimal_mark == "."
        values = _to_floats(self.columns[column]) if has_points else np.full(len(self.lines), np.nan)
        unread = np.flatnonzero(np.isnan(values))
        respelled = [self._respell(cell) for cell in self.raw(column, unread)]
        values[unread] = _to_floats(pl.Series(respelled, dtype=pl.String))
        return values

    def _respell(self, cell: str) -> str:
        """A padded number, a flag or a decimal comma, as Polars reads it."""
        if self.decimal_mark != "." and "." in cell:  # it may be a thousands mark, so leave it to ``numerals``
            return ""
        if self.decimal_mark == ",":
            cell = cell.replace(",", ".")
        word = cell.strip().lower()
        return _FLAGS.get(word, word)


def read_cells(data: bytes, header: HeaderLine, decimal_mark: str | None, path: str) -> Cells:
    """Split the rows below the header into cells. Blank rows and comments are skipped.

    Args:
        data: The whole file, as UTF-8.
        header: Where the rows begin, their separator and the column names.
        decimal_mark: ``"."``, ``","``, or ``None`` if unknown.
        path: The file, for error messages.

    Returns:
        The cells, without the unnamed columns that trailing separators make.

    Raises:
        DataError: If a row has too few or too many cells, or a quote is never closed.
    """
    width = header.width
    text = lines_from(data, header.lines_above_rows)
    columns = [pl.Series(dtype=pl.String) for _ in range(width)]
    lines = []
    batch: list[str] = []  # the cells of the latest rows, one row after another
    for line, cells in checked_rows(text, header.lines_above_rows + 1, header.separator, width, path):
        lines.append(line)
        batch += cells
        if len(lines) % _BATCH_ROWS == 0:
            _append_rows(columns, batch)
            batch.clear()
    _append_rows(columns, batch)
    return CsvCells(np.array(lines, int), columns, decimal_mark)


def _append_rows(columns: list[pl.Series], cells: list[str]) -> None:
    for index, column in enumerate(columns):
        column.append(pl.Series(cells[index :: len(columns)], dtype=pl.String))


def _to_floats(cells: pl.Series) -> np.ndarray:
    """``(n,)`` floats, with NaN where the text is not a plain number."""
    return cells.cast(pl.Float64, strict=False).to_numpy(writable=True)
