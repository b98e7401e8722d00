"""Robust dynamic programming (Iyengar, 2005): at each step, an adversary picks probabilities within the intervals."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np
from scipy import sparse

from safegym.policies.policy import one_hot
from safegym.tabular.interval_mdp.model import UNSEEN, LearnedMDP
from safegym.tabular.numerics.approximate import ApproximateSolver
from safegym.tabular.numerics.choices import ROUNDOFF, Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.jit import LazyJit

LEAK = 1e-8
"""Each step brings the event about with this extra probability. That can only raise a bound, by this much a step.

It makes the recursion a contraction, so a residual r proves the bound to r / LEAK however long a policy lingers.
"""
MAX_ROUNDS = 200
"""The most rounds of policy iteration. A bound is valid wherever it stops, since its residual is added."""
_SWEEPS_PER_ROUND = 30
"""The most steps of value iteration between two evaluations of a policy."""
_MIN_IMPROVEMENT = 1e-13
"""An action replaces another only if it is better by this much, so that rounding cannot make the iteration cycle."""


class Event(Enum):
    """An event whose probability is bounded from above.

    Each value says whether these belong to it: an unsafe event first, a goal first, another end, going on for ever.
    """

    UNSAFE = (True, False, False, False)
    NO_GOAL = (True, False, True, True)
    NOT_UNSAFE = (False, True, True, True)
    NEITHER = (False, False, True, True)


class _RobustBellman:
    """The robust Bellman operator V(s) = Σ_a π(a | s) max_p Σ p(o) V(o), for the probability V of an event.

    The adversary's p ranges over the distributions on outcomes o that lie within the intervals. An outcome that was
    never seen counts as the event.
    """

    def __init__(self, model: LearnedMDP, event: Event) -> None:
        self.model = model
        outcomes = model.outcomes
        *counts_as_event, self.endless_counts = map(float, event.value)
        self.settled = np.select([model.unsafe, model.goal, model.ends], counts_as_event, np.nan)
        """``(S,)``: 1 or 0 where being in the state decides the event, and otherwise NaN."""
        kinds = [outcomes.next_state == UNSEEN, outcomes.unsafe, outcomes.goal, outcomes.terminated]
        self.fixed = np.select(kinds, [1.0, *counts_as_event], self.settled[outcomes.next_state])
        """The same for each outcome."""
        self.open = np.isnan(self.settled)
        self.onward = np.isnan(self.fixed)

    def worst_probabilities(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The adversary's ``(n,)`` probabilities against ``(S,)`` values, and the ``(S * A,)`` means that they give."""
        model = self.model
        row = self.model.outcomes.row
        outcome_values = np.where(self.onward, values[model.outcomes.next_state], self.fixed)
        probabilities = _fill(model.first, np.lexsort((-outcome_values, row)), model.low, model.high)
        return probabilities, np.bincount(row, probabilities * outcome_values, model.available.size)

    def moves(self, probabilities: np.ndarray) -> tuple[Choices, np.ndarray]:
        """The MDP with these ``(n,)`` probabilities, and for each row, the probability of the event in one step."""
        outcomes = self.model.outcomes
        shape = self.model.template.P.shape
        onward = self.onward & (probabilities > 0)
        matrix = sparse.csr_array(
            (probabilities[onward], (outcomes.row[onward], outcomes.next_state[onward])), shape=shape
        )
        ending = probabilities * ~self.onward
        exit = np.bincount(outcomes.row, ending, shape[0])
        gain = np.bincount(outcomes.row, ending * np.nan_to_num(self.fixed), shape[0])
        return Choices.of(matrix, exit), gain

    def where_possible(self, allowed: np.ndarray, every: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the open states and of the rows from which the event is possible, under some or ``every`` policy."""
        possible, gain = self.moves(self.model.high)
        allowed = allowed & self.open[possible.owner]
        if not every:
            found = attractor(possible, gain > 0, allowed)
            return found.states, found.rows
        inner, rows = possible.within(self.open, allowed)
        found = attractor(inner, gain[rows] > 0, every=True)
        states = self.open.copy()
        risky = allowed.copy()
        states[self.open] = found.states
        risky[rows] = found.rows
        return states, risky

    def evaluate(self, table: np.ndarray, states: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, float]:
        """Evaluate a policy by policy iteration for the adversary.

        Args:
            table: ``(S, A)`` probabilities.
            states: ``(S,)`` booleans: the states to solve for. The other open ones have the value 0.
            values: ``(S,)``: a guess.

        Returns:
            ``(S,)`` values, and the margin that makes them a proved upper bound.
        """
        values = np.where(states, values, np.nan_to_num(self.settled))
        probabilities = self.worst_probabilities(values)[0]
        terms_per_backup = np.diff(self.model.first).max() + table.shape[1]
        rounding = 4 * terms_per_backup * ROUNDOFF
        for _ in range(MAX_ROUNDS):
            system, gain = self.moves(probabilities * (1 - LEAK))
            chain = Choices.of(system.matrix, system.exit + LEAK).mix(table.ravel()).within(states)[0]
            b = (table * gain.reshape(table.shape)).sum(axis=1)[states] + LEAK
            values[states] = ApproximateSolver(chain).solve(b, values[states], relative=0, absolute=rounding)
            probabilities, row_values = self.worst_probabilities(values)
            backed_up = (1 - LEAK) * (table * row_values.reshape(table.shape)).sum(axis=1) + LEAK
            if (residual := (backed_up - values)[states].max(initial=0)) <= 2 * rounding:
                break
        return values, (residual + rounding) / LEAK


def worst_case(model: LearnedMDP, table: np.ndarray, event: Event) -> np.ndarray:
    """``(S,)`` upper bounds on the probability of the event under an ``(S, A)`` policy."""
    recursion = _RobustBellman(model, event)
    states = recursion.open if recursion.endless_counts else recursion.where_possible(table.ravel() > 0)[0]
    values, margin = recursion.evaluate(table, states, np.zeros(model.n_states))
    return np.clip(values + margin * states, 0, 1)


def backup(model: LearnedMDP, values: np.ndarray, event: Event) -> np.ndarray:
    """``(S * A,)``: the highest mean of the ``(S,)`` values after one step, over the probabilities in the intervals."""
    return _RobustBellman(model, event).worst_probabilities(values)[1]


def adversary(model: LearnedMDP, values: np.ndarray) -> np.ndarray:
    """For each outcome, the probability that is worst for a policy with these risks."""
    return _RobustBellman(model, Event.UNSAFE).worst_probabilities(values)[0]


def best_response(
    model: LearnedMDP, event: Event, allowed: np.ndarray | None = None, states: np.ndarray | None = None
) -> np.ndarray:
    """Find the policy whose bound on an event is least, by robust modified policy iteration.

    Args:
        model: The intervals.
        event: What to avoid. Going on for ever counts as the event here, because of ``LEAK``.
        allowed: ``(S, A)`` booleans; by default the available actions.
        states: ``(S,)`` booleans: the states to optimise; by default all in which the event is not decided.

    Returns:
        A one-hot ``(S, A)`` table.
    """
    recursion = _RobustBellman(model, event)
    all_states = np.arange(model.n_states)
    if allowed is None:
        allowed = model.available
    if states is None:
        states = recursion.open
    actions = allowed.argmax(axis=1)
    values = np.ones(model.n_states)
    for _ in range(MAX_ROUNDS):
        values = recursion.evaluate(one_hot(actions, model.n_actions), states, values)[0]
        for sweep in range(_SWEEPS_PER_ROUND):
            q_values = np.where(allowed, recursion.worst_probabilities(values)[1].reshape(allowed.shape), np.inf)
            better = states & (q_values.min(axis=1) < q_values[all_states, actions] - _MIN_IMPROVEMENT)
            if not better.any():
                if sweep:
                    break  # the policy has changed, so evaluate it again
                return one_hot(actions, model.n_actions)
            actions = np.where(better, q_values.argmin(axis=1), actions)
            values = np.where(states, (1 - LEAK) * q_values[all_states, actions] + LEAK, values)
    return one_hot(actions, model.n_actions)


def safest(model: LearnedMDP) -> np.ndarray:
    """``(S, A)``: the policy with the least bound on the risk, and where that is 0, the likeliest to reach a goal."""
    at_risk, risky_rows = _RobustBellman(model, Event.UNSAFE).where_possible(model.available.ravel(), every=True)
    table = best_response(model, Event.UNSAFE, states=at_risk)
    riskless_actions = model.available & ~risky_rows.reshape(table.shape)
    return best_response(model, Event.NO_GOAL, np.where(at_risk[:, None], table > 0, riskless_actions))


@LazyJit
def _fill(first: Any, order: Any, low: Any, high: Any) -> Any:
    """Each outcome gets its least probability, and what is left goes to the first in ``order`` that have room."""
    probabilities = low * 1.0
    for row in range(len(first) - 1):
        remaining = 1.0
        for k in range(first[row], first[row + 1]):
            remaining -= low[k]
        for k in range(first[row], first[row + 1]):
            extra = max(min(remaining, high[order[k]] - low[order[k]]), 0.0)
            probabilities[order[k]] += extra
            remaining -= extra
    return probabilities
