"""CSV text a row at a time, with line numbers: for finding the header, and for files with irregular lines."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from safegym.errors import DataError
from safegym.storage.tables.cells import Cells

_END_OF_FILE = "\ud800"
"""Appended as a last line; no decoded text holds it. If it comes back inside a cell, a quote was never closed."""
_COMMENT_STARTS = ("#", "```")


@dataclass(frozen=True)
class RowCells(Cells):
    """The result of ``checked_rows``, by column. ``decimal_mark`` is ``None`` if the file does not show it."""

    columns: list[tuple[str, ...]]
    decimal_mark: str | None

    def raw(self, column: int, rows: np.ndarray) -> list[str]:
        return [self.columns[column][row] for row in rows.tolist()]

    def plain_numbers(self, column: int) -> np.ndarray:
        cells = self.columns[column]
        if self.decimal_mark == "." and "_" not in "".join(cells):  # float() would read 1_0 as 10
            with suppress(ValueError):
                return np.array([float(cell or "nan") for cell in cells])
        return np.full(len(cells), np.nan)


def lines_from(data: bytes, start: int) -> Iterator[str]:
    """The lines of a UTF-8 file with their line ends, from the one with index ``start``."""
    return islice(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline=""), start, None)


def split_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not blank, after the index of the row's first line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 0
    for cells in reader:
        if "".join(cells).strip():
            yield line, cells
        line = reader.line_num


def checked_rows(
    lines: Iterable[str], first_line: int, separator: str, width: int, path: str
) -> tuple[np.ndarray, list[list[str]]]:
    """Split the lines below a header into rows of equal width, skipping blank rows and comments.

    Args:
        lines: The lines.
        first_line: The number of the first of them in the file, from 1.
        separator: The character between cells.
        width: The number of named columns. Empty cells beyond it are dropped.
        path: The file, for error messages.

    Returns:
        The ``(n,)`` numbers of the lines on which the rows start, and the n rows.

    Raises:
        DataError: If a row has too few or too many cells, or a quote is never closed.
    """
    line_numbers: list[int] = []
    rows = []
    try:
        for index, cells in split_rows(chain(lines, [_END_OF_FILE]), separator):
            line = first_line + index
            if cells == [_END_OF_FILE]:
                break
            if cells[-1].endswith(_END_OF_FILE):
                raise DataError(f'{path}, line {line}: a quote (") is never closed. Close or remove it.')
            if len(cells) != width:
                if cells[0].lstrip().startswith(_COMMENT_STARTS):
                    continue
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise _wrong_width(path, line, cells, width, separator)
            line_numbers.append(line)
            rows.append(cells[:width])
    except csv.Error as error:
        after = line_numbers[-1] if line_numbers else first_line - 1
        raise DataError(f"{path}, after line {after}: {error}. Look for a quote that is never closed.") from error
    return np.array(line_numbers, int), rows


def _wrong_width(path: str, line: int, cells: list[str], width: int, separator: str) -> DataError:
    if len(cells) < width:
        remedy = "Keep the separators of empty cells. Remove the line if it is a note, or if the file was cut short."
    else:
        remedy = f"Put quotes around a value that holds {separator!r}, and name every column."
    shown = separator.join(cells)[:80]
    return DataError(f"{path}, line {line}: {shown!r} has {len(cells)} cells, but the header has {width}. {remedy}")
