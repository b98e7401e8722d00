"""Stochastic barrier functions (Wisniewski and Bujorianu, 2021)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from safegym.errors import ArgumentError
from safegym.mdp import MDP
from safegym.tabular import arguments
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.linear import expected_total
from safegym.tabular.policies import as_table
from safegym.tabular.solvers import chains

MAX_RISE = 1e-9
"""Ph may exceed h by this fraction of h's least unsafe value. What that can add up to is added to the bound."""
MAX_LP_STATES = 2_000
"""Above this, ``best_barrier`` returns the safety function without running HiGHS."""
_BOUND_TOLERANCE = 1e-9
"""The LP's barrier is kept if its bound is this close to that of the safety function."""


@dataclass(frozen=True, eq=False)
class Barrier:
    """A stochastic barrier function, and the bound that it proves.

    Attributes:
        values: h, ``(S,)``.
        bound: No state of the given set has a higher risk.
    """

    values: np.ndarray
    bound: float

    def __repr__(self) -> str:
        return f"Barrier: the risk is at most {self.bound:.8g} from each state of the set"


def check_barrier(mdp: MDP, policy: Any, barrier: ArrayLike, *, states: Any) -> Barrier:
    """Verify a stochastic barrier function h, and return its bound on the risk.

    A barrier has Ph <= h wherever the chain goes on, and h >= 0 wherever it can be, so h is a supermartingale along the
    chain. The risk from a set A is then at most H_A / H_U, where H_A is the largest h on A, and H_U the least on the
    unsafe set, or 1 if only transitions are unsafe (Wisniewski and Bujorianu, 2021).

    Args:
        mdp: A model with known probabilities.
        policy: A table, ``"uniform"``, a result or an agent; ``None`` for a Markov chain.
        barrier: h, ``(S,)``.
        states: The set A of starts that the bound is for.

    Returns:
        The barrier with its bound.

    Raises:
        ArgumentError: If h is not a barrier. The message names a state where it fails.
    """
    chain, starts = _problem(mdp, policy, states)
    h = np.asarray(barrier, float)
    if h.shape != (mdp.n_states,) or not np.isfinite(h).all():
        raise ArgumentError(f"The barrier has shape {h.shape}. Give {mdp.n_states} finite numbers.")
    return Barrier(h, _bound(mdp, chain, h, starts))


def best_barrier(mdp: MDP, policy: Any = None, *, states: Any) -> Barrier:
    """Find the barrier with the least bound: minimise p subject to h >= 0, Ph <= h, h >= 1 if unsafe, h <= p on A.

    The safety function is the least solution of this LP. It is returned for a large model, and wherever the tolerances
    of HiGHS, added up over a slow chain, leave its answer short of that.

    Args:
        mdp: A model with known probabilities.
        policy: A table, ``"uniform"``, a result or an agent. A Markov chain needs none.
        states: The set A of starts that the bound is for.

    Returns:
        The ``(S,)`` barrier with its bound.

    Raises:
        ArgumentError: If the model is learned, or the set is empty.
    """
    chain, starts = _problem(mdp, policy, states)
    risk, error = chains.risk(mdp, chain)
    least = Barrier(risk, min(float(risk[starts].max()) + error, 1.0))
    h = _solve_lp(mdp, chain, starts) if mdp.n_states <= MAX_LP_STATES else None
    try:
        found = least if h is None else Barrier(h, _bound(mdp, chain, h, starts))
    except ArgumentError:
        return least
    return found if found.bound <= least.bound + _BOUND_TOLERANCE else least


def _problem(mdp: MDP, policy: Any, states: Any) -> tuple[Choices, np.ndarray]:
    """The policy's chain and the ``(S,)`` mask of the starts, after checking the arguments."""
    table = as_table(arguments.known(mdp, "A barrier"), policy)
    if not (starts := mdp.states.mask(states, "states")).any():
        raise ArgumentError("The set of states is empty. Give the starts that the bound is for.")
    return chains.safe_choices(mdp).mix(table.ravel()), starts


def _bound(mdp: MDP, chain: Choices, h: np.ndarray, starts: np.ndarray) -> float:
    """The bound that h proves for the starts. Raises ``ArgumentError`` if h is not a barrier."""
    inside = chains.taboo(mdp) & ~mdp.ends
    reachable = inside | starts | (chain.matrix.T @ inside.astype(float) > 0)
    level = h[mdp.unsafe].min() if mdp.unsafe.any() else 1.0
    if (wrong := np.flatnonzero((reachable & (h < 0)) | (mdp.unsafe & (h <= 0)))).size:
        raise ArgumentError(
            f"This is no barrier: h is {h[wrong[0]]:.6g} in state {mdp.states.name(wrong[0])}. It must be 0 or more, "
            "and over 0 on the unsafe set."
        )
    rise, rounding = chain.advantage(chain.exit * level, [h])  # Ph - h, where an unsafe transition is worth ``level``
    if (wrong := np.flatnonzero(inside & (rise > MAX_RISE * level))).size:
        raise ArgumentError(
            f"This is no barrier: in state {mdp.states.name(wrong[0])}, h is {h[wrong[0]]:.6g} and its mean after one "
            f"step is {h[wrong[0]] + rise[wrong[0]]:.6g}. It must not rise; best_barrier finds one that does not."
        )
    risky = attractor(chain, chains.step_risk(mdp, chain) > 0, inside).states
    # The tolerated rises, summed along the chain, are what h as given falls short of an exact barrier.
    excess, error = expected_total(chain, risky, np.maximum(rise + rounding, 0) / level)
    return min(float((h / level + excess)[starts].max()) + error, 1.0)


def _solve_lp(mdp: MDP, chain: Choices, starts: np.ndarray) -> np.ndarray | None:
    """``(S,)``: h from the LP of ``best_barrier``, whose variables are h and then p; ``None`` if HiGHS fails."""
    from scipy.optimize import linprog

    inside = np.flatnonzero(chains.taboo(mdp))
    identity = sparse.eye_array(mdp.n_states, format="csr")
    drift_rows = [(chain.matrix - identity)[inside], None]  # Ph - h <= 0
    start_rows = [identity[np.flatnonzero(starts)], -np.ones((starts.sum(), 1))]  # h - p <= 0
    solution = linprog(
        np.append(np.zeros(mdp.n_states), 1),
        A_ub=sparse.block_array([drift_rows, start_rows]),
        b_ub=np.append(-chain.exit[inside], np.zeros(starts.sum())),
        bounds=[(low, None) for low in (*mdp.unsafe.astype(float), 0)],
        options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    )
    return np.maximum(solution.x[:-1], 0) if solution.success else None
