"""Backward recursion on a grid, for states with at most two continuous columns.

Successors are judged exactly. Only the value of going on is interpolated, and noise has made that smooth.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from safegym.embedding.learning.columns import Columns, nearest
from safegym.embedding.maximal import ActionValues, Choice
from safegym.embedding.safety import SUCCESS, UNKNOWN
from safegym.embedding.solvers.lookahead import Lookahead, strata
from safegym.embedding.solvers.paths import Walker
from safegym.embedding.solvers.process import SHORT, Process
from safegym.embedding.solvers.table import Backup, TableChoice, TableSafety, blank_values, interpolate
from safegym.frames import Frame
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.specs import Outcome

MAX_CATEGORIES = 8
ROUGHEST = 0.2
"""A second difference of V above this means that the grid is too coarse to interpolate it."""
BATCH_DRAWS = 2**16


@dataclass(frozen=True, eq=False)
class Lattice:
    """``side`` nodes from ``low`` to ``high`` in each continuous column, for each combination of the categories."""

    columns: Columns
    low: np.ndarray
    high: np.ndarray
    side: int

    @staticmethod
    def suits(columns: Columns) -> bool:
        continuous = not (columns.whole[columns.numeric].any() or columns.angles)
        return continuous and 1 <= len(columns.numeric) <= 2 and math.prod(map(len, columns.levels)) <= MAX_CATEGORIES

    @classmethod
    def over(cls, process: Process, side: int, rng: np.random.Generator) -> Lattice:
        """It spans the part of the support in which the question can be open."""
        columns, spec, log = process.dynamics.states, process.spec, process.log
        low, high = columns.reach()
        probes = np.vstack([rng.uniform(low, high, (8192, len(low))), log.states[:: 1 + len(log) // 4096]]).T.copy()
        columns.snap(probes)
        steps = range(spec.horizon if spec.time_varying else 1)
        going = np.any([spec.judge(Frame(probes.T, log.layout, step)) == Outcome.OPEN for step in steps], axis=0)
        if going.sum() >= 10:
            first, last = probes[:, going].min(axis=1), probes[:, going].max(axis=1)
            pad = (last - first) * 12 / going.sum() + 1e-3 * (high - low)
            low, high = np.maximum(low, first - pad), np.minimum(high, last + pad)
        return cls(columns, low[columns.numeric], high[columns.numeric], side * 4 ** (2 - len(columns.numeric)))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*map(len, self.columns.levels), *[self.side] * len(self.low))

    def __len__(self) -> int:
        return math.prod(self.shape)

    def states(self) -> np.ndarray:
        """``(M, d)``."""
        columns = self.columns
        axes = [*columns.levels, *np.linspace(self.low, self.high, self.side).T]
        states = np.repeat(columns.low[:, None], len(self), axis=1)
        states[[*columns.categories, *columns.numeric]] = np.reshape(np.meshgrid(*axes, indexing="ij"), (len(axes), -1))
        return states.T

    def locate(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, columns = states.T, self.columns
        inside, indices = columns.covers(values), np.zeros((1, len(states)), np.int32)
        weights = np.ones((1, len(states)), np.float32)
        for column, levels in zip(columns.categories, columns.levels, strict=True):
            indices = indices * len(levels) + nearest(levels, values[column]).astype(np.int32)
        for column, low, high in zip(columns.numeric, self.low, self.high, strict=True):
            place = ((values[column] - low) * ((self.side - 1) / (high - low))).clip(0, self.side - 1.0001).astype("f")
            cell = place.astype(np.int32)
            indices, above = indices * self.side + cell, weights * (place - cell.astype("f"))
            indices, weights = np.vstack([indices, indices + 1]), np.vstack([weights - above, above])
        indices[:, ~inside] = len(self)
        return indices, weights


def _backup(
    process: Process, lattice: Lattice, states: np.ndarray, actions: np.ndarray, offsets: np.ndarray, draws: int
) -> Callable[[int, int], Backup]:
    """A function from a step and a member to the backup of the pairs of rows of ``states`` and ``actions``."""

    def build(step: int, member: int) -> Backup:
        parts, batch = [], BATCH_DRAWS // draws
        for start in range(0, len(states), batch):
            part = slice(start, start + batch)
            before = Frame(states[part], process.log.layout, step)
            after, outcome, covered = process.step(before, actions[part], strata(draws, offsets[part]), member)
            chances = np.repeat((covered / draws).astype(np.float32), draws)
            parts.append(Backup.of(lattice, np.arange(len(before) + 1) * draws, chances, after.states, outcome))
            if process.spec.horizon > SHORT:  # a smaller matrix repays the sorting
                parts[-1].onward.sum_duplicates()
        return Backup(np.vstack([part.decided for part in parts]), sparse.vstack([part.onward for part in parts]))

    return build


def on_lattice(walker: Walker, time_varying: bool) -> TableSafety | None:
    """The safety of the walker's policy; ``None`` if it is random, or gives values that a grid cannot follow."""
    process, spec = walker.process, walker.process.spec
    rng = np.random.default_rng(sequence := stream(walker.seed, "lattice"))
    lattice = Lattice.over(process, 44, rng)
    states, offsets, builders = lattice.states().astype(process.dtype), rng.random(len(lattice)), []
    with seeded_globals(sequence):
        for step in range(spec.horizon if time_varying else 1):
            actions, again = (walker.act(Frame(states, process.log.layout, step), rng) for _ in range(2))
            if not np.array_equal(actions, again):
                return None
            builders.append(_backup(process, lattice, states, actions, offsets, 256))

    def solve(member: int) -> np.ndarray:
        values = blank_values(lattice, spec.horizon)
        for step in reversed(range(spec.horizon)):
            if time_varying or spec.time_varying or step >= spec.horizon - 2:
                backup = builders[step * time_varying](step, member)
            values[step, :-1] = backup(values[step + 1])
        return values

    safety = TableSafety(walker, lattice, solve, 0.01)
    grids = safety.values[:, :-1].reshape(-1, *lattice.shape, 3)
    known = np.where(grids[..., UNKNOWN] < 0.5, grids[..., SUCCESS], np.nan)
    rough = any((np.abs(np.diff(known, 2, axis=-1 - axis)) > ROUGHEST).any() for axis in range(len(lattice.low)))
    return None if rough else safety


def best_on_lattice(process: Process, candidates: np.ndarray, rng: np.random.Generator) -> tuple[Choice, ActionValues]:
    """Dynamic programming over the candidates (the thesis's eq. 2.27 and 2.36)."""
    from scipy.ndimage import gaussian_filter

    spec, count = process.spec, len(candidates)
    lattice = Lattice.over(process, 64 if spec.horizon <= SHORT or spec.time_varying else 96, rng)
    nodes = lattice.states().astype(process.dtype)
    pairs = np.repeat(nodes, count, axis=0), np.tile(candidates, (len(nodes), 1))
    draws = int(np.clip(6e6 / len(pairs[0]) / (spec.horizon**0.5 if spec.time_varying else 1), 8, 256))
    build = _backup(process, lattice, *pairs, np.repeat(rng.random(len(nodes)), count), draws)
    moved, _ = process.dynamics.step(pairs[0].T, pairs[1].T, strata(4, np.full(len(pairs[0]), 0.5))[0], 0)
    heading, shares = lattice.locate(moved.reshape(len(moved), -1, 4).mean(axis=2).T)
    values = np.ascontiguousarray(blank_values(lattice, spec.horizon)[:, :, SUCCESS])
    table = np.zeros((spec.horizon, len(lattice) + 1), np.int16)
    blur = [0] * len(lattice.columns.levels) + [lattice.side / 10] * len(lattice.low)
    for step in reversed(range(spec.horizon)):
        if spec.time_varying or step >= spec.horizon - 2:
            backup, outcome = build(step, 0), spec.judge(Frame(nodes, process.log.layout, step + 1))
        each = (backup.decided[:, SUCCESS] + backup.onward @ values[step + 1]).reshape(-1, count)
        # Finitely many draws leave many actions tied at 1. The one that heads for the best surroundings wins.
        later = np.where(outcome == Outcome.OPEN, values[step + 1, :-1], outcome == Outcome.SUCCESS)
        around = np.append(gaussian_filter(later.reshape(lattice.shape), blur, mode="constant"), 0)
        table[step, :-1] = (each + 1e-3 * (around.take(heading) * shares).sum(axis=0).reshape(-1, count)).argmax(axis=1)
        values[step, :-1] = each.max(axis=1)
    return TableChoice(lattice, table), Lookahead(
        process, partial(_later, lattice, values), max(64, 4096 // (count + 1))
    )


def _later(lattice: Lattice, values: np.ndarray, states: np.ndarray, step: int) -> np.ndarray:
    return interpolate(lattice, values[step], states)
