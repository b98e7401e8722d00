"""A grid of cells, and where to put its edges."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safegym.proofs.symbolic.rules import Range

MOST_PER_AXIS = 8000
"""The kernel of a column's noise grows with the square of this."""
_EVEN_SHARE = 0.12
_KEPT_SHARE = 0.3
"""Of an axis's cells, these shares are spread evenly, and as they were. The rest go where the last gap arose."""
_INERTIA = 0.5
"""The weight of the last grid's proportions in those of the next."""
_MOST_IMBALANCE = 100
"""The most by which one axis is taken to matter more than another."""


@dataclass(frozen=True)
class Grid:
    """The product of one partition for each column. A cell holds the floats from an edge up to, not with, the next."""

    edges: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def ends(self, axis: int) -> Range:
        """``(n,)`` the least and the greatest float of each of an axis's intervals."""
        return Range(self.edges[axis][:-1], np.nextafter(self.edges[axis][1:], -np.inf))

    def columns(self) -> list[Range]:
        """The same for every axis, shaped to broadcast over the grid."""
        return [Range(*(self.along(axis, end) for end in self.ends(axis))) for axis in range(len(self.edges))]

    def along(self, axis: int, values: np.ndarray) -> np.ndarray:
        """``(n,)`` values of one axis, shaped to broadcast over the grid."""
        return values.reshape([-1 if other == axis else 1 for other in range(len(self.edges))])

    def locate(self, states: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """The cells of ``(n, d)`` states, as an index, and ``(n,)`` booleans for the states that lie in one."""
        found = [edges.searchsorted(column, "right") - 1 for edges, column in zip(self.edges, states.T, strict=True)]
        index = tuple(each.clip(0, count - 1) for each, count in zip(found, self.shape, strict=True))
        return index, np.asarray(np.equal(found, index).all(axis=0))


class Demand(NamedTuple):
    """Where a grid lost accuracy.

    Attributes:
        grid: That grid.
        losses: For each axis, ``(n,)`` the part of the gap that is due to the width of each interval.
        visits: For each cell, the mass that passed through it times its gap; ``None`` if that is not known.
    """

    grid: Grid
    losses: list[np.ndarray]
    visits: np.ndarray | None = None

    def importance(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """``(b,)`` the share of the visits in the cells that each box meets, for ``(d, b)`` corners."""
        if self.visits is None or not self.visits.any():
            return np.ones(low.shape[1])
        sums = np.pad(self.visits.astype(float), [(1, 0)] * len(low))
        for axis in range(len(low)):
            np.cumsum(sums, axis=axis, out=sums)
        ends = np.array(self.grid.locate(low.T)[0]), np.array(self.grid.locate(high.T)[0]) + 1
        total = np.zeros(low.shape[1])
        for corner in itertools.product((0, 1), repeat=len(low)):
            total += (-1) ** corner.count(0) * sums[tuple(ends[side][axis] for axis, side in enumerate(corner))]
        return np.maximum(total, 0) / sums.flat[-1]

    def difficulties(self) -> np.ndarray:
        """``(d,)`` each axis's loss times its number of cells, if those were placed at best.

        Cutting an interval into n parts divides its loss by n. So the best n is proportional to the loss's root.
        """
        found = np.array([np.sqrt(losses).sum() ** 2 for losses in self.losses])
        return np.maximum(found, found.max() / _MOST_IMBALANCE)


def placed(
    extents: Sequence[Range],
    cells: float,
    demand: Demand | None,
    faces: Sequence[np.ndarray],
    kept: Sequence[np.ndarray | None] = (),
) -> Grid:
    """A grid that spends its cells where they narrow the gap most.

    Args:
        extents: For each axis, the least and the greatest value to cover.
        cells: About how many cells it may have.
        demand: From the grid that it replaces, if there was one.
        faces: For each axis, edges that it must have if they lie inside.
        kept: For each axis, the edges that it is to have; ``None`` where they are to be chosen.
    """
    given = {axis: edges for axis, edges in enumerate(kept) if edges is not None}
    cells = max(cells / np.prod([len(edges) - 1 for edges in given.values()]), 1)
    is_wide = np.array([extent.high - extent.low > 1e-9 * extent.magnitude + 1e-200 for extent in extents])
    is_wide[list(given)] = False
    weights = np.ones(len(extents))
    if demand is not None and demand.difficulties().any():
        weights = (demand.difficulties() / demand.difficulties().max()) ** (1 - _INERTIA) * np.power(
            demand.grid.shape, _INERTIA
        )
    edges = []
    for axis, (extent, count) in enumerate(zip(extents, _counts(weights * is_wide, cells), strict=True)):
        ends = np.array([extent.low, np.nextafter(extent.high, np.inf)])
        inner = np.concatenate([_cuts(ends, count, demand, axis), faces[axis]])
        edges.append(np.unique(np.concatenate([ends, inner[(ends[0] < inner) & (inner < ends[1])]])))
    return Grid(tuple(given.get(axis, own) for axis, own in enumerate(edges)))


def _counts(weights: np.ndarray, cells: float) -> np.ndarray:
    """``(d,)`` counts in proportion to the weights, with about this product, and at least 1."""
    counts = np.ones(len(weights))
    is_free = weights > 0
    while is_free.any():
        counts[is_free] = weights[is_free] * (cells / weights[is_free].prod()) ** (1 / is_free.sum())
        if (counts >= 1).all():
            break
        is_free &= counts >= 1
        counts[~is_free] = 1
    return counts.round().clip(1, MOST_PER_AXIS).astype(int)


def _cuts(ends: np.ndarray, count: int, demand: Demand | None, axis: int) -> np.ndarray:
    """The inner edges of ``count`` intervals, each with an equal share of the demand."""
    shares = np.arange(1, count) / count
    if demand is None or count == 1:
        return ends[0] + shares * (ends[1] - ends[0])
    old = demand.grid.edges[axis]
    points = np.unique(np.concatenate([ends, old.clip(*ends)]))
    cumulative = _EVEN_SHARE * (points - ends[0]) / (ends[1] - ends[0])
    wishes = ((_KEPT_SHARE, np.ones(len(old) - 1)), (1 - _EVEN_SHARE - _KEPT_SHARE, np.sqrt(demand.losses[axis])))
    for share, weights in wishes:
        if weights.any():
            cumulative += share * np.interp(points, old, np.append(0, weights.cumsum() / weights.sum()))
    return np.interp(cumulative[0] + shares * (cumulative[-1] - cumulative[0]), cumulative, points)


def joined_faces(parts: list[list[np.ndarray]], size: int) -> list[np.ndarray]:
    """For each of ``size`` columns, the faces of all the parts."""
    return [np.concatenate([np.empty(0), *(part[axis] for part in parts)]) for axis in range(size)]


def on_axis(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray, axis: int) -> np.ndarray:
    """Apply a function from ``(c, n, k)`` to ``(c, r, k)`` along one axis of ``(c, *shape)`` values."""
    moved = np.moveaxis(values, axis + 1, 1)
    result = function(np.ascontiguousarray(moved).reshape(*moved.shape[:2], -1))
    return np.moveaxis(result.reshape(*result.shape[:2], *moved.shape[2:]), 1, axis + 1)


def shrinking_first(before: tuple[int, ...], after: tuple[int, ...]) -> list[int]:
    """The order of the axes in which no array between two shapes is larger than both."""
    return np.argsort(np.divide(after, before)).tolist()
