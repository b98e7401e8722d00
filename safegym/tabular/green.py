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
from safegym.tabular.numerics.linear import CheckedSolver
from safegym.tabular.policies import as_table
from safegym.tabular.solvers import chains

MAX_MATRIX = 3_000
"""The most states for which ``GreenKernel.matrix`` forms the dense matrix."""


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
        """The states that never leave the set, and so are visited infinitely often."""
        self._may_get_stuck = attractor(chain, self._stuck, inside).states
        self._solver = CheckedSolver(chain.within(self.states)[0])
        self.shape = chain.size, chain.size

    def __matmul__(self, values: ArrayLike) -> np.ndarray:
        b = self._vector(values, self._stuck)
        result = np.zeros(self.shape[0])
        result[self.states] = self._solver.solve(b).values
        return result

    def __rmatmul__(self, initial: ArrayLike) -> np.ndarray:
        b = self._vector(initial, self._may_get_stuck)
        result = np.zeros(self.shape[0])
        result[self.states] = self._solver.visits(b).values
        return result

    def matrix(self) -> np.ndarray:
        """G as a dense ``(S, S)`` array. Raises ``LimitError`` for a model of over 3,000 states."""
        if self.shape[0] > MAX_MATRIX:
            raise LimitError(f"G is dense, and has over {MAX_MATRIX:,} rows. Apply it to vectors, as in G @ f.")
        return np.column_stack([self @ unit for unit in np.eye(self.shape[0])])

    def __repr__(self) -> str:
        return f"GreenKernel(on {self.states.sum():,} of {self.shape[0]:,} states)"

    def _vector(self, values: ArrayLike, infinite: np.ndarray) -> np.ndarray:
        """The entries of ``(S,)`` values on ``states``, after checking that they are 0 where G is ``infinite``."""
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
    """The Green kernel G = (I - Q)⁻¹ of a policy, where Q is its chain within a set of states.

    With the default set, the safety function is S = GK. With ``taboo=~mdp.ends``, the expected cost is V = GR.

    Args:
        mdp: A model with known probabilities.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.
        taboo: The states in which visits are counted. By default, they are counted until the first unsafe event or the
            end of the episode.

    Returns:
        An operator for ``G @ f`` and ``mu @ G``. The matrix itself is never formed.

    Raises:
        ArgumentError: If the model is learned.
    """
    weights = as_table(arguments.known(mdp, "The Green kernel"), policy).ravel()
    if taboo is None:
        return GreenKernel(chains.safe_choices(mdp).mix(weights), ~mdp.unsafe & ~mdp.ends)
    return GreenKernel(Choices.of(mdp.P, np.zeros(len(weights))).mix(weights), mdp.states.mask(taboo, "taboo"))


def resolvent(mdp: MDP, policy: Any = None, *, discount: float) -> GreenKernel:
    """The resolvent (I - γP)⁻¹ = Σ_k γ^k P^k of a policy's chain P, over all states.

    Args:
        mdp: A model with known probabilities.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.
        discount: γ, from 0 to below 1.

    Returns:
        An operator G for which ``G @ cost`` is the ``(S,)`` expected discounted cost.

    Raises:
        ArgumentError: If the model is learned, or the discount is out of range.
    """
    weights = as_table(arguments.known(mdp, "The resolvent"), policy).ravel()
    if probability("discount", discount) == 1:
        raise ArgumentError("The resolvent needs a discount under 1. For 1, use green_kernel.")
    chain = Choices.of(mdp.P * discount, np.full(len(weights), 1.0 - discount)).mix(weights)
    return GreenKernel(chain, np.ones(mdp.n_states, bool))


def one_step_risk(mdp: MDP, policy: Any = None) -> np.ndarray:
    """The slides' K(s) = Σ_a π(a | s) P(the step is unsafe | s, a).

    Args:
        mdp: A model with known probabilities.
        policy: π: a table, ``"uniform"``, a result or an agent. A Markov chain needs none.

    Returns:
        ``(S,)`` probabilities, which are 0 in unsafe states and goals.

    Raises:
        ArgumentError: If the model is learned.
    """
    table = as_table(arguments.known(mdp, "K"), policy)
    row_risk = chains.step_risk(mdp, chains.safe_choices(mdp)).reshape(table.shape)
    return (table * row_risk).sum(axis=1) * chains.taboo(mdp)


def iterate_safety(mdp: MDP, policy: Any = None, *, steps: int, start: ArrayLike = 0.0) -> np.ndarray:
    """Run the slides' fixed-point iteration S^(n+1) = Q S^n + K for the safety function.

    It may move so slowly that it looks converged while far off. ``safety_function`` gives the limit.

    Args:
        mdp: A model with known probabilities.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.
        steps: The number of iterations, n.
        start: S^0, as a number or ``(S,)``.

    Returns:
        ``(S,)``: S^n. From ``start=0``, it is the risk within n steps.

    Raises:
        ArgumentError: If the model is learned, or ``steps`` is out of range.
    """
    chain = chains.safe_choices(arguments.known(mdp, "The iteration")).mix(as_table(mdp, policy).ravel())
    inside = chains.taboo(mdp)
    values = np.where(inside, mdp.per_action(start, "start")[:, 0], mdp.unsafe)
    for _ in range(whole_number("steps", steps, 0, MAX_HORIZON)):
        values = np.where(inside, chain.matrix @ values + chain.exit, mdp.unsafe)
    return values
