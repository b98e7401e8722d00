"""What a sensor does to one column: it rounds readings to a grid, or wraps an angle into one turn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MAX_GRID = 1000
"""With more readings than this across a column's range, the rounding is too fine to matter."""
REPEATS = 5
"""The logged values needed for each distinct one. With fewer, even spacing may be a coincidence."""
OFF_GRID = 0.05
"""How far a reading may be from the grid, in steps: a file keeps only some digits."""
LONGEST_STEP = 0.35
"""The longest ordinary step of an angle, as a share of a turn. Close to a half, its direction cannot be told."""
SEAM_STEP = 2.5
"""The *seam* is where an angle wraps. A step across it is at most this many times as long as those beside it."""
SMALLEST_GAP = 0.1
"""An angle that leaves less than this share of the circle unvisited makes whole turns."""
CROSSING_RATIO = 5
"""An angle has over this many steps across the seam for each step of ambiguous length."""


@dataclass(frozen=True, eq=False)
class Quantiser:
    """A sensor that rounds to evenly spaced readings, ``step`` apart."""

    readings: np.ndarray
    """The readings as the log writes them, to the last digit, since a spec may compare one with a limit."""
    step: float

    @classmethod
    def find(cls, values: np.ndarray) -> Quantiser | None:
        """The grid of ``(n,)`` values, or ``None`` if they lie on none."""
        if len(np.unique(values[: 2 * MAX_GRID])) > MAX_GRID:
            return None
        seen = np.unique(values)
        span = seen[-1] - seen[0]
        gaps = np.diff(seen)
        typical = np.quantile(gaps, 0.25)  # a low quantile, since the log skips some readings
        if len(values) < REPEATS * len(seen) or span > MAX_GRID * typical:
            return None
        ticks = np.append(0, np.round(gaps / typical).cumsum()).astype(np.intp)
        readings = np.linspace(seen[0], seen[-1], ticks[-1] + 1)
        step = float(span / ticks[-1])
        if np.abs(readings[ticks] - seen).max() > OFF_GRID * step:
            return None
        readings[ticks] = seen
        return cls(readings, step)

    def snap(self, values: np.ndarray) -> np.ndarray:
        """The closest readings to ``(n,)`` values. The grid goes on past its logged ends."""
        ticks = np.round((values - self.readings[0]) / self.step)
        logged = np.nan_to_num(ticks).clip(0, len(self.readings) - 1)
        return self.readings.take(logged.astype(np.intp)) + (ticks - logged) * self.step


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
        if crosses.sum() <= CROSSING_RATIO * (~crosses & ~ordinary).sum():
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
