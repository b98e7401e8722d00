"""Lower bounds on the least cost to exit, which show that a policy is optimal.

Any x with c + Px - x >= 0 in every row is below the cost of every policy that exits. A small Bellman residual is not
enough: a policy may take 1e20 steps to exit, and gain the residual at each. So we lower the cost of every step by a
small ε, solve that problem, and verify the inequality with all rounding counted. If the ε-perturbed problem is
unbounded, or its solution is far from x, the values get more digits and ε shrinks.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from safegym.errors import LimitError
from safegym.tabular.numerics.approximate import Stalled
from safegym.tabular.numerics.choices import ROUNDOFF, Choices, add_drift, add_exactly
from safegym.tabular.numerics.elimination import Elimination, decimals, digits
from safegym.tabular.numerics.iteration import Unbounded, improvements, policy_iteration
from safegym.tabular.numerics.linear import TOLERANCE, CheckedSolver, relative

NEGLIGIBLE = 1e-11
"""With costs >= 0, max(x - NEGLIGIBLE, 0) is a lower bound whatever happens where x is below it."""
MAX_FLOATS = 24
"""The most floats in the exact sum that holds one value."""
FIRST_DIGITS = 60
MAX_DIGITS = 8_000
_UNBOUNDED_DIGITS = 1_000
"""Past this many digits ε is negligible, so a policy that prefers never to exit has found a negative cycle."""
_MAX_PERTURBED_ITERATIONS = 30
_MAX_SLOWDOWN = 30
"""The perturbed problem is given up if its values exceed this many times ε times the policy's own steps to exit."""

# Multiples of an advantage's rounding bound. They steer the search only: each candidate is verified in full.
_SAFETY_MARGIN = 5
"""Every row is asked for an advantage of this much, so that it still passes once rounding is counted."""
_VIOLATION_NOISE = 3.5
"""A row that misses its margin by less is no violation."""
_CORRECTION_NOISE = 1.5
"""A row that misses it by less is not corrected. This is smaller, so rows are corrected before they are violations."""


class ProvedOptimum(NamedTuple):
    """The solution of a shortest-path problem.

    Attributes:
        policy: ``(size,)``: the row that each state takes.
        values: ``(size,)`` expected costs.
        error: The policy's cost and the least cost both lie within this of ``values``, times max(1, |value|).
    """

    policy: np.ndarray
    values: np.ndarray
    error: float


def prove(choices: Choices, cost: np.ndarray, policy: np.ndarray, x: np.ndarray) -> ProvedOptimum:
    """Refine a nearly optimal policy until a lower bound meets its cost. Values are exact sums of several floats.

    Args:
        choices: The MDP, which has no cycle of zero cost.
        cost: ``(rows,)``.
        policy: ``(size,)`` rows, from policy iteration.
        x: ``(size,)``: that policy's approximate values.

    Raises:
        Stalled: If floating point does not suffice. ``prove_in_decimals`` then takes over.
    """
    terms = [x]
    shift = 2 * NEGLIGIBLE if cost.min() >= 0 else 0.0
    max_perturbation = TOLERANCE * max(1, np.abs(x).max())
    for refinement in range(MAX_FLOATS):
        ignored = (terms[0] < NEGLIGIBLE)[choices.owner] & (shift > 0)
        advantage, rounding = choices.advantage(cost, terms)
        margin = np.where(ignored, np.inf, advantage - _SAFETY_MARGIN * rounding)
        margin[policy[ignored[policy]]] = 0
        solver = CheckedSolver(choices.follow(policy))
        # What is within rounding of 0 counts as 0, or the noise of steep regions would drown the flat ones.
        violations = np.where(np.abs(margin) <= _VIOLATION_NOISE * rounding, 0, margin)
        for z in _perturbations(choices, violations, ignored, policy, solver, max_perturbation, refinement > 0):
            perturbed_advantage, perturbed_rounding = choices.advantage(advantage, [z])
            lower = sum(reversed(terms), z) - shift  # the small terms first
            holds = np.where(ignored, lower[choices.owner] < 0, perturbed_advantage >= rounding + perturbed_rounding)
            if holds.all():
                upper, upper_error = solver.solve(cost[policy], terms[0])
                error = upper_error + relative(np.abs(upper - lower), upper) + 4 * ROUNDOFF
                if error <= 2 * TOLERANCE:
                    return ProvedOptimum(policy, upper, error)
        # Iterative refinement: solve for the error of x, and keep it as one more float. The first time, every row
        # is corrected, so that none stays at the edge of being a violation.
        corrections = np.where(np.abs(margin) <= _CORRECTION_NOISE * rounding * (refinement > 0), 0, margin)
        policy, correction = policy_iteration(choices, corrections, policy, np.zeros(choices.size))
        if not correction.any():
            break
        terms = add_exactly(terms, correction)
    raise Stalled


def _perturbations(
    choices: Choices,
    margin: np.ndarray,
    ignored: np.ndarray,
    policy: np.ndarray,
    solver: CheckedSolver,
    max_size: float,
    patient: bool,
) -> Iterator[np.ndarray]:
    """Candidates for a small ``(size,)`` z with margin + Pz - z >= 0 in every row.

    The first is -2ε times the policy's own expected steps to exit. The second is the optimum of the ε-perturbed
    problem, whose search is given up once it finds a policy that takes far longer to exit. Unless ``patient``,
    it is also given up at a policy that is hard to evaluate, since one more float for x is then the cheaper way.
    """
    epsilon = max(-margin.min(), margin[policy].max() / 1e3, 0)  # covers the worst violation
    limit = min(max_size, _MAX_SLOWDOWN * epsilon * solver.steps_to_exit.max())
    yield -2 * epsilon * solver.steps_to_exit
    if not epsilon > 0:
        return
    with suppress(Stalled):
        iterates = improvements(choices, margin - epsilon * ~ignored, policy, epsilon / 2, patient=patient)
        for z, converged in islice(iterates, _MAX_PERTURBED_ITERATIONS):
            if np.abs(z).max() > limit:
                return
            if converged:
                yield z
                return


def prove_in_decimals(choices: Choices, cost: np.ndarray, policy: np.ndarray) -> ProvedOptimum:
    """Policy iteration on the ε-perturbed problem in decimals, with twice the digits each time that the proof fails.

    Each policy is evaluated by state elimination. With d digits, ε is 10^(-d/2), which is far above the rounding.

    Args:
        choices: The MDP, which has no cycle of zero cost.
        cost: ``(rows,)``.
        policy: ``(size,)`` rows: the first policy, which must be sure to exit.

    Raises:
        Unbounded: If a cycle has a negative cost.
        LimitError: If ``MAX_DIGITS`` digits do not suffice.
    """
    graph = choices.indptr.tolist(), choices.indices.tolist()
    rows = *graph, decimals(choices.data), decimals(choices.exit), choices.owner.tolist()
    costs: Any = decimals(cost)
    ones: Any = decimals(np.ones(choices.size))
    n_digits = FIRST_DIGITS
    while n_digits <= MAX_DIGITS:
        with digits(n_digits):
            epsilon = Decimal(10) ** (-n_digits // 2)
            roundoff = Decimal(10) ** (1 - n_digits)
            trial = policy
            while not (factors := Elimination(choices.follow(trial), precise=True)).singular:
                policy = trial
                x = factors.solve(costs[policy] - epsilon)
                advantage = costs.copy()
                rounding = costs - costs
                add_drift.plain(*rows, x, advantage, rounding, roundoff)
                if (advantage >= rounding).all():
                    solve_error = factors.solve(np.abs(costs[policy]) + epsilon) * factors.roundings * roundoff
                    error = float(((epsilon * factors.solve(ones) + 2 * solve_error) / np.maximum(1, np.abs(x))).max())
                    if error <= TOLERANCE:
                        return ProvedOptimum(policy, factors.solve(costs[policy]).astype(float), error + ROUNDOFF)
                    break
                rank = np.argsort(np.argsort(advantage))  # an integer sort key for the decimals
                best = np.lexsort((rank, choices.owner))[choices.first[:-1]]
                trial = np.where(advantage[best] + rounding[best] < epsilon / 2, best, policy)
                # The policy's own rows have the advantage ε exactly. If they are far from it, digits are lacking.
                if (trial == policy).all() or (np.abs(advantage[policy] - epsilon) > epsilon / 4).any():
                    break
            if factors.singular and n_digits > _UNBOUNDED_DIGITS and cost.min() < 0:
                raise Unbounded
        n_digits *= 2
    raise LimitError(
        f"Some policy lingers so long that {MAX_DIGITS:,} digits cannot prove the optimum. Use a finite horizon."
    )
