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

MOST_CELLS = 20_000_000
"""Of the grids of states of one round. With the next limit, it keeps the memory under 2 GB."""
_MOST_CELLS_OF_GRID = 4_000_000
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


class Refinement:
    """Bounds some starts, and learns from each round where the next needs its cells.

    Args:
        problem: The closed loop and the spec.
        starts: What to bound.
        sides: The bounds on the risk to improve: 0 for the lower, 1 for the upper.
        allowed: The risk that the threshold allows, if there is one.
        last_step: Episodes are followed this far at first, and farther if that leaves too many open.
        most_cells: Of one round.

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
        most_cells: int = MOST_CELLS,
    ) -> None:
        self.problem = problem
        self.starts = starts
        self.seconds = 0.0
        self.rounds = 0
        self.cells_used = 0
        self._sides = sides
        self._allowed = allowed
        self._last_step = min(last_step, problem.spec.horizon)
        self._most_cells = most_cells
        self._cells = float(_FIRST_CELLS[problem.size] * (_SHARED_GRIDS if problem.shares_grids else 1))
        self._steps = self._last_step + 1
        self._gap = 1.0
        self._duration = 0.0
        self._rounds_at_limit = 0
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
            self._learn()
            affordable = self._affordable_growth(seconds)
            # The last round is to get most of the time, so the one before it grows less.
            self._cells *= affordable if affordable < 1.5 * _GROWTH else np.clip(affordable / _GROWTH, 1.5, _GROWTH)
        grids = _SHARED_GRIDS if self.problem.shares_grids else self._steps
        limit = min(self._most_cells / grids, _MOST_CELLS_OF_GRID, MOST_PER_AXIS**self.problem.size)
        self._rounds_at_limit += self._cells >= limit
        self._cells = min(self._cells, limit)

        plan = self._plan(check_time)
        faces = joined_faces([self.starts.faces(), self.problem.faces(0)], self.problem.size)
        grid = plan.grid((0, "states"), self.starts.extents(), faces)
        layers = forward(self.problem, grid, self.starts.weights(grid) > 0, plan)
        backward(layers, check_time)
        bounds = StartBounds.rounded(self.starts, grid, layers[0].risks)

        self._unlearned = layers, plan, bounds
        self._gap = bounds.mean_gap
        self._steps = len(layers)
        self._duration = time.monotonic() - began
        self.cells_used = sum(layer.grid.size for layer in layers)
        self.seconds += self._duration
        self.rounds += 1
        return bounds

    def _affordable_growth(self, seconds: float) -> float:
        return float((0.88 * max(seconds, 0) / max(self._duration, 1e-3)) ** (1 / _TIME_EXPONENT))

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
            return min(cells * (_EQUAL_SHARE + (1 - _EQUAL_SHARE) * wish), _MOST_CELLS_OF_GRID)

        scale = self._gap if self._allowed is None else self._allowed
        tail = max(_TAIL_SHARE * scale / (size * max(self._last_step, 1)), _LEAST_TAIL)
        reaches = [None if noise is None else noise.reach(tail) for noise in self.problem.noises]
        return Plan(cells_of, self._demands, reaches, self._last_step, int(1.2 * self._most_cells), check_time)


def _first_demands(problem: Problem) -> dict[Slot, Demand]:
    """Shared grids may span far more than episodes visit, so they begin finer where simulated ones went."""
    if not problem.shares_grids:
        return {}
    low = problem.examples.min(axis=0)
    high = problem.examples.max(axis=0)
    margin = (high - low) / 4 + 1e-9 * np.abs(high) + 1e-100
    visited = Demand(Grid(tuple(np.column_stack([low - margin, high + margin]))), [np.ones(1)] * problem.size)
    return {(1, "states"): visited, (1, "means"): visited}
