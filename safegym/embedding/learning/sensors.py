"""What a sensor does to one column: it rounds readings to a grid, or wraps an angle into one turn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MAX_GRID = 1000
"""With more readings than this across a column's range, the rounding is too fine to matter."""
REPEATS = 5
"""Logged values for each distinct one. With fewer, even spacing may be chance."""
OFF_GRID = 0.05
"""How far a reading may be from the grid, in steps: a file keeps only some digits."""
LONGEST_STEP = 0.35
"""Of a turn. Close to a half, the direction in which an angle moved cannot be told."""
SEAM_STEP = 2.5
"""A step across the seam is at most this many times as long as the steps beside it."""
SMALLEST_GAP = 0.1
"""An angle that leaves less than this share of the circle unvisited makes whole turns."""


@dataclass(frozen=True, eq=False)
class Grid:
    """Evenly spaced readings."""

    readings: np.ndarray
    """As the log writes them, to the last digit, since a spec may compare one with a limit."""
    step: float

    @classmethod
    def find(cls, values: np.ndarray) -> Grid | None:
        """The grid of ``(n,)`` values, or ``None`` if they lie on none."""
        if len(np.unique(values[: 2 * MAX_GRID])) > MAX_GRID:
            return None
        seen = np.unique(values)
        span = seen[-1] - seen[0]
        gaps = np.diff(seen)
        typical = np.quantile(gaps, 0.25)
        if len(values) < REPEATS * len(seen) or span > MAX_GRID * typical:
            return None
        places = np.append(0, np.round(gaps / typical).cumsum()).astype(np.intp)
        readings = np.linspace(seen[0], seen[-1], places[-1] + 1)
        step = float(span / places[-1])
        if np.abs(readings[places] - seen).max() > OFF_GRID * step:
            return None
        readings[places] = seen
        return cls(readings, step)

    def snap(self, values: np.ndarray) -> np.ndarray:
        """The closest readings to ``(n,)`` values. The grid goes on past its logged ends."""
        places = np.round((values - self.readings[0]) / self.step)
        logged = np.nan_to_num(places).clip(0, len(self.readings) - 1)
        return self.readings.take(logged.astype(np.intp)) + (places - logged) * self.step


@dataclass(frozen=True)
class Angle:
    """A column that wraps around into [``start``, ``start + period``)."""

    start: float
    period: float
    cut: float
    """The middle of the longest arc that the log never visits."""
    turns: bool
    """Whether it goes all the way round, so that no cut makes it continuous."""

    @classmethod
    def find(cls, before: np.ndarray, after: np.ndarray) -> Angle | None:
        """The angle of a column whose ``(n,)`` steps leave at one end of its range and go on from the other."""
        low = min(before.min(), after.min())
        span = max(before.max(), after.max()) - low
        sizes = np.abs(after - before)
        crosses = sizes > (1 - LONGEST_STEP) * span
        ordinary = sizes < LONGEST_STEP * span
        if crosses.sum() <= 5 * (~crosses & ~ordinary).sum():
            return None
        if np.ptp(after[crosses]) == 0 < np.ptp(before[crosses]):  # a reset or a refill
            return None
        seen = np.unique(np.append(before, after))
        gaps = np.diff(seen)
        # The seam is about as wide as the gaps between the values beside it. On a grid, that is exact.
        seam = np.median(np.append(gaps[:3], gaps[-3:]))
        across = span + seam - sizes[crosses]
        near = np.minimum(before - low, low + span - before) <= across.max()
        beside = sizes[ordinary & near]
        # A long step is likelier to cross, so the steps beside the seam are weighted by their length.
        if not beside.any() or np.median(across) * beside.sum() > SEAM_STEP * (beside @ beside):
            return None
        widest = gaps.argmax()
        cut = seen[widest] + gaps[widest] / 2
        return cls(float(low - seam / 2), float(span + seam), float(cut), bool(gaps[widest] < SMALLEST_GAP * span))

    def wrap(self, values: np.ndarray) -> np.ndarray:
        """``(n,)`` values as the log would write them."""
        return self.start + (values - self.start) % self.period

    def unwrap(self, values: np.ndarray) -> np.ndarray:
        """``(n,)`` distances from the cut, which are continuous across the seam."""
        return (values - self.cut) % self.period

    def sine_and_cosine(self, values: np.ndarray) -> np.ndarray:
        """``(2, n)`` inputs, of variance 1 over a turn."""
        radians = (values - self.start) * (2 * np.pi / self.period)
        return np.sqrt(2) * np.array([np.sin(radians), np.cos(radians)])
