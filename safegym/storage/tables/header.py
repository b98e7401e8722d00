"""The line of a table that names its columns."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from safegym.errors import DataError
from safegym.spelling import key
from safegym.storage.files import PathLike
from safegym.storage.tables import numerals
from safegym.storage.tables.cells import clean, split

MAX_TITLE_LINES = 100
SEPARATORS = ",;\t| "
_OTHER_VALUE = re.compile(r"(?i)(?:true|false)$|(?:array|tensor)?[\[(][\[(\s]*[-+]?\.?\d|\d+[-:/]\d+[-:/]\d")
"""How a flag, an array, and a date or a time begin."""


@dataclass(frozen=True)
class Header:
    path: str
    header: tuple[str, ...]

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


class HeaderLine(NamedTuple):
    top: int
    """How many lines come before the rows."""
    separator: str
    names: list[str]


def locate(head: list[str], expected: set[str], path: PathLike, *, optional: bool = False) -> HeaderLine:
    """Find the header: the line above the numbers that has the most expected names, and then the most names.

    Args:
        head: The first lines of the file.
        expected: The ``key`` of each name that the header may hold.
        path: The file, for errors.
        optional: Whether the file may have no header. Its columns are then named "0", "1", ...

    Raises:
        DataError: If there is no header, and one is needed.
    """
    candidates = []
    for index, line in enumerate(head):
        splits = _splits(line.lstrip("#"))
        if any(_is_data(names) for names in splits.values()):
            break
        for separator, names in splits.items():
            filled = [name for name in names if name]
            below = _first_row(head[index + 1 :], separator) if separator == " " else []
            if filled and (not below or len(filled) == sum(map(bool, below))):
                known = len(expected & set(map(key, filled)))
                if known or not any(map(_is_value, filled)):
                    candidates.append(((known, len(filled)), HeaderLine(index + 1, separator, names)))
    (known, _), header = max(candidates, key=lambda found: found[0], default=((0, 0), None))
    if optional and not known and (numbered := _numbered(head, path)) is not None:
        is_title = header is None or header.top > numbered.top or len(header.names) != len(numbered.names)
        if is_title:
            return numbered
    if header is None:
        raise DataError(
            f"{path} has no header above its numbers, within {MAX_TITLE_LINES} lines. Add a line of column names."
        )
    return header


def _numbered(head: list[str], path: PathLike) -> HeaderLine | None:
    """Columns named by position, from the first line that is mostly values; ``None`` if there is no such line."""
    for index, line in enumerate(head):
        if line.startswith("#"):
            continue
        rows = {separator: _first_row(head[index:], separator) for separator in _splits(line)}
        separator = max(rows, key=lambda separator: _separator_rank(rows[separator], separator))
        cells = rows[separator]
        filled = [cell for cell in cells if cell]
        if not line.strip() or 2 * sum(map(_is_value, filled)) <= len(filled):
            continue
        while not cells[-1] and not any(row[len(cells) - 1 :] > [""] for _, row in split(head[index:], separator)):
            cells.pop()  # every line ends with a separator
        if len(filled) > 1 and filled == [str(position) for position in range(len(filled))]:
            # pandas writes 0,1,2 above unnamed columns. A first row of values would have decimals, as later ones do.
            if "." in "".join(head[index + 1 :]) or not cells[0]:
                return HeaderLine(index + 1, separator, cells)
            raise DataError(
                f"{path}, line {index + 1}: {line.strip()[:40]!r} may number the columns or be the first row. "
                "Put a line of column names in its place, or above it."
            )
        return HeaderLine(index, separator, [str(position) for position in range(len(cells))])
    return None


def _separator_rank(cells: list[str], separator: str) -> tuple[bool, bool, int]:
    """Higher for a likelier separator. In ``0,5;1,5`` the commas are decimal marks, though they give more cells."""
    splits = len(cells) > 1
    return splits, splits and separator != ",", len(cells)


def _splits(line: str) -> dict[str, list[str]]:
    """The cells of a line under each separator. Spaces separate only where nothing else could."""
    return {
        separator: _first_row([line], separator)
        for separator in SEPARATORS
        if separator != " " or not any(other in line for other in SEPARATORS[:-1])
    }


def _first_row(lines: list[str], separator: str) -> list[str]:
    try:
        return [clean(cell) for cell in next(split(lines, separator), (0, []))[1]]
    except csv.Error:  # with the wrong separator, a wide row is one cell that is too long
        return []


def _is_data(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and all(map(numerals.is_number, filled))


def _is_value(cell: str) -> bool:
    return numerals.is_number(cell) or _OTHER_VALUE.match(cell) is not None
