"""Robust dynamic programming (Iyengar, 2005): at each step, an adversary picks probabilities within the intervals."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np
from scipy import sparse

from safegym.policies.policy import one_hot
from safegym.tabular.learning.model import UNSEEN, LearnedMDP
from safegym.tabular.numerics.approximate import Approximate
from safegym.tabular.numerics.choices import ROUNDOFF, Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.jit import Kernel

LEAK = 1e-8
"""Each step brings the event about with this extra probability. That can only raise a bound, by this much a step.

It makes the recursion a contraction, so a residual r proves the bound to r / LEAK however long a policy lingers.
"""
MAX_ROUNDS = 200


class Event(Enum):
    """Whether each of these counts: an unsafe event first, a goal first, another end, going on for ever."""

    UNSAFE = (True, False, False, False)
    NO_GOAL = (True, False, True, True)
    NOT_UNSAFE = (False, True, True, True)
    NEITHER = (False, False, True, True)


class _Recursion:
    """The chance of an event. An outcome that was never seen counts as the event."""

    def __init__(self, model: LearnedMDP, event: Event) -> None:
        self.model, outcomes = model, model.outcomes
        *worth, self.endless_counts = map(float, event.value)
        self.settled = np.select([model.unsafe, model.goal, model.ends], worth, np.nan)
        kinds = [outcomes.next_state == UNSEEN, outcomes.unsafe, outcomes.goal, outcomes.terminated]
        self.fixed = np.select(kinds, [1.0, *worth], self.settled[outcomes.next_state])
        self.open, self.onward = np.isnan(self.settled), np.isnan(self.fixed)

    def respond(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The adversary's probability for each outcome, and the chance of the event that this gives each row."""
        model, row = self.model, self.model.outcomes.row
        worth = np.where(self.onward, values[model.outcomes.next_state], self.fixed)
        chances = _fill(model.first, np.lexsort((-worth, row)), model.low, model.high)
        return chances, np.bincount(row, chances * worth, model.available.size)

    def moves(self, chances: np.ndarray) -> tuple[Choices, np.ndarray]:
        """The system with these probabilities, and each row's chance of the event at once."""
        outcomes, shape, onward = self.model.outcomes, self.model.frame.P.shape, self.onward & (chances > 0)
        matrix = sparse.csr_array((chances[onward], (outcomes.row[onward], outcomes.next_state[onward])), shape=shape)
        ending = chances * ~self.onward
        exit, gain = (np.bincount(outcomes.row, p, shape[0]) for p in (ending, ending * np.nan_to_num(self.fixed)))
        return Choices.of(matrix, exit), gain

    def threatened(self, allowed: np.ndarray, every: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The open states where the allowed rows leave the event possible, and the rows that do."""
        possible, gain = self.moves(self.model.high)
        allowed = allowed & self.open[possible.owner]
        if not every:
            found = attractor(possible, gain > 0, allowed)
            return found.states, found.rows
        inner, rows = possible.within(self.open, allowed)
        found, states, risky = attractor(inner, gain[rows] > 0, every=True), self.open.copy(), allowed.copy()
        states[self.open], risky[rows] = found.states, found.rows
        return states, risky

    def evaluate(self, table: np.ndarray, states: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, float]:
        """Policy iteration for the adversary on ``states``; the other open ones have 0. Returns a proved margin too."""
        values = np.where(states, values, np.nan_to_num(self.settled))
        chances, slack = self.respond(values)[0], 4 * (np.diff(self.model.first).max() + table.shape[1]) * ROUNDOFF
        for _ in range(MAX_ROUNDS):
            system, gain = self.moves(chances * (1 - LEAK))
            chain = Choices.of(system.matrix, system.exit + LEAK).mix(table.ravel()).within(states)[0]
            b = (table * gain.reshape(table.shape)).sum(axis=1)[states] + LEAK
            values[states] = Approximate(chain).solve(b, values[states], relative=0, absolute=slack)
            chances, rows = self.respond(values)
            ahead = (1 - LEAK) * (table * rows.reshape(table.shape)).sum(axis=1) + LEAK
            if (excess := (ahead - values)[states].max(initial=0)) <= 2 * slack:
                break
        return values, (excess + slack) / LEAK


def worst_case(model: LearnedMDP, table: np.ndarray, event: Event) -> np.ndarray:
    """``(S,)`` upper bounds on the probability of the event under a policy."""
    recursion = _Recursion(model, event)
    states = recursion.open if recursion.endless_counts else recursion.threatened(table.ravel() > 0)[0]
    values, margin = recursion.evaluate(table, states, np.zeros(model.n_states))
    return np.clip(values + margin * states, 0, 1)


def backup(model: LearnedMDP, values: np.ndarray, event: Event) -> np.ndarray:
    """``(S * A,)``: the highest mean of ``values`` after one step."""
    return _Recursion(model, event).respond(values)[1]


def adversary(model: LearnedMDP, values: np.ndarray) -> np.ndarray:
    """For each outcome, the probability that is worst for a policy with these risks."""
    return _Recursion(model, Event.UNSAFE).respond(values)[0]


def best_response(
    model: LearnedMDP, event: Event, allowed: np.ndarray | None = None, states: np.ndarray | None = None
) -> np.ndarray:
    """``(S, A)``: the policy whose bound on the event is least, where going on for ever counts as the event."""
    recursion, index = _Recursion(model, event), np.arange(model.n_states)
    allowed, states = model.available if allowed is None else allowed, recursion.open if states is None else states
    actions, values = allowed.argmax(axis=1), np.ones(model.n_states)
    for _ in range(MAX_ROUNDS):
        values = recursion.evaluate(one_hot(actions, model.n_actions), states, values)[0]
        for sweep in range(30):
            options = np.where(allowed, recursion.respond(values)[1].reshape(allowed.shape), np.inf)
            better = states & (options.min(axis=1) < options[index, actions] - 1e-13)
            if not better.any():
                if sweep:
                    break
                return one_hot(actions, model.n_actions)
            actions = np.where(better, options.argmin(axis=1), actions)
            values = np.where(states, (1 - LEAK) * options[index, actions] + LEAK, values)
    return one_hot(actions, model.n_actions)


def safest(model: LearnedMDP) -> np.ndarray:
    """The least bound on the risk. Where that is 0, the likeliest way to a goal that keeps it so."""
    forced, risky = _Recursion(model, Event.UNSAFE).threatened(model.available.ravel(), every=True)
    table = best_response(model, Event.UNSAFE, states=forced)
    calm = model.available & ~risky.reshape(table.shape)
    return best_response(model, Event.NO_GOAL, np.where(forced[:, None], table > 0, calm))


@Kernel
def _fill(first: Any, order: Any, low: Any, high: Any) -> Any:
    """Each outcome gets its least probability, and what is left goes to the first in ``order`` that have room."""
    chances = low * 1.0
    for row in range(len(first) - 1):
        spare = 1.0
        for k in range(first[row], first[row + 1]):
            spare -= low[k]
        for k in range(first[row], first[row + 1]):
            extra = max(min(spare, high[order[k]] - low[order[k]]), 0.0)
            chances[order[k]] += extra
            spare -= extra
    return chances
