"""A model learned from counts, with an interval on each probability."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from safegym.mdp import MDP, Grid, States
from safegym.mdp.matrices import as_matrix
from safegym.tabular.learning.intervals import SampledStarts

UNSEEN = -1
"""The next state of the outcome that stands for all that were never seen."""


class Counted(NamedTuple):
    """The outcomes of each state and action, as ``(n,)`` arrays. ``row`` is ``state * A + action``, ascending."""

    row: np.ndarray
    next_state: np.ndarray
    unsafe: np.ndarray
    goal: np.ndarray
    terminated: np.ndarray
    times: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class LearnedMDP:
    """With probability ``confidence``, every true probability lies in its interval.

    So every bound drawn from it holds at once, for any number of policies, however they were chosen.
    """

    frame: MDP
    """What is known besides the probabilities: sizes, names, labels, costs and the start. Its P means nothing."""
    ends: np.ndarray
    outcomes: Counted
    low: np.ndarray
    high: np.ndarray
    """For each outcome, the ends of its interval."""
    confidence: float
    starts: SampledStarts | None = None
    """Where ``initial`` is only the share of the episodes that began in each state."""

    n_states = property(lambda self: self.frame.n_states)
    n_actions = property(lambda self: self.frame.n_actions)
    action_names = property(lambda self: self.frame.action_names)
    unsafe = property(lambda self: self.frame.unsafe)
    goal = property(lambda self: self.frame.goal)
    available = property(lambda self: self.frame.available)
    initial = property(lambda self: self.frame.initial)
    notes = property(lambda self: self.frame.notes)

    @property
    def states(self) -> States:
        return self.frame.states

    @property
    def grid(self) -> Grid | None:
        return self.frame.grid

    def start(self, initial: Any = None) -> np.ndarray:
        return self.frame.start(initial)

    def mean_from(self, start: np.ndarray, values: np.ndarray) -> float:
        """An upper bound on the mean of ``(S,)`` probabilities, from a start that is given or is its own."""
        return self.starts.highest_mean(values) if self.starts and start is self.initial else float(start @ values)

    @property
    def steps(self) -> int:
        return int(self.outcomes.times.sum())

    @cached_property
    def counts(self) -> np.ndarray:
        """N(x, a), ``(S, A)``."""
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

    def completed(self, probabilities: np.ndarray) -> MDP:
        """The known model with these probabilities for the outcomes.

        Three more states end it: a goal, a plain end, and an unsafe one for what was never seen.
        """
        outcomes, size, actions = self.outcomes, self.n_states, self.n_actions
        ending = [outcomes.next_state == UNSEEN, outcomes.goal, outcomes.terminated]
        target = np.select(ending, [size + 2, size, size + 1], outcomes.next_state)
        shape, ends = ((size + 3) * actions, size + 3), np.append(self.ends, [True] * 3)
        live = probabilities * ~ends[outcomes.row // actions]
        loops = sparse.kron(sparse.diags_array(ends * 1.0), np.ones((actions, 1)), format="csr")
        P, hazard = (sparse.csr_array((p, (outcomes.row, target)), shape=shape) for p in (live, live * outcomes.unsafe))
        return MDP(
            P + loops,
            np.append(self.unsafe, [False, False, True]),
            np.append(self.goal, [True, False, False]),
            np.pad(self.frame.cost, ((0, 3), (0, 0))),
            unsafe_transitions=hazard,
            available=np.pad(self.available, ((0, 3), (0, 0)), constant_values=True),
        )

    def __repr__(self) -> str:
        pairs = self.available & ~self.ends[:, None]
        return (
            f"LearnedMDP({self.n_states:,} states, {self.n_actions} actions, {self.steps:,} steps, "
            f"{np.count_nonzero(self.counts[pairs]):,} of {pairs.sum():,} pairs tried)"
        )

    def _by_next_state(self, values: np.ndarray) -> sparse.csr_array:
        seen = self.outcomes.next_state != UNSEEN
        entries = values[seen], (self.outcomes.row[seen], self.outcomes.next_state[seen])
        return as_matrix(sparse.csr_array(entries, shape=self.frame.P.shape), "P")
