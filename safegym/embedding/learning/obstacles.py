"""Places amid the logged states that the model would pass, and the system never does.

A model learns a wall only roughly, and a policy that keeps pushing finds the leak. Past it, nothing is known.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from safegym.embedding.learning.columns import Columns
from safegym.embedding.learning.dynamics import SmoothDynamics
from safegym.transitions import Transitions

MAX_COLUMNS = 8
"""With more continuous columns, there are too many pairs to search."""
DRAWS = 4
"""Simulated successors of each logged step, for up to ``MAX_ROWS`` steps."""
MAX_ROWS = 25_000
CELL_ROWS = 4
"""The states in a cell of the grid, if half of the log were spread evenly."""
LEAK = 2.0
SIGNIFICANT = 4.0
"""A hole counts if the model enters it ``LEAK`` times as often as the log does, and by this many standard errors."""
BANDS = 8
"""Walls are sought in each of this many quantile bands of the other column."""
FALSE_WALL_PROBABILITY = 1e-3
"""Where the model expects m crossings, the log has none with probability exp(-m). About n² positions are tried, so a
wall needs m ≥ log(n² / this).
"""


@dataclass(frozen=True, eq=False)
class Hole:
    """A region of two columns that the system never enters.

    Attributes:
        columns: The indices of the two columns.
        low: ``(2, 1)`` lower corner of a square grid over them.
        high: ``(2, 1)`` upper corner.
        cells: ``(size, size)`` booleans that mark the cells in the hole.
    """

    columns: list[int]
    low: np.ndarray
    high: np.ndarray
    cells: np.ndarray

    def is_met(self, states: np.ndarray, after: np.ndarray) -> np.ndarray:
        """``(n,)`` whether each of the ``(d, n)`` states lies in the hole. The successors play no part."""
        return self.cells.take(_cells(states[self.columns], self.low, self.high, len(self.cells)))


@dataclass(frozen=True)
class Wall:
    """A value of one column that no logged step crosses, over a range of another. It may be too thin to leave a hole.

    Attributes:
        across: The column that is blocked.
        position: The value at which it is blocked.
        along: The other column.
        low: The lower end of the wall in that column.
        high: The upper end.
    """

    across: int
    position: float
    along: int
    low: float
    high: float

    def is_met(self, states: np.ndarray, after: np.ndarray) -> np.ndarray:
        """``(n,)`` whether any of the ``(d, n, S)`` successors lies across the wall from its state in ``(d, n)``."""
        starts_below = states[self.across, :, None] < self.position
        ends_below = after[self.across] < self.position
        crosses = (starts_below != ends_below).any(axis=1)
        return crosses & (self.low < states[self.along]) & (states[self.along] < self.high)


def find_obstacles(dynamics: SmoothDynamics, log: Transitions, rng: np.random.Generator) -> list[Hole | Wall]:
    """Simulate logged steps again, and find where the model goes and the log does not.

    Args:
        dynamics: The model.
        log: The transitions that it was fitted to.
        rng: For the sample and the simulated steps.

    Returns:
        The holes and walls in each pair of continuous columns.
    """
    columns = dynamics.states
    found: list[Hole | Wall] = []
    continuous = [i for i in columns.numeric.tolist() if not columns.whole[i] and i not in columns.angles]
    if not 2 <= len(continuous) <= MAX_COLUMNS:
        return found
    rows = np.sort(rng.permutation(np.flatnonzero(~log.diverged))[:MAX_ROWS])
    before, after = (states[rows].T.astype(float, order="C") for states in (log.states, log.next_states))
    taken = np.empty((0, len(rows))) if log.actions is None else log.actions[rows].T
    drawn = dynamics.step(before, taken, rng.random((len(rows), DRAWS)), 0)[0].reshape(len(before), -1, DRAWS)
    by_column = {column: _ColumnSteps.of(column, before[column], after[column], drawn[column]) for column in continuous}
    for pair in map(list, combinations(continuous, 2)):
        found += _find_holes(pair, columns, before[pair], after[pair], drawn[pair])
        for across, along in pair, pair[::-1]:
            found += _find_walls(by_column[across], by_column[along])
    return found


def _find_holes(
    pair: list[int], columns: Columns, before: np.ndarray, after: np.ndarray, drawn: np.ndarray
) -> list[Hole]:
    """Half of the log shows the holes, and the other half tests them."""
    # The halves are alternate sixteenths of the log, so that most episodes stay in one.
    first_half = np.arange(after.shape[1]) * 16 // after.shape[1] % 2 == 0
    low = columns.low[pair, None]
    high = columns.high[pair, None]
    size = int(np.clip((first_half.sum() / CELL_ROWS) ** 0.5, 8, 128))

    def counts(*parts: np.ndarray) -> np.ndarray:
        return np.bincount(_cells(np.hstack(parts), low, high, size), minlength=size**2).reshape(size, size)

    holes = _enclosed(counts(before[:, first_half], after[:, first_half]) == 0)
    cells = _avoided(holes, counts(after[:, ~first_half]), counts(drawn[:, ~first_half].reshape(2, -1)) / DRAWS)
    if cells.any():
        cells &= counts(before, after) == 0
    return [Hole(pair, low, high, cells)] if cells.any() else []


def _cells(points: np.ndarray, low: np.ndarray, high: np.ndarray, size: int) -> np.ndarray:
    """``(n,)`` flat indices for ``(2, n)`` points."""
    row, column = np.nan_to_num((points - low) * (size / (high - low))).clip(0, size - 1).astype(np.intp)
    return row * size + column


def _enclosed(empty: np.ndarray) -> np.ndarray:
    """The empty cells that lie between visited ones, along either axis."""

    def between(visited: np.ndarray) -> np.ndarray:
        return np.logical_or.accumulate(visited) & np.logical_or.accumulate(visited[::-1])[::-1]

    return empty & (between(~empty) | between(~empty.T).T)


def _avoided(holes: np.ndarray, real: np.ndarray, modelled: np.ndarray) -> np.ndarray:
    """The connected holes that the model enters far more often than the log does."""
    if modelled[holes].sum() < SIGNIFICANT**2 / DRAWS:
        return np.zeros_like(holes)
    from scipy import ndimage

    # The opening removes holes that are only one cell wide.
    labels, _ = ndimage.label(ndimage.binary_opening(holes, np.ones((2, 2))))
    entered, expected = (np.bincount(labels.ravel(), counts.ravel()) for counts in (real, modelled))
    excess = (expected - entered) / np.sqrt(expected / DRAWS + entered + 1)
    return ((expected > LEAK * entered) & (excess > SIGNIFICANT))[labels] & (labels > 0)


class _ColumnSteps(NamedTuple):
    """The steps as one column shows them."""

    column: int
    starts: np.ndarray
    real: np.ndarray
    """``(2, n)`` lower and upper ends of the logged steps."""
    modelled: np.ndarray
    """``(2, n, DRAWS)`` those of the simulated steps."""
    bands: list[np.ndarray]
    """Masks that divide the steps evenly by their starts."""

    @classmethod
    def of(cls, column: int, starts: np.ndarray, ends: np.ndarray, drawn: np.ndarray) -> _ColumnSteps:
        band_ids = np.searchsorted(np.quantile(starts, np.arange(1, BANDS) / BANDS), starts)
        bands = [band_ids == position for position in np.unique(band_ids)]
        return cls(column, starts, _spans(starts, ends), _spans(starts[:, None], drawn), bands)


def _find_walls(across: _ColumnSteps, along: _ColumnSteps) -> list[Wall]:
    """Find gaps that no logged step of a band spans, and extend each along the wall to the nearest steps that do."""
    real = across.real
    modelled = across.modelled
    sides = along.starts
    found: list[Wall] = []
    for band in along.bands:
        for position in _gaps(real[:, band], modelled[:, band]):
            crossings = sides[(real[0] < position) & (position <= real[1])]
            middle = np.median(sides[band])
            low = crossings[crossings <= middle].max(initial=-np.inf)
            high = crossings[crossings > middle].min(initial=np.inf)
            beside = (low < sides) & (sides < high)
            near = real[:, beside]
            (lows, highs) = modelled[:, beside]
            left = near[near < position].max(initial=-np.inf)
            right = near[near >= position].min(initial=np.inf)
            known = any((wall.low, wall.high) == (low, high) and left <= wall.position <= right for wall in found)
            simulated_crossings = ((lows < right) & (highs > left)).sum()
            if simulated_crossings >= DRAWS * np.log(len(sides) ** 2 / FALSE_WALL_PROBABILITY) and not known:
                found.append(Wall(across.column, position, along.column, float(low), float(high)))
    return found


def _spans(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The lower ends of the steps, and then the upper."""
    return np.array([np.minimum(starts, ends), np.maximum(starts, ends)])


def _gaps(real: np.ndarray, modelled: np.ndarray) -> list[float]:
    """The middles of the few ranges between the real spans that the modelled ones meet most often."""
    lows, highs = np.sort(real)
    if not len(gaps := np.flatnonzero(highs[:-1] < lows[1:])):
        return []
    left = highs[gaps]
    right = lows[gaps + 1]
    lows, highs = np.sort(modelled.reshape(2, -1))
    met = lows.searchsorted(right) - highs.searchsorted(left, "right")
    return [float(left[k] + right[k]) / 2 for k in np.argsort(-met)[:BANDS] if met[k] >= 2 * DRAWS]
