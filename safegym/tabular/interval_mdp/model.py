"""A model learned from counts, with an interval on each probability."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from safegym.mdp import MDP, Grid, States
from safegym.mdp.matrices import as_matrix
from safegym.tabular.interval_mdp.intervals import SampledStarts

UNSEEN = -1
"""The next state of the outcome that stands for all that were never seen."""
EXTRA_STATES = 3
"""``LearnedMDP.with_probabilities`` appends three absorbing states: a goal, a plain end, and an unsafe one."""
_EXTRA_NAMES = "<a goal>", "<an end>", "<never seen>"


class OutcomeCounts(NamedTuple):
    """The distinct outcomes of each state and action, as ``(n,)`` arrays.

    Attributes:
        row: ``state * A + action``, ascending.
        next_state: Where the step led, or ``UNSEEN``.
        unsafe: Whether it was an unsafe event.
        goal: Whether it reached a goal.
        terminated: Whether it ended the episode otherwise.
        times: How often it was seen.
    """

    row: np.ndarray
    next_state: np.ndarray
    unsafe: np.ndarray
    goal: np.ndarray
    terminated: np.ndarray
    times: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class LearnedMDP:
    """An interval MDP: with probability ``confidence``, every true transition probability lies in its interval.

    So every bound drawn from it holds at once, for any number of policies, however they were chosen. ``learn`` makes
    one. Its sizes, names and labels are read as those of an ``MDP``.

    Attributes:
        template: What is known besides the probabilities: sizes, names, labels, costs the start and the traps. Its
            ``P`` means nothing else.
        ends: ``(S,)`` booleans: the states in which an episode ends.
        outcomes: The n outcomes, with their counts.
        low: ``(n,)``: the lower end of each outcome's interval.
        high: ``(n,)``: the upper end.
        confidence: The probability that all the intervals hold together.
        starts: Intervals on the start distribution, where ``initial`` is only the frequency of each start.
    """

    template: MDP
    ends: np.ndarray
    outcomes: OutcomeCounts
    low: np.ndarray
    high: np.ndarray
    confidence: float
    starts: SampledStarts | None = None

    n_states = property(lambda self: self.template.n_states)
    n_actions = property(lambda self: self.template.n_actions)
    action_names = property(lambda self: self.template.action_names)
    unsafe = property(lambda self: self.template.unsafe)
    goal = property(lambda self: self.template.goal)
    available = property(lambda self: self.template.available)
    initial = property(lambda self: self.template.initial)
    notes = property(lambda self: self.template.notes)

    @property
    def states(self) -> States:
        return self.template.states

    @property
    def grid(self) -> Grid | None:
        return self.template.grid

    def start(self, initial: Any = None) -> np.ndarray:
        """``(S,)``: the given start distribution, or else the model's own, as for ``MDP.start``."""
        return self.template.start(initial)

    def mean_from(self, start: np.ndarray, values: np.ndarray) -> float:
        """An upper bound on the mean of some probabilities over a start distribution.

        Args:
            start: ``(S,)``. If it is the model's own sampled ``initial``, the bound allows for that sampling error.
            values: ``(S,)`` probabilities.
        """
        if self.starts and start is self.initial:
            return self.starts.highest_mean(values)
        return float(start @ values)

    @property
    def steps(self) -> int:
        """The number of transitions that were counted."""
        return int(self.outcomes.times.sum())

    @cached_property
    def counts(self) -> np.ndarray:
        """``(S, A)``: N(x, a), how often each action was tried in each state."""
        counts = np.bincount(self.outcomes.row, self.outcomes.times, self.available.size)
        return counts.astype(int).reshape(self.available.shape)

    @cached_property
    def first(self) -> np.ndarray:
        """``(S * A + 1,)``: where each row's outcomes begin."""
        return self.outcomes.row.searchsorted(np.arange(self.available.size + 1))

    @cached_property
    def frequencies(self) -> np.ndarray:
        """For each outcome, its share of the counts. A row that was never tried spreads evenly."""
        outcomes = self.outcomes
        tries = self.counts.ravel()[outcomes.row]
        return np.where(tries > 0, outcomes.times / np.maximum(tries, 1), 1 / np.diff(self.first)[outcomes.row])

    @property
    def P(self) -> sparse.csr_array:
        """The slides' estimate N(x, a, y) / (N(x, a) ∨ 1), ``(S * A, S)``. No bound rests on it."""
        return self._by_next_state(self.frequencies * (self.outcomes.times > 0))

    @property
    def lower(self) -> sparse.csr_array:
        """``(S * A, S)`` lower bounds on the transition probabilities."""
        return self._by_next_state(self.low)

    @property
    def upper(self) -> sparse.csr_array:
        """``(S * A, S)`` upper bounds, to each of which the row's ``unseen`` may add."""
        return self._by_next_state(self.high).minimum(1)

    @property
    def unseen(self) -> np.ndarray:
        """``(S, A)``: an upper bound on the probability of all outcomes that were never seen."""
        weights = self.high * (self.outcomes.next_state == UNSEEN)
        return np.bincount(self.outcomes.row, weights, self.available.size).reshape(self.available.shape)

    def with_probabilities(self, probabilities: np.ndarray) -> MDP:
        """Build a known model by choosing a probability for each outcome.

        Args:
            probabilities: ``(n,)``, which sum to 1 for each state and action.

        Returns:
            A model with S + 3 states. The last three are absorbing: a goal, a plain end, and an unsafe state for the
            outcomes that were never seen.
        """
        outcomes = self.outcomes
        traps = self.template.traps
        goal_state, end_state, unseen_state = range(self.n_states, self.n_states + EXTRA_STATES)
        target = np.select(
            [outcomes.next_state == UNSEEN, outcomes.goal, outcomes.terminated & ~traps[outcomes.next_state]],
            [unseen_state, goal_state, end_state],
            outcomes.next_state,
        )
        ends = np.append(self.ends | traps, [True] * EXTRA_STATES)
        shape = len(ends) * self.n_actions, len(ends)
        played = probabilities * ~ends[outcomes.row // self.n_actions]
        self_loops = sparse.kron(sparse.diags_array(ends * 1.0), np.ones((self.n_actions, 1)), format="csr")
        extra_rows = (0, EXTRA_STATES), (0, 0)
        return MDP(
            sparse.csr_array((played, (outcomes.row, target)), shape=shape) + self_loops,
            unsafe=np.append(self.unsafe, [False, False, True]),
            goal=np.append(self.goal, [True, False, False]),
            cost=np.pad(self.template.cost, extra_rows),
            terminal=np.append(self.ends & ~traps, [True] * EXTRA_STATES),
            state_names=None if self.states.names is None else [*self.states.names, *_EXTRA_NAMES],
            unsafe_transitions=sparse.csr_array((played * outcomes.unsafe, (outcomes.row, target)), shape=shape),
            available=np.pad(self.available, extra_rows, constant_values=True),
        )

    def __repr__(self) -> str:
        pairs = self.available & ~self.ends[:, None]
        return (
            f"LearnedMDP({self.n_states:,} states, {self.n_actions} actions, {self.steps:,} steps, "
            f"{np.count_nonzero(self.counts[pairs]):,} of {pairs.sum():,} pairs tried)"
        )

    def _by_next_state(self, values: np.ndarray) -> sparse.csr_array:
        """``(S * A, S)``: ``(n,)`` values added up over the outcomes with the same next state, without the unseen."""
        seen = self.outcomes.next_state != UNSEEN
        entries = values[seen], (self.outcomes.row[seen], self.outcomes.next_state[seen])
        return as_matrix(sparse.csr_array(entries, shape=self.template.P.shape), "P")
