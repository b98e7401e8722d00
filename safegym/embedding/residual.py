"""The default method: embed what remains of each step after its conditional mean. It picks model and solver."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from safegym.embedding.focus import focused
from safegym.embedding.learning.columns import MAX_LEVELS, Columns
from safegym.embedding.learning.counts import Catalogue, Counts
from safegym.embedding.learning.dynamics import FEW_LEVELS, Dynamics, Smooth
from safegym.embedding.learning.kernels import NAMES, Kernel
from safegym.embedding.learning.obstacles import Block, Wall, find_obstacles
from safegym.embedding.learning.wide import Wide
from safegym.embedding.maximal import Maximal, MaximalPolicy
from safegym.embedding.memory import reserve
from safegym.embedding.model import Method, Model
from safegym.embedding.safety import Safety
from safegym.embedding.solvers.direct import DirectSafety
from safegym.embedding.solvers.finite import best_on_counts, on_counts
from safegym.embedding.solvers.fitted import FittedSafety
from safegym.embedding.solvers.iteration import best_by_iteration
from safegym.embedding.solvers.lattice import Lattice, best_on_lattice, on_lattice
from safegym.embedding.solvers.paths import Walker
from safegym.embedding.solvers.process import SHORT, Process
from safegym.errors import ArgumentError, DataError, LimitError
from safegym.policies import Policy
from safegym.rollouts.seeds import stream
from safegym.specs import ReachAvoid
from safegym.transitions import Transitions

WIDE = 64
"""With more inputs than this, the mean is linear."""
NETWORK_WIDTH = 16
"""With more inputs than this, a network follows the safety function poorly."""
FEWEST_ROWS = 20
MAX_PAIRS = 2**24
STEPS, QUICK_STEPS = 12_000_000, 2_500_000
"""Budgets of simulated steps for a long horizon."""


@dataclass(frozen=True)
class Residual(Method):
    """x' = m(x, u) + ε, with m a kernel regression and ε a residual that was logged near (x, u).

    ``kernel`` is ``"gaussian"``, ``"laplacian"``, ``"polynomial"``, ``"linear"``, or a function from batches ``(a, D)``
    and ``(b, D)`` of standardised inputs to ``(a, b)`` values. By default the data choose, as they do the bandwidths.
    """

    kernel: Kernel | None = None

    def __post_init__(self) -> None:
        if not (self.kernel is None or callable(self.kernel) or self.kernel in NAMES):
            raise ArgumentError(f"The kernel is {self.kernel!r}. Give a function, or one of: {', '.join(NAMES)}.")

    def fit(self, log: Transitions, seed: int) -> ResidualModel:
        return ResidualModel(log, seed, self.kernel, self._dynamics(log, np.random.default_rng(stream(seed, "fit"))))

    def _dynamics(self, log: Transitions, rng: np.random.Generator) -> Dynamics:
        """Counts for a finite system, a kernel regression for up to ``WIDE`` inputs, and else a sparse linear one."""
        actions = np.empty((len(log), 0), np.float32) if log.actions is None else log.actions
        size = log.layout.size + actions.shape[1]
        what = f"Fitting {len(log):,} transitions of {size:,} columns"
        reserve(len(log) * (64 * size + 100), what, "Fit a part of the log, as in log.take(slice(n)), or drop columns")
        finite = ~log.diverged
        if finite.sum() < (1 if log.layout.discrete.all() else FEWEST_ROWS):
            raise DataError(f"The log has {finite.sum()} finite transitions. Collect at least {FEWEST_ROWS}.")
        before, taken, after = (rows.T.compress(finite, axis=1) for rows in (log.states, actions, log.next_states))
        # Whole numbers with many values are counts or readings, whose order matters, unless the space says otherwise.
        states = Columns.of(np.hstack([before, after]), np.where(log.layout.discrete, MAX_LEVELS, FEW_LEVELS))
        columns = states, Columns.of(taken)
        if self.kernel is None and _is_finite(log, states, actions):
            return Counts.fit(columns, log.states, actions, log.next_states)
        if states.width + columns[1].width <= WIDE and log.layout.size <= 2 * WIDE:
            columns = states.with_sensors(before, after), columns[1]
            groups = np.arange(len(log)) if log.episode is None else np.unique(log.episode, return_inverse=True)[1]
            return Smooth.fit(columns, (before, taken, after), groups[finite], self.kernel, rng)
        if self.kernel not in (None, "linear"):
            raise LimitError(f"A kernel takes at most {WIDE} inputs, and the log has {size:,}. Leave kernel= out.")
        return Wide.fit(columns, (before, taken, after), rng)


def _is_finite(log: Transitions, states: Columns, actions: np.ndarray) -> bool:
    """Whether to count: the spaces say that the states are categories, or each pair with an action recurs often."""
    if not states.whole[states.numeric].all() or len(states.low) > 4 * WIDE:
        return False
    choices = len(Catalogue.of(actions))
    if len(Catalogue.of(log.states)) * choices > MAX_PAIRS:
        return False
    declared = log.layout.size == 1 and log.layout.discrete.all() and (actions % 1 == 0).all()
    return bool(declared) or len(log) >= 5 * len(Catalogue.of(np.hstack([log.states, actions])))


@dataclass(frozen=True, eq=False)
class ResidualModel(Model):
    kernel: Kernel | None
    dynamics: Dynamics

    def __repr__(self) -> str:
        return f"Model({self.dynamics}; {len(self.log):,} transitions)"

    @cached_property
    def _obstacles(self) -> list[Block | Wall]:
        rng = np.random.default_rng(stream(self.seed, "obstacles"))
        return find_obstacles(self.dynamics, self.log, rng) if isinstance(self.dynamics, Smooth) else []

    def _process(self, spec: ReachAvoid) -> Process:
        near = None if isinstance(self.dynamics, Counts) else focused(self.log, spec)
        model = self if near is None else Residual().fit(near, self.seed)
        return Process(model.dynamics, model.log, spec, self.seed, model._obstacles)

    def _evaluate(self, policy: Policy | None, spec: ReachAvoid, quick: bool) -> Safety:
        return self._safety(self._process(spec), policy, QUICK_STEPS if quick else STEPS, quick)

    def _safety(self, process: Process, policy: Policy | None, steps: int, quick: bool) -> Safety:
        walker, spec, dynamics = Walker(process, partial(self.act, policy), self.seed), process.spec, process.dynamics
        markov = "total" not in spec.reads
        if isinstance(dynamics, Counts) and markov:
            return on_counts(walker, dynamics, policy)
        short, width = spec.horizon <= SHORT, dynamics.states.width
        gridded = short and spec.horizon and markov and Lattice.suits(dynamics.states)
        if gridded and (safety := on_lattice(walker, bool(policy and policy.time_varying))):
            return safety
        if width > 8 * WIDE:
            return DirectSafety(walker, 16, 0.1) if quick else DirectSafety(walker, 64, 0.025)
        if not quick and (short or width > NETWORK_WIDTH):
            return DirectSafety(walker, 256, 0.01 if short else 0.02)
        return FittedSafety(walker, steps)

    def _maximize(self, spec: ReachAvoid, actions: np.ndarray) -> Maximal:
        process, rng = self._process(spec), np.random.default_rng(stream(self.seed, "maximize"))
        dynamics, steps = process.dynamics, STEPS
        if isinstance(dynamics, Counts):
            choose, values = best_on_counts(process, dynamics, actions)
        elif isinstance(dynamics, Wide):
            raise LimitError(f"maximize takes at most {WIDE} columns of state and action. Drop some from the log.")
        elif Lattice.suits(dynamics.states):
            choose, values = best_on_lattice(process, actions, rng)
        else:
            choose, values = best_by_iteration(process, actions, rng)
            steps = STEPS // len(actions)  # this policy looks ahead, so a step costs more
        policy = MaximalPolicy(self.log, spec, actions, choose)
        return Maximal(policy, self._safety(process, policy, steps, steps < STEPS), values)
