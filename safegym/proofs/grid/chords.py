"""The expectation over one column's noise, bounded by straight lines between the means of a grid.

Let F be linear on each cell, and 1 outside them all. Then F is 1 plus a sum of jumps and ramps, each of a height Δ_j.
The expectation T_j(m) of a jump or a ramp of height 1 rises with the mean m, and lies between two piecewise linear
functions. So

    E F(m + w)  ≤  1 + Σ max(Δ_j, 0) above_j(m) − Σ max(−Δ_j, 0) below_j(m),

which is linear between the means. Its excess shrinks with the square of the cells' width. Its terms cancel, so unlike
``noise.Kernel`` it has an absolute error, of about 1e-11.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from safegym.proofs.grid.noise import Kernel

_PARTS = (4, 128)
"""The least and the most parts into which an interval of means is cut to bound T_j. The excess falls with them."""
_ROUNDING = 4e-12
"""Of a sum over all the jumps and ramps of an axis, relative to their heights."""
_POINTS_AT_ONCE = 2**15


class _Block(NamedTuple):
    """The lines of c cells, over r intervals of means.

    Attributes:
        rows: The intervals.
        columns: The cells.
        above: ``(r + 1, 2 c + 1)`` at each edge of the intervals, for the jumps and the ramps between them in turn.
        below: The same.
    """

    rows: slice
    columns: slice
    above: np.ndarray
    below: np.ndarray


class Chords:
    """From the two ends of each of n cells to the r + 1 edges of the means, on one axis.

    Args:
        kernel: It has the noise and both grids.
        evaluations: About how often to evaluate a T_j.

    Attributes:
        points: r + 1.
    """

    def __init__(self, kernel: Kernel, evaluations: float) -> None:
        self.points = len(kernel.mean_edges)
        self._kernel = kernel
        self._parts = int(np.clip(evaluations / kernel.entries, *_PARTS))
        self._blocks = [self._block(*span) for span in kernel.spans()]

    def expect(self, ends: np.ndarray) -> np.ndarray:
        """From ``(1, 2 n, k)`` values of k functions F to ``(1, r + 1, k)`` values of lines above E F(m + w)."""
        (ends,) = ends
        result = np.zeros((self.points, ends.shape[1]))
        for block in self._blocks:
            values = ends[2 * block.columns.start : 2 * block.columns.stop]
            heights = np.empty((len(values) + 1, ends.shape[1]))
            np.subtract(values[1:], values[:-1], out=heights[1:-1])
            heights[0] = values[0] - 1
            heights[-1] = 1 - values[-1]
            # above Δ⁺ − below Δ⁻, written so that the heights need no second array.
            lines = block.below @ heights
            lines += (block.above - block.below) @ np.maximum(heights, 0, out=heights)
            lines += 1 + _ROUNDING
            # Two blocks share an edge, and each needs its own value there or a greater one.
            edges = result[block.rows.start : block.rows.stop + 1]
            np.maximum(edges, lines, out=edges)
        return result[None]

    def _block(self, rows: slice, columns: slice) -> _Block:
        noise = self._kernel.noise
        means = _cut(self._kernel.mean_edges[rows.start : rows.stop + 1], self._parts)
        edges = self._kernel.edges[columns.start : columns.stop + 1]
        slack = noise.slack(max(np.abs(means).max(), np.abs(edges).max()))
        above = []
        below = []
        count = max(_POINTS_AT_ONCE // len(means), 1)
        for first in range(0, len(edges) - 1, count):
            needed = edges[first : first + count + 1] - means[:, None]
            new = slice(first > 0, None)  # the jump at its first edge is the last of the cells before
            above.append(_lines_above(noise.staircases[1].bounds(needed - slack)[:, new], self._parts))
            # A line below T(m) is minus one above −T, which rises as m falls.
            falling = -noise.staircases[0].bounds(needed + slack)[::-1, new]
            below.append(-_lines_above(falling, self._parts)[::-1])
        return _Block(rows, columns, np.hstack(above) + _ROUNDING, np.hstack(below) - _ROUNDING)


def _cut(edges: np.ndarray, parts: int) -> np.ndarray:
    """The edges of n intervals, and those that cut each into equal parts: ``(n parts + 1,)``."""
    inner = edges[:-1, None] + np.diff(edges)[:, None] * (np.arange(parts) / parts)
    return np.append(inner, edges[-1])


def _lines_above(values: np.ndarray, parts: int) -> np.ndarray:
    """``(r + 1, k)`` the corners of broken lines above k rising functions, from ``(r parts + 1, k)`` upper bounds.

    On each part, a function is at most its bound at the part's end. Each chord is raised by its greatest shortfall.
    """
    corners = values[::parts]
    shares = np.arange(parts + 1)[:, None] / parts
    chords = corners[:-1, None] + shares * np.diff(corners, axis=0)[:, None]
    lowest = np.minimum(chords[:, :-1], chords[:, 1:])
    shortfalls = (values[1:].reshape(lowest.shape) - lowest).max(axis=1)
    padded = np.pad(shortfalls, [(1, 1), (0, 0)])
    return corners + np.maximum(padded[:-1], padded[1:])
