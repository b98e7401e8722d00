"""What becomes of a known model under a policy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from safegym.mdp import MDP
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.linear import Checked, Solver

TINY = np.finfo(float).tiny


class Odds(NamedTuple):
    """``(S,)`` probabilities of what comes first. For a learned model, each is the bound on its bad side."""

    goal: np.ndarray
    unsafe: np.ndarray
    never: np.ndarray
    """Neither, ever; or within the horizon, if there is one."""
    error: float


def moves(mdp: MDP) -> Choices:
    """The model until its first unsafe transition, which is an exit."""
    return Choices.of(mdp.safe_transitions, mdp.transition_risk)


def taboo(mdp: MDP) -> np.ndarray:
    """The slides' H: neither unsafe nor a goal."""
    return ~mdp.unsafe & ~mdp.goal


def step_risk(mdp: MDP, system: Choices) -> np.ndarray:
    """The slides' κ: for each row of ``moves``, or of one of its chains, the chance that the step is unsafe."""
    return system.mean(mdp.unsafe) + system.exit


def collected(chain: Choices, inside: np.ndarray, gain: np.ndarray) -> Checked:
    """The expected sum of ``gain`` >= 0 until the chain leaves ``inside``; no closed set may hold any gain.

    States that cannot reach a gain are found on the graph first. That leaves I - Q regular, and makes a value 0
    exactly where it is.
    """
    positive = attractor(chain, gain > 0, inside).states
    solved = Solver(chain.within(positive)[0]).solve(gain[positive])
    values = np.zeros(chain.size)
    values[positive] = np.maximum(solved.values, TINY)
    return Checked(values, solved.error)


def risk(mdp: MDP, chain: Choices) -> Checked:
    """S = GK, and 1 on the unsafe set."""
    values, error = collected(chain, taboo(mdp), step_risk(mdp, chain))
    return Checked(np.minimum(values + mdp.unsafe, 1), error)


def odds(mdp: MDP, table: np.ndarray) -> Odds:
    chain, inside = moves(mdp).mix(table.ravel()), taboo(mdp)
    unsafe = risk(mdp, chain)
    goal = collected(chain, inside, chain.mean(mdp.goal))
    stuck = inside & (unsafe.values == 0) & (goal.values == 0)
    never = collected(chain, inside & ~stuck, chain.mean(stuck))
    error = max(unsafe.error, goal.error, never.error)
    return Odds(np.minimum(goal.values + mdp.goal, 1), unsafe.values, np.minimum(never.values + stuck, 1), error)
