"""Rounds of the recursion on ever finer grids. Each round is a whole proof by itself."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from safegym.proofs.bounds import StartBounds
from safegym.proofs.grid.cells import MOST_PER_AXIS, Demand, Grid, joined_faces
from safegym.proofs.grid.layers import Layer, Plan, Slot, forward
from safegym.proofs.grid.losses import losses
from safegym.proofs.grid.recursion import backward
from safegym.proofs.problem import Problem
from safegym.proofs.starts import StartBoxes

_MOST_CELLS = {1: 20_000_000, 2: 20_000_000, 3: 16_000_000, 4: 13_000_000}
"""Of the grids of states of one round, by the columns. With the next limit, it keeps the memory under 2 GB."""
_MOST_CELLS_OF_GRID = 3_000_000
_FIRST_CELLS = {1: 64, 2: 256, 3: 1000, 4: 4000}
_SHARED_GRIDS = 12
"""Shared grids take the memory of about this many steps."""
_GROWTH = 4.0
_TIME_EXPONENT = 1.15
"""A round's time grows with this power of its cells, since the noise spans more of them."""
_ROUNDS_AT_LIMIT = 3
"""At the limit of memory, further rounds can only move the edges."""
_EQUAL_SHARE = 0.04
"""Of a round's cells, this share is divided equally among its grids, and the rest by their losses."""
_TAIL_SHARE = 1e-4
"""The noise's tails that are not followed add about this share of the gap, or of the allowed risk."""
_SATURATED = 0.2
_LEAST_TAIL = 1e-30
_PLANES_TIME = 4.0
_PLANES_MEMORY = 1.5
"""Planes multiply the time and the memory of a round by about these."""
_PLANES_GAP = 0.9
_PLANES_RETRY = 16
"""Planes are tried once the gap is below the first, and again when the cells have grown by the second."""
_PLANES_WIDTH = 0.5
"""In interquartile ranges of the noise."""
_PLANES_START_SHARE = 0.25
"""With planes, the starts get this share of their usual cells, which keeps the proof's file about as small."""


class Refinement:
    """Bounds some starts, and learns from each round where the next needs its cells.

    Args:
        problem: The closed loop and the spec.
        starts: What to bound.
        sides: The bounds on the risk to improve: 0 for the lower, 1 for the upper.
        allowed: The risk that the threshold allows, if there is one.
        last_step: Episodes are followed this far at first, and farther if that leaves too many open.
        memory_share: The share of the memory that it may take.

    Attributes:
        seconds: The time of all its rounds.
        rounds: How many are complete.
        cells_used: The cells of states in the last.
    """

    def __init__(
        self,
        problem: Problem,
        starts: StartBoxes,
        sides: list[int],
        allowed: float | None,
        last_step: int,
        memory_share: float = 1.0,
    ) -> None:
        self.problem = problem
        self.starts = starts
        self.seconds = 0.0
        self.rounds = 0
        self.cells_used = 0
        self._sides = sides
        self._allowed = allowed
        self._last_step = min(last_step, problem.spec.horizon)
        self._most_cells = memory_share * _MOST_CELLS[problem.size]
        self._cells = float(_FIRST_CELLS[problem.size] * (_SHARED_GRIDS if problem.shares_grids else 1))
        self._steps = self._last_step + 1
        self._gap = 1.0
        self._duration = 0.0
        self._rounds_at_limit = 0
        self._has_planes = False
        self._cells_for_planes = 0.0
        self._demands = _first_demands(problem)
        self._unlearned: tuple[list[Layer], Plan, StartBounds] | None = None

    def can_improve(self, seconds: float) -> bool:
        """Whether another round fits into the memory, and should fit into this time."""
        return self._rounds_at_limit < _ROUNDS_AT_LIMIT and (not self.rounds or self._affordable_growth(seconds) >= 1)

    @property
    def is_at_limit(self) -> bool:
        return self._rounds_at_limit >= _ROUNDS_AT_LIMIT

    def run_round(self, seconds: float, check_time: Callable[[], None]) -> StartBounds:
        """Bound the starts again, on grids that are as much finer as the ``seconds`` that are left allow."""
        began = time.monotonic()
        if self.rounds:
            affordable = self._affordable_growth(seconds)
            self._choose_planes()
            self._learn()
            # The last round is to get most of the time, so the one before it grows less.
            self._cells *= affordable if affordable < 1.5 * _GROWTH else np.clip(affordable / _GROWTH, 1.5, _GROWTH)
        grids = _SHARED_GRIDS if self.problem.shares_grids else self._steps
        limit = min(self._cells_allowed / grids, _MOST_CELLS_OF_GRID, MOST_PER_AXIS**self.problem.size)
        self._rounds_at_limit += self._cells >= limit
        self._cells = min(self._cells, limit)

        plan = self._plan(check_time)
        faces = joined_faces([self.starts.faces(), self.problem.faces(0)], self.problem.size)
        grid = plan.grid((0, "states"), self.starts.extents(), faces)
        layers = forward(self.problem, grid, self.starts.weights(grid) > 0, plan)
        bounds = StartBounds.rounded(self.starts, grid, *backward(layers, check_time))

        self._unlearned = layers, plan, bounds
        self._gap = bounds.mean_gap
        self._steps = len(layers)
        self._duration = time.monotonic() - began
        self.cells_used = sum(layer.grid.size for layer in layers)
        self.seconds += self._duration
        self.rounds += 1
        return bounds

    @property
    def _cells_allowed(self) -> float:
        return self._most_cells / (_PLANES_MEMORY if self._has_planes else 1)

    def _affordable_growth(self, seconds: float) -> float:
        return float((0.88 * max(seconds, 0) / max(self._duration, 1e-3)) ** (1 / _TIME_EXPONENT))

    def _choose_planes(self) -> None:
        """Use planes where they narrow the gap by more than their time would, if it were spent on cells."""
        if self._unlearned is None:
            return
        layers, _, bounds = self._unlearned
        gap = bounds.worst[1] if self._sides == [1] else bounds.mean_gap
        if self._has_planes:
            flat_gap = (bounds.weights * (layers[0].risks[1] - layers[0].risks[0])).sum()
            if flat_gap < bounds.mean_gap * _PLANES_TIME ** (0.8 / self.problem.size):
                self._has_planes = False
                self._cells *= _PLANES_TIME
                self._cells_for_planes = _PLANES_RETRY * self._cells
        elif self._cells >= self._cells_for_planes and gap < _PLANES_GAP and _resolves_noise(layers):
            self._has_planes = True
            self._cells /= _PLANES_TIME

    def _learn(self) -> None:
        """Find the last round's losses. That waits until now, since the final round needs none."""
        if self._unlearned is None:
            return
        layers, plan, bounds = self._unlearned
        self._unlearned = None
        weights = bounds.weights
        if self._allowed is not None and (is_open := (weights > 0) & (bounds.risks[1] > self._allowed)).any():
            weights = weights * is_open
        self._demands, still_open = losses(layers, weights / weights.sum(), self._sides, plan.check_time)
        # While the upper bound is saturated, mass stays open because the cells are coarse, and not for lack of steps.
        needs_steps = still_open > 0.1 * min(self._gap, self._allowed or 1) and still_open < _SATURATED
        if len(layers) > self._last_step and needs_steps:
            self._last_step = min(self._last_step * 3 // 2 + 1, self.problem.spec.horizon)
            self._steps = self._last_step + 1

    def _plan(self, check_time: Callable[[], None]) -> Plan:
        size = self.problem.size
        # A grid of n cells loses its difficulty over n^(1/d). The sum is least with n ∝ difficulty^(d / (d + 1)).
        wishes = {slot: np.prod(demand.difficulties() ** (1 / (size + 1))) for slot, demand in self._demands.items()}
        mean_wish = np.mean(list(wishes.values())) if wishes else 0.0
        cells = self._cells

        def cells_of(slot: Slot) -> float:
            if self.problem.shares_grids and slot[0]:
                return cells
            wish = wishes.get(slot, 0) / mean_wish if mean_wish else 1
            if self._has_planes and slot == (0, "states"):
                wish *= _PLANES_START_SHARE
            return min(cells * (_EQUAL_SHARE + (1 - _EQUAL_SHARE) * wish), _MOST_CELLS_OF_GRID)

        scale = self._gap if self._allowed is None else self._allowed
        tail = max(_TAIL_SHARE * scale / (size * max(self._last_step, 1)), _LEAST_TAIL)
        reaches = [None if noise is None else noise.reach(tail) for noise in self.problem.noises]
        return Plan(
            cells_of,
            self._demands,
            reaches,
            self._last_step,
            int(1.3 * self._cells_allowed),
            check_time,
            self._has_planes,
        )


def _resolves_noise(layers: list[Layer]) -> bool:
    """Whether most intervals of means are narrower than the noise, so that G is smooth on their scale."""
    kernels = [kernel for layer in layers for kernel in layer.kernels.values()]
    widths = [np.median(np.diff(kernel.mean_edges)) / kernel.noise.spread for kernel in kernels]
    return bool(widths) and bool(np.median(widths) <= _PLANES_WIDTH)


def _first_demands(problem: Problem) -> dict[Slot, Demand]:
    """Shared grids may span far more than episodes visit, so they begin finer where simulated ones went."""
    if not problem.shares_grids:
        return {}
    low = problem.examples.min(axis=0)
    high = problem.examples.max(axis=0)
    margin = (high - low) / 4 + 1e-9 * np.abs(high) + 1e-100
    visited = Demand(Grid(tuple(np.column_stack([low - margin, high + margin]))), [np.ones(1)] * problem.size)
    return {(1, "states"): visited, (1, "means"): visited}
