"""For each cell, a box that holds f(x, π(x)) for all its states.

The network is the costly part, and one plane serves many cells. So cells are bounded in blocks, and a block is halved
only where its plane's error is large beside what the cells' own widths cause.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from safegym.proofs.grid.cells import Demand, Grid
from safegym.proofs.symbolic.affine import OWN_ROUNDING, Form, affine_bounds, centres_of
from safegym.proofs.symbolic.graph import Graph
from safegym.proofs.symbolic.rules import Range

_FIRST_BLOCKS = 150
_LEAST_IMPORTANCE = 1e-6
_TOLERANCE = 0.2
_CELLS_AT_ONCE = 2**14


class Successors(NamedTuple):
    """The planes of b blocks, for n cells.

    Attributes:
        grid: Of the cells.
        cells: ``(d, n)`` their indices on each axis.
        owners: ``(n,)`` the block of each.
        centres: ``(d, b)`` of the blocks.
        form: The plane of each block, with NaN where its successors are not known.
    """

    grid: Grid
    cells: np.ndarray
    owners: np.ndarray
    centres: np.ndarray
    form: Form

    @property
    def is_known(self) -> np.ndarray:
        """``(b,)`` whether a block's successors are bounded."""
        return np.isfinite(self.form.low + self.form.high + self.form.centre + self.form.error).all(axis=0)

    def of_cells(self, is_kept: np.ndarray) -> Successors:
        return self if is_kept.all() else self._replace(cells=self.cells[:, is_kept], owners=self.owners[is_kept])

    def extents(self) -> list[Range]:
        """For each column, the range of all the successors that are bounded."""
        is_known = self.is_known
        ends = zip(self.form.low, self.form.high, strict=True)
        return [Range(low[is_known].min(), high[is_known].max()) for low, high in ends]

    def on_cells(self, part: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The planes of some of the cells.

        Returns:
            ``(d, n)`` the successor of each centre; ``(d, d, n)`` its change from there to the cell's upper face on
            each axis; and ``(d, n)`` the errors.
        """
        owners = self.owners[part]
        middles = self.form.centre.take(owners, axis=1)
        rises = self.form.jacobian.take(owners, axis=2)
        for axis, indices in enumerate(self.cells[:, part]):
            centres, halves = centres_of(*self.grid.ends(axis))
            middles += rises[:, axis] * (centres[indices] - self.centres[axis][owners])
            rises[:, axis] *= halves[indices]
        return middles, rises, self.form.error.take(owners, axis=1)

    def boxes(self, means: Grid, slacks: Sequence[Callable[[np.ndarray], np.ndarray] | None]) -> np.ndarray:
        """``(2, d, n)`` for each cell, the first and the last interval of ``means`` that it reaches on each axis.

        Each column's successors are first widened by its function in ``slacks``, if it has one.
        """
        result = np.empty((2, *self.cells.shape), np.int16)
        for first in range(0, len(self.owners), _CELLS_AT_ONCE):
            part = slice(first, first + _CELLS_AT_ONCE)
            owners = self.owners[part]
            middles, rises, errors = self.on_cells(part)
            radii = errors + np.abs(rises).sum(axis=1)
            for column, slack in enumerate(slacks):
                low = np.maximum(middles[column] - radii[column], self.form.low[column][owners])
                high = np.minimum(middles[column] + radii[column], self.form.high[column][owners])
                if slack is not None:
                    low -= slack(low)
                    high += slack(high)
                for side, end in enumerate((low, high)):
                    result[side, column, part] = means.edges[column].searchsorted(end, "right") - 1
        return result


def successors(
    graph: Graph, grid: Grid, cells: np.ndarray, budget: int, demand: Demand | None, check_time: Callable[[], None]
) -> Successors:
    """Bound one step from some cells.

    Args:
        graph: From a state to the mean of the next.
        grid: Of the states.
        cells: ``(d, n)`` the indices of the cells.
        budget: About the most blocks to bound.
        demand: That of the last round's grid, which says which blocks matter.
        check_time: Is called often, and may raise.
    """
    size, count = cells.shape
    level = 0 if count <= 2 * _FIRST_BLOCKS else int(np.ceil(np.log2(count / _FIRST_BLOCKS) / size))
    owners = np.empty(count, np.int32)
    pending = np.arange(count)
    centres: list[np.ndarray] = []
    forms: list[Form] = []
    resolution = None
    while len(pending):
        low, high, blocks = _blocks(grid, cells[:, pending], level)
        centre, half = centres_of(low, high)
        form = affine_bounds(graph, low, high, check_time)
        extent = np.einsum("kdn,dn->kn", np.abs(form.jacobian), half)
        if resolution is None:  # about the width of the cells that the successors will land in
            known = np.nan_to_num(form.centre)
            resolution = np.ptp(known, axis=1, keepdims=True) / count ** (1 / size) / 2
        excess = (form.error / (_TOLERANCE * (extent / 2**level + resolution) + 1e-300)).max(axis=0)
        budget -= low.shape[1]
        affordable = max(budget, 0) // 2**size // min(level, 3) if level else 0
        excess = np.nan_to_num(excess, nan=np.inf)
        is_split = (excess > 1) & (affordable > 0)
        if is_split.sum() > affordable:
            importance = 1 if demand is None else np.sqrt(demand.importance(low, high) + _LEAST_IMPORTANCE)
            is_split[np.argsort(np.where(is_split, -excess * importance, 0))[affordable:]] = False
        is_final = ~is_split[blocks]
        owners[pending[is_final]] = sum(each.shape[1] for each in centres) + (~is_split).cumsum()[blocks[is_final]] - 1
        # `boxes` evaluates the plane in float64, at points that are themselves rounded.
        reach = np.einsum("kdn,dn->kn", np.abs(form.jacobian), np.abs(centre) + half)
        form = form._replace(error=form.error + OWN_ROUNDING * (np.abs(form.centre) + form.error + reach))
        centres.append(centre[:, ~is_split])
        forms.append(Form(*(array[..., ~is_split] for array in form)))
        pending = pending[~is_final]
        level -= 1
    joined = Form(*(np.concatenate(arrays, axis=-1) for arrays in zip(*forms, strict=True)))
    return Successors(grid, cells, owners, np.concatenate(centres, axis=1), joined)


def _blocks(grid: Grid, cells: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ``(d, b)`` corners of the blocks of 2^level cells a side that hold these cells, and each cell's block."""
    shape = [((count - 1) >> level) + 1 for count in grid.shape]
    flat = np.ravel_multi_index(tuple(cells >> level), shape)
    is_used = np.zeros(int(np.prod(shape)), bool)
    is_used[flat] = True
    used = np.unravel_index(np.flatnonzero(is_used), shape)
    low = []
    high = []
    for axis, index in enumerate(used):
        ends = grid.ends(axis)
        low.append(ends.low[index << level])
        high.append(ends.high[np.minimum((index + 1) << level, grid.shape[axis]) - 1])
    return np.array(low), np.array(high), is_used.cumsum()[flat] - 1
