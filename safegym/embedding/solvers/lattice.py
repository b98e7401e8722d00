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
from safegym.embedding.solvers.process import SHORT, Process
from safegym.embedding.solvers.simulator import Simulator
from safegym.embedding.solvers.table import Backup, TableChoice, TableSafety, empty_value_table, interpolate
from safegym.frames import Frame
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.specs import Outcome

MAX_CATEGORIES = 8
"""The most combinations of categories. Each has its own grid."""
MAX_SECOND_DIFFERENCE = 0.2
"""A second difference of V above this means that the grid is too coarse to interpolate it."""
BATCH_DRAWS = 2**16
"""The most successors that are simulated at once."""
POLICY_SIDE = 44
"""Nodes along each of two columns, for evaluating a policy."""
POLICY_DRAWS = 256
"""Successors of each of those nodes."""
INTERPOLATION_ERROR = 0.01
"""The solver's own error, as the interval allows for it."""
MAXIMIZE_DRAWS = 6e6
"""The budget of successors over all nodes and candidates. Each pair gets 8 to 256."""
TIE_BREAK = 1e-3
"""The weight of the smoothed value around an action's mean successor, next to the action's own value."""
UNIFORM_PROBES = 8192
"""Uniform states that show where the spec is open. About half as many logged states join them."""


@dataclass(frozen=True, eq=False)
class Lattice:
    """``side`` nodes from ``low`` to ``high`` in each continuous column, for each combination of the categories."""

    columns: Columns
    low: np.ndarray
    high: np.ndarray
    side: int

    @staticmethod
    def suits(columns: Columns) -> bool:
        """Whether a grid can cover these columns: one or two continuous ones, no angle, and few categories."""
        continuous = not (columns.whole[columns.numeric].any() or columns.angles)
        return continuous and 1 <= len(columns.numeric) <= 2 and math.prod(map(len, columns.levels)) <= MAX_CATEGORIES

    @classmethod
    def over(cls, process: Process, side: int, rng: np.random.Generator) -> Lattice:
        """A grid over the part of the support in which the spec can be open.

        Args:
            process: The learned system and the spec.
            side: The nodes along each of two continuous columns. A single column gets four times as many.
            rng: Draws the states that find the open region.
        """
        columns = process.dynamics.states
        spec = process.spec
        log = process.log
        low, high = columns.bounds()
        uniform = rng.uniform(low, high, (UNIFORM_PROBES, len(low)))
        logged = log.states[:: 1 + len(log) // (UNIFORM_PROBES // 2)]
        probes = np.vstack([uniform, logged]).T.copy()
        columns.snap(probes)
        steps = range(spec.horizon if spec.time_varying else 1)
        is_open = np.any([spec.judge(Frame(probes.T, log.layout, step)) == Outcome.OPEN for step in steps], axis=0)
        if is_open.sum() >= 10:
            first = probes[:, is_open].min(axis=1)
            last = probes[:, is_open].max(axis=1)
            # Pad by about twelve gaps between probes, since the open region reaches past the outermost ones.
            pad = (last - first) * 12 / is_open.sum() + 1e-3 * (high - low)
            low = np.maximum(low, first - pad)
            high = np.minimum(high, last + pad)
        return cls(columns, low[columns.numeric], high[columns.numeric], side * 4 ** (2 - len(columns.numeric)))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*map(len, self.columns.levels), *[self.side] * len(self.low))

    def __len__(self) -> int:
        return math.prod(self.shape)

    def states(self) -> np.ndarray:
        """The ``(M, d)`` states at the nodes, in the order of their indices."""
        columns = self.columns
        axes = [*columns.levels, *np.linspace(self.low, self.high, self.side).T]
        states = np.repeat(columns.low[:, None], len(self), axis=1)
        states[[*columns.categories, *columns.numeric]] = np.reshape(np.meshgrid(*axes, indexing="ij"), (len(axes), -1))
        return states.T

    def locate(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Multilinear interpolation. See ``NodeSet.locate``."""
        values = states.T
        columns = self.columns
        inside = columns.covers(values)
        indices = np.zeros((1, len(states)), np.int32)
        weights = np.ones((1, len(states)), np.float32)
        for column, levels in zip(columns.categories, columns.levels, strict=True):
            indices = indices * len(levels) + nearest(levels, values[column]).astype(np.int32)
        for column, low, high in zip(columns.numeric, self.low, self.high, strict=True):
            place = (values[column] - low) * ((self.side - 1) / (high - low))
            place = place.clip(0, self.side - 1.0001).astype(np.float32)  # the last node belongs to the last cell
            cell = place.astype(np.int32)
            upper_weights = weights * (place - cell.astype(np.float32))
            lower_nodes = indices * self.side + cell
            indices = np.vstack([lower_nodes, lower_nodes + 1])
            weights = np.vstack([weights - upper_weights, upper_weights])
        indices[:, ~inside] = len(self)
        return indices, weights


def _backup_builder(
    process: Process, lattice: Lattice, states: np.ndarray, actions: np.ndarray, offsets: np.ndarray, draws: int
) -> Callable[[int, int], Backup]:
    """A function from a step and a member to the backup of the pairs of rows of ``states`` and ``actions``."""

    def build(step: int, member: int) -> Backup:
        parts = []
        batch = BATCH_DRAWS // draws
        for start in range(0, len(states), batch):
            part = slice(start, start + batch)
            before = Frame(states[part], process.log.layout, step)
            after, outcome, covered = process.step(before, actions[part], strata(draws, offsets[part]), member)
            probabilities = np.repeat((covered / draws).astype(np.float32), draws)
            parts.append(Backup.of(lattice, np.arange(len(before) + 1) * draws, probabilities, after.states, outcome))
            if process.spec.horizon > SHORT:  # a smaller matrix repays the sorting
                parts[-1].onward.sum_duplicates()
        return Backup(np.vstack([part.decided for part in parts]), sparse.vstack([part.onward for part in parts]))

    return build


def on_lattice(simulator: Simulator, time_varying: bool) -> TableSafety | None:
    """Evaluate a policy by backward recursion on a grid.

    Args:
        simulator: Holds the process and runs the policy.
        time_varying: Whether the policy's action depends on the step.

    Returns:
        The safety function; ``None`` if the policy is stochastic, or its values are too rough to interpolate.
    """
    process = simulator.process
    spec = simulator.process.spec
    rng = np.random.default_rng(sequence := stream(simulator.seed, "lattice"))
    lattice = Lattice.over(process, POLICY_SIDE, rng)
    states = lattice.states().astype(process.dtype)
    offsets = rng.random(len(lattice))
    builders = []
    with seeded_globals(sequence):
        for step in range(spec.horizon if time_varying else 1):
            actions, again = (simulator.act(Frame(states, process.log.layout, step), rng) for _ in range(2))
            if not np.array_equal(actions, again):
                return None
            builders.append(_backup_builder(process, lattice, states, actions, offsets, POLICY_DRAWS))

    def solve(member: int) -> np.ndarray:
        values = empty_value_table(lattice, spec.horizon)
        for step in reversed(range(spec.horizon)):
            if time_varying or spec.time_varying or step >= spec.horizon - 2:
                backup = builders[step if time_varying else 0](step, member)
            values[step, :-1] = backup(values[step + 1])
        return values

    safety = TableSafety(simulator, lattice, solve, INTERPOLATION_ERROR)
    tables = safety.values[:, :-1].reshape(-1, *lattice.shape, 3)
    known = np.where(tables[..., UNKNOWN] < 0.5, tables[..., SUCCESS], np.nan)
    rough = any(
        (np.abs(np.diff(known, 2, axis=-1 - axis)) > MAX_SECOND_DIFFERENCE).any() for axis in range(len(lattice.low))
    )
    return None if rough else safety


def best_on_lattice(process: Process, candidates: np.ndarray, rng: np.random.Generator) -> tuple[Choice, ActionValues]:
    """Dynamic programming on a grid: V_k(x) = max_u E[V_{k+1}(x′) | x, u] (Thorpe, 2019, eq. 2.27 and 2.36).

    Args:
        process: The learned system and the spec, which has no memory.
        candidates: ``(k, m)`` actions.
        rng: For the grid and the successors.

    Returns:
        The best candidate at each node and step, and the action values.
    """
    from scipy.ndimage import gaussian_filter

    spec = process.spec
    count = len(candidates)
    side = 64 if spec.horizon <= SHORT or spec.time_varying else 96  # interpolation blurs more over many steps
    lattice = Lattice.over(process, side, rng)
    nodes = lattice.states().astype(process.dtype)
    pair_states = np.repeat(nodes, count, axis=0)
    pair_actions = np.tile(candidates, (len(nodes), 1))
    rebuild_cost = spec.horizon**0.5 if spec.time_varying else 1  # such a spec needs a new backup at every step
    draws = int(np.clip(MAXIMIZE_DRAWS / len(pair_states) / rebuild_cost, 8, 256))
    offsets = np.repeat(rng.random(len(nodes)), count)  # the actions at one node share their noise
    build = _backup_builder(process, lattice, pair_states, pair_actions, offsets, draws)
    # Where each pair leads on average, from four successors.
    uniforms = strata(4, np.full(len(pair_states), 0.5))[0]
    moved, _ = process.dynamics.step(pair_states.T, pair_actions.T, uniforms, 0)
    mean_nodes, mean_weights = lattice.locate(moved.reshape(len(moved), -1, 4).mean(axis=2).T)
    values = np.ascontiguousarray(empty_value_table(lattice, spec.horizon)[:, :, SUCCESS])
    table = np.zeros((spec.horizon, len(lattice) + 1), np.int16)
    blur = [0] * len(lattice.columns.levels) + [lattice.side / 10] * len(lattice.low)
    for step in reversed(range(spec.horizon)):
        if spec.time_varying or step >= spec.horizon - 2:
            backup = build(step, 0)
            outcome = spec.judge(Frame(nodes, process.log.layout, step + 1))
        action_values = (backup.decided[:, SUCCESS] + backup.onward @ values[step + 1]).reshape(-1, count)
        # Finitely many draws leave many actions tied at 1. The one that heads for the best surroundings wins.
        later = np.where(outcome == Outcome.OPEN, values[step + 1, :-1], outcome == Outcome.SUCCESS)
        around = np.append(gaussian_filter(later.reshape(lattice.shape), blur, mode="constant"), 0)
        surroundings = (around.take(mean_nodes) * mean_weights).sum(axis=0).reshape(-1, count)
        table[step, :-1] = (action_values + TIE_BREAK * surroundings).argmax(axis=1)
        values[step, :-1] = action_values.max(axis=1)
    lookahead_draws = max(64, 4096 // (count + 1))  # shared among the candidates and one further action
    lookahead = Lookahead(process, partial(_interpolated_value, lattice, values), lookahead_draws)
    return TableChoice(lattice, table), lookahead


def _interpolated_value(lattice: Lattice, values: np.ndarray, states: np.ndarray, step: int) -> np.ndarray:
    return interpolate(lattice, values[step], states)
