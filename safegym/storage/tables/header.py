"""The line of a table that names its columns."""

from __future__ import annotations

import csv
from dataclasses import dataclass
from functools import cached_property

from safegym.errors import DataError
from safegym.spelling import key
from safegym.storage.files import PathLike
from safegym.storage.tables import numerals
from safegym.storage.tables.cells import clean, split

MAX_TITLE_LINES = 100
SEPARATORS = ",;\t| "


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


def locate(head: list[str], expected: set[str], path: PathLike) -> tuple[int, str, list[str]]:
    """How many lines come before the rows, the separator, and the names.

    The header is the line above the numbers that has the most expected names, and then the most names.
    """
    candidates = []
    for index, line in enumerate(head):
        splits = {
            separator: _first_row([line.lstrip("#")], separator)
            for separator in SEPARATORS
            if separator != " " or not any(other in line for other in SEPARATORS[:-1])
        }
        if any(_is_data(names) for names in splits.values()):
            break
        for separator, names in splits.items():
            filled = [name for name in names if name]
            below = _first_row(head[index + 1 :], separator) if separator == " " else []
            if filled and (not below or len(filled) == sum(map(bool, below))):
                known = len(expected & set(map(key, filled)))
                if known or not any(map(numerals.is_number, filled)):
                    candidates.append(((known, len(filled)), index + 1, separator, names))
    if not candidates:
        raise DataError(
            f"{path} has no header above its numbers, within {MAX_TITLE_LINES} lines. Add a line of column names."
        )
    return max(candidates, key=lambda found: found[0])[1:]


def _first_row(lines: list[str], separator: str) -> list[str]:
    try:
        return [clean(cell) for cell in next(split(lines, separator), (0, []))[1]]
    except csv.Error:  # with the wrong separator, a wide row is one cell that is too long
        return []


def _is_data(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and all(map(numerals.is_number, filled))
