"""The order in time of a CSV log's rows, and whether any are missing."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from safegym.spelling import key
from safegym.storage.tables.table import Table
from safegym.transitions.episodes import grouped
from safegym.transitions.files.csv import gaps
from safegym.transitions.files.options import Options

STAMPS = "timestamp", "datetime", "date"
"""Where no column has the role of the time, one of these orders the rows, and is kept as info too."""
COUNTERS = "step", "timestep"
"""These count steps, so they have no jitter. Any other column of time is a clock."""


@dataclass(frozen=True)
class Timing:
    table: Table
    column: int
    time: np.ndarray
    may_repeat: bool
    """Dates and timestamps may be coarser than the steps."""

    @classmethod
    def of(cls, table: Table, roles: dict[str, list[int]], options: Options, episode: np.ndarray) -> Timing | None:
        column = roles["time"][0] if "time" in roles else table.find(*STAMPS) if options.time is None else None
        if column is None or column in roles["states"]:
            return None
        if not re.search(r"\d[:/-]\w|\d\.\d+\.\d|[a-zA-Z]{3}", table.text(column, np.array([0]))[0]):
            return cls(table, column, table.numbers(column), "time" not in roles)
        from safegym.storage.tables.times import interpretations

        found = [cls(table, column, time, True) for time in interpretations(table.text(column))]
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

    @property
    def is_counter(self) -> bool:
        return key(self.table.header[self.column]) in COUNTERS and not self.may_repeat

    def check_repeats(self, before: np.ndarray, after: np.ndarray) -> None:
        """Raise if a row of ``after`` has the time of its row of ``before``, unless the file's order settles theirs."""
        twice = self.time[after] == self.time[before]
        as_filed = (after > before).all() or (after < before).all()
        if twice.any() and not (self.may_repeat and as_filed):
            problem = "occurs twice in one episode. Remove the row, or name all the columns that tell episodes apart, "
            raise self.table.error(after[twice.argmax()], self.column, problem + 'as episode="env,ep".')

    def find_gaps(self, before: np.ndarray, after: np.ndarray, options: Options) -> np.ndarray:
        """``(n,)`` booleans: where rows are missing between a row of ``before`` and its row of ``after``."""
        max_gap = options.positive("max_gap", "Give the longest time that one step may take, or inf.")
        intervals = self.time[after] - self.time[before]
        if self.is_counter and max_gap is None:
            max_gap = gaps.LEAST_GAP * np.quantile(intervals, 0.5, method="lower")
        return gaps.find(intervals, after[:-1] == before[1:], max_gap)

    def describe_gaps(self, before: np.ndarray, after: np.ndarray, missing: np.ndarray, options: Options) -> str:
        """The note on the gaps that ``missing`` marks.

        Raises:
            DataError: If the column counts steps. A logger skips no count, so the file has lost rows since.
        """
        intervals = self.time[after] - self.time[before]
        usual = np.quantile(intervals, 0.5, method="lower")
        first = missing.argmax()
        if self.is_counter and options.max_gap is None:
            problem = (
                f"is {intervals[first]:g} after the row before it, where most steps take {usual:g}. Restore the "
                f'missing rows, or give max_gap={usual:g} to split the episode there; if none is missing, give time="".'
            )
            raise self.table.error(after[first], self.column, problem)
        place = f"{self.table.unit} {self.table.lines[after[first]]}"  # with no path, as certificates are published
        return gaps.note(int(missing.sum()), place, intervals[first], usual)
