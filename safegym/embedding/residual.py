"""The default method: embed what remains of each step after its conditional mean."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from safegym.embedding.episodes.logged import with_episodes
from safegym.embedding.focus import focused
from safegym.embedding.learning.columns import MAX_LEVELS, Columns
from safegym.embedding.learning.counts import Catalogue, Counts
from safegym.embedding.learning.dynamics import FEW_LEVELS, Dynamics, Smooth
from safegym.embedding.learning.history import History, fit_history, history_gain
from safegym.embedding.learning.kernels import NAMES, Kernel
from safegym.embedding.learning.obstacles import Block, Wall, find_obstacles
from safegym.embedding.learning.wide import Wide
from safegym.embedding.maximal import Maximal, MaximalPolicy
from safegym.embedding.memory import reserve
from safegym.embedding.model import Method, Model
from safegym.embedding.safety import Safety
from safegym.embedding.solvers.choice import STEPS, quick_steps, solve_best, solve_policy
from safegym.embedding.solvers.paths import Walker
from safegym.embedding.solvers.process import SHORT, Process
from safegym.errors import ArgumentError, DataError, LimitError
from safegym.policies import Policy
from safegym.rollouts.seeds import stream
from safegym.rollouts.threads import one_thread
from safegym.specs import Specification
from safegym.transitions import Transitions
from safegym.transitions.episodes import runs

WIDE = 64
"""With more inputs than this, the mean is linear."""
FEWEST_ROWS = 20
MAX_PAIRS = 2**24
MOST_GAIN_LEFT = 0.6
"""If a better Markov model leaves less than this share of what history gained, that was misfit, not hidden state."""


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
        hidden = ", with memory for hidden state" if self._history_gain and not self._network else ""
        return f"Model({self._network or self.dynamics}{hidden}; {len(self.log):,} transitions)"

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(stream(self.seed, purpose))

    @cached_property
    def _chains(self) -> np.ndarray:
        return runs(self.log)[0][~self.log.diverged]

    @cached_property
    @one_thread()
    def _history_gain(self) -> float:
        if not isinstance(self.dynamics, Smooth):
            return 0.0
        return history_gain(self.dynamics, self._chains, self._rng("history"))

    @cached_property
    def _history(self) -> History | None:
        if not isinstance(self.dynamics, Smooth) or not self._history_gain:
            return None
        return fit_history(self.dynamics, self._chains, self._rng("memory"))

    @cached_property
    @one_thread()
    def _network(self) -> Smooth | None:
        """The step from a network. It has no memory, so it serves only where it leaves little for one to explain."""
        if not isinstance(self.dynamics, Smooth):
            return None
        network = self.dynamics.with_network(self._history_gain > 0, self._rng("network"))
        if network is None or not self._history_gain:
            return network
        left = history_gain(network, self._chains, self._rng("history"))
        return network if left < MOST_GAIN_LEFT * self._history_gain else None

    @cached_property
    def _obstacles(self) -> list[Block | Wall]:
        if not isinstance(self.dynamics, Smooth):
            return []
        return find_obstacles(self.dynamics, self.log, self._rng("obstacles"))

    def _process(self, spec: Specification, with_network: bool = False) -> Process:
        near = None if isinstance(self.dynamics, Counts) else focused(self.log, spec)
        model = self if near is None else Residual().fit(near, self.seed)
        if with_network and model._network:
            return Process(model._network, model.log, spec, self.seed, model._obstacles)
        return Process(model.dynamics, model.log, spec, self.seed, model._obstacles, model._history)

    def _evaluate(self, policy: Policy | None, spec: Specification, quick: bool) -> Safety:
        walker = Walker(self._process(spec, with_network=not quick), partial(self.act, policy), self.seed)
        return solve_policy(walker.focused(), policy, quick_steps(policy) if quick else STEPS)

    def _with_episodes(self, safety: Safety, policy: Policy | None) -> Safety:
        if safety.spec.horizon <= SHORT:  # a learned step does not drift far
            return safety
        return with_episodes(safety, self.log, partial(self.act, policy), self.seed)

    def _maximize(self, spec: Specification, actions: np.ndarray) -> Maximal:
        process = self._process(spec)
        if isinstance(process.dynamics, Wide):
            raise LimitError(f"maximize takes at most {WIDE} columns of state and action. Drop some from the log.")
        choose, values, steps = solve_best(process, actions, self._rng("maximize"))
        policy = MaximalPolicy(self.log, spec, actions, choose, process.monitor if process.memory_width else None)
        walker = Walker(process, policy.in_product, self.seed, reads_memory=True)
        return Maximal(policy, solve_policy(walker, policy, steps), values)
