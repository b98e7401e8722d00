"""Gridworlds, drawn as text."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from safegym.arguments import probability
from safegym.errors import DataError, LimitError
from safegym.storage import kinds
from safegym.storage.files import PathLike, existing, read_bytes

MAX_CELLS = 16_000_000
LEGEND = "S start, G goal, H hole, ~ hazard that can be left, # wall, and . or F floor"
_SHIFTS = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}


@dataclass(frozen=True)
class Grid:
    """Rows of cells: S start, G goal, H hole, ~ hazard that can be left, # wall, and . or F floor.

    The state of a cell is ``row * width + column``. A move into a wall or off the edge stays put.
    """

    rows: tuple[str, ...]
    moves: tuple[str, ...] = tuple(_SHIFTS)
    """The direction of each action; by default as in FrozenLake."""

    @classmethod
    def read(cls, source: str | Sequence[str] | PathLike) -> Grid:
        """From the map's text, its rows, or its file. Cells may stand apart, as a spreadsheet saves them."""
        if isinstance(source, os.PathLike) or (isinstance(source, str) and _names_a_file(source)):
            path = existing(source, "map")
            if kind := kinds.kind_of(path, "map"):
                raise kinds.unsupported(source, kind, "map", f"a text file drawn with {LEGEND}")
            if path.stat().st_size > 4 * MAX_CELLS:
                raise LimitError(f"{source} is too large for a map of {MAX_CELLS:,} cells. Use a smaller one.")
            try:
                return cls._parse(path.read_text("utf-8-sig"), str(source))
            except (OSError, UnicodeDecodeError) as error:
                raise DataError(f"Cannot read the map {source}: {error}. Save it as UTF-8 text.") from None
        try:
            return cls._parse(source if isinstance(source, str) else "\n".join(map("".join, source)), "The map")
        except TypeError:
            raise DataError(f"The map is {source!r:.60}. Give its text, a list of its rows, or a path.") from None

    @classmethod
    def _parse(cls, text: str, name: str) -> Grid:
        rows: list[str] = []
        for number, line in enumerate(text.splitlines(), 1):
            row = re.sub(r"[\"']", "", line).strip().strip(",;").strip()
            if re.fullmatch(r".((\s|\s*[,;]\s*).)+", row) and not re.search(r"\s\s\s", row):
                row = re.sub(r"[\s,;]", "", row)
            if wrong := re.search(r"[^SGHF~#.sghf]", row):
                raise DataError(f"{name}, line {number}: {wrong[0]!r} is not a cell. Use only {LEGEND}.")
            if row and rows and len(row) != len(rows[0]):
                raise DataError(
                    f"{name}, line {number}: the row has {len(row)} cells, and the first has {len(rows[0])}. "
                    "Make them equal, with . for floor or # for a wall."
                )
            rows += [row.upper().replace("F", ".")] if row else []
        if not rows:
            raise DataError(f"{name} is empty. Draw it with {LEGEND}.")
        if len(rows) * len(rows[0]) > MAX_CELLS:
            raise LimitError(f"{name} has over {MAX_CELLS:,} cells. Use a smaller one.")
        return cls(tuple(rows))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0])

    def holds(self, symbols: str) -> np.ndarray:
        """``(S,)`` booleans: the cells with one of these symbols."""
        return np.isin(np.frombuffer("".join(self.rows).encode(), np.uint8), list(symbols.encode()))

    def transitions(self, slip: float) -> sparse.csr_array:
        """``(S * 4, S)``. With probability ``slip``, a move goes in one of the three other directions."""
        slip = probability("slip", slip)
        height, width = self.shape
        states = np.arange(height * width, dtype=np.int32)
        row, column = np.divmod(states, width)
        shifts = (_SHIFTS[move] for move in self.moves)
        ahead = np.column_stack(
            [
                np.clip(row + down, 0, height - 1) * width + np.clip(column + right, 0, width - 1)
                for down, right in shifts
            ]
        )
        ahead = np.where(self.holds("#")[ahead] | self.holds("#GH")[:, None], states[:, None], ahead)
        chances = np.tile(np.where(np.eye(4, dtype=bool), 1.0 - slip, slip / 3).ravel(), len(states))
        pointers = np.arange(0, len(chances) + 1, 4, dtype=np.int32)
        return sparse.csr_array(
            (chances, np.repeat(ahead, 4, axis=0).ravel(), pointers), shape=(4 * len(states), len(states))
        )

    def draw(self, texts: Sequence[str], keep: str = "#GHC") -> str:
        """One text for each cell, in rows. Cells with a symbol in ``keep`` show that."""
        cells = [symbol if symbol in keep else text for symbol, text in zip("".join(self.rows), texts, strict=True)]
        size, width = max(map(len, cells)), self.shape[1]
        lines = (cells[start : start + width] for start in range(0, len(cells), width))
        return "\n".join(" ".join(cell.rjust(size) for cell in line) for line in lines)


def is_map(path: PathLike) -> bool:
    """Whether a file is drawn in cells. A table has words, and a mistyped map still has almost none."""
    if kinds.kind_of(path, "model") is not None:
        return False
    head = read_bytes(path, "model", 4096).upper()
    cells, others = len(re.findall(rb"[SGHF~#.]", head)), len(re.findall(rb"[A-EI-RT-Z0-9]", head))
    return cells > 2 * others or (not re.search(rb"[,;\t|]|STATE", head) and bool(head.strip()))


def _names_a_file(text: str) -> bool:
    return "\n" not in text and not re.fullmatch(r"[SGHF~#.sghf\s,;]*", text)
