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
from safegym.tabular.policies import as_table
from safegym.tabular.solvers import chains

EXCESS = 1e-9
"""Ph may exceed h by this share of h's unsafe level. What that can add up to is added to the bound."""
MAX_LP = 2_000


@dataclass(frozen=True, eq=False)
class Barrier:
    values: np.ndarray
    """h, ``(S,)``."""
    bound: float
    """No state of the set has a higher risk."""

    def __repr__(self) -> str:
        return f"Barrier: the risk is at most {self.bound:.8g} from each state of the set"


def check_barrier(mdp: MDP, policy: Any, barrier: ArrayLike, *, states: Any) -> Barrier:
    """The bound H_A / H_U that ``barrier`` ``(S,)`` proves for the set A = ``states``, or an error that says why not.

    H_A is the largest h on A, and H_U the least on the unsafe set (1 if only transitions are unsafe). It needs
    Ph <= h wherever the chain goes on, and h >= 0 wherever it can be.
    """
    chain, starts = _problem(mdp, policy, states)
    h = np.asarray(barrier, float)
    if h.shape != (mdp.n_states,) or not np.isfinite(h).all():
        raise ArgumentError(f"The barrier has shape {h.shape}. Give {mdp.n_states} finite numbers.")
    return Barrier(h, _bound(mdp, chain, h, starts))


def best_barrier(mdp: MDP, policy: Any = None, *, states: Any) -> Barrier:
    """Solves: minimise p subject to h >= 0, Ph <= h, h >= 1 on the unsafe set and h <= p on ``states``.

    The safety function is the least solution of this LP. It is returned for a large model, and wherever the
    tolerances of HiGHS, added up over a slow chain, leave its answer short of that.
    """
    chain, starts = _problem(mdp, policy, states)
    risk, error = chains.risk(mdp, chain)
    least = Barrier(risk, min(float(risk[starts].max()) + error, 1.0))
    h = _solve_lp(mdp, chain, starts) if mdp.n_states <= MAX_LP else None
    try:
        found = least if h is None else Barrier(h, _bound(mdp, chain, h, starts))
    except ArgumentError:
        return least
    return found if found.bound <= least.bound + 1e-9 else least


def _problem(mdp: MDP, policy: Any, states: Any) -> tuple[Choices, np.ndarray]:
    table = as_table(arguments.known(mdp, "A barrier"), policy)
    if not (starts := mdp.states.mask(states, "states")).any():
        raise ArgumentError("The set of states is empty. Give the starts that the bound is for.")
    return chains.moves(mdp).mix(table.ravel()), starts


def _bound(mdp: MDP, chain: Choices, h: np.ndarray, starts: np.ndarray) -> float:
    inside = chains.taboo(mdp) & ~mdp.ends
    seen = inside | starts | (chain.matrix.T @ inside.astype(float) > 0)
    level = h[mdp.unsafe].min() if mdp.unsafe.any() else 1.0
    if (wrong := np.flatnonzero((seen & (h < 0)) | (mdp.unsafe & (h <= 0)))).size:
        raise ArgumentError(
            f"This is no barrier: h is {h[wrong[0]]:.6g} in state {mdp.states.name(wrong[0])}. It must be 0 or more, "
            "and over 0 on the unsafe set."
        )
    rise, slack = chain.advantage(chain.exit * level, [h])
    if (wrong := np.flatnonzero(inside & (rise > EXCESS * level))).size:
        raise ArgumentError(
            f"This is no barrier: in state {mdp.states.name(wrong[0])}, h is {h[wrong[0]]:.6g} and its mean after one "
            f"step is {h[wrong[0]] + rise[wrong[0]]:.6g}. It must not rise; best_barrier finds one that does not."
        )
    risky = attractor(chain, chains.step_risk(mdp, chain) > 0, inside).states
    excess, error = chains.collected(chain, risky, np.maximum(rise + slack, 0) / level)
    return min(float((h / level + excess)[starts].max()) + error, 1.0)


def _solve_lp(mdp: MDP, chain: Choices, starts: np.ndarray) -> np.ndarray | None:
    from scipy.optimize import linprog

    inside, identity = np.flatnonzero(chains.taboo(mdp)), sparse.eye_array(mdp.n_states, format="csr")
    rows = [[(chain.matrix - identity)[inside], None], [identity[np.flatnonzero(starts)], -np.ones((starts.sum(), 1))]]
    solution = linprog(
        np.append(np.zeros(mdp.n_states), 1),
        A_ub=sparse.block_array(rows),
        b_ub=np.append(-chain.exit[inside], np.zeros(starts.sum())),
        bounds=[(low, None) for low in (*mdp.unsafe.astype(float), 0)],
        options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    )
    return np.maximum(solution.x[:-1], 0) if solution.success else None
