"""From columns in the user's units to inputs of unit scale. Within this subpackage, arrays are column-first."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from safegym.embedding.learning.sensors import Angle, Grid
from safegym.errors import DataError

MAX_LEVELS = 32
MARGIN = 0.25
"""The support reaches this share of a column's logged range past either end."""
LARGEST = 1e150
"""The square of a larger value would overflow."""


@dataclass(frozen=True, eq=False)
class Columns:
    """What the log shows of each column of the states, or of the actions.

    A column is a category if it takes few values. It then becomes one indicator for each value but its first.
    """

    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    """Booleans: the columns that hold only whole numbers."""
    numeric: np.ndarray
    """Indices of the columns that vary and are not categories."""
    centre: np.ndarray
    scale: np.ndarray
    categories: np.ndarray
    """Indices of the categories."""
    levels: tuple[np.ndarray, ...]
    """The sorted values of each category."""
    circles: np.ndarray
    """``(c, 2)`` pairs of columns that hold the cosine and the sine of an angle."""
    grids: dict[int, Grid] = field(default_factory=dict)
    """The numeric columns that are quantised, by index."""
    angles: dict[int, Angle] = field(default_factory=dict)
    """The numeric columns that wrap around, by index."""

    @classmethod
    def of(cls, values: np.ndarray, max_levels: np.ndarray | int = MAX_LEVELS) -> Columns:
        """Describe ``(d, n)`` values. Whole numbers are a category if they take at most ``max_levels`` values."""
        low = values.min(axis=1).astype(float)
        high = values.max(axis=1).astype(float)
        if (size := np.maximum(-low, high).max(initial=0)) > LARGEST:
            raise DataError(f"The log holds a value of size {size:.3g}. Rescale its column to below {LARGEST:g}.")
        sample_rows = values[:, :: 1 + values.shape[1] // 4096]
        sample = np.sort(sample_rows, axis=1)
        distinct = 1 + (sample[:, 1:] != sample[:, :-1]).sum(axis=1)
        whole = (sample == np.round(sample)).all(axis=1)
        whole[whole] = (values[whole] % 1 == 0).all(axis=1)
        most = np.minimum(np.where(whole, max_levels, 2), values.shape[1] // 4)
        found = {i: np.unique(values[i]).astype(float) for i in np.flatnonzero((distinct <= most) & (low < high))}
        levels = {i: each for i, each in found.items() if len(each) <= most[i]}
        numeric = np.setdiff1d(np.flatnonzero(low < high), list(levels))
        spread = np.maximum(sample[numeric].std(axis=1, dtype=float), (high - low)[numeric] / 100)
        centre = sample[numeric].mean(axis=1, dtype=float)
        categories = np.array(list(levels), int)
        circles = numeric[_circles(sample_rows[numeric])]
        return cls(low, high, whole, numeric, centre, spread, categories, tuple(levels.values()), circles)

    def with_sensors(self, before: np.ndarray, after: np.ndarray) -> Columns:
        """These columns, with the grids and the angles that the ``(d, n)`` states and next states show."""
        grids: dict[int, Grid] = {}
        angles: dict[int, Angle] = {}
        centre = self.centre.copy()
        scale = self.scale.copy()
        for row, column in enumerate(self.numeric.tolist()):
            if column in self.circles:
                continue
            values = np.append(before[column], after[column]).astype(float)
            if grid := Grid.find(values):
                grids[column] = grid
            if angle := Angle.find(*values.reshape(2, -1)):
                angles[column] = angle
                centre[row] = angle.unwrap(values).mean()
                scale[row] = angle.unwrap(values).std()
        return replace(self, centre=centre, scale=scale, grids=grids, angles=angles)

    @property
    def width(self) -> int:
        """How many inputs it gives."""
        cosines = sum(angle.turns for angle in self.angles.values())
        return len(self.numeric) + cosines + sum(len(levels) - 1 for levels in self.levels)

    @property
    def quanta(self) -> np.ndarray:
        """``(d,)`` steps of the quantised columns, and 0 for the others."""
        return np.array([self.grids[column].step if column in self.grids else 0.0 for column in range(len(self.low))])

    def encode(self, values: np.ndarray) -> np.ndarray:
        """``(d, n)`` values to ``(width, n)`` inputs in single precision."""
        inputs = np.empty((self.width, values.shape[1]), np.float32)
        row = len(self.numeric)
        varying = values if row == len(values) else values[self.numeric]
        np.divide(varying - self.centre[:, None], self.scale[:, None], out=inputs[:row], casting="same_kind")
        for column, angle in self.angles.items():
            own = int(self.numeric.searchsorted(column))
            if angle.turns:
                inputs[[own, row]] = angle.sine_and_cosine(values[column])
                row += 1
            else:
                inputs[own] = (angle.unwrap(values[column]) - self.centre[own]) / self.scale[own]
        for column, levels in zip(self.categories, self.levels, strict=True):
            inputs[row : row + len(levels) - 1] = 2 * (nearest(levels, values[column]) == np.c_[1 : len(levels)])
            row += len(levels) - 1
        return inputs

    def changes(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """``(d, n)`` differences in double precision. An angle goes the short way round."""
        changes = np.subtract(after, before, dtype=float)
        for column, angle in self.angles.items():
            changes[column] -= angle.period * np.round(changes[column] / angle.period)
        return changes

    def reach(self) -> tuple[np.ndarray, np.ndarray]:
        """``(d,)`` ends of the box outside which nothing is supported."""
        rounding = 1e-6 * np.maximum(np.abs(self.low), np.abs(self.high))
        margin = np.where(self.low < self.high, MARGIN * (self.high - self.low), rounding)
        return self.low - margin, self.high + margin

    def covers(self, values: np.ndarray) -> np.ndarray:
        """``(n,)`` booleans: whether each column is within reach, and each category has a value that was logged."""
        low, high = self.reach()
        covered = np.logical_and.reduce((low[:, None] <= values) & (values <= high[:, None]), axis=0)
        for column, levels in zip(self.categories, self.levels, strict=True):
            closest = levels[nearest(levels, values[column])]
            covered &= np.abs(values[column] - closest) <= 1e-6 * (levels[-1] - levels[0])
        return covered

    def snap(self, values: np.ndarray) -> None:
        """Move ``(d, n)`` values, in place, to the closest that the columns can take."""
        for pair in self.circles:  # small errors would otherwise carry a state off its circle, step by step
            values[pair] /= np.maximum(np.hypot(*values[pair]), 1e-9)
        for column, angle in self.angles.items():
            values[column] = angle.wrap(values[column])
        for column, grid in self.grids.items():
            values[column] = grid.snap(values[column])
        if self.whole.any():
            values[self.whole] = np.round(values[self.whole])
        for column, levels in zip(self.categories, self.levels, strict=True):
            values[column] = np.where(np.isnan(values[column]), np.nan, levels[nearest(levels, values[column])])


def with_ones(inputs: np.ndarray) -> np.ndarray:
    """``(1 + D, n)``: [1, z] for ``(D, n)`` inputs."""
    return np.vstack([np.ones(inputs.shape[1], np.float32), inputs])


def nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The index of the closest of the sorted levels."""
    middles = (levels[1:] + levels[:-1]) / 2
    return (values > middles[0]).astype(np.intp) if len(middles) == 1 else np.searchsorted(middles, values)


def _circles(values: np.ndarray) -> np.ndarray:
    """``(c, 2)`` rows whose squares sum to 1."""
    bounded = np.flatnonzero((np.abs(values) <= 1 + 1e-6).all(axis=1))[:256]
    squares, pairs = values[bounded] ** 2, []
    for i, j in np.argwhere(
        np.triu(np.abs(squares[:, None, :8] + squares[:, :8] - 1).max(axis=2, initial=0) < 1e-5, 1)
    ):
        if np.abs(squares[i] + squares[j] - 1).max() < 1e-5:
            pairs.append(bounded[[i, j]])
    return np.array(pairs, int).reshape(-1, 2)
