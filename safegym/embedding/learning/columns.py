"""From columns in the user's units to inputs of unit scale. Within this subpackage, arrays are column-first."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MAX_LEVELS = 32
MARGIN = 0.25
"""The support reaches this share of a column's logged range past either end."""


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

    @classmethod
    def of(cls, values: np.ndarray) -> Columns:
        """Describe ``(d, n)`` values."""
        low, high = values.min(axis=1).astype(float), values.max(axis=1).astype(float)
        sample_rows = values[:, :: 1 + values.shape[1] // 4096]
        sample = np.sort(sample_rows, axis=1)
        distinct = 1 + (sample[:, 1:] != sample[:, :-1]).sum(axis=1)
        whole = (sample == np.round(sample)).all(axis=1)
        whole[whole] = (values[whole] % 1 == 0).all(axis=1)
        most = np.minimum(np.where(whole, MAX_LEVELS, 2), values.shape[1] // 4)
        found = {i: np.unique(values[i]).astype(float) for i in np.flatnonzero((distinct <= most) & (low < high))}
        levels = {i: each for i, each in found.items() if len(each) <= most[i]}
        numeric = np.setdiff1d(np.flatnonzero(low < high), list(levels))
        spread = np.maximum(sample[numeric].std(axis=1, dtype=float), (high - low)[numeric] / 100)
        centre = sample[numeric].mean(axis=1, dtype=float)
        categories, circles = np.array(list(levels), int), numeric[_circles(sample_rows[numeric])]
        return cls(low, high, whole, numeric, centre, spread, categories, tuple(levels.values()), circles)

    @property
    def width(self) -> int:
        """How many inputs it gives."""
        return len(self.numeric) + sum(len(levels) - 1 for levels in self.levels)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """``(d, n)`` values to ``(width, n)`` inputs in single precision."""
        inputs = np.empty((self.width, values.shape[1]), np.float32)
        row = len(self.numeric)
        varying = values if row == len(values) else values[self.numeric]
        np.subtract(varying, self.centre[:, None], out=inputs[:row], casting="same_kind")
        inputs[:row] /= self.scale[:, None].astype(np.float32)
        for column, levels in zip(self.categories, self.levels, strict=True):
            inputs[row : row + len(levels) - 1] = 2 * (nearest(levels, values[column]) == np.c_[1 : len(levels)])
            row += len(levels) - 1
        return inputs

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
