"""The probabilities of a goal and of an unsafe event, for a known model under a fixed policy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from safegym.mdp import MDP
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.linear import CheckedSolution
from safegym.tabular.solvers.reachability import reach_probability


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


def available_choices(mdp: MDP) -> Choices:
    """``safe_choices`` with only the rows ``mdp.choice_rows``, which are far fewer where states differ in actions."""
    rows = mdp.choice_rows
    owner = (rows // mdp.n_actions).astype(np.int32)
    if mdp.unsafe_transitions is None:
        return Choices.of(mdp.choices, np.zeros(len(rows)), owner)
    return Choices.of(mdp.safe_transitions[rows], mdp.transition_risk[rows], owner)


def chain_of(mdp: MDP, table: np.ndarray | None) -> Choices:
    """The chain of an ``(S, A)`` policy. A model with one action needs none."""
    moves = available_choices(mdp)
    if table is None or mdp.n_actions == 1:
        return moves
    return moves.mix(table.ravel() if table.size == len(moves.owner) else table.ravel()[mdp.choice_rows])


def taboo(mdp: MDP) -> np.ndarray:
    """``(S,)`` booleans: the slides' taboo set H, of the states that are neither unsafe nor goals."""
    return ~mdp.unsafe & ~mdp.goal


def step_risk(mdp: MDP, system: Choices) -> np.ndarray:
    """The slides' κ: the probability that the step is unsafe, for each row of ``safe_choices`` or its chain."""
    return system.mean(mdp.unsafe) + system.exit


def risk(mdp: MDP, chain: Choices) -> CheckedSolution:
    """The ``(S,)`` safety function S = GK of a policy's chain, with 1 on the unsafe set, and its error bound."""
    return _probability(mdp, chain, taboo(mdp), mdp.unsafe, exit_value=1.0)


def _probability(
    mdp: MDP, chain: Choices, inside: np.ndarray, target: np.ndarray, exit_value: float = 0.0
) -> CheckedSolution:
    _, values, error = reach_probability(chain, inside, target, exit_value=exit_value, decompose=mdp.grid is None)
    return CheckedSolution(values, error)


def odds(mdp: MDP, table: np.ndarray) -> Odds:
    """The three probabilities under an ``(S, A)`` policy. Each is solved for, so that a small one keeps its digits."""
    chain = chain_of(mdp, table)
    inside = taboo(mdp)
    unsafe = risk(mdp, chain)
    goal = _probability(mdp, chain, inside, mdp.goal)
    never_settles = inside & (unsafe.values == 0) & (goal.values == 0)
    never = _probability(mdp, chain, inside & ~never_settles, never_settles)
    error = max(unsafe.error, goal.error, never.error)
    return Odds(goal.values, unsafe.values, never.values, error)
