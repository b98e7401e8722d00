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
_MAX_BYTES_PER_CELL = 4
"""A cell in a file may come with a separator and two quotes."""
_SNIFFED_BYTES = 4096
"""How much of a file ``is_map`` reads."""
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
        """Parse a map. Its cells may be separated by spaces, commas or semicolons, as a spreadsheet saves them.

        Args:
            source: The map's text, its rows, or its file.

        Returns:
            The grid, in upper case and with ``.`` for all floor.

        Raises:
            DataError: If the map cannot be read, has an unknown symbol, or has rows of different lengths.
            LimitError: If it has over ``MAX_CELLS`` cells.
        """
        if isinstance(source, os.PathLike) or (isinstance(source, str) and _names_a_file(source)):
            path = existing(source, "map")
            if kind := kinds.kind_of(path, "map"):
                raise kinds.unsupported(source, kind, "map", f"a text file drawn with {LEGEND}")
            if path.stat().st_size > _MAX_BYTES_PER_CELL * MAX_CELLS:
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
            # Single symbols with a space, a comma or a semicolon between them, as a spreadsheet saves a row.
            if re.fullmatch(r".((\s|\s*[,;]\s*).)+", row) and not re.search(r"\s\s\s", row):
                row = re.sub(r"[\s,;]", "", row)
            if wrong := re.search(r"[^SGHF~#.sghf]", row):
                raise DataError(f"{name}, line {number}: {wrong[0]!r} is not a cell. Use only {LEGEND}.")
            if row and rows and len(row) != len(rows[0]):
                raise DataError(
                    f"{name}, line {number}: the row has {len(row)} cells, and the first has {len(rows[0])}. "
                    "Make them equal, with . for floor or # for a wall."
                )
            if row:
                rows.append(row.upper().replace("F", "."))
        if not rows:
            raise DataError(f"{name} is empty. Draw it with {LEGEND}.")
        if len(rows) * len(rows[0]) > MAX_CELLS:
            raise LimitError(f"{name} has over {MAX_CELLS:,} cells. Use a smaller one.")
        return cls(tuple(rows))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return len(self.rows), len(self.rows[0])

    def holds(self, symbols: str) -> np.ndarray:
        """``(S,)`` booleans: the cells with one of these symbols."""
        return np.isin(np.frombuffer("".join(self.rows).encode(), np.uint8), list(symbols.encode()))

    def transitions(self, slip: float) -> sparse.csr_array:
        """The transition probabilities of the four moves.

        Args:
            slip: The probability that a move goes in one of the three other directions, each equally likely.

        Returns:
            ``(S * 4, S)``, with one entry for each direction, so a next state may be repeated in a row.
        """
        slip = probability("slip", slip)
        height, width = self.shape
        states = np.arange(height * width, dtype=np.int32)
        row, column = np.divmod(states, width)
        shifts = (_SHIFTS[move] for move in self.moves)
        destinations = np.column_stack(
            [
                np.clip(row + down, 0, height - 1) * width + np.clip(column + right, 0, width - 1)
                for down, right in shifts
            ]
        )
        stays = self.holds("#")[destinations] | self.holds("#GH")[:, None]  # into a wall, or from an absorbing cell
        destinations = np.where(stays, states[:, None], destinations)
        direction_given_action = np.where(np.eye(4, dtype=bool), 1.0 - slip, slip / 3)
        probabilities = np.tile(direction_given_action.ravel(), len(states))
        indices = np.repeat(destinations, 4, axis=0).ravel()
        indptr = np.arange(0, len(probabilities) + 1, 4, dtype=np.int32)
        return sparse.csr_array((probabilities, indices, indptr), shape=(4 * len(states), len(states)))

    def draw(self, texts: Sequence[str], keep: str = "#GHC") -> str:
        """Lay out one text for each cell as aligned rows.

        Args:
            texts: S texts, in the order of the states.
            keep: A cell with one of these symbols shows the symbol instead.

        Returns:
            One line for each row of the map.
        """
        cells = [symbol if symbol in keep else text for symbol, text in zip("".join(self.rows), texts, strict=True)]
        cell_width = max(map(len, cells))
        width = self.shape[1]
        lines = (cells[start : start + width] for start in range(0, len(cells), width))
        return "\n".join(" ".join(cell.rjust(cell_width) for cell in line) for line in lines)


def is_map(path: PathLike) -> bool:
    """Whether the file at ``path`` is a map rather than a table.

    A map is mostly cell symbols, even if it is mistyped. A table has words, digits and separators.
    """
    if kinds.kind_of(path, "model") is not None:
        return False
    head = read_bytes(path, "model", _SNIFFED_BYTES).upper()
    cell_symbols = len(re.findall(rb"[SGHF~#.]", head))
    other_characters = len(re.findall(rb"[A-EI-RT-Z0-9]", head))
    looks_like_table = re.search(rb"[,;\t|]|STATE", head) is not None
    return cell_symbols > 2 * other_characters or (not looks_like_table and bool(head.strip()))


def _names_a_file(text: str) -> bool:
    return "\n" not in text and not re.fullmatch(r"[SGHF~#.sghf\s,;]*", text)
