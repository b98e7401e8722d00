"""The interface to a table's cells, whatever the file format, and the cleaning of one cell's text."""

from __future__ import annotations

import re
import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

_FORMULA = re.compile(r"'*[=+\-@]")
"""How a spreadsheet formula begins, after any apostrophes that escape it."""
_INVISIBLE = "\0\ufeff\u200b"
"""NUL, the byte order mark and the zero-width space."""


@dataclass(frozen=True)
class Cells(ABC):
    """The n rows below a table's header."""

    lines: np.ndarray
    """``(n,)``: the line of the file, from 1, on which each row starts."""

    @abstractmethod
    def raw(self, column: int, rows: np.ndarray) -> list[str]:
        """The text of a column's cells in the rows with these indices, before ``clean``."""

    @abstractmethod
    def plain_numbers(self, column: int) -> np.ndarray:
        """``(n,)`` floats, by a fast conversion. A cell that it cannot read is NaN, and is left to ``numerals``."""

    def arrays(self, column: int) -> np.ndarray | None:
        """``(n, *shape)`` numbers, if the file stores the column as arrays of one shape. CSV never does."""
        return None

    def is_float32(self, column: int) -> bool:
        """Whether the file stores the column in single precision. CSV never does."""
        return False


def escape_formula(text: str) -> str:
    """The text, with an apostrophe in front if a spreadsheet would run it as a formula."""
    return f"'{text.strip()}" if _FORMULA.match(text.strip()) else text


def clean(cell: str) -> str:
    """Strip spaces and invisible characters, normalise accents, and undo ``escape_formula``."""
    text = cell.replace("\xa0", " ").strip().strip(_INVISIBLE).strip()
    text = unicodedata.normalize("NFC", text)
    is_escaped = text.startswith("'") and _FORMULA.match(text)
    return text[1:] if is_escaped else text
