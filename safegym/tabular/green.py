"""The Green kernel and the resolvent, as operators."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arguments import probability, whole_number
from safegym.errors import ArgumentError, LimitError
from safegym.mdp import MDP
from safegym.specs import MAX_HORIZON
from safegym.tabular import arguments
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.linear import Solver
from safegym.tabular.policies import as_table
from safegym.tabular.solvers import chains

MAX_MATRIX = 3_000


class GreenKernel:
    """G = Σ_k Q^k, where Q is a chain inside a set of states. G(i, j) is the expected number of visits to j from i.

    ``G @ f`` is the expected sum of ``f``, and ``mu @ G`` the occupation measure of a start. Arrays are ``(S,)``,
    and G is 0 outside the set.
    """

    __array_ufunc__ = None  # so that NumPy leaves ``mu @ G`` to us

    def __init__(self, chain: Choices, inside: np.ndarray) -> None:
        leaving = (chain.exit > 0) | (chain.mean(~inside) > 0)
        self.states = attractor(chain, leaving, inside).states
        """``(S,)`` booleans: the states of the set from which the chain can leave it."""
        self._stuck = inside & ~self.states
        self._doomed = attractor(chain, self._stuck, inside).states
        self._solver = Solver(chain.within(self.states)[0])
        self.shape = chain.size, chain.size

    def __matmul__(self, values: ArrayLike) -> np.ndarray:
        b, result = self._vector(values, self._stuck), np.zeros(self.shape[0])
        result[self.states] = self._solver.solve(b).values
        return result

    def __rmatmul__(self, initial: ArrayLike) -> np.ndarray:
        b, result = self._vector(initial, self._doomed), np.zeros(self.shape[0])
        result[self.states] = self._solver.visits(b).values
        return result

    def matrix(self) -> np.ndarray:
        """G as a dense ``(S, S)`` array."""
        if self.shape[0] > MAX_MATRIX:
            raise LimitError(f"G is dense, and has over {MAX_MATRIX:,} rows. Apply it to vectors, as in G @ f.")
        return np.column_stack([self @ unit for unit in np.eye(self.shape[0])])

    def __repr__(self) -> str:
        return f"GreenKernel(on {self.states.sum():,} of {self.shape[0]:,} states)"

    def _vector(self, values: ArrayLike, infinite: np.ndarray) -> np.ndarray:
        vector = np.asarray(values, float)
        if vector.shape != self.shape[:1] or not np.isfinite(vector).all():
            raise ArgumentError(f"The vector has shape {vector.shape}. Give {self.shape[0]} finite numbers.")
        if (wrong := np.flatnonzero(infinite & (vector != 0))).size:
            raise ArgumentError(
                f"From the state with index {wrong[0]}, the chain can stay in the set for ever, so the sum is "
                "infinite. Leave its recurrent states out of taboo=, or use the resolvent."
            )
        return vector[self.states]


def green_kernel(mdp: MDP, policy: Any = None, *, taboo: Any = None) -> GreenKernel:
    """G = (I - Q)⁻¹ until the first unsafe event or the end, so that S = GK; or while in the states ``taboo``.

    With ``taboo=~mdp.ends``, the cost is V = GR.
    """
    weights = as_table(arguments.known(mdp, "The Green kernel"), policy).ravel()
    if taboo is None:
        return GreenKernel(chains.moves(mdp).mix(weights), ~mdp.unsafe & ~mdp.ends)
    return GreenKernel(Choices.of(mdp.P, np.zeros(len(weights))).mix(weights), mdp.states.mask(taboo, "taboo"))


def resolvent(mdp: MDP, policy: Any = None, *, discount: float) -> GreenKernel:
    """Σ_k γ^k P^k over all states, which gives discounted costs."""
    weights = as_table(arguments.known(mdp, "The resolvent"), policy).ravel()
    if probability("discount", discount) == 1:
        raise ArgumentError("The resolvent needs a discount under 1. For 1, use green_kernel.")
    chain = Choices.of(mdp.P * discount, np.full(len(weights), 1.0 - discount)).mix(weights)
    return GreenKernel(chain, np.ones(mdp.n_states, bool))


def one_step_risk(mdp: MDP, policy: Any = None) -> np.ndarray:
    """The slides' K ``(S,)``: the probability that the next step is unsafe, from a state that is neither."""
    table = as_table(arguments.known(mdp, "K"), policy)
    return (table * chains.step_risk(mdp, chains.moves(mdp)).reshape(table.shape)).sum(axis=1) * chains.taboo(mdp)


def iterate_safety(mdp: MDP, policy: Any = None, *, steps: int, start: ArrayLike = 0.0) -> np.ndarray:
    """The slides' iterate S^n ``(S,)``, where S^(n+1) = Q S^n + K. From 0, it is the risk within n steps.

    It may creep so slowly that it looks converged while far off. ``safety_function`` gives the limit.
    """
    chain = chains.moves(arguments.known(mdp, "The iteration")).mix(as_table(mdp, policy).ravel())
    inside = chains.taboo(mdp)
    values = np.where(inside, mdp.per_action(start, "start")[:, 0], mdp.unsafe)
    for _ in range(whole_number("steps", steps, 0, MAX_HORIZON)):
        values = np.where(inside, chain.matrix @ values + chain.exit, mdp.unsafe)
    return values
