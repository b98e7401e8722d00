"""The rows below a table's header, split into cells."""

from __future__ import annotations

import csv
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from safegym.errors import DataError

_FORMULA = re.compile(r"'*[=+\-@]")


@dataclass(frozen=True)
class Cells(ABC):
    lines: np.ndarray
    """``(n,)``: the line of the file, from 1, on which each row starts."""

    @abstractmethod
    def raw(self, column: int, rows: np.ndarray) -> list[str]:
        """The text of the cells in these rows."""

    @abstractmethod
    def plain(self, column: int) -> np.ndarray:
        """``(n,)`` numbers, with NaN wherever the text needs a closer look."""

    def arrays(self, column: int) -> np.ndarray | None:
        """``(n, *shape)`` numbers, if the file stores the column as arrays of one shape. Text never does."""
        return None

    def is_float32(self, column: int) -> bool:
        """Whether the file stores the column in single precision. Text never does."""
        return False


@dataclass(frozen=True)
class ListedCells(Cells):
    """Any table, as the ``csv`` module splits it."""

    columns: list[tuple[str, ...]]
    mark: str | None

    def raw(self, column: int, rows: np.ndarray) -> list[str]:
        return [self.columns[column][row] for row in rows.tolist()]

    def plain(self, column: int) -> np.ndarray:
        cells = self.columns[column]
        if self.mark == "." and "_" not in "".join(cells):  # float() would read 1_0 as 10
            with suppress(ValueError):
                return np.array([float(cell or "nan") for cell in cells])
        return np.full(len(cells), np.nan)


def inert(text: str) -> str:
    """The text, with an apostrophe in front if a spreadsheet would run it as a formula."""
    return f"'{text.strip()}" if _FORMULA.match(text.strip()) else text


def clean(cell: str) -> str:
    """What a cell says: no spaces around it, accents in one form, and no apostrophe from ``inert``."""
    text = unicodedata.normalize("NFC", cell.replace("\xa0", " ").strip().strip("\0\ufeff\u200b").strip())
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def split(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the index of its first line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 0
    for cells in reader:
        if "".join(cells).strip():
            yield line, cells
        line = reader.line_num


def listed(lines: Iterable[str], first: int, separator: str, mark: str | None, width: int, path: str) -> ListedCells:
    """The rows of ``lines``, which start at line ``first`` of the file and must have ``width`` cells."""
    numbers: list[int] = []
    rows = []
    closed = chain(lines, [_END])
    try:
        for line, cells in split(closed, separator):
            if cells[-1].endswith(_END):
                if cells == [_END]:
                    break
                raise DataError(f'{path}, line {first + line}: a quote (") is never closed. Close or remove it.')
            if len(cells) != width:
                if cells[0].lstrip().startswith(("#", "```")):
                    continue
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise DataError(_ragged(path, first + line, cells, width, separator))
            numbers.append(first + line)
            rows.append(cells[:width])
    except csv.Error as error:
        after = numbers[-1] if numbers else first - 1
        raise DataError(f"{path}, after line {after}: {error}. Look for a quote that is never closed.") from error
    return ListedCells(np.array(numbers, int), list(zip(*rows, strict=True)), mark)


_END = "\ud800"
"""No decoded text holds it. An open quote swallows it, along with the rows that would be lost."""


def _ragged(path: str, line: int, cells: list[str], width: int, separator: str) -> str:
    remedy = f"Put quotes around a value that holds {separator!r}, and name every column."
    if len(cells) < width:
        remedy = "Keep the separators of empty cells. Remove the line if it is a note, or if the file was cut short."
    shown = separator.join(cells)[:80]
    return f"{path}, line {line}: {shown!r} has {len(cells)} cells, but the header has {width}. {remedy}"
