"""The expectation over one column's noise, bounded for a whole interval of means.

Let F be constant on each cell, and let the mean m lie in [a, b]. As m goes from a to b, F(m + w) changes only where
m + w passes an edge e, by the step ΔF_e there. So, with D_e = P(a + w ≤ e < b + w),

    E F(a + w) − Σ max(−ΔF_e, 0) D_e  ≤  E F(m + w)  ≤  E F(a + w) + Σ max(ΔF_e, 0) D_e.

This needs no density and no curvature. The upper bound adds only terms that are not negative, so a tiny one keeps its
digits.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from safegym.proofs.grid.staircase import Staircase

_ROWS = 48
"""Intervals of means that share one block of the kernel, which covers only the cells that they reach."""
_CDF_ERROR = 1e-11
"""The relative error that is allowed for in SciPy's tail probabilities."""
_SUM_ERROR = 2e-12
"""That of a sum over all the cells of an axis."""
_COMPLEMENT_ERROR = 1e-15
"""The absolute error of an upper tail that SciPy computes as 1 − cdf."""
_QUADRATURE_ERROR = 1e-7
"""That of a distribution function which SciPy integrates numerically."""
_SHIFT_ERROR = 1e-12
_MOST_KEPT = 2**24
"""The most entries of a kernel's matrix that are kept for the next step."""
_STAIRS = 2**17
_STAIRS_REACH = 8
"""The staircases have this many steps, which reach this far in arcsinh of the interquartile range."""
_NEGLIGIBLE = 1e-100
"""Each bound is loosened by this much, so that nothing underflows."""


class _Block(NamedTuple):
    """The kernel from r intervals of means to c cells.

    Attributes:
        rows: The intervals.
        columns: The cells.
        least: ``(r, c)`` lower bounds on P(a + w is in the cell).
        most: Upper bounds on the same.
        passing: ``(r, c − 1)`` upper bounds on D_e, for the edges between the cells.
        before: ``(r, 1)`` an upper bound on the probability of landing before the first cell.
        after: The same for after the last.
    """

    rows: slice
    columns: slice
    least: np.ndarray
    most: np.ndarray
    passing: np.ndarray
    before: np.ndarray
    after: np.ndarray


class Noise:
    """One column's noise, from a SciPy distribution of either interface.

    Attributes:
        scale: The size of its usual values.
        spread: Its interquartile range, or where that is 0, its scale.
    """

    def __init__(self, distribution: Any) -> None:
        is_frozen = hasattr(distribution, "sf")
        self._cdf = distribution.cdf
        self._tail = distribution.sf if is_frozen else distribution.ccdf
        self._quantile = distribution.ppf if is_frozen else distribution.icdf
        self._tail_quantile = distribution.isf if is_frozen else distribution.iccdf
        self._support = np.array(distribution.support(), float)
        self._median = float(self._quantile(0.5))
        self._errors = _absolute_errors(distribution)
        usual = [self._quantile(1e-3), self._tail_quantile(1e-3), *self._support[np.isfinite(self._support)]]
        self.scale = float(np.abs(usual).max())
        self.spread = float(self._tail_quantile(0.25) - self._quantile(0.25)) or self.scale or 1.0

    def slack(self, means: np.ndarray) -> np.ndarray:
        """How far to widen a mean, to cover the rounding of m + w, and of the arguments of the distribution."""
        return _SHIFT_ERROR * (np.abs(means) + self.scale) + 1e-300

    def reach(self, tail: float) -> tuple[float, float]:
        """Its least and greatest values, or where there are none, quantiles that leave out about ``tail`` each."""
        ends = []
        for end, quantile in zip(self._support, (self._quantile, self._tail_quantile), strict=True):
            # Some of SciPy's quantiles are infinite or NaN far out in a tail.
            candidates = [end] if np.isfinite(end) else quantile(np.array([tail, max(tail, 1e-15), 1e-6]))
            ends.append(next(float(value) for value in candidates if np.isfinite(value)))
        margin = _SHIFT_ERROR * self.scale + 1e-300
        return ends[0] - margin, ends[1] + margin

    @cached_property
    def staircases(self) -> tuple[Staircase, Staircase]:
        """Below and above P(w > z). Their steps are narrowest near the median."""
        points = np.unique(self._median + self.spread * np.sinh(np.linspace(-_STAIRS_REACH, _STAIRS_REACH, _STAIRS)))
        tails, is_right, errors = self.tails(points)
        beyond = 1 - is_right - tails
        below = Staircase(points, np.append(np.fmax(beyond - errors, 0), 0), is_above=False)
        return below, Staircase(points, np.append(1, np.fmin(beyond + errors, 1)), is_above=True)

    def tails(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """P(w ≤ z) left of the median, and −P(w > z) right of it; 1 for the right; and bounds on their errors."""
        is_right = points >= self._median
        is_inside = (points >= self._support[0]) & (points < self._support[1])
        tails = np.zeros(points.shape)
        errors = np.zeros(points.shape)
        for side, function, sign, absolute in zip(
            (is_inside & ~is_right, is_inside & is_right), (self._cdf, self._tail), (1, -1), self._errors, strict=True
        ):
            if side.any():
                values = function(points[side])
                tails[side] = sign * np.where(values > _NEGLIGIBLE, values, 0)
                errors[side] = _CDF_ERROR * values + max(absolute, _NEGLIGIBLE)
        return tails, is_right.astype(float), errors


class Kernel:
    """From r intervals of means to n cells, on one axis.

    Args:
        noise: That of the axis.
        edges: ``(n + 1,)`` of the cells.
        mean_edges: ``(r + 1,)`` of the intervals.
        reach: Noise beyond this counts against both bounds.
    """

    def __init__(self, noise: Noise, edges: np.ndarray, mean_edges: np.ndarray, reach: tuple[float, float]) -> None:
        self.noise = noise
        self.edges = edges
        self.mean_edges = mean_edges
        self._reach = reach
        self._kept: list[_Block] | None = None

    @property
    def entries(self) -> int:
        """The pairs of an interval and a cell in all its blocks."""
        return sum((rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns in self.spans())

    def keep(self) -> None:
        """Compute the matrices once, for many steps, unless they are too large."""
        if self.entries <= _MOST_KEPT:
            self._kept = [self._block(*span) for span in self.spans()]

    def expect(self, bounds: np.ndarray) -> np.ndarray:
        """Bound E F(m + w), for F in [0, 1] that is unknown outside the cells.

        Args:
            bounds: ``(2, n, k)`` lower and upper bounds on k functions F, on each cell.

        Returns:
            ``(2, r, k)`` lower and upper bounds that hold for every mean of each interval.
        """
        lower, upper = bounds
        falls = np.maximum(lower[:-1] - lower[1:], 0)
        rises = np.maximum(upper[1:] - upper[:-1], 0)
        result = np.empty((2, len(self.mean_edges) - 1, lower.shape[1]))
        for block in self._blocks():
            inner = slice(block.columns.start, block.columns.stop - 1)
            least = np.matmul(block.least, lower[block.columns], out=result[0, block.rows])
            least -= block.passing @ falls[inner]
            least -= block.after + _NEGLIGIBLE
            most = np.matmul(block.most, upper[block.columns], out=result[1, block.rows])
            most += block.passing @ rises[inner]
            most += block.before + block.after + _NEGLIGIBLE * (most > 0)
        return result.clip(0, 1, out=result)

    def spread(self, masses: np.ndarray) -> np.ndarray:
        """``(c, n, k)`` roughly where the ``(c, r, k)`` masses on the intervals land among the cells."""
        result = np.zeros((len(masses), len(self.edges) - 1, masses.shape[2]))
        for block in self._blocks():
            # The mean of the two ends of each interval: D_e moves from the cell before an edge to the one after.
            moved = np.diff(block.passing, axis=1, prepend=0, append=0)
            result[:, block.columns] += np.maximum(block.least - moved / 2, 0).T @ masses[:, block.rows]
        return result

    def _blocks(self) -> Iterable[_Block]:
        return self._kept or (self._block(*span) for span in self.spans())

    def spans(self) -> list[tuple[slice, slice]]:
        """The intervals of each block, and the cells that they reach."""
        cells = len(self.edges) - 1
        spans = []
        for first in range(0, len(self.mean_edges) - 1, _ROWS):
            last = min(first + _ROWS, len(self.mean_edges) - 1)
            start = min(max(self.edges.searchsorted(self.mean_edges[first] + self._reach[0]) - 1, 0), cells - 1)
            stop = min(max(self.edges.searchsorted(self.mean_edges[last] + self._reach[1], "right"), start + 1), cells)
            spans.append((slice(first, last), slice(start, stop)))
        return spans

    def _block(self, rows: slice, columns: slice) -> _Block:
        points = self.edges[columns.start : columns.stop + 1] - self.mean_edges[rows.start : rows.stop + 1, None]
        tails, is_right, errors = self.noise.tails(points)
        # P(w ≤ z) is is_right + tails. Their differences are taken apart, so that a right tail keeps its digits.
        masses = np.diff(is_right[:-1]) + np.diff(tails[:-1])
        doubt = errors[:-1, :-1] + errors[:-1, 1:] + _SUM_ERROR * np.abs(masses)
        passing = errors[:-1] + errors[1:] - (np.diff(is_right, axis=0) + np.diff(tails, axis=0))
        before = is_right[:-1, :1] + tails[:-1, :1] + errors[:-1, :1]
        after = (1 - is_right[1:, -1:]) - tails[1:, -1:] + errors[1:, -1:]
        matrices = (np.maximum(each, 0) for each in (masses - doubt, masses + doubt, passing[:, 1:-1]))
        return _Block(rows, columns, *matrices, before, after)  # type: ignore[call-arg]


def _absolute_errors(distribution: Any) -> tuple[float, float]:
    """For the left and the right tail, by which of them its class computes by a formula of its own."""
    family = type(getattr(distribution, "dist", distribution))
    is_generic = {"rv_continuous", "rv_discrete", "UnivariateDistribution", "ContinuousDistribution"}
    own = {name for base in family.__mro__ if base.__name__ not in is_generic for name in vars(base)}
    has_cdf = bool(own & {"_cdf", "_cdf_formula"})
    left = 0.0 if has_cdf else _QUADRATURE_ERROR
    return left, 0.0 if own & {"_sf", "_ccdf_formula"} else max(left, _COMPLEMENT_ERROR)
