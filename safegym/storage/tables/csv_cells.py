"""The cells of a CSV file of any size, as a Polars frame of text. Importing this module imports Polars.

Cells stay text until a column is asked for, so that an error can quote the cell at fault. Polars reports no line
numbers and pads short rows silently, so it splits a file only if each line is one complete row. The rows of any other
file, such as one with comments or multi-line cells, come from ``csv_rows``. So do those of any file in a forked
process, where Polars deadlocks if the parent has used it.
"""

from __future__ import annotations

import codecs
import multiprocessing
from dataclasses import dataclass

import numpy as np
import polars as pl

from safegym.storage.tables import csv_rows
from safegym.storage.tables.cells import Cells
from safegym.storage.tables.header import HeaderLine

_TO_DECIMAL_POINT = {",": {".": "x", ",": "."}, None: {".": "x"}}
"""Replacements by decimal mark. A point that may be a thousands mark becomes "x", which fails the fast conversion."""


@dataclass(frozen=True)
class CsvCells(Cells):
    """Cells of text. ``decimal_mark`` is ``None`` if the file does not show it."""

    frame: pl.DataFrame
    decimal_mark: str | None

    def raw(self, column: int, rows: np.ndarray) -> list[str]:
        return self.frame.to_series(column).gather(rows).fill_null("").to_list()

    def plain_numbers(self, column: int) -> np.ndarray:
        cells = self.frame.to_series(column)
        if self.decimal_mark != ".":
            cells = cells.str.replace_many(_TO_DECIMAL_POINT[self.decimal_mark])
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count() > cells.null_count():  # some cells are padded, or are not numbers
            words = cells.str.strip_chars().str.to_lowercase()
            values = words.replace({"true": "1", "false": "0"}).cast(pl.Float64, strict=False)
        return values.to_numpy(writable=True)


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
    regular = None if _is_forked() else _split_regular_lines(data, header)
    if regular is not None:
        lines, frame = regular
        if all(_is_blank(cells).all() for cells in frame.get_columns()[width:]):
            return CsvCells(lines, frame.drop(frame.columns[width:]), decimal_mark)

    text = csv_rows.lines_from(data, header.lines_above_rows)
    lines, rows = csv_rows.checked_rows(text, header.lines_above_rows + 1, header.separator, width, path)
    return csv_rows.RowCells(lines, list(zip(*rows, strict=True)), decimal_mark)


def _is_forked() -> bool:
    """Whether this is a forked worker, such as one of an ``AsyncVectorEnv`` whose environments read a table."""
    is_worker = multiprocessing.parent_process() is not None
    return is_worker and multiprocessing.get_start_method(allow_none=True) == "fork"


def _split_regular_lines(data: bytes, header: HeaderLine) -> tuple[np.ndarray, pl.DataFrame] | None:
    """The ``(n,)`` line numbers and the cells; ``None`` unless each line is blank or is one complete row."""
    separator = header.separator
    width = len(header.names)
    start = _offset_of_line(data, header.lines_above_rows)
    if start == len(data):  # Polars 1.30 skips no line unless another follows
        return None
    if b"\r" in data and data.count(b"\r") != data.count(b"\r\n"):  # Polars does not end a line at a lone CR
        return None
    try:
        # Polars skips the header itself, since slicing it off would copy the whole file.
        frame = pl.read_csv(
            data, has_header=False, skip_lines=header.lines_above_rows, separator=separator, schema=_text_schema(width)
        )
    except pl.exceptions.PolarsError:
        return None

    quoted_separators = 0
    if data.find(b'"', start) >= 0:
        texts = pl.concat(frame.get_columns())
        if texts.str.contains_any(['"', "\n"]).any():
            return None
        quoted_separators = int(texts.str.count_matches(separator, literal=True).sum())

    begin_blank = np.flatnonzero(_is_blank(frame.to_series(0)))
    blank_rows = begin_blank[np.all([_is_blank(cells) for cells in frame[begin_blank]], axis=0)]
    kept = np.delete(np.arange(len(frame)), blank_rows)
    if len(blank_rows):
        frame = frame[kept]

    empty_cells = frame.null_count().row(0)
    if separator == " " and any(empty_cells):  # columns aligned by runs of spaces
        return None
    if empty_cells[-1]:  # an empty last cell may be the padding of a short row, so count the separators
        separators = data.count(separator.encode(), start) - quoted_separators
        if separators != len(kept) * (width - 1):
            return None
    return header.lines_above_rows + 1 + kept, frame


def _offset_of_line(data: bytes, index: int) -> int:
    """The byte at which a line begins, counting lines from 0."""
    lines = csv_rows.lines_from(data, 0)
    skipped = "".join(next(lines) for _ in range(index))
    bom = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    return bom + len(skipped.encode())


def _text_schema(width: int) -> dict[str, type[pl.String]]:
    return dict.fromkeys(map(str, range(width)), pl.String)


def _is_blank(cells: pl.Series) -> np.ndarray:
    return (cells.fill_null("").str.strip_chars() == "").to_numpy()
