"""The default method: each step is a fitted conditional mean plus a residual drawn from the log."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from safegym.embedding.episodes.logged import with_episodes
from safegym.embedding.learning.columns import MAX_LEVELS, Columns
from safegym.embedding.learning.counts import Counts, RowIndex
from safegym.embedding.learning.dynamics import FEW_LEVELS, SmoothDynamics, StepModel
from safegym.embedding.learning.history import HiddenStateModel, fit_history, history_gain
from safegym.embedding.learning.kernels import NAMES, Kernel
from safegym.embedding.learning.obstacles import Hole, Wall, find_obstacles
from safegym.embedding.learning.wide import SparseLinearDynamics
from safegym.embedding.maximal import Maximal, MaximalPolicy
from safegym.embedding.memory_limit import check_memory
from safegym.embedding.method import Estimator, Method
from safegym.embedding.runaway import without_runaways
from safegym.embedding.safety import Safety
from safegym.embedding.solvers.choice import STEPS, quick_steps, solve_best, solve_policy
from safegym.embedding.solvers.process import SHORT, Process
from safegym.embedding.solvers.simulator import Simulator
from safegym.errors import ArgumentError, DataError, LimitError
from safegym.policies import Policy
from safegym.rollouts.seeds import stream
from safegym.rollouts.threads import one_thread
from safegym.specs import Specification
from safegym.transitions import Transitions
from safegym.transitions.episodes import runs

MAX_KERNEL_INPUTS = 64
"""With more encoded columns of state and action than this, the mean is linear."""
FEWEST_ROWS = 20
"""The fewest finite transitions from which a system with continuous states is fitted."""
MAX_PAIRS = 2**24
"""The most pairs of a state and an action for which a table of counts is built."""
MOST_GAIN_LEFT = 0.6
"""If the network leaves less than this share of the error that history explained, the cause was misfit and not hidden
state.
"""
MIN_VISITS = 5
"""Whole-number states are counted as a finite system if each logged (x, u) occurs this often on average."""


@dataclass(frozen=True)
class Residual(Method):
    """The default method: x′ = x + m(x, u) + ε, with m a kernel regression and ε a residual logged near (x, u).

    A finite system is counted instead, and one with more than 64 inputs gets a sparse linear mean.

    Args:
        kernel: ``"gaussian"``, ``"laplacian"``, ``"polynomial"``, ``"linear"``, or a function from batches ``(a, D)``
            and ``(b, D)`` of standardised inputs to ``(a, b)`` values. By default the data choose the kernel. They
            always choose its bandwidths.

    Raises:
        ArgumentError: If ``kernel`` is neither a function nor one of those names.
    """

    kernel: Kernel | None = None

    def __post_init__(self) -> None:
        if not (self.kernel is None or callable(self.kernel) or self.kernel in NAMES):
            raise ArgumentError(f"The kernel is {self.kernel!r}. Give a function, or one of: {', '.join(NAMES)}.")

    def fit(self, log: Transitions, seed: int) -> ResidualEstimator:
        rng = np.random.default_rng(stream(seed, "fit"))
        return ResidualEstimator(log, seed, self.kernel, self._dynamics(log, rng))

    def _dynamics(self, log: Transitions, rng: np.random.Generator) -> StepModel:
        """Choose and fit the one-step model: counts, a kernel regression, or a sparse linear regression."""
        actions = np.empty((len(log), 0), np.float32) if log.actions is None else log.actions
        size = log.layout.size + actions.shape[1]
        what = f"Fitting {len(log):,} transitions of {size:,} columns"
        bytes_per_row = 64 * size + 100  # room for eight copies in double precision, and for indices
        check_memory(len(log) * bytes_per_row, what, "Fit a part of the log, as in log.take(slice(n)), or drop columns")
        finite = ~log.diverged
        needed = 1 if log.layout.discrete.all() else FEWEST_ROWS
        if finite.sum() < needed:
            raise DataError(f"The log has {finite.sum()} finite transitions. Collect at least {FEWEST_ROWS}.")
        # The learning package takes arrays column-first: (d, n), not (n, d).
        before, taken, after = (rows.T.compress(finite, axis=1) for rows in (log.states, actions, log.next_states))
        # Whole numbers with many values are counts or readings, whose order matters, unless the space says otherwise.
        states = Columns.of(np.hstack([before, after]), np.where(log.layout.discrete, MAX_LEVELS, FEW_LEVELS))
        action_columns = Columns.of(taken)
        columns = (states, action_columns)
        if self.kernel is None and _should_count(log, states, actions):
            return Counts.fit(columns, log.states, actions, log.next_states)
        if states.width + action_columns.width <= MAX_KERNEL_INPUTS and log.layout.size <= 2 * MAX_KERNEL_INPUTS:
            episode_ids = np.arange(len(log)) if log.episode is None else np.unique(log.episode, return_inverse=True)[1]
            return SmoothDynamics.fit(columns, (before, taken, after), episode_ids[finite], self.kernel, rng)
        if self.kernel not in (None, "linear"):
            raise LimitError(
                f"A kernel takes at most {MAX_KERNEL_INPUTS} inputs, and the log has {size:,}. Leave kernel= out."
            )
        return SparseLinearDynamics.fit(columns, (before, taken, after), rng)


def _should_count(log: Transitions, states: Columns, actions: np.ndarray) -> bool:
    """Whether to treat the system as finite: the spaces say so, or each (x, u) recurs often in the log."""
    if not states.whole[states.numeric].all() or len(states.low) > 4 * MAX_KERNEL_INPUTS:
        return False
    choices = len(RowIndex.of(actions))
    if len(RowIndex.of(log.states)) * choices > MAX_PAIRS:
        return False
    declared = log.layout.size == 1 and log.layout.discrete.all() and (actions % 1 == 0).all()
    return bool(declared) or len(log) >= MIN_VISITS * len(RowIndex.of(np.hstack([log.states, actions])))


@dataclass(frozen=True, eq=False)
class ResidualEstimator(Estimator):
    """A log with its Markov one-step model. The refinements of that model are fitted when first needed.

    Each refinement has its own stream of random numbers, so the order of the user's questions changes no answer.

    Attributes:
        kernel: As the user gave it to ``Residual``.
        dynamics: The Markov model.
    """

    kernel: Kernel | None
    dynamics: StepModel

    def brief(self) -> str:
        return f"{self.dynamics}; {len(self.log):,} transitions"

    def summary(self) -> str:
        hidden = ", with memory for hidden state" if self._history_gain and not self._network else ""
        return f"{self._network or self.dynamics}{hidden}; {len(self.log):,} transitions"

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(stream(self.seed, purpose))

    @cached_property
    def _run_ids(self) -> np.ndarray:
        """For each finite transition, the number of its run of consecutive steps."""
        return runs(self.log)[0][~self.log.diverged]

    @cached_property
    @one_thread()
    def _history_gain(self) -> float:
        """How much earlier steps predict of the residuals; 0 if the state appears to be Markov."""
        if not isinstance(self.dynamics, SmoothDynamics):
            return 0.0
        return history_gain(self.dynamics, self._run_ids, self._rng("history"))

    @cached_property
    def _history(self) -> HiddenStateModel | None:
        if not isinstance(self.dynamics, SmoothDynamics) or not self._history_gain:
            return None
        return fit_history(self.dynamics, self._run_ids, self._rng("memory"))

    @cached_property
    @one_thread()
    def _network(self) -> SmoothDynamics | None:
        """The neural one-step model, if it suits. It has no memory, so it must leave little for history to explain."""
        if not isinstance(self.dynamics, SmoothDynamics):
            return None
        network = self.dynamics.with_network(self._history_gain > 0, self._rng("network"))
        if network is None or not self._history_gain:
            return network
        left = history_gain(network, self._run_ids, self._rng("history"))
        return network if left < MOST_GAIN_LEFT * self._history_gain else None

    @cached_property
    def _obstacles(self) -> list[Hole | Wall]:
        if not isinstance(self.dynamics, SmoothDynamics):
            return []
        return find_obstacles(self.dynamics, self.log, self._rng("obstacles"))

    def _process(self, spec: Specification, with_network: bool = False) -> Process:
        """The learned system joined with the spec's monitor. If the log ran away, its relevant part is fitted anew."""
        fitted = self
        if not isinstance(self.dynamics, Counts):
            relevant = without_runaways(self.log, spec)
            if relevant is not None:
                fitted = Residual().fit(relevant, self.seed)
        if with_network and fitted._network:
            return Process(fitted._network, fitted.log, spec, self.seed, fitted._obstacles)
        return Process(fitted.dynamics, fitted.log, spec, self.seed, fitted._obstacles, fitted._history)

    def evaluate(self, policy: Policy | None, spec: Specification, quick: bool) -> Safety:
        simulator = Simulator(self._process(spec, with_network=not quick), partial(self.act, policy), self.seed)
        return solve_policy(simulator.specialised(), policy, quick_steps(policy) if quick else STEPS)

    def with_episodes(self, safety: Safety, policy: Policy | None) -> Safety:
        if safety.spec.horizon <= SHORT:  # a learned step does not drift far
            return safety
        return with_episodes(safety, self.log, partial(self.act, policy), self.seed)

    def maximize(self, spec: Specification, actions: np.ndarray) -> Maximal:
        process = self._process(spec)
        if isinstance(process.dynamics, SparseLinearDynamics):
            raise LimitError(
                f"maximize takes at most {MAX_KERNEL_INPUTS} columns of state and action. Drop some from the log."
            )
        choose, values, steps = solve_best(process, actions, self._rng("maximize"))
        monitor = process.monitor if process.memory_width else None
        policy = MaximalPolicy(self.log, spec, actions, choose, monitor)
        simulator = Simulator(process, policy.in_product, self.seed, reads_memory=True)
        return Maximal(policy, solve_policy(simulator, policy, steps), values)
