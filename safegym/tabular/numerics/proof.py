"""Lower bounds on the least cost to exit, which show that a policy is optimal.

Any x with c + Px - x >= 0 in every row is below the cost of every policy that exits. A small Bellman residual is not
enough: a policy may linger for 1e20 steps, and gain the residual at each. So we pay a little for every step, solve
that problem, and verify the inequality with all rounding counted. If lingering for the pay beats leaving, the
values get more digits and the pay shrinks.
"""

from __future__ import annotations

from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from safegym.errors import LimitError
from safegym.tabular.numerics.approximate import Stalled
from safegym.tabular.numerics.choices import ROUNDOFF, Choices, add_drift, expand
from safegym.tabular.numerics.elimination import Elimination, decimals, digits
from safegym.tabular.numerics.iteration import Unbounded, improvements, polish
from safegym.tabular.numerics.linear import TOLERANCE, Solver, relative

NEGLIGIBLE = 1e-11
"""With costs >= 0, max(x - NEGLIGIBLE, 0) is a lower bound whatever happens where x is below it."""
MAX_FLOATS = 24
MAX_DIGITS = 8_000


class Proved(NamedTuple):
    policy: np.ndarray
    values: np.ndarray
    error: float
    """The policy's cost and the least cost both lie within this of ``values``, times max(1, |value|)."""


def prove(choices: Choices, cost: np.ndarray, policy: np.ndarray, x: np.ndarray) -> Proved:
    """Refine a nearly optimal policy until it is proved. Values are kept as exact sums of several floats."""
    terms, shift = [x], 2 * NEGLIGIBLE * (cost.min() >= 0)
    for level in range(MAX_FLOATS):
        ignored = (terms[0] < NEGLIGIBLE)[choices.owner] & (shift > 0)
        margin, noise = _margin(choices, cost, terms, ignored, policy)
        # What is within rounding of 0 counts as 0, or the noise of steep regions would drown the flat ones. Rows are
        # corrected before they count as faults, and at first all are, so that none stays at the edge.
        faults, corrections = (
            np.where(np.abs(margin) <= width * noise, 0, margin) for width in (3.5, 1.5 * (level > 0))
        )
        lowered = _lower(choices, faults, ignored, policy, TOLERANCE * max(1, np.abs(x).max()))
        if lowered is not None:
            advantage, slack = choices.advantage(cost, [*terms, lowered])
            lower = sum(reversed(terms), lowered) - shift
            if np.where(ignored, lower[choices.owner] < 0, advantage >= slack).all():
                values, error = Solver(choices.follow(policy)).solve(cost[policy], terms[0])
                if (error := error + relative(np.abs(values - lower), values) + 4 * ROUNDOFF) <= 2 * TOLERANCE:
                    return Proved(policy, values, error)
        policy, correction = polish(choices, corrections, policy, np.zeros(choices.size))
        if not correction.any():
            break
        terms = expand(terms, correction)
    raise Stalled


def _margin(
    choices: Choices, cost: np.ndarray, terms: list[np.ndarray], ignored: np.ndarray, policy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The costs that remain after the values so far, less five times their rounding error; and that error."""
    advantage, slack = choices.advantage(cost, terms)
    margin = advantage - 5 * slack
    margin[ignored] = np.inf
    margin[policy[ignored[policy]]] = 0
    return margin, slack


def _lower(
    choices: Choices, margin: np.ndarray, ignored: np.ndarray, policy: np.ndarray, budget: float
) -> np.ndarray | None:
    """A small z with margin + Pz - z >= 0, or ``None`` if the search for it finds a policy that lingers."""
    pay = -margin.min()
    if pay <= 0:
        return np.zeros(choices.size)
    pay = max(pay, margin[policy].max() / 1e3)
    first = None
    try:
        for round_, (z, done) in enumerate(improvements(choices, margin - pay * ~ignored, policy, pay / 2)):
            depth = np.abs(z).max()
            first = first or depth
            if depth > min(budget, 30 * first) or round_ > 30:
                break
            if done:
                return z
    except Stalled:
        if first is None:  # the policy itself is out of floating point's reach
            raise
    return None


def prove_in_decimals(choices: Choices, cost: np.ndarray, policy: np.ndarray) -> Proved:
    """Policy iteration by state elimination, with twice the digits each time that the proof fails."""
    graph = choices.indptr.tolist(), choices.indices.tolist()
    rows = *graph, decimals(choices.data), decimals(choices.exit), choices.owner.tolist()
    costs: Any
    costs, ones, count = decimals(cost), decimals(np.ones(choices.size)), 60
    while count <= MAX_DIGITS:
        with digits(count):
            pay, unit = Decimal(10) ** (-count // 2), Decimal(10) ** (1 - count)
            trial = policy
            while not (factors := Elimination(choices.follow(trial), precise=True)).singular:
                policy = trial
                x = factors.solve(costs[policy] - pay)
                advantage, slack = costs.copy(), costs - costs
                add_drift.plain(*rows, x, advantage, slack, unit)
                if (advantage >= slack).all():
                    size = factors.solve(np.abs(costs[policy]) + pay) * factors.roundings * unit
                    error = float(((pay * factors.solve(ones) + 2 * size) / np.maximum(1, np.abs(x))).max())
                    if error <= TOLERANCE:
                        return Proved(policy, factors.solve(costs[policy]).astype(float), error + ROUNDOFF)
                    break
                best = np.lexsort((np.argsort(np.argsort(advantage)), choices.owner))[choices.first[:-1]]
                trial = np.where(advantage[best] + slack[best] < pay / 2, best, policy)
                if (trial == policy).all() or (np.abs(advantage[policy] - pay) > pay / 4).any():
                    break
            if factors.singular and count > 1_000 and cost.min() < 0:
                raise Unbounded
        count *= 2
    raise LimitError(
        f"Some policy lingers so long that {MAX_DIGITS:,} digits cannot prove the optimum. Use a finite horizon."
    )
