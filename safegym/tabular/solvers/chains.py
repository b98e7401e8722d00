"""The probabilities of a goal and of an unsafe event, for a known model under a fixed policy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from safegym.mdp import MDP
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.linear import CheckedSolution, CheckedSolver

TINY = np.finfo(float).tiny
"""The least value reported where the true one is positive, so that an underflow never reads as "impossible"."""


class Odds(NamedTuple):
    """The probabilities of what comes first, from each state.

    For a learned model, ``goal`` is a lower bound and the others are upper bounds.

    Attributes:
        goal: ``(S,)``: a goal before any unsafe event.
        unsafe: ``(S,)``: an unsafe event before any goal.
        never: ``(S,)``: neither, ever; or within the horizon, if there is one.
        error: A bound on the numerical error of each.
    """

    goal: np.ndarray
    unsafe: np.ndarray
    never: np.ndarray
    error: float


def safe_choices(mdp: MDP) -> Choices:
    """The model in the solvers' form, with ``S * A`` rows. Taking an unsafe transition is an exit."""
    return Choices.of(mdp.safe_transitions, mdp.transition_risk)


def taboo(mdp: MDP) -> np.ndarray:
    """``(S,)`` booleans: the slides' taboo set H, of the states that are neither unsafe nor goals."""
    return ~mdp.unsafe & ~mdp.goal


def step_risk(mdp: MDP, system: Choices) -> np.ndarray:
    """The slides' κ: the probability that the step is unsafe, for each row of ``safe_choices`` or its chain."""
    return system.mean(mdp.unsafe) + system.exit


def expected_total(chain: Choices, inside: np.ndarray, gain: np.ndarray) -> CheckedSolution:
    """The expected total gain until a chain leaves a set of states: x = (I - Q)⁻¹ gain.

    States that cannot reach a gain are found on the graph first. That leaves I - Q invertible, and makes a value 0
    exactly where the true one is.

    Args:
        chain: One row for each of n states.
        inside: ``(n,)`` booleans: the set.
        gain: ``(n,)`` numbers >= 0, which are 0 on every part of the set that the chain cannot leave.

    Returns:
        ``(n,)`` totals, which are 0 outside the set, and their error bound.
    """
    positive = attractor(chain, gain > 0, inside).states
    solved = CheckedSolver(chain.within(positive)[0]).solve(gain[positive])
    values = np.zeros(chain.size)
    values[positive] = np.maximum(solved.values, TINY)
    return CheckedSolution(values, solved.error)


def risk(mdp: MDP, chain: Choices) -> CheckedSolution:
    """The ``(S,)`` safety function S = GK of a policy's chain, with 1 on the unsafe set, and its error bound."""
    values, error = expected_total(chain, taboo(mdp), step_risk(mdp, chain))
    return CheckedSolution(np.minimum(values + mdp.unsafe, 1), error)


def odds(mdp: MDP, table: np.ndarray) -> Odds:
    """The three probabilities under an ``(S, A)`` policy. Each is solved for, so that a small one keeps its digits."""
    chain = safe_choices(mdp).mix(table.ravel())
    inside = taboo(mdp)
    unsafe = risk(mdp, chain)
    goal = expected_total(chain, inside, chain.mean(mdp.goal))
    never_settles = inside & (unsafe.values == 0) & (goal.values == 0)
    never = expected_total(chain, inside & ~never_settles, chain.mean(never_settles))
    error = max(unsafe.error, goal.error, never.error)
    return Odds(
        np.minimum(goal.values + mdp.goal, 1), unsafe.values, np.minimum(never.values + never_settles, 1), error
    )
