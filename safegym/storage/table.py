"""The one reader and writer of CSV files.

It reads a table as people save it: with commas, semicolons, tabs, bars or spaces, with decimal commas, with a
title above the header, and with empty rows. What is ambiguous gets an error that names the line, value and fix.
"""

from __future__ import annotations

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import numpy as np

from safegym.errors import ArgumentError, DataError, LimitError
from safegym.storage import numerals
from safegym.storage.cells import ListedCells, ScannedCells, listed, split
from safegym.storage.files import PathLike, atomic_write, existing

MAX_BYTES = 2 * 2**30
MAX_TITLE_LINES = 100
SCAN_FROM_BYTES = 4 * 2**20
"""Below this size, the ``csv`` module is done before Numba has loaded."""
SEPARATORS = ",;\t| "
SAMPLED_CELLS = 5_000
"""So many cells at the top decide the decimal mark."""
_FORMULA = re.compile(r"'*[=+\-@]")


def key(name: str) -> str:
    """A column's name without letter case, spaces and punctuation: ``Next state`` is ``next_state``."""
    return re.sub(r"[\s_\-.\[\]()]", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True, repr=False)
class Table:
    """A header and n rows, none of them blank. Columns are given by index; ``find`` gives it."""

    path: str
    header: tuple[str, ...]
    cells: ListedCells | ScannedCells
    mark: str | None
    """The decimal mark, if the file shows it."""

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def lines(self) -> np.ndarray:
        """``(n,)``: the line of the file, from 1, on which each row starts."""
        return self.cells.lines

    @cached_property
    def _by_key(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.header):
            columns.setdefault(key(name), []).append(column)
        return columns

    def find(self, *names: str) -> int | None:
        """The column with the first of these names that the header holds, compared by ``key``."""
        for name in names:
            found = self._by_key.get(key(name), [])
            found = [column for column in found if self.header[column] == name] or found
            if len(found) > 1:
                raise DataError(
                    f"{self.path}: columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. Rename one."
                )
            if found:
                return found[0]
        return None

    def require(self, *names: str) -> int:
        """As ``find``, with an error if there is none."""
        column = self.find(*names)
        if column is None:
            raise DataError(f"{self.path} has no column {names[0]!r}. Add or rename one; {self.listing()}.")
        return column

    def listing(self) -> str:
        return "its columns are " + ", ".join(repr(name[:40]) for name in self.header[:30])

    def text(self, column: int, rows: np.ndarray | None = None) -> list[str]:
        """The cells of a column, without the spaces around them."""
        raw = self.cells.raw(column, np.arange(len(self)) if rows is None else rows)
        cleaned = {cell: _clean(cell) for cell in set(raw)}
        return [cleaned[cell] for cell in raw]

    def numbers(self, column: int, *, blank: float | None = None, finite: bool = True) -> np.ndarray:
        """``(n,)`` floats; true and false are 1 and 0.

        An empty cell is an error unless ``blank`` gives its value. So are nan and inf, unless ``finite`` is off.
        """
        values = self.cells.plain(column)
        unread = np.flatnonzero(~np.isfinite(values))
        known: dict[str, float] = {} if blank is None else {"": blank}
        for rows in np.split(unread, [16]):  # a column of words fails before all of it is decoded
            texts = self.text(column, rows)
            for row, text in zip(rows.tolist(), texts, strict=True):
                if text not in known:
                    known[text] = self._number(text, row, column, finite)
            values[rows] = [known[text] for text in texts]
        return values

    def _number(self, text: str, row: int, column: int, finite: bool) -> float:
        if not text:
            raise self.error(row, column, "is empty. Fill it in, or remove the row.")
        try:
            value = numerals.number(text, self.mark)
        except numerals.Ambiguous:
            problem = "may have a decimal mark or a thousands mark. Write it with more or fewer than three decimals, "
            raise self.error(row, column, problem + "or with no thousands mark.") from None
        except ValueError:
            problem = "is not a number. Write a number alone, or remove the row if it holds units, totals or notes."
            raise self.error(row, column, problem) from None
        if finite and not np.isfinite(value):
            raise self.error(row, column, f"is {'NaN' if np.isnan(value) else 'not finite'}. Fix or remove the row.")
        return value

    def error(self, row: int, column: int, problem: str) -> DataError:
        """An error about one cell, where ``problem`` goes on from its value: "is negative. Give ..."."""
        (text,) = self.text(column, np.array([row]))
        value = repr(text[:60]) if text else "the cell"
        return DataError(f"{self.path}, line {self.lines[row]}, column {self.header[column]!r}: {value} {problem}")


def read_table(
    path: PathLike, what: str = "table", *, expected: Collection[str] = (), decimal: str | None = None
) -> Table:
    """Read a CSV file that has a header and at least one row.

    ``what`` names the file in errors. ``expected`` lists names that the header may hold, which tell it from a title.
    ``decimal`` is ``"."`` or ``","``; by default the numbers show it.
    """
    if decimal not in (None, ".", ","):
        raise ArgumentError(f'decimal={decimal!r} is not a decimal mark. Give "." or ",".')
    data = _read(path, what)

    def lines(start: int = 0) -> Iterator[str]:
        return islice(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline=""), start, None)

    head = list(islice(lines(), MAX_TITLE_LINES))
    if not "".join(head).strip():
        raise DataError(f"The {what} {path} is empty. Save it again, with a header and its rows.")
    try:
        top, separator, header = _header(head, {key(name) for name in expected}, path)
        sample = chain.from_iterable(cells for _, cells in split(lines(top), separator))
        shown = {decimal} if decimal else numerals.marks_shown(islice(sample, SAMPLED_CELLS))
    except csv.Error as error:
        raise DataError(f"{path} is not a CSV file: {error}. Look for a quote that is never closed.") from error
    mark = shown.pop() if len(shown) == 1 else None if shown or separator == ";" else "."

    cells: ListedCells | ScannedCells | None = None
    if len(data) >= SCAN_FROM_BYTES:
        from safegym.storage.scanner import scan

        start = len("".join(head[:top]).encode()) + len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
        if scanned := scan(data, start, separator, mark, len(header)):
            cells = ScannedCells(scanned[2] + top + 1, data, scanned[1], scanned[0])
    if cells is None:
        while not header[-1]:
            header.pop()
        cells = listed(lines(top), top + 1, separator, mark, len(header), str(path))
    if not len(cells.lines):
        raise DataError(f"The {what} {path} is empty: it has a header and no rows. Save it again with its rows.")
    return Table(str(path), tuple(header), cells, mark)


def _read(path: PathLike, what: str) -> bytes:
    found = existing(path, what)
    try:
        if (size := found.stat().st_size) > MAX_BYTES:
            raise LimitError(f"{path} has {size / 2**30:.1f} GiB, and the limit for a CSV file is 2 GiB. Split it.")
        data = found.read_bytes()
        if not data.isascii():
            data.decode()
    except OSError as error:
        raise DataError(f"Cannot read the {what} {path}: {error.strerror}. Give a CSV file.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f'{path}, line {line}: this is not UTF-8 text. Save the {what} as "CSV UTF-8".') from None
    return data


def _header(head: list[str], expected: set[str], path: PathLike) -> tuple[int, str, list[str]]:
    """How many lines come before the rows, the separator, and the names.

    The header is the line above the numbers that has the most expected names, and then the most names.
    """
    candidates = []
    for separator in SEPARATORS:
        for index, line in enumerate(head):
            names = [_clean(cell) for _, cells in split([line.lstrip("#")], separator) for cell in cells]
            filled = [name for name in names if name]
            if len(filled) > 1 and all(map(numerals.is_number, filled)):
                break
            if separator == " " and any(other in line for other in SEPARATORS[:-1]):
                continue
            below = next(split(head[index + 1 :], separator), (0, names))[1]
            if filled and (separator != " " or len(filled) == sum(map(bool, below))):
                words = sum(not numerals.is_number(name) for name in filled)
                score = len(expected & set(map(key, filled))), words == len(filled), len(filled), -index
                candidates.append((score, index + 1, separator, names))
    score, top, separator, names = max(candidates, key=lambda found: found[0])
    if not score[0] and (not score[1] or (score[2] == 1 and not re.search(r"[^\W\d_eE]", names[0]))):
        raise DataError(
            f"{path} has no header in its first {MAX_TITLE_LINES} lines. Add a line that names the columns."
        )
    return top, separator, names


def _clean(cell: str) -> str:
    text = unicodedata.normalize("NFC", cell.strip().strip("\0\ufeff\u200b").strip())
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_table(path: PathLike, columns: Mapping[str, np.ndarray]) -> None:
    """Write ``(n,)`` arrays of numbers or text; ``None`` is an empty cell. Numbers read back exactly.

    Text that a spreadsheet would run as a formula gets an apostrophe in front, which ``read_table`` removes.
    """

    def inert(text: str) -> str:
        return f"'{text.strip()}" if _FORMULA.match(text.strip()) else text

    def cells(values: np.ndarray) -> list[object]:
        items = (values.astype(np.uint8) if values.dtype == bool else values).tolist()
        return (
            [inert(item) if isinstance(item, str) else item for item in items] if values.dtype.kind in "UO" else items
        )

    count = len(next(iter(columns.values())))
    with atomic_write(path) as file:
        for start in range(0, max(count, 1), 2**14):
            text = io.StringIO()
            writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # quoted, so that ; cannot start a new cell
            writer.writerows([] if start else [map(inert, columns)])
            writer.writerows(zip(*(cells(values[start : start + 2**14]) for values in columns.values()), strict=True))
            file.write(text.getvalue().encode())
