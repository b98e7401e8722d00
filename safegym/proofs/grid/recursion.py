"""Bounds on the risk of every start: dynamic programming (Abate et al., 2008) on cells, in both directions.

The risk is R_k(x) = 1 if x is unsafe, 0 if x is in the target, and otherwise G_k(f(x, π(x))), where
G_k(m) = E R_{k+1}(m + w). Each step has two grids: one of states for R, and one of means for G. A forward pass lays
them over what the starts can reach. The backward pass then bounds R and G on each cell.

Soundness rests on the backward pass alone. Whatever a grid leaves out has the bounds 0 and 1.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from safegym.proofs.grid.boxes import covered, extremes
from safegym.proofs.grid.cells import Demand, Grid, placed
from safegym.proofs.grid.noise import Noise
from safegym.proofs.grid.successors import successors
from safegym.proofs.symbolic.graph import Graph
from safegym.proofs.symbolic.rules import Range

Slot = tuple[int, str]
"""Names one grid: its step, and ``"states"`` or ``"means"``."""
Reach = tuple[float, float]


class Model(Protocol):
    """What is needed of a ``Problem``."""

    size: int
    noises: list[Noise | None]

    def graph(self, step: int) -> Graph: ...
    def memberships(self, grid: Grid, step: int) -> tuple[Any, Any]: ...
    def faces(self, step: int) -> list[np.ndarray]: ...


@dataclass(frozen=True)
class Plan:
    """How fine one round is.

    Attributes:
        cells: From a slot to the number of its cells.
        demands: Where each grid of the last round lost accuracy.
        reaches: For each column, the noise to follow; ``None`` if it has none.
        last_step: Episodes that are still open here are unknown. It is the horizon at most.
        most_cells: The same happens once the grids of states have this many cells together.
        check_time: Is called often, and may raise.
    """

    cells: Callable[[Slot], float]
    demands: dict[Slot, Demand]
    reaches: list[Reach | None]
    last_step: int
    most_cells: int
    check_time: Callable[[], None]

    def grid(self, slot: Slot, extents: list[Range], faces: list[np.ndarray]) -> Grid:
        return placed(extents, self.cells(slot), self.demands.get(slot), faces)


@dataclass
class Layer:
    """One step. The arrays of booleans have the shape of ``grid``.

    Attributes:
        grid: Of its states.
        may_fail: Where the upper bound is 1, whatever follows.
        must_fail: Where the lower bound is.
        may_succeed: Where the lower bound is 0, unless it is 1.
        must_succeed: Where the upper bound is.
        open: ``(n,)`` the flat indices of the cells whose successors are followed.
        means: The grid of their means, if there are any.
        boxes: ``(2, d, n)`` the cells of ``means`` that each can reach.
        risks: ``(2, *grid.shape)`` the bounds on R, in float32 after step 0.
        expected: The same for G on ``means``.
        places: ``(2, n)`` the cell of ``means`` that gives each open cell its lower, and its upper bound.
    """

    grid: Grid
    may_fail: np.ndarray
    must_fail: np.ndarray
    may_succeed: np.ndarray
    must_succeed: np.ndarray
    open: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    means: Grid | None = None
    boxes: Any = None
    risks: Any = None
    expected: Any = None
    places: Any = None


def forward(model: Model, horizon: int, grid: Grid, is_reached: np.ndarray, plan: Plan) -> list[Layer]:
    """Lay the grids, from that of the starts, until no cell is open or the plan ends."""
    layers: list[Layer] = []
    cells = 0
    for step in range(plan.last_step + 1):
        plan.check_time()
        layer = _judged(model, grid, step, step == horizon)
        layers.append(layer)
        cells += grid.size
        is_open = is_reached & ~layer.must_fail & ~layer.must_succeed
        if step == plan.last_step or cells > plan.most_cells or not is_open.any():
            break
        if not _follow(model, layer, is_open, step, plan):
            break
        grid, is_reached = _next_states(model, layer, step + 1, plan)
    return layers


def _judged(model: Model, grid: Grid, step: int, is_last: bool) -> Layer:
    safe, target = model.memberships(grid, step)
    may_fail = ~safe.surely | (is_last & ~target.surely)
    must_fail = ~safe.possibly | (is_last & ~target.possibly)
    masks = (may_fail, must_fail, target.possibly, target.surely)
    return Layer(grid, *(np.broadcast_to(mask, grid.shape) for mask in masks))


def _follow(model: Model, layer: Layer, is_open: np.ndarray, step: int, plan: Plan) -> bool:
    """Give a layer its means and boxes. Returns whether any cell's successors could be bounded."""
    cells = np.array(np.nonzero(is_open), np.int32)
    found = successors(model.graph(step), layer.grid, cells, plan.check_time)
    is_known = found.is_known[found.owners]
    if not is_known.any():
        return False
    if not is_known.all():
        found = found._replace(cells=cells[:, is_known], owners=found.owners[is_known])
    extents = []
    for extent, noise in zip(found.extents(), model.noises, strict=True):
        slack = 0 if noise is None else 2 * noise.slack(extent.magnitude)
        extents.append(Range(extent.low - slack, extent.high + slack))
    # A column with no noise has the same edges in both grids, so its means need the faces.
    faces = [own if noise is None else own[:0] for own, noise in zip(model.faces(step + 1), model.noises, strict=True)]
    layer.means = plan.grid((step, "means"), extents, faces)
    layer.boxes = found.boxes(layer.means, [noise and noise.slack for noise in model.noises])
    layer.open = np.flatnonzero(is_open)[is_known].astype(np.int32)
    return True


def _next_states(model: Model, layer: Layer, step: int, plan: Plan) -> tuple[Grid, np.ndarray]:
    """The grid of the next step, and which of its cells the noise can reach from the layer's means."""
    means = layer.means
    assert means is not None
    reaches = list(zip(means.edges, plan.reaches, strict=True))
    extents = []
    for edges, reach in reaches:
        # With no noise, `placed` would only waste cells on this axis.
        extents.append(Range(0.0, 0.0) if reach is None else Range(edges[0] + reach[0], edges[-1] + reach[1]))
    quiet = np.prod([len(edges) - 1 for edges, reach in reaches if reach is None])
    slot = (step, "states")
    own = placed(extents, max(plan.cells(slot) / quiet, 1), plan.demands.get(slot), model.faces(step)).edges
    grid = Grid(tuple(edges if reach is None else own[axis] for axis, (edges, reach) in enumerate(reaches)))
    is_reached = covered(layer.boxes, means.shape)
    for axis in shrinking_first(means.shape, grid.shape):
        edges, reach = reaches[axis]
        if reach is not None:
            ends = grid.edges[axis]
            first = edges[1:].searchsorted(ends[:-1] - reach[1], "left")
            stop = edges[:-1].searchsorted(ends[1:] - reach[0], "right")
            counts = np.insert(is_reached.cumsum(axis, dtype=np.int16), 0, 0, axis)
            is_reached = counts.take(stop, axis) > counts.take(first, axis)
    return grid, is_reached


def backward(model: Model, layers: list[Layer], plan: Plan) -> None:
    """Give each layer its ``risks``, ``expected`` and ``places``."""
    later: Any = None
    for step, layer in reversed(list(enumerate(layers))):
        plan.check_time()
        risks = np.zeros((2, layer.grid.size))
        risks[1] = 1
        if layer.means is not None:
            expected = _expected(model, later, layers[step + 1].grid, layer.means, plan)
            risks[:, layer.open], layer.places = extremes(expected, layer.boxes)
            layer.expected = expected.astype(np.float32)
            layer.boxes = None
        later = risks.reshape(2, *layer.grid.shape)
        # Unsafe overrules reached, so it is written last.
        later[0][layer.may_succeed] = 0
        later[0][layer.must_fail] = 1
        later[1][layer.must_succeed] = 0
        later[1][layer.may_fail] = 1
        layer.risks = later.astype(np.float32) if step else later


def _expected(model: Model, bounds: np.ndarray, grid: Grid, means: Grid, plan: Plan) -> np.ndarray:
    """Bounds on G from those on R. The columns of the noise are independent, so each is integrated in turn."""
    for axis in shrinking_first(grid.shape, means.shape):
        noise = model.noises[axis]
        reach = plan.reaches[axis]
        if noise is not None and reach is not None:
            plan.check_time()
            bounds = on_axis(bounds, axis, noise.expect, grid.edges[axis], means.edges[axis], reach)
    return bounds


def on_axis(values: np.ndarray, axis: int, function: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    """Apply a function from ``(c, n, k)`` to ``(c, r, k)`` along one axis of ``(c, *shape)`` values."""
    moved = np.moveaxis(values, axis + 1, 1)
    result = function(np.ascontiguousarray(moved).reshape(*moved.shape[:2], -1), *arguments)
    return np.moveaxis(result.reshape(*result.shape[:2], *moved.shape[2:]), 1, axis + 1)


def shrinking_first(before: tuple[int, ...], after: tuple[int, ...]) -> list[int]:
    """The order of the axes in which no array between two shapes is larger than both."""
    return np.argsort(np.divide(after, before)).tolist()
