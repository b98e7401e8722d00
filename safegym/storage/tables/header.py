"""The line of a table that names its columns."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from safegym.errors import DataError
from safegym.spelling import key
from safegym.storage.files import PathLike
from safegym.storage.tables import numerals
from safegym.storage.tables.cells import clean
from safegym.storage.tables.csv_rows import split_rows

MAX_TITLE_LINES = 100
"""The header must be within this many lines of the top of the file."""
SAMPLED_VALUES = 100
"""With no header, so many cells decide the separator: more than any title holds."""
SEPARATORS = ",;\t| "
_OTHER_VALUE = re.compile(r"(?i)(?:true|false)$|(?:array|tensor)?[\[(][\[(\s]*[-+]?\.?\d|\d+[-:/]\d+[-:/]\d")
"""How a flag, an array, and a date or a time begin."""


@dataclass(frozen=True)
class Header:
    """The column names of a table, and look-up by name.

    Attributes:
        path: The file, for error messages.
        header: The name of each column, in order.
    """

    path: str
    header: tuple[str, ...]

    @cached_property
    def _by_key(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.header):
            columns.setdefault(key(name), []).append(column)
        return columns

    def find(self, *names: str) -> int | None:
        """Look up a column, ignoring letter case, spaces and punctuation. An exact match wins.

        Args:
            *names: Alternative names, in order of preference.

        Returns:
            The index of the column, or ``None`` if no name matches.

        Raises:
            DataError: If two columns have the matching name.
        """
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
        """As ``find``, but a missing column is a ``DataError`` that lists the columns of the file."""
        column = self.find(*names)
        if column is None:
            raise DataError(f"{self.path} has no column {names[0]!r}. Add or rename one; {self.listing()}.")
        return column

    def listing(self) -> str:
        """The first column names, as a clause for an error message."""
        return "its columns are " + ", ".join(repr(name[:40]) for name in self.header[:30])


class HeaderLine(NamedTuple):
    """Where the rows of a CSV file begin, how they are separated, and what the columns are called."""

    lines_above_rows: int
    separator: str
    names: list[str]

    @property
    def width(self) -> int:
        """The number of columns, without the unnamed ones that trailing separators make."""
        return 1 + max(index for index, name in enumerate(self.names) if name)


def locate(head: list[str], expected: set[str], path: PathLike, *, optional: bool = False) -> HeaderLine:
    """Find the header: the line above the numbers that has the most expected names, and then the most names.

    Args:
        head: The first lines of the file.
        expected: The ``key`` of each name that the header may hold.
        path: The file, for errors.
        optional: Whether the file may have no header. Its columns are then named "0", "1", ...

    Returns:
        The position, separator and names of the header.

    Raises:
        DataError: If there is no header, and one is needed.
    """
    header, known_names = _best_header(head, expected)
    if optional and not known_names:
        positional = _positional_header(head, path)
        if positional is not None and (header is None or not _names_the_columns(header, positional)):
            return positional
    if header is None:
        raise DataError(
            f"{path} has no header above its numbers, within {MAX_TITLE_LINES} lines. Add a line of column names."
        )
    return header


def _best_header(head: list[str], expected: set[str]) -> tuple[HeaderLine | None, int]:
    """Try each line above the numbers with each separator. Return the best, and how many expected names it has."""
    best = None
    best_score = (0, 0)
    for index, line in enumerate(head):
        splits = _splits(line.lstrip("#"))
        if any(_is_data(names) for names in splits.values()):
            break
        for separator, names in splits.items():
            filled = [name for name in names if name]
            if separator == " ":  # any title splits at spaces, so a header must be as wide as the row below it
                below = _first_row(head[index + 1 :], separator)
                if below and len(filled) != sum(map(bool, below)):
                    continue
            known_names = len(expected & set(map(key, filled)))
            if not known_names and any(map(_is_value, filled)):
                continue
            score = (known_names, len(filled))
            if score > best_score:
                best = HeaderLine(index + 1, separator, names)
                best_score = score
    return best, best_score[0]


def _names_the_columns(header: HeaderLine, positional: HeaderLine) -> bool:
    """Whether a line of unknown names is a header and not a title: it is above the rows, and names at least half."""
    width = len(positional.names)
    names = sum(map(bool, header.names))
    return header.lines_above_rows <= positional.lines_above_rows and width / 2 <= names <= width


def _positional_header(head: list[str], path: PathLike) -> HeaderLine | None:
    """Columns named by position; ``None`` unless ``head`` has rows of values.

    The rows begin at the first line that has their width and any value, so that a faulty one is not taken for a title.
    """
    separator = _separator_of_values(head)
    if separator is None:
        return None
    rows = [(line, [clean(cell) for cell in cells]) for line, cells in split_rows(head, separator)]
    widths = Counter(len(cells) for _, cells in rows if _mostly_values(cells))
    width = max(reversed(widths), key=widths.__getitem__, default=0)
    rows = [(line, cells) for line, cells in rows if _may_be_row(cells, width)]
    if not rows:
        return None
    top, first = rows[0]  # the index of the first row's line, and its cells
    while not any(any(cells[width - 1 :]) for _, cells in rows):
        width -= 1  # every line ends with a separator
    filled = [cell for cell in first if cell]
    if len(filled) < 2 or filled != [str(position) for position in range(len(filled))]:
        return HeaderLine(top, separator, [str(position) for position in range(width)])
    # pandas writes 0,1,2 above unnamed columns. That is no row of a column in which every number has decimals.
    columns = zip(*(cells for _, cells in rows[1:]), strict=False)
    if not first[0] or any(all("." in cell for cell in column) for column in columns):
        return HeaderLine(top + 1, separator, first[:width])
    raise DataError(
        f"{path}, line {top + 1}: {head[top].strip()[:40]!r} may number the columns or be the first row. "
        "Put a line of column names in its place, or above it."
    )


def _separator_of_values(head: list[str]) -> str | None:
    """The separator that gives the most cells in rows of values. A title may have another."""
    votes: Counter[str] = Counter()
    quotes = 0
    for index, line in enumerate(head):
        if quotes % 2 == 0 and line.strip():  # not inside a quoted cell
            rows = {separator: _first_row(head[index:], separator) for separator in SEPARATORS}
            separator = max(rows, key=lambda separator: _separator_rank(rows[separator], separator))
            if _mostly_values(rows[separator]):
                votes[separator] += len(rows[separator])
        quotes += line.count('"')
        if votes.total() > SAMPLED_VALUES:
            break
    return max(votes, key=votes.__getitem__, default=None)


def _mostly_values(cells: list[str]) -> bool:
    """Whether over half of the cells that are not empty hold values, and not names."""
    filled = [cell for cell in cells if cell]
    return 2 * sum(map(_is_value, filled)) > len(filled)


def _may_be_row(cells: list[str], width: int) -> bool:
    if len(cells) == width:
        return any(map(_is_value, cells))
    return len(cells) > 1 and all(map(_is_value, cells))  # a short or long row, which the reader will refuse


def _separator_rank(cells: list[str], separator: str) -> tuple[bool, bool, bool, int]:
    """Higher for a likelier separator. In ``0,5;1,5`` the commas are decimal marks, though they give more cells."""
    splits = len(cells) > 1
    return splits, splits and separator != " ", splits and separator != ",", len(cells)


def _splits(line: str) -> dict[str, list[str]]:
    """The cells of a line under each separator. Spaces separate only where nothing else could."""
    return {
        separator: _first_row([line], separator)
        for separator in SEPARATORS
        if separator != " " or not any(other in line for other in SEPARATORS[:-1])
    }


def _first_row(lines: list[str], separator: str) -> list[str]:
    try:
        return [clean(cell) for cell in next(split_rows(lines, separator), (0, []))[1]]
    except csv.Error:  # with the wrong separator, a wide row is one cell that is too long
        return []


def _is_data(cells: list[str]) -> bool:
    """Whether a line is certainly a row of data: two numbers or more, and nothing else."""
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and all(map(numerals.is_number, filled))


def _is_value(cell: str) -> bool:
    """Whether a cell holds a number, a flag, an array or a date."""
    return numerals.is_number(cell) or _OTHER_VALUE.match(cell) is not None
