"""Which cells cause the gap between the bounds. It steers the next grids, and has no part in soundness.

Each bound is the risk of a Markov chain, in which a cell always moves to its best or its worst mean. A cell's width
costs that chain about the mass that passes through the cell, times how much the bound changes across it. That misses
cells that are so coarse that the chain can circle among them, with bounds that are flat at 0 and 1. So mass that
passes through cells with a wide gap is charged too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safegym.proofs.grid.cells import Demand, Grid, on_axis, shrinking_first
from safegym.proofs.grid.layers import Layer, Slot

_FLAT_WEIGHT = 4.0
"""Where the gap is 1 all along the chain, the second charge is this many times the first."""
_LEAST_MASS = 1e-30


@dataclass
class _Charges:
    """Those of one grid: by ``changes`` for each interval of each axis, and Σ mass × gap and × gap³ for each cell."""

    grid: Grid
    changes: list[np.ndarray]
    gaps: np.ndarray
    wide_gaps: np.ndarray

    @classmethod
    def none(cls, grid: Grid) -> _Charges:
        return cls(grid, [np.zeros(count) for count in grid.shape], *np.zeros((2, *grid.shape), np.float32))

    def add(self, masses: np.ndarray, bounds: np.ndarray, sides: list[int], layer: Layer | None) -> None:
        """Charge ``(len(sides), *shape)`` masses. ``layer`` is given for a grid of states."""
        masses = masses.astype(np.float32)
        gap = bounds[1] - bounds[0]
        weighted = masses.sum(axis=0) * gap
        self.gaps += weighted
        self.wide_gaps += weighted * np.square(gap)
        for axis, loss in enumerate(self.changes):
            before, after = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
            counts = True if layer is None else _costly_changes(layer, before, after)
            for side, mass in zip(sides, masses, strict=True):
                change = np.abs(np.diff(bounds[side], axis=axis)) * counts
                loss[:-1] += _marginal(mass[before] * change, axis) / 2
                loss[1:] += _marginal(mass[after] * change, axis) / 2


def _costly_changes(layer: Layer, before: tuple[slice, ...], after: tuple[slice, ...]) -> np.ndarray:
    """A jump at a face that lies on an edge costs nothing, so only followed cells and those on a set's edge count."""
    is_followed = np.zeros(layer.grid.shape, bool)
    is_followed.reshape(-1)[layer.open] = True
    is_on_edge = ~layer.must_fail & (layer.may_fail | (layer.may_succeed & ~layer.must_succeed))
    return (is_followed[before] & is_followed[after]) | is_on_edge[before] | is_on_edge[after]


def _marginal(values: np.ndarray, axis: int) -> np.ndarray:
    return values.sum(axis=tuple(other for other in range(values.ndim) if other != axis)).astype(float)


def losses(
    layers: list[Layer], weights: np.ndarray, sides: list[int], check_time: Callable[[], None]
) -> tuple[dict[Slot, Demand], float]:
    """Follow the chains from the starts.

    Args:
        layers: After the backward pass.
        weights: The mass of each cell of step 0.
        sides: The bounds to improve: 0 for the lower, 1 for the upper.
        check_time: Is called often, and may raise.

    Returns:
        The demand of each grid, and the share of the mass that is still open in the last layer.
    """
    charges: dict[Slot, _Charges] = {}

    def charges_of(slot: Slot, grid: Grid) -> _Charges:
        return charges[slot] if slot in charges else charges.setdefault(slot, _Charges.none(grid))

    masses = np.array([weights] * len(sides))
    for _, group in itertools.groupby(enumerate(layers), lambda each: id(each[1].risks)):
        on_states = on_means = np.zeros(1)
        for step, layer in group:
            check_time()
            on_states = on_states + masses
            if layer.means is not None:
                masses = _on_means(layer, layer.means, masses, sides)
                on_means = on_means + masses
                masses = _on_states(layer, layers[step + 1].grid, masses)
        charges_of((layer.slot, "states"), layer.grid).add(on_states, layer.risks, sides, layer)
        if layer.means is not None:
            charges_of((layer.slot, "means"), layer.means).add(on_means, layer.expected, sides, None)
    return _demands(charges), float(masses[:, layers[-1].is_undecided].sum() / len(sides))


def _on_means(layer: Layer, means: Grid, masses: np.ndarray, sides: list[int]) -> np.ndarray:
    pairs = zip(sides, masses, strict=True)
    moved = [np.bincount(layer.places[side], mass.reshape(-1)[layer.open], means.size) for side, mass in pairs]
    return np.reshape(moved, (len(sides), *means.shape))


def _on_states(layer: Layer, following: Grid, masses: np.ndarray) -> np.ndarray:
    for axis in shrinking_first(masses.shape[1:], following.shape):
        if axis in layer.kernels:
            masses = on_axis(layer.kernels[axis].spread, masses, axis)
    return np.where(masses > _LEAST_MASS, masses, 0)


def _demands(charges: dict[Slot, _Charges]) -> dict[Slot, Demand]:
    changes = sum(np.mean([loss.sum() for loss in each.changes]) for each in charges.values())
    gaps = sum(each.gaps.sum(dtype=float) for each in charges.values())
    weight = _FLAT_WEIGHT * (changes or 1) / gaps if gaps > 0 else 0
    demands = {}
    for slot, each in charges.items():
        # The chain passes the starts only once, so it cannot circle there.
        own = 0 if slot == (0, "states") and changes else weight
        found = [loss + own * _marginal(each.wide_gaps, axis) for axis, loss in enumerate(each.changes)]
        demands[slot] = Demand(each.grid, [np.maximum(loss, 0) for loss in found], each.gaps)
    return demands
