"""The order in time of a CSV log's rows, and whether any are missing."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from safegym.storage.tables.table import Table
from safegym.transitions.episodes import grouped
from safegym.transitions.files.options import Options

STAMPS = "timestamp", "datetime", "date"
"""Where no column has the role of the time, one of these orders the rows, and is kept as info too."""
MAX_STEP = 1.5
"""A step longer than this many times the median one stands for missing rows."""
STEADY = 0.8
"""A clock shows missing rows only if this share of its steps is near the median."""


@dataclass(frozen=True)
class Timing:
    table: Table
    column: int
    time: np.ndarray
    is_clock: bool
    """Unlike a count of steps, a clock may be coarser than the steps, or run unevenly."""

    @classmethod
    def of(cls, table: Table, roles: dict[str, list[int]], options: Options, episode: np.ndarray) -> Timing | None:
        column = roles["time"][0] if "time" in roles else table.find(*STAMPS) if options.time is None else None
        if column is None or column in roles["states"]:
            return None
        if not re.search(r"\d[:/-]\w|\d\.\d+\.\d|[a-zA-Z]{3}", table.text(column, np.array([0]))[0]):
            return cls(table, column, table.numbers(column), "time" not in roles)
        from safegym.storage.tables.times import readings

        found = [cls(table, column, time, True) for time in readings(table.text(column))]
        if not found:
            problem = "begins a column that is not all dates of one spelling. Write them as 2024-01-31 13:45:00"
            raise table.error(0, column, f'{problem}, or give time="" to take the rows as they stand.')
        for other in found[1:]:
            if (differs := other.order(episode) != (rows := found[0].order(episode))).any():
                problem = "may have the day or the month first, which order the rows differently. Write 2024-01-31."
                raise table.error(rows[differs.argmax()], column, problem)
        return found[0]

    def order(self, episode: np.ndarray) -> np.ndarray:
        """The rows, with those of each episode together and in order of time."""
        rows = grouped(episode)
        within = np.diff(episode[rows]) == 0
        steps = np.diff(self.time[rows])[within]
        if not (steps < 0).any():
            return rows
        ties = rows if (steps > 0).any() else -rows  # a file with the newest row first has its ties reversed too
        return rows[np.lexsort((ties, self.time[rows], np.append(0, np.cumsum(~within))))]

    def check(self, before: np.ndarray, after: np.ndarray) -> None:
        """Raise unless each row of ``after`` is one step later than its row of ``before``."""
        steps = self.time[after] - self.time[before]
        usual, as_filed = np.quantile(steps, 0.5, method="lower"), (after > before).all() or (after < before).all()
        if (twice := steps == 0).any() and not (self.is_clock and as_filed):
            problem = "occurs twice in one episode. Remove the row, or name all the columns that tell episodes apart, "
            raise self.table.error(after[twice.argmax()], self.column, problem + 'as episode="env,ep".')
        steady = usual > 0 and np.mean(np.abs(steps - usual) <= usual / 4) >= STEADY
        if (gap := steps > MAX_STEP * usual).any() and (steady or not self.is_clock):
            problem = (
                f"is {steps[gap.argmax()]:g} after the row before it, where most steps take {usual:g}. Restore the "
                'missing rows or start a new episode there; if none is missing, give time="".'
            )
            raise self.table.error(after[gap.argmax()], self.column, problem)
