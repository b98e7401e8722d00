"""The order in time of a CSV log's rows, and whether any are missing."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from safegym.spelling import key
from safegym.storage.tables.table import Table
from safegym.transitions.episodes import order_by_episode
from safegym.transitions.files.csv import gaps
from safegym.transitions.files.options import LoadOptions

TIMESTAMP_NAMES = "timestamp", "datetime", "date"
"""Where no column has the role of the time, one of these orders the rows, and is kept as info too."""
COUNTER_NAMES = "step", "timestep"
"""These count steps, so they have no jitter. Any other column of time is a clock."""
_DATE_OR_CLOCK = re.compile(r"\d[:/-]\w|\d\.\d+\.\d|[a-zA-Z]{3}")
"""Found in 13:45, 2024-01-31, 31.01.2024 and 31 Jan 2024, but in no plain number."""


@dataclass(frozen=True)
class TimeColumn:
    """The column that orders a table's rows: a step counter, a clock, or dates."""

    table: Table
    column: int
    time: np.ndarray
    """``(n,)`` numbers; seconds, if the column holds dates or clock times."""
    may_repeat: bool
    """Dates and timestamps may be coarser than the steps."""

    @classmethod
    def of(
        cls, table: Table, roles: dict[str, list[int]], options: LoadOptions, episode: np.ndarray
    ) -> TimeColumn | None:
        """Find and read the time column, if the table has one. ``episode`` numbers its ``(n,)`` rows.

        Raises:
            DataError: If the times cannot be read, or the order of rows depends on whether the day or month is first.
        """
        column = None
        if "time" in roles:
            column = roles["time"][0]
        elif options.time is None:
            column = table.find(*TIMESTAMP_NAMES)
        if column is None or column in roles["states"]:
            return None
        first_cell = table.text(column, np.array([0]))[0]
        if not _DATE_OR_CLOCK.search(first_cell):
            return cls(table, column, table.numbers(column), may_repeat="time" not in roles)

        from safegym.storage.tables.times import interpretations  # which imports Polars

        candidates = [cls(table, column, time, may_repeat=True) for time in interpretations(table.text(column))]
        if not candidates:
            problem = "begins a column that is not all dates of one spelling. Write them as 2024-01-31 13:45:00"
            raise table.error(0, column, f'{problem}, or give time="" to take the rows as they stand.')
        best, *others = candidates
        for other in others:
            rows = best.order(episode)
            differs = other.order(episode) != rows
            if differs.any():
                problem = "may have the day or the month first, which order the rows differently. Write 2024-01-31."
                raise table.error(rows[differs.argmax()], column, problem)
        return best

    def order(self, episode: np.ndarray) -> np.ndarray:
        """The rows, with those of each episode together and in order of time."""
        rows = order_by_episode(episode)
        within = np.diff(episode[rows]) == 0
        steps = np.diff(self.time[rows])[within]
        if not (steps < 0).any():
            return rows
        ties = rows if (steps > 0).any() else -rows  # a file with the newest row first has its ties reversed too
        episode_rank = np.append(0, np.cumsum(~within))
        return rows[np.lexsort((ties, self.time[rows], episode_rank))]  # the last key sorts first

    @property
    def is_counter(self) -> bool:
        """Whether the column counts steps, so that it has no jitter."""
        return key(self.table.header[self.column]) in COUNTER_NAMES and not self.may_repeat

    def check_repeats(self, before: np.ndarray, after: np.ndarray) -> None:
        """Raise if a row of ``after`` has the time of its row of ``before``, unless the file's order settles theirs."""
        repeated = self.time[after] == self.time[before]
        in_file_order = (after > before).all() or (after < before).all()
        if repeated.any() and not (self.may_repeat and in_file_order):
            problem = "occurs twice in one episode. Remove the row, or name all the columns that tell episodes apart, "
            raise self.table.error(after[repeated.argmax()], self.column, problem + 'as episode="env,ep".')

    def find_gaps(self, before: np.ndarray, after: np.ndarray, options: LoadOptions) -> np.ndarray:
        """``(n,)`` booleans: where rows are missing between a row of ``before`` and its row of ``after``."""
        max_gap = options.positive("max_gap", "Give the longest time that one step may take, or inf.")
        intervals = self.time[after] - self.time[before]
        if self.is_counter and max_gap is None:
            max_gap = gaps.LEAST_GAP * np.quantile(intervals, 0.5, method="lower")
        return gaps.find(intervals, after[:-1] == before[1:], max_gap)

    def describe_gaps(self, before: np.ndarray, after: np.ndarray, missing: np.ndarray, options: LoadOptions) -> str:
        """The note on the gaps that ``missing`` marks.

        Raises:
            DataError: If the column counts steps. A logger skips no count, so the file has lost rows since.
        """
        intervals = self.time[after] - self.time[before]
        median = np.quantile(intervals, 0.5, method="lower")
        first = missing.argmax()
        if self.is_counter and options.max_gap is None:
            problem = (
                f"is {intervals[first]:g} after the row before it, where most steps take {median:g}. Restore the "
                f"missing rows, or give max_gap={median:g} to split the episode there; if none is missing, "
                'give time="".'
            )
            raise self.table.error(after[first], self.column, problem)
        place = f"{self.table.unit} {self.table.lines[after[first]]}"  # with no path, as certificates are published
        return gaps.note(int(missing.sum()), place, intervals[first], median)
