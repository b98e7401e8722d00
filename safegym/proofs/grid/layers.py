"""The forward pass: grids over what the starts can reach, and where each cell can go.

The risk is R_k(x) = 1 if x is unsafe, 0 if x is in the target, and otherwise G_k(f(x, π(x))), where
G_k(m) = E R_{k+1}(m + w). So each step has two grids: one of states for R, and one of means for G.

Where nothing depends on the time and the state has one or two columns, all steps after the first share their grids, and
the network is bounded once. Otherwise each step has its own, which follow the episodes through the space.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from safegym.proofs.grid.boxes import Boxes, covered
from safegym.proofs.grid.cells import Demand, Grid, joined_faces, placed, shrinking_first
from safegym.proofs.grid.noise import Kernel, Noise
from safegym.proofs.grid.successors import Successors, successors
from safegym.proofs.symbolic.graph import Graph
from safegym.proofs.symbolic.rules import Range

Slot = tuple[int, str]
"""Names one grid: the first step that uses it, and ``"states"`` or ``"means"``."""
Reach = tuple[float, float]

_FEWEST_BLOCKS = 400
_CELLS_PER_BLOCK = {"own": 24, "shared": 700}
"""To bound one block costs about as much as this many cells cost in one step."""
_SURVEY_CELLS = 150
_SURVEY_STEPS = 24
_SURVEY_MARGIN = 0.03


class Model(Protocol):
    """What is needed of a ``Problem``."""

    size: int
    horizon: int
    noises: list[Noise | None]
    shares_grids: bool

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
        has_planes: Whether the backward pass also bounds the cells by planes.
    """

    cells: Callable[[Slot], float]
    demands: dict[Slot, Demand]
    reaches: list[Reach | None]
    last_step: int
    most_cells: int
    check_time: Callable[[], None]
    has_planes: bool = False

    def grid(self, slot: Slot, extents: list[Range], faces: list[np.ndarray], fixed: Grid | None = None) -> Grid:
        """A slot's grid. A column with no noise takes the edges of ``fixed``, since there a mean is the next state."""
        kept = [fixed.edges[axis] if fixed and reach is None else None for axis, reach in enumerate(self.reaches)]
        return placed(extents, self.cells(slot), self.demands.get(slot), faces, kept)


@dataclass
class Layer:
    """One step. The arrays of booleans have the shape of ``grid``.

    Attributes:
        slot: The first step that has its grids.
        grid: Of its states.
        may_fail: Where the upper bound is 1, whatever follows.
        must_fail: Where the lower bound is.
        may_succeed: Where the lower bound is 0, unless it is 1.
        must_succeed: Where the upper bound is.
        open: ``(n,)`` the flat indices of the cells whose successors are followed.
        means: The grid of their means, if there are any.
        boxes: The cells of ``means`` that each can reach.
        kernels: For each column with noise, from ``means`` to the next layer's grid.
        successors: Those of the open cells, if the round has planes.
        indices: ``(2, d, n)`` the first and the last index of each of the ``boxes``, in the same case.
        risks: ``(2, *grid.shape)`` the bounds on R, in float32 after step 0.
        expected: The same for G on ``means``.
        places: ``(2, n)`` the cell of ``means`` that gives each open cell its lower, and its upper bound.
    """

    slot: int
    grid: Grid
    may_fail: np.ndarray
    must_fail: np.ndarray
    may_succeed: np.ndarray
    must_succeed: np.ndarray
    open: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    means: Grid | None = None
    boxes: Boxes | None = None
    kernels: dict[int, Kernel] = field(default_factory=dict)
    successors: Successors | None = None
    indices: Any = None
    risks: Any = None
    expected: Any = None
    places: Any = None

    @property
    def is_undecided(self) -> np.ndarray:
        return ~self.must_fail & ~self.must_succeed


def forward(model: Model, grid: Grid, is_start: np.ndarray, plan: Plan) -> list[Layer]:
    """A layer for each step, from the grid of the starts, until no cell is open or the plan ends."""
    if model.shares_grids and plan.last_step > 1:
        return _shared_layers(model, grid, is_start, plan)
    layers: list[Layer] = []
    is_reached = is_start
    for step in range(plan.last_step + 1):
        layer = _judged(model, grid, step, step)
        layers.append(layer)
        if step == plan.last_step or sum(each.grid.size for each in layers) > plan.most_cells:
            break
        if (found := _successors(model, layer, is_reached, plan, 1 / _CELLS_PER_BLOCK["own"])) is None:
            break
        means = _grid_of_means(model, found, step, plan, None)
        extents = [Range(edges[0], edges[-1]) for edges in means.edges]
        grid = plan.grid((step + 1, "states"), _with_noise(extents, plan), model.faces(step + 1), means)
        is_reached = _reached(_link(model, layer, found, means, grid, plan), means, grid, plan)
    return layers


def _shared_layers(model: Model, start_grid: Grid, is_start: np.ndarray, plan: Plan) -> list[Layer]:
    first = _judged(model, start_grid, 0, 0)
    if (found := _successors(model, first, is_start, plan, 1 / _CELLS_PER_BLOCK["own"])) is None:
        return [first]
    extents = _reachable_extents(model, _with_noise(found.extents(), plan), plan)
    grid = plan.grid((1, "states"), extents, joined_faces([model.faces(1), model.faces(model.horizon)], model.size))
    _link(model, first, found, _grid_of_means(model, found, 0, plan, grid), grid, plan)
    shared = _judged(model, grid, 1, 1)
    if (found := _successors(model, shared, True, plan, plan.last_step / _CELLS_PER_BLOCK["shared"])) is None:
        return [first, shared]
    _link(model, shared, found, _grid_of_means(model, found, 1, plan, grid), grid, plan)
    for kernel in shared.kernels.values():
        kernel.keep()
    return [first, *(replace(shared) for _ in range(1, plan.last_step)), _judged(model, grid, plan.last_step, 1)]


def _reachable_extents(model: Model, extents: list[Range], plan: Plan) -> list[Range]:
    """Widen a box until its open states stay in it, on coarse grids. What still leaves it will count as unknown."""
    for _ in range(min(plan.last_step - 1, _SURVEY_STEPS)):
        layer = _judged(model, placed(extents, _SURVEY_CELLS, None, model.faces(1)), 1, -1)
        if (found := _successors(model, layer, True, plan, 0)) is None:
            break
        pairs = list(zip(extents, _with_noise(found.extents(), plan), strict=True))
        if all(old.low <= new.low and new.high <= old.high for old, new in pairs):
            break
        extents = [_hull(old, new) for old, new in pairs]
    return extents


def _hull(old: Range, new: Range) -> Range:
    """Both ranges, and a margin on each side that has grown, so that the growth ends."""
    margin = _SURVEY_MARGIN * (new.high - new.low)
    return Range(
        new.low - margin if new.low < old.low else old.low, new.high + margin if new.high > old.high else old.high
    )


def _with_noise(extents: list[Range], plan: Plan) -> list[Range]:
    """The extents of states, from those of their means."""
    widened = []
    for extent, reach in zip(extents, plan.reaches, strict=True):
        low, high = reach or (0, 0)
        slack = 0 if reach is None else 1e-10 * (extent.magnitude + abs(low) + abs(high))
        widened.append(Range(extent.low + low - slack, extent.high + high + slack))
    return widened


def _judged(model: Model, grid: Grid, step: int, slot: int) -> Layer:
    safe, target = model.memberships(grid, step)
    is_last = step == model.horizon
    return Layer(
        slot,
        grid,
        may_fail=np.broadcast_to(~safe.surely | (is_last & ~target.surely), grid.shape),
        must_fail=np.broadcast_to(~safe.possibly | (is_last & ~target.possibly), grid.shape),
        may_succeed=np.broadcast_to(target.possibly, grid.shape),
        must_succeed=np.broadcast_to(target.surely, grid.shape),
    )


def _successors(model: Model, layer: Layer, is_reached: Any, plan: Plan, blocks_per_cell: float) -> Successors | None:
    """Those of the open cells, where they can be bounded. ``None`` if there are none."""
    plan.check_time()
    cells = np.array(np.nonzero(layer.is_undecided & is_reached), np.int32)
    if not cells.size:
        return None
    budget = int(max(blocks_per_cell * cells.shape[1], _FEWEST_BLOCKS))
    demand = plan.demands.get((layer.slot, "states"))
    found = successors(model.graph(max(layer.slot, 0)), layer.grid, cells, budget, demand, plan.check_time)
    is_known = found.is_known[found.owners]
    return found.of_cells(is_known) if is_known.any() else None


def _grid_of_means(model: Model, found: Successors, slot: int, plan: Plan, following: Grid | None) -> Grid:
    extents = []
    for extent, noise in zip(found.extents(), model.noises, strict=True):
        slack = 0 if noise is None else 2 * noise.slack(extent.magnitude)
        extents.append(Range(extent.low - slack, extent.high + slack))
    # A column with no noise has the same edges as the next states, and so needs their faces.
    faces = [own if noise is None else own[:0] for own, noise in zip(model.faces(slot + 1), model.noises, strict=True)]
    return plan.grid((slot, "means"), extents, faces, following)


def _link(model: Model, layer: Layer, found: Successors, means: Grid, following: Grid, plan: Plan) -> np.ndarray:
    """Give a layer its way to the next grid. Returns the ``(2, d, n)`` indices of its boxes."""
    boxes = found.boxes(means, [None if noise is None else noise.slack for noise in model.noises])
    is_inside = ((boxes[0] >= 0) & (boxes[1] < np.array(means.shape)[:, None])).all(axis=0)
    layer.open = np.ravel_multi_index(tuple(found.cells), layer.grid.shape)[is_inside].astype(np.int32)
    boxes = boxes if is_inside.all() else boxes[:, :, is_inside]
    layer.means = means
    layer.boxes = Boxes(boxes, means.shape)
    if plan.has_planes:
        layer.successors = found.of_cells(is_inside)
        layer.indices = boxes
    for axis, (noise, reach) in enumerate(zip(model.noises, plan.reaches, strict=True)):
        if noise is not None and reach is not None:
            layer.kernels[axis] = Kernel(noise, following.edges[axis], means.edges[axis], reach)
    return boxes


def _reached(boxes: np.ndarray, means: Grid, grid: Grid, plan: Plan) -> np.ndarray:
    """Which cells of the next grid the noise can reach from these boxes of means."""
    is_reached = covered(boxes, means.shape)
    for axis in shrinking_first(means.shape, grid.shape):
        if (reach := plan.reaches[axis]) is not None:
            first = means.edges[axis][1:].searchsorted(grid.edges[axis][:-1] - reach[1], "left")
            stop = means.edges[axis][:-1].searchsorted(grid.edges[axis][1:] - reach[0], "right")
            counts = np.insert(is_reached.cumsum(axis, dtype=np.int16), 0, 0, axis)
            is_reached = counts.take(stop, axis) > counts.take(first, axis)
    return is_reached
