"""The one reader of tables, and the writer of CSV files.

It reads a table as people save it: with commas, semicolons, tabs, bars or spaces, with decimal commas, with a
title above the header, and with empty rows. What is ambiguous gets an error that names the line, value and fix.
A gzipped CSV file and a Parquet file give the same kind of table.
"""

from __future__ import annotations

import csv
import io
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from safegym.errors import ArgumentError, DataError, LimitError
from safegym.spelling import key
from safegym.storage import kinds
from safegym.storage.files import PathLike, atomic_write, existing, read_bytes
from safegym.storage.tables import numerals
from safegym.storage.tables.cells import Cells, clean, escape_formula
from safegym.storage.tables.csv_rows import lines_from, split_rows
from safegym.storage.tables.decoding import check_utf8, gunzip
from safegym.storage.tables.header import MAX_TITLE_LINES, Header, HeaderLine, locate

MAX_BYTES = 2 * 2**30
"""The largest table that is read. The whole file is held in memory."""
PROBE_ROWS = 16
"""These rows are parsed before the rest, so that a column of words fails without being decoded in full."""
WRITE_BATCH_ROWS = 2**14
"""Rows are formatted in batches, which bounds the memory that writing takes."""
SAMPLED_CELLS = 2_000
"""So many cells at the top decide the decimal mark."""
TABLE_KINDS = "a CSV file, a gzipped one, or a Parquet file"


@dataclass(frozen=True, repr=False)
class Table(Header):
    """A header and n rows, none of them blank. Columns are given by index; ``find`` gives it."""

    cells: Cells
    decimal_mark: str | None
    """``"."`` or ``","``, if the file shows which."""
    unit: str = "line"
    """What ``lines`` counts. A Parquet file has only rows."""

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def lines(self) -> np.ndarray:
        """``(n,)``: the line of the file, from 1, on which each row starts."""
        return self.cells.lines

    def text(self, column: int, rows: np.ndarray | None = None) -> list[str]:
        """Read a column as text.

        Args:
            column: The index of the column.
            rows: ``(k,)`` row indices. By default, all rows.

        Returns:
            One string for each row, without the spaces around it.
        """
        raw = self.cells.raw(column, np.arange(len(self)) if rows is None else rows)
        cleaned = {cell: clean(cell) for cell in set(raw)}
        return [cleaned[cell] for cell in raw]

    def numbers(self, column: int, *, blank: float | None = None, finite: bool = True) -> np.ndarray:
        """Read a column as numbers. True and false are 1 and 0.

        Args:
            column: The index of the column.
            blank: The value of an empty cell, or of one such as NA. Without it, such a cell is an error.
            finite: Whether a cell that says NaN or infinity is an error.

        Returns:
            ``(n,)`` floats.

        Raises:
            DataError: For the first cell that cannot be read, with its line and its text.
        """
        values = self.cells.plain_numbers(column)
        unread = np.flatnonzero(~np.isfinite(values))
        known: dict[str, float] = {} if blank is None else {"": blank}
        mark = self.decimal_mark
        if mark is None and len(shown := numerals.marks_shown(self.text(column, unread[:SAMPLED_CELLS]))) == 1:
            mark = shown.pop()  # the file shows both marks or neither, but this column shows one
        for rows in np.split(unread, [PROBE_ROWS]):
            texts = self.text(column, rows)
            for row, text in zip(rows.tolist(), texts, strict=True):
                if text not in known:
                    known[text] = self._number(text, mark, row, column, blank, finite)
            values[rows] = [known[text] for text in texts]
        return values

    def _number(self, text: str, mark: str | None, row: int, column: int, blank: float | None, finite: bool) -> float:
        if blank is not None and text.lower() in numerals.MISSING:
            return blank
        if not text:
            raise self.error(row, column, "is empty. Fill it in, or remove the row.")
        try:
            value = numerals.number(text, mark)
        except numerals.AmbiguousNumberError:
            problem = "may have a decimal mark or a thousands mark. Write it with more or fewer than three decimals, "
            raise self.error(row, column, problem + "or with no thousands mark.") from None
        except ValueError:
            problem = "is not a number. Write a number alone, or remove the row if it holds units, totals or notes."
            raise self.error(row, column, problem) from None
        if finite and not np.isfinite(value):
            raise self.error(row, column, f"is {'NaN' if np.isnan(value) else 'not finite'}. Fix or remove the row.")
        return value

    def error(self, row: int, column: int, problem: str) -> DataError:
        """Build the error for one cell, which names its line, column and text.

        Args:
            row: The index of the row, from 0.
            column: The index of the column.
            problem: The rest of the sentence that begins with the cell's text, as in "is negative. Give ...".

        Returns:
            The error, for the caller to raise.
        """
        (text,) = self.text(column, np.array([row]))
        value = repr(text[:60]) if text else "the cell"
        return DataError(f"{self.place(row)}, column {self.header[column]!r}: {value} {problem}")

    def place(self, row: int) -> str:
        """Where a row is, as in "run.csv, line 7"."""
        return f"{self.path}, {self.unit} {self.lines[row]}"


def read_table(
    path: PathLike,
    what: str = "table",
    *,
    expected: Collection[str] = (),
    decimal: str | None = None,
    header_optional: bool = False,
    accepted: str = TABLE_KINDS,
) -> Table:
    """Read a CSV file, a gzipped one or a Parquet file.

    Args:
        path: The file. Its content shows its kind.
        what: Its name in errors, such as "log".
        expected: Names that the header may hold, which tell it from a title.
        decimal: ``"."`` or ``","``; by default the numbers show it.
        header_optional: Whether a file with no header is read, with columns named "0", "1", ...
        accepted: What the error for a file of another kind asks for.

    Returns:
        A table of at least one row.

    Raises:
        DataError: If the file is of another kind, malformed or ambiguous.
        LimitError: If it is too large, packed or unpacked.
    """
    if decimal not in (None, ".", ","):
        raise ArgumentError(f'decimal={decimal!r} is not a decimal mark. Give "." or ",".')
    data = _read(path, what, accepted)
    kind = kinds.kind_of(path, what, data)
    if kind == kinds.PARQUET:
        return _parquet_table(data, path, what)
    if kind == kinds.GZIP:
        data = gunzip(data, path, MAX_BYTES)
        if inner := kinds.kind_of(path, what, data):
            raise kinds.unsupported(path, f"{inner} packed with gzip", what, accepted)
    elif kind is not None:
        raise kinds.unsupported(path, kind, what, accepted)
    check_utf8(data, path, what)
    keys = {key(name) for name in expected}
    table = _csv_table(data, path, what, keys, decimal, header_optional)
    if len(table):
        return table
    if keys and not keys & set(map(key, table.header)):
        raise kinds.unsupported(path, "text with no table in it", what, accepted)
    raise DataError(f"The {what} {path} is empty: it has a header and no rows. Save it again with its rows.")


def _parquet_table(data: bytes, path: PathLike, what: str) -> Table:
    from safegym.storage.tables.parquet import read_parquet

    cells = read_parquet(data, path)
    if not len(cells.lines):
        raise DataError(f"The {what} {path} is empty: it has columns and no rows. Save it again with its rows.")
    return Table(str(path), tuple(map(clean, cells.frame.columns)), cells, ".", unit="row")


def _csv_table(
    data: bytes, path: PathLike, what: str, expected: set[str], decimal: str | None, header_optional: bool
) -> Table:
    from safegym.storage.tables.csv_cells import read_cells  # which imports Polars

    head = list(islice(lines_from(data, 0), MAX_TITLE_LINES))
    if not "".join(head).strip():
        raise DataError(f"The {what} {path} is empty. Save it again, with a header and its rows.")
    try:
        header = locate(head, expected, path, optional=header_optional)
        decimal_mark = decimal or _decimal_mark(data, header)
    except csv.Error as error:
        raise DataError(f"{path} is not a CSV file: {error}. Look for a quote that is never closed.") from error
    cells = read_cells(data, header, decimal_mark, str(path))
    return Table(str(path), tuple(header.names[: header.width]), cells, decimal_mark)


def _decimal_mark(data: bytes, header: HeaderLine) -> str | None:
    """The decimal mark that the first cells show; ``None`` leaves it to each column."""
    rows = split_rows(lines_from(data, header.lines_above_rows), header.separator)
    cells = chain.from_iterable(row for _, row in rows)
    shown = numerals.marks_shown(islice(cells, SAMPLED_CELLS))
    if len(shown) == 1:
        return shown.pop()
    if shown or header.separator == ";":  # spreadsheets separate by semicolons where the comma is the decimal mark
        return None
    return "."


def _read(path: PathLike, what: str, accepted: str) -> bytes:
    if (size := existing(path, what).stat().st_size) > MAX_BYTES:
        if (kind := kinds.kind_of(path, what)) not in (None, kinds.GZIP, kinds.PARQUET):
            raise kinds.unsupported(path, str(kind), what, accepted)
        raise LimitError(f"{path} has {size / 2**30:.1f} GiB, and the limit for a table is 2 GiB. Split it.")
    return read_bytes(path, what)


def write_table(path: PathLike, columns: Mapping[str, np.ndarray]) -> None:
    """Write a CSV file, atomically. Numbers read back exactly.

    Text that a spreadsheet would run as a formula gets an apostrophe in front, which ``read_table`` removes.

    Args:
        path: Where to write.
        columns: ``(n,)`` arrays of numbers or text, by name. ``None`` is written as an empty cell.

    Raises:
        DataError: If the file cannot be written.
    """
    count = len(next(iter(columns.values())))
    with atomic_write(path) as file:
        file.write(_csv_bytes([map(escape_formula, columns)]))
        for start in range(0, count, WRITE_BATCH_ROWS):
            batch = [_to_cells(values[start : start + WRITE_BATCH_ROWS]) for values in columns.values()]
            file.write(_csv_bytes(zip(*batch, strict=True)))


def _to_cells(values: np.ndarray) -> list[object]:
    if values.dtype == bool:
        return values.astype(np.uint8).tolist()
    if values.dtype.kind in "UO":
        return [escape_formula(item) if isinstance(item, str) else item for item in values.tolist()]
    return values.tolist()


def _csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)  # quoted, so that ; cannot start a new cell
    return text.getvalue().encode()
