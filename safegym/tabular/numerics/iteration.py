"""Policy iteration (Howard, 1960) in floating point: fast, and not yet checked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from safegym.tabular.numerics.approximate import ApproximateSolver, Stalled
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.jit import LazyJit

PRECISION = 1e-12
"""Iteration stops when no action improves a value by this fraction of the largest."""
EVALUATION_TOLERANCE = 1e-4
"""While the policy still changes, it is evaluated only to this fraction of the last improvement."""
MAX_ROUNDS = 2_000
LATTICE_SWEEPS = 6
OTHER_SWEEPS = 2
"""The most improvement sweeps between evaluations. Improvements travel slowly on a lattice, so it gets more."""
STATES_PER_SWITCH = 300
"""Sweeping stops early once under one state in this many switches its action."""


class Unbounded(Exception):
    """A policy can circle for ever at a negative mean cost."""


def policy_iteration(
    choices: Choices, cost: np.ndarray, policy: np.ndarray, x: np.ndarray, *, signed: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise the expected cost to exit by policy iteration, with inexact evaluation while the policy changes.

    Args:
        choices: The MDP.
        cost: ``(rows,)``.
        policy: ``(size,)`` rows: the first policy, which must be sure to exit.
        x: ``(size,)``: a guess at its values.
        signed: Whether a cycle may have a negative cost. Every policy is then evaluated in full.

    Returns:
        A policy that no action beats by more than ``PRECISION`` of the largest value, and its ``(size,)`` values.

    Raises:
        Unbounded: If an improved policy no longer exits.
        Stalled: If floating point cannot evaluate a policy, or the iteration does not end.
    """
    policy = policy.copy()
    solver = ApproximateSolver(choices.follow(policy))
    first_tolerance = 0.0 if signed else EVALUATION_TOLERANCE * solver.residual(cost[policy], x, False)[1]
    tolerance = loosest_tolerance = first_tolerance
    for _ in range(MAX_ROUNDS):
        x = solver.solve(cost[policy], x, relative=PRECISION / 10, absolute=tolerance)
        final_threshold = PRECISION * np.abs(x).max()
        # An action must win by ten times the evaluation's tolerance, so that its error does not switch the policy.
        improvement = _improve(choices, cost, solver.order, x, policy, max(final_threshold, 10 * tolerance))
        if improvement:
            solver = ApproximateSolver(choices.follow(policy))
            if signed and not attractor(solver.chain, solver.chain.exit > 0).states.all():
                raise Unbounded
            loosest_tolerance = min(loosest_tolerance, EVALUATION_TOLERANCE * improvement)
            tolerance = loosest_tolerance
        elif 10 * tolerance <= final_threshold:
            return policy, x
        else:  # stable under a rough evaluation, so repeat it at full precision
            tolerance = 0.0
    raise Stalled


def improvements(
    choices: Choices, cost: np.ndarray, policy: np.ndarray, threshold: float
) -> Iterator[tuple[np.ndarray, bool]]:
    """Policy iteration without end: yield each policy's values, and whether no action beats it by ``threshold``."""
    policy = policy.copy()
    x = np.zeros(choices.size)
    while True:
        solver = ApproximateSolver(choices.follow(policy))
        x = solver.solve(cost[policy], x, relative=0, absolute=threshold / 2)
        yield x, not _improve(choices, cost, solver.order, x, policy, threshold)


def _improve(
    choices: Choices, cost: np.ndarray, order: np.ndarray, x: np.ndarray, policy: np.ndarray, threshold: float
) -> float:
    """Improve ``policy`` and lower ``x`` in place. Returns the largest improvement; with none, x is left as it was."""
    trial = x.copy()
    largest = 0.0
    for _ in range(LATTICE_SWEEPS if choices.is_local else OTHER_SWEEPS):
        improvement, switched = _sweep(*choices.arrays, choices.first, cost, order, trial, policy, threshold)
        largest = max(largest, improvement)
        if switched * STATES_PER_SWITCH < choices.size:
            break
    if largest:
        x[:] = trial
    return largest


@LazyJit
def _sweep(
    indptr: Any,
    indices: Any,
    data: Any,
    exit: Any,
    first: Any,
    cost: Any,
    order: Any,
    x: Any,
    policy: Any,
    threshold: float,
) -> tuple[float, int]:
    """One Gauss-Seidel pass of policy improvement, in place, so that later states already see the new values.

    Returns:
        The largest improvement, and the number of states that switched their row.
    """
    largest = 0.0
    switched = 0
    for state in order:
        value = x[state]
        current_row = policy[state]
        best_row = current_row
        best_advantage = np.inf
        best_outflow = 1.0
        current_advantage = 0.0
        current_outflow = 1.0
        for row in range(first[state], first[state + 1]):
            outflow = exit[row]
            advantage = cost[row] - exit[row] * value
            for k in range(indptr[row], indptr[row + 1]):
                outflow += data[k]
                advantage += data[k] * (x[indices[k]] - value)
            if row == current_row:
                current_advantage = advantage
                current_outflow = outflow
            if advantage < best_advantage:
                best_row = row
                best_advantage = advantage
                best_outflow = outflow
        # Dividing by the outflow solves the state's own equation, which accounts for its self-loop.
        if best_advantage < current_advantage - threshold:
            largest = max(largest, current_advantage - best_advantage)
            switched = switched + 1
            policy[state] = best_row
            x[state] = value + best_advantage / best_outflow
        elif current_advantage < -threshold:
            x[state] = value + current_advantage / current_outflow
    return largest, switched
