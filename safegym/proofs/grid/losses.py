"""Which cells cause the gap between the bounds. It steers the next grids, and has no part in soundness.

Each bound is the risk of a Markov chain, in which a cell always moves to its best or its worst mean. A cell's width
costs that chain about the mass that passes through the cell, times how much the bound changes across it.
"""

from __future__ import annotations

import numpy as np

from safegym.proofs.grid.cells import Demand, Grid
from safegym.proofs.grid.recursion import Layer, Model, Plan, Slot, on_axis, shrinking_first

_FLAT_SHARE = 0.05
"""Where both bounds are flat but far apart, this share of the gap is put down to the cells that the mass visits."""
_LEAST_MASS = 1e-30


def losses(
    model: Model, layers: list[Layer], weights: np.ndarray, sides: list[int], plan: Plan
) -> tuple[dict[Slot, Demand], float]:
    """Follow the chains from the starts.

    Args:
        model: The problem.
        layers: After the backward pass.
        weights: The mass of each cell of step 0.
        sides: The bounds to improve: 0 for the lower, 1 for the upper.
        plan: That of the round.

    Returns:
        The demand of each grid, and the share of the mass that is still open in the last layer.
    """
    demands = {}
    masses = np.array([weights] * len(sides))
    for step, layer in enumerate(layers):
        plan.check_time()
        is_followed = np.zeros(layer.grid.shape, bool)
        is_followed.reshape(-1)[layer.open] = True
        is_on_edge = (layer.may_fail & ~layer.must_fail) | (layer.may_succeed & ~layer.must_succeed & ~layer.must_fail)
        demands[step, "states"] = _demand(layer.grid, masses, layer.risks, sides, is_followed, is_on_edge)
        if layer.means is None:
            break
        moved = [
            np.bincount(layer.places[side], mass.reshape(-1)[layer.open], layer.means.size)
            for side, mass in zip(sides, masses, strict=True)
        ]
        masses = np.reshape(moved, (len(sides), *layer.means.shape))
        demands[step, "means"] = _demand(layer.means, masses, layer.expected, sides, None, None)
        grid = layers[step + 1].grid
        for axis in shrinking_first(layer.means.shape, grid.shape):
            if (noise := model.noises[axis]) is not None:
                arguments = (grid.edges[axis], layer.means.edges[axis], plan.reaches[axis])
                masses = on_axis(masses, axis, noise.spread, *arguments)
        masses = np.where(masses > _LEAST_MASS, masses, 0)
    last = layers[-1]
    return demands, float(masses[:, ~last.must_fail & ~last.must_succeed].sum() / len(sides))


def _demand(
    grid: Grid,
    masses: np.ndarray,
    bounds: np.ndarray,
    sides: list[int],
    is_followed: np.ndarray | None,
    is_on_edge: np.ndarray | None,
) -> Demand:
    """A jump at a face that lies on an edge costs nothing, so only followed cells and those on a set's edge count."""
    masses = masses.astype(np.float32)
    size = len(grid.shape)
    gaps = masses.sum(axis=0) * (bounds[1] - bounds[0])
    found = []
    for axis, count in enumerate(grid.shape):
        others = tuple(other for other in range(size) if other != axis)
        before, after = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
        counts = None
        if is_followed is not None and is_on_edge is not None:
            counts = (is_followed[before] & is_followed[after]) | is_on_edge[before] | is_on_edge[after]
        loss = _FLAT_SHARE * gaps.sum(axis=others, dtype=float) / count
        for side, mass in zip(sides, masses, strict=True):
            change = np.abs(np.diff(bounds[side], axis=axis))
            if counts is not None:
                change *= counts
            loss[:-1] += (mass[before] * change).sum(axis=others) / 2
            loss[1:] += (mass[after] * change).sum(axis=others) / 2
        found.append(np.maximum(loss, 0))
    return Demand(grid, found)
