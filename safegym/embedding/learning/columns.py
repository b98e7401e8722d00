"""From columns in the user's units to inputs of unit scale. Within this subpackage, arrays are column-first."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from safegym.embedding.learning.sensors import Angle, Quantiser
from safegym.errors import DataError

MAX_LEVELS = 32
"""By default, a column of whole numbers is a category if it takes at most this many values."""
MARGIN = 0.25
"""The support reaches this share of a column's logged range past either end."""
LARGEST = 1e150
"""The square of a larger value would overflow."""
SAMPLE_ROWS = 4096
"""Means, scales and candidate categories come from about this many evenly spaced rows."""
ROUNDING = 1e-6
"""The relative difference that single precision may put between equal values."""
CIRCLE_TOLERANCE = 1e-5
"""Two columns are a cosine and a sine if their squares always sum to 1 within this."""
MAX_CIRCLE_COLUMNS = 256
"""The most columns among which such pairs are sought."""


@dataclass(frozen=True, eq=False)
class Columns:
    """What the log shows of each column of the states, or of the actions, and how to encode it for a regression.

    A numeric column is standardised. A category, which takes few values, becomes one indicator for each value but its
    first. A constant column is dropped.

    Attributes:
        low: ``(d,)`` least logged values.
        high: ``(d,)`` largest logged values.
        whole: ``(d,)`` booleans that mark the columns of whole numbers.
        numeric: Indices of the columns that vary and are not categories.
        centre: The mean of each numeric column.
        scale: Its standard deviation, or a hundredth of its range if that is larger.
        categories: Indices of the categories.
        levels: The sorted values of each category.
        circles: ``(c, 2)`` pairs of columns that hold the cosine and the sine of an angle.
        quantisers: The numeric columns that are quantised, by index.
        angles: The numeric columns that wrap around, by index.
    """

    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray
    numeric: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    categories: np.ndarray
    levels: tuple[np.ndarray, ...]
    circles: np.ndarray
    quantisers: dict[int, Quantiser] = field(default_factory=dict)
    angles: dict[int, Angle] = field(default_factory=dict)

    @classmethod
    def of(cls, values: np.ndarray, max_levels: np.ndarray | int = MAX_LEVELS) -> Columns:
        """Describe logged values.

        Args:
            values: ``(d, n)`` finite values.
            max_levels: The most values of a whole-number category, for all columns or ``(d,)`` for each.

        Raises:
            DataError: If a value is so large that its square would overflow.
        """
        low = values.min(axis=1).astype(float)
        high = values.max(axis=1).astype(float)
        if (size := np.maximum(-low, high).max(initial=0)) > LARGEST:
            raise DataError(f"The log holds a value of size {size:.3g}. Rescale its column to below {LARGEST:g}.")
        sample_rows = values[:, :: 1 + values.shape[1] // SAMPLE_ROWS]
        sample = np.sort(sample_rows, axis=1)
        distinct = 1 + (sample[:, 1:] != sample[:, :-1]).sum(axis=1)
        whole = (sample == np.round(sample)).all(axis=1)
        whole[whole] = (values[whole] % 1 == 0).all(axis=1)
        # Other columns are categories only with two values. There must also be four rows for each value.
        level_limit = np.minimum(np.where(whole, max_levels, 2), values.shape[1] // 4)
        candidates = np.flatnonzero((distinct <= level_limit) & (low < high))
        found = {i: np.unique(values[i]).astype(float) for i in candidates}
        levels = {i: each for i, each in found.items() if len(each) <= level_limit[i]}
        numeric = np.setdiff1d(np.flatnonzero(low < high), list(levels))
        spread = np.maximum(sample[numeric].std(axis=1, dtype=float), (high - low)[numeric] / 100)
        centre = sample[numeric].mean(axis=1, dtype=float)
        categories = np.array(list(levels), int)
        circles = numeric[_circles(sample_rows[numeric])]
        return cls(low, high, whole, numeric, centre, spread, categories, tuple(levels.values()), circles)

    def with_sensors(self, before: np.ndarray, after: np.ndarray) -> Columns:
        """A copy that knows which columns are quantised or wrap around, from ``(d, n)`` states and next states."""
        quantisers: dict[int, Quantiser] = {}
        angles: dict[int, Angle] = {}
        centre = self.centre.copy()
        scale = self.scale.copy()
        for row, column in enumerate(self.numeric.tolist()):
            if column in self.circles:
                continue
            values = np.append(before[column], after[column]).astype(float)
            if quantiser := Quantiser.find(values):
                quantisers[column] = quantiser
            if angle := Angle.find(*values.reshape(2, -1)):
                angles[column] = angle
                centre[row] = angle.unwrap(values).mean()
                scale[row] = angle.unwrap(values).std()
        return replace(self, centre=centre, scale=scale, quantisers=quantisers, angles=angles)

    @property
    def width(self) -> int:
        """The number of encoded inputs. An angle that makes whole turns gives two: a sine and a cosine."""
        cosines = sum(angle.turns for angle in self.angles.values())
        return len(self.numeric) + cosines + sum(len(levels) - 1 for levels in self.levels)

    @property
    def resolutions(self) -> np.ndarray:
        """``(d,)`` steps of the quantised columns, and 0 for the others."""
        steps = np.zeros(len(self.low))
        for column, quantiser in self.quantisers.items():
            steps[column] = quantiser.step
        return steps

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
            indicators = nearest(levels, values[column]) == np.arange(1, len(levels))[:, None]
            # Coded as 0 and 2, a balanced indicator has variance 1 like the other inputs.
            inputs[row : row + len(levels) - 1] = 2 * indicators
            row += len(levels) - 1
        return inputs

    def changes(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """``(d, n)`` differences in double precision. An angle goes the short way round."""
        changes = np.subtract(after, before, dtype=float)
        for column, angle in self.angles.items():
            changes[column] -= angle.period * np.round(changes[column] / angle.period)
        return changes

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """``(d,)`` ends of the box outside which nothing is supported."""
        rounding = ROUNDING * np.maximum(np.abs(self.low), np.abs(self.high))
        margin = np.where(self.low < self.high, MARGIN * (self.high - self.low), rounding)
        return self.low - margin, self.high + margin

    def covers(self, values: np.ndarray) -> np.ndarray:
        """``(n,)`` whether each row of ``(d, n)`` values is within ``bounds``, and has only logged categories."""
        low, high = self.bounds()
        covered = np.logical_and.reduce((low[:, None] <= values) & (values <= high[:, None]), axis=0)
        for column, levels in zip(self.categories, self.levels, strict=True):
            closest = levels[nearest(levels, values[column])]
            covered &= np.abs(values[column] - closest) <= ROUNDING * (levels[-1] - levels[0])
        return covered

    def snap(self, values: np.ndarray) -> None:
        """Move ``(d, n)`` values, in place, to the closest that the columns can take."""
        for pair in self.circles:  # small errors would otherwise carry a state off its circle, step by step
            values[pair] /= np.maximum(np.hypot(*values[pair]), 1e-9)
        for column, angle in self.angles.items():
            values[column] = angle.wrap(values[column])
        for column, quantiser in self.quantisers.items():
            values[column] = quantiser.snap(values[column])
        if self.whole.any():
            values[self.whole] = np.round(values[self.whole])
        for column, levels in zip(self.categories, self.levels, strict=True):
            values[column] = np.where(np.isnan(values[column]), np.nan, levels[nearest(levels, values[column])])


def with_ones(inputs: np.ndarray) -> np.ndarray:
    """The ``(1 + D, n)`` design matrix [1, z] of ``(D, n)`` inputs."""
    return np.vstack([np.ones(inputs.shape[1], np.float32), inputs])


def nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The index of the closest of the sorted levels."""
    middles = (levels[1:] + levels[:-1]) / 2
    return (values > middles[0]).astype(np.intp) if len(middles) == 1 else np.searchsorted(middles, values)


def _circles(values: np.ndarray) -> np.ndarray:
    """``(c, 2)`` pairs of columns whose squares sum to 1, among ``(d, n)`` values."""
    bounded = np.flatnonzero((np.abs(values) <= 1 + ROUNDING).all(axis=1))[:MAX_CIRCLE_COLUMNS]
    squares = values[bounded] ** 2
    # Screen all pairs on eight rows, then confirm the survivors on every row.
    errors = np.abs(squares[:, None, :8] + squares[:, :8] - 1).max(axis=2, initial=0)
    pairs = []
    for i, j in np.argwhere(np.triu(errors < CIRCLE_TOLERANCE, 1)):
        if np.abs(squares[i] + squares[j] - 1).max() < CIRCLE_TOLERANCE:
            pairs.append(bounded[[i, j]])
    return np.array(pairs, int).reshape(-1, 2)
