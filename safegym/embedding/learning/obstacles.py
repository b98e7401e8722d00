"""Places amid the logged states that the model would pass, and the system never does.

A model learns a wall only roughly, and a policy that keeps pushing finds the leak. Past it, nothing is known.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from safegym.embedding.learning.columns import Columns
from safegym.embedding.learning.dynamics import Smooth
from safegym.transitions import Transitions

MAX_COLUMNS = 8
DRAWS, MAX_ROWS = 4, 25_000
CELL_ROWS = 4
"""States to a cell, were half of the log spread evenly."""
LEAK, SIGNIFICANT = 2.0, 4.0
"""The model enters the hole around a block more often than the log does: by this factor, and standard errors."""
BANDS = 8
CHANCE = 1e-3
"""Where the model expects m steps, the log has none with probability exp(-m). About n² places are tried for a wall."""


@dataclass(frozen=True, eq=False)
class Block:
    """Cells of a grid over two columns."""

    columns: list[int]
    low: np.ndarray
    high: np.ndarray
    cells: np.ndarray

    def stops(self, states: np.ndarray, after: np.ndarray) -> np.ndarray:
        """``(n,)`` booleans for ``(d, n)`` states and ``(d, n, S)`` successors."""
        return self.cells.take(_cells(states[self.columns], self.low, self.high, len(self.cells)))


@dataclass(frozen=True)
class Wall:
    """A value of one column, over a range of another. It may be too thin to leave a hole."""

    across: int
    place: float
    along: int
    low: float
    high: float

    def stops(self, states: np.ndarray, after: np.ndarray) -> np.ndarray:
        crosses = ((states[self.across, :, None] < self.place) != (after[self.across] < self.place)).any(axis=1)
        return crosses & (self.low < states[self.along]) & (states[self.along] < self.high)


def find_obstacles(dynamics: Smooth, log: Transitions, rng: np.random.Generator) -> list[Block | Wall]:
    """Each pair of continuous columns is searched by itself."""
    columns, found = dynamics.states, list[Block | Wall]()
    continuous = [i for i in columns.numeric.tolist() if not columns.whole[i] and i not in columns.angles]
    if not 2 <= len(continuous) <= MAX_COLUMNS:
        return found
    rows = np.sort(rng.permutation(np.flatnonzero(~log.diverged))[:MAX_ROWS])
    before, after = (states[rows].T.astype(float, order="C") for states in (log.states, log.next_states))
    taken = np.empty((0, len(rows))) if log.actions is None else log.actions[rows].T
    drawn = dynamics.step(before, taken, rng.random((len(rows), DRAWS)), 0)[0].reshape(len(before), -1, DRAWS)
    lines = {column: _Line.of(column, before[column], after[column], drawn[column]) for column in continuous}
    for pair in map(list, combinations(continuous, 2)):
        found += _blocks(pair, columns, before[pair], after[pair], drawn[pair])
        for across, along in pair, pair[::-1]:
            found += _walls(lines[across], lines[along])
    return found


def _blocks(pair: list[int], columns: Columns, before: np.ndarray, after: np.ndarray, drawn: np.ndarray) -> list[Block]:
    """Half of the log shows the holes, and the other half tests them."""
    shows = np.arange(after.shape[1]) * 16 // after.shape[1] % 2 == 0
    low, high = columns.low[pair, None], columns.high[pair, None]
    size = int(np.clip((shows.sum() / CELL_ROWS) ** 0.5, 8, 128))

    def counts(*parts: np.ndarray) -> np.ndarray:
        return np.bincount(_cells(np.hstack(parts), low, high, size), minlength=size**2).reshape(size, size)

    holes = _enclosed(counts(before[:, shows], after[:, shows]) == 0)
    cells = _shunned(holes, counts(after[:, ~shows]), counts(drawn[:, ~shows].reshape(2, -1)) / DRAWS)
    if cells.any():
        cells &= counts(before, after) == 0
    return [Block(pair, low, high, cells)] * bool(cells.any())


def _cells(points: np.ndarray, low: np.ndarray, high: np.ndarray, size: int) -> np.ndarray:
    """``(n,)`` flat indices for ``(2, n)`` points."""
    row, column = np.nan_to_num((points - low) * (size / (high - low))).clip(0, size - 1).astype(np.intp)
    return row * size + column


def _enclosed(empty: np.ndarray) -> np.ndarray:
    """The empty cells that lie between visited ones, along either axis."""

    def between(visited: np.ndarray) -> np.ndarray:
        return np.logical_or.accumulate(visited) & np.logical_or.accumulate(visited[::-1])[::-1]

    return empty & (between(~empty) | between(~empty.T).T)


def _shunned(holes: np.ndarray, real: np.ndarray, modelled: np.ndarray) -> np.ndarray:
    """The connected holes that the model enters far more often than the log does."""
    if modelled[holes].sum() < SIGNIFICANT**2 / DRAWS:
        return np.zeros_like(holes)
    from scipy import ndimage

    labels, _ = ndimage.label(ndimage.binary_opening(holes, np.ones((2, 2))))
    entered, expected = (np.bincount(labels.ravel(), counts.ravel()) for counts in (real, modelled))
    excess = (expected - entered) / np.sqrt(expected / DRAWS + entered + 1)
    return ((expected > LEAK * entered) & (excess > SIGNIFICANT))[labels] & (labels > 0)


class _Line(NamedTuple):
    """The steps as one column shows them."""

    column: int
    starts: np.ndarray
    real: np.ndarray
    modelled: np.ndarray
    """The spans of the logged steps, and of their draws."""
    bands: list[np.ndarray]
    """Masks that divide the steps evenly by their starts."""

    @classmethod
    def of(cls, column: int, starts: np.ndarray, ends: np.ndarray, drawn: np.ndarray) -> _Line:
        places = np.searchsorted(np.quantile(starts, np.arange(1, BANDS) / BANDS), starts)
        bands = [places == place for place in np.unique(places)]
        return cls(column, starts, _spans(starts, ends), _spans(starts[:, None], drawn), bands)


def _walls(across: _Line, along: _Line) -> list[Wall]:
    """A gap that no step in some band spans is followed out to the nearest steps that do."""
    real, modelled, sides, found = across.real, across.modelled, along.starts, list[Wall]()
    for band in along.bands:
        for place in _gaps(real[:, band], modelled[:, band]):
            doors, middle = sides[(real[0] < place) & (place <= real[1])], np.median(sides[band])
            low, high = doors[doors <= middle].max(initial=-np.inf), doors[doors > middle].min(initial=np.inf)
            beside = (low < sides) & (sides < high)
            near, (lows, highs) = real[:, beside], modelled[:, beside]
            left, right = near[near < place].max(initial=-np.inf), near[near >= place].min(initial=np.inf)
            known = any((wall.low, wall.high) == (low, high) and left <= wall.place <= right for wall in found)
            if ((lows < right) & (highs > left)).sum() >= DRAWS * np.log(len(sides) ** 2 / CHANCE) and not known:
                found.append(Wall(across.column, place, along.column, float(low), float(high)))
    return found


def _spans(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The lower ends of the steps, and then the upper."""
    return np.array([np.minimum(starts, ends), np.maximum(starts, ends)])


def _gaps(real: np.ndarray, modelled: np.ndarray) -> list[float]:
    """The middles of the few ranges between the real spans that the modelled ones meet most often."""
    lows, highs = np.sort(real)
    if not len(gaps := np.flatnonzero(highs[:-1] < lows[1:])):
        return []
    left, right = highs[gaps], lows[gaps + 1]
    lows, highs = np.sort(modelled.reshape(2, -1))
    met = lows.searchsorted(right) - highs.searchsorted(left, "right")
    return [float(left[k] + right[k]) / 2 for k in np.argsort(-met)[:BANDS] if met[k] >= 2 * DRAWS]
