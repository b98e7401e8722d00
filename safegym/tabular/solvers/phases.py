"""A model with one bit of memory: whether an unsafe event has happened."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from safegym.mdp import MDP
from safegym.mdp.matrices import as_matrix
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor, reachable
from safegym.tabular.numerics.linear import CheckedSolver
from safegym.tabular.solvers import chains


class Measures(NamedTuple):
    """The variables of the slides' linear program."""

    before: np.ndarray
    """γ^A ``(S, A)``: the expected visits before the first unsafe event."""
    after: np.ndarray
    """γ^B ``(S, A)``: those from then until the end."""
    first_hit: np.ndarray
    """λ^A ``(S,)``: the distribution of the state at the first unsafe event or the end."""
    last_hit: np.ndarray
    """λ^B ``(S,)``: the distribution of the state at the end."""


class Phases:
    """The MDP on two copies of the states: the slides' phase A, before the first unsafe event, and B, after it.

    The states where an episode ends are left out, so a row exits when the episode ends. B is left out too where every
    unsafe event ends the episode. A trap, by the model's cost or by one of the ``(S, A)`` ``budgets``, is kept: no row
    exits from it, so a policy that may enter it does not end.

    Attributes:
        choices: The available actions of the states that are kept.
        rows: For each row of ``choices``, its index in a flattened ``(2, S, A)`` array.
        copies: 1 or 2.
    """

    def __init__(self, mdp: MDP, budgets: Sequence[np.ndarray] = ()) -> None:
        self.mdp = mdp
        moves = chains.safe_choices(mdp)
        unsafe = chains.step_risk(mdp, moves)
        goal = moves.mean(mdp.goal)
        self.traps = np.any([mdp.traps, *map(mdp.traps_under, budgets)], axis=0)
        goes_on = ~mdp.ends | self.traps
        self.live = goes_on & ~mdp.unsafe
        """``(S,)`` or ``(2 S,)`` booleans: the states of the copies that are kept."""
        self.copies = 2 if (mdp.unsafe & ~mdp.ends).any() or mdp.unsafe_transitions is not None else 1
        if self.copies == 2:
            a_to_b = mdp.safe_transitions @ sparse.diags_array(mdp.unsafe * 1.0)
            a_to_a = mdp.safe_transitions - a_to_b
            if mdp.unsafe_transitions is not None:
                a_to_b = a_to_b + mdp.unsafe_transitions
            both = as_matrix(sparse.block_array([[a_to_a, a_to_b], [None, mdp.P]]), "P")
            moves = Choices.of(both, np.zeros(both.shape[0]))
            self.live = np.append(self.live, goes_on)
        self.choices, self.rows = moves.within(self.live, np.tile(mdp.available.ravel(), self.copies))
        self.risk = self.weights(unsafe, np.zeros_like(unsafe))
        """For each row, the probability that its step is the first unsafe event."""
        self.goal = self.weights(goal, np.zeros_like(goal))
        """For each row, the probability that its step reaches a goal before any unsafe event."""

    def trap_advice(self) -> str:
        """The sentences to add to an error if the model has traps, which may be why no policy will do."""
        if not self.traps.any():
            return ""
        return (
            f" No action leaves state {self.mdp.states.listing(np.flatnonzero(self.traps), 3)}, and each step there "
            "has a cost, so its total is infinite. If episodes end there, give it a cost of 0, or make it terminal, "
            "unsafe or a goal."
        )

    def weights(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """A number for each row, from one for each state and action (``S * A`` in all) in each phase."""
        return np.concatenate([before.ravel(), after.ravel()][: self.copies])[self.rows]

    def both(self, values: np.ndarray) -> np.ndarray:
        """A number for each row, from ``(S, A)`` numbers that hold in both phases."""
        return self.weights(values, values)

    def tables(self, weights: np.ndarray) -> np.ndarray:
        """``(2, S, A)``: the inverse of ``weights``, with 0 where a phase has no row."""
        full = np.zeros((2, *self.mdp.cost.shape))
        full.reshape(-1)[self.rows] = weights
        return full

    def entering(self, initial: np.ndarray) -> np.ndarray:
        """A start distribution on the copies. An unsafe start is in B."""
        return np.concatenate([initial, initial * self.mdp.unsafe][: self.copies])[self.live]

    def from_starts(self, values: np.ndarray) -> np.ndarray:
        """``(S,)``: the values of episodes that start in each state, from those of the copies."""
        full = np.zeros((2, self.mdp.n_states))
        full.reshape(-1)[np.flatnonzero(self.live)] = values
        return np.where(self.mdp.unsafe, full[1], full[0])

    def totals(self, policy: np.ndarray, costs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], float]:
        """The expected total of each cost under a policy.

        Args:
            policy: The probability of each row.
            costs: Arrays with a number for each row.

        Returns:
            For each cost, its total from each state of the copies, which is infinite where the episode may not end;
            and the largest error bound.
        """
        chain = self.choices.mix(policy)
        can_end = attractor(chain, chain.exit > 0).states
        endless = attractor(chain, ~can_end).states
        solver = CheckedSolver(chain.within(~endless)[0])
        results = []
        error = 0.0
        for cost in costs:
            values = np.full(chain.size, np.inf)
            step_cost = np.bincount(self.choices.owner, policy * cost, chain.size)
            values[~endless], solve_error = solver.solve(step_cost[~endless])
            results.append(values)
            error = max(error, solve_error)
        return results, error

    def flow(self, policy: np.ndarray, entering: np.ndarray) -> np.ndarray:
        """The occupation measure: the expected visits to each row from the start, for a policy that is sure to end."""
        return visits(self.choices.mix(policy), entering)[self.choices.owner] * policy

    def measures(self, initial: np.ndarray, flow: np.ndarray) -> Measures:
        """The slides' variables, from an ``(S,)`` start and the occupation measure of the rows."""
        mdp = self.mdp
        before, after = self.tables(flow)
        first_hit = (initial + mdp.safe_transitions.T @ before.ravel()) * (mdp.ends | mdp.unsafe)
        if mdp.unsafe_transitions is not None:
            first_hit += mdp.unsafe_transitions.T @ before.ravel()
        return Measures(before, after, first_hit, (first_hit + mdp.P.T @ after.ravel()) * mdp.ends)


def visits(chain: Choices, initial: np.ndarray) -> np.ndarray:
    """``(n,)``: the expected visits μG from the start μ, which are exactly 0 wherever it cannot lead."""
    reached = reachable(chain, initial > 0, np.ones(chain.size, bool))
    result = np.zeros(chain.size)
    result[reached] = np.maximum(CheckedSolver(chain.within(reached)[0]).visits(initial[reached]).values, 0)
    return result
