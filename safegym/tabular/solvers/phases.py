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
from safegym.tabular.numerics.linear import Solver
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
    """Two copies of the states that are not ends: the slides' A, before the first unsafe event, and B, after it.

    B is left out where every unsafe event ends the episode. A row exits when the episode ends.
    """

    def __init__(self, mdp: MDP) -> None:
        self.mdp, moves = mdp, chains.moves(mdp)
        unsafe, goal = chains.step_risk(mdp, moves), moves.mean(mdp.goal)
        self.live = ~mdp.ends & ~mdp.unsafe
        """``(S,)`` or ``(2 S,)`` booleans: the states of the copies that are kept."""
        self.copies = 2 if (mdp.unsafe & ~mdp.ends).any() or mdp.unsafe_transitions is not None else 1
        if self.copies == 2:
            crossing = mdp.safe_transitions @ sparse.diags_array(mdp.unsafe * 1.0)
            before = mdp.safe_transitions - crossing
            crossing = crossing if mdp.unsafe_transitions is None else crossing + mdp.unsafe_transitions
            both = as_matrix(sparse.block_array([[before, crossing], [None, mdp.P]]), "P")
            moves, self.live = Choices.of(both, np.zeros(both.shape[0])), np.append(self.live, ~mdp.ends)
        self.choices, self.rows = moves.within(self.live, np.tile(mdp.available.ravel(), self.copies))
        self.risk, self.goal = self.weights(unsafe, 0 * unsafe), self.weights(goal, 0 * goal)
        """For each row, the chance that its step is the first unsafe event, and that it is a goal before one."""

    def weights(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """A number for each row, from one for each state and action in each phase."""
        return np.concatenate([before.ravel(), after.ravel()][: self.copies])[self.rows]

    def both(self, values: np.ndarray) -> np.ndarray:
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
        """The expected sum of each cost from each state of the copies, infinite where it may not end; and the error."""
        chain = self.choices.mix(policy)
        endless = attractor(chain, ~attractor(chain, chain.exit > 0).states).states
        solver, results, error = Solver(chain.within(~endless)[0]), [], 0.0
        for cost in costs:
            values = np.full(chain.size, np.inf)
            values[~endless], own = solver.solve(np.bincount(self.choices.owner, policy * cost, chain.size)[~endless])
            results.append(values)
            error = max(error, own)
        return results, error

    def flow(self, policy: np.ndarray, entering: np.ndarray) -> np.ndarray:
        """The expected visits to each row, for a policy that is sure to end."""
        return visits(self.choices.mix(policy), entering)[self.choices.owner] * policy

    def measures(self, initial: np.ndarray, flow: np.ndarray) -> Measures:
        mdp, (before, after) = self.mdp, self.tables(flow)
        first = (initial + mdp.safe_transitions.T @ before.ravel()) * (mdp.ends | mdp.unsafe)
        if mdp.unsafe_transitions is not None:
            first += mdp.unsafe_transitions.T @ before.ravel()
        return Measures(before, after, first, (first + mdp.P.T @ after.ravel()) * mdp.ends)


def visits(chain: Choices, initial: np.ndarray) -> np.ndarray:
    """μG, which is exactly 0 wherever the start cannot lead."""
    seen, result = reachable(chain, initial > 0, np.ones(chain.size, bool)), np.zeros(chain.size)
    result[seen] = np.maximum(Solver(chain.within(seen)[0]).visits(initial[seen]).values, 0)
    return result
