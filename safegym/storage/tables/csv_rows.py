"""The one CSV parser: text is split a row at a time, with line numbers, by the ``csv`` module."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from safegym.errors import DataError

_END_OF_FILE = "\ud800"
"""Appended as a last line; no decoded text holds it. If it comes back inside a cell, a quote was never closed."""
_COMMENT_STARTS = ("#", "```")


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
) -> Iterator[tuple[int, list[str]]]:
    """Split the lines below a header into rows of equal width, skipping blank rows and comments.

    Args:
        lines: The lines.
        first_line: The number of the first of them in the file, from 1.
        separator: The character between cells.
        width: The number of named columns. Empty cells beyond it are dropped.
        path: The file, for error messages.

    Yields:
        The number of the line on which a row starts, and its ``width`` cells.

    Raises:
        DataError: If a row has too few or too many cells, or a quote is never closed.
    """
    line = first_line - 1
    try:
        for index, cells in split_rows(chain(lines, [_END_OF_FILE]), separator):
            line = first_line + index
            if _END_OF_FILE in cells[-1]:
                if cells == [_END_OF_FILE]:
                    break
                raise DataError(f'{path}, line {line}: a quote (") is never closed. Close or remove it.')
            if len(cells) != width:
                if cells[0].lstrip().startswith(_COMMENT_STARTS):
                    continue
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise _wrong_width(path, line, cells, width, separator)
                del cells[width:]
            yield line, cells
    except csv.Error as error:
        raise DataError(f"{path}, after line {line}: {error}. Look for a quote that is never closed.") from error


def _wrong_width(path: str, line: int, cells: list[str], width: int, separator: str) -> DataError:
    if len(cells) < width:
        remedy = "Keep the separators of empty cells. Remove the line if it is a note, or if the file was cut short."
    else:
        remedy = f"Put quotes around a value that holds {separator!r}, and name every column."
    shown = separator.join(cells)[:80]
    return DataError(f"{path}, line {line}: {shown!r} has {len(cells)} cells, but the header has {width}. {remedy}")
