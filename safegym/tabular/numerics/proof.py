"""Lower bounds on the least cost to exit, which show that a policy is optimal.

Any x with c + Px - x >= 0 in every row is below the cost of every policy that exits. A small Bellman residual is not
enough: a policy may linger for 1e20 steps, and gain the residual at each. So we pay a little for every step, solve
that problem, and verify the inequality with all rounding counted. If lingering for the pay beats leaving, the
values get more digits and the pay shrinks.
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
    terms, shift, budget = [x], 2 * NEGLIGIBLE * (cost.min() >= 0), TOLERANCE * max(1, np.abs(x).max())
    for level in range(MAX_FLOATS):
        ignored = (terms[0] < NEGLIGIBLE)[choices.owner] & (shift > 0)
        advantage, slack = choices.advantage(cost, terms)
        margin, solver = np.where(ignored, np.inf, advantage - 5 * slack), Solver(choices.follow(policy))
        margin[policy[ignored[policy]]] = 0
        # What is within rounding of 0 counts as 0, or the noise of steep regions would drown the flat ones. Rows are
        # corrected before they count as faults, and at first all are, so that none stays at the edge.
        faults = np.where(np.abs(margin) <= 3.5 * slack, 0, margin)
        for lowered in _lowerings(choices, faults, ignored, policy, solver, budget):
            drift, error = choices.advantage(advantage, [lowered])
            lower = sum(reversed(terms), lowered) - shift
            if np.where(ignored, lower[choices.owner] < 0, drift >= slack + error).all():
                values, own = solver.solve(cost[policy], terms[0])
                if (gap := own + relative(np.abs(values - lower), values) + 4 * ROUNDOFF) <= 2 * TOLERANCE:
                    return Proved(policy, values, gap)
        corrections = np.where(np.abs(margin) <= 1.5 * slack * (level > 0), 0, margin)
        policy, correction = polish(choices, corrections, policy, np.zeros(choices.size))
        if not correction.any():
            break
        terms = expand(terms, correction)
    raise Stalled


def _lowerings(
    choices: Choices, margin: np.ndarray, ignored: np.ndarray, policy: np.ndarray, solver: Solver, budget: float
) -> Iterator[np.ndarray]:
    """Small z that may have margin + Pz - z >= 0: the pay over the policy's own time, and then over the longest.

    The search for the longest gives up once it finds a policy that lingers.
    """
    pay = max(-margin.min(), margin[policy].max() / 1e3, 0)
    limit = min(budget, 30 * pay * solver.time.max())
    yield -2 * pay * solver.time
    with suppress(Stalled):
        for z, done in islice(improvements(choices, margin - pay * ~ignored, policy, pay / 2), 30 * (pay > 0)):
            if np.abs(z).max() > limit:
                return
            if done:
                yield z
                return


def prove_in_decimals(choices: Choices, cost: np.ndarray, policy: np.ndarray) -> Proved:
    """Policy iteration by state elimination, with twice the digits each time that the proof fails."""
    graph = choices.indptr.tolist(), choices.indices.tolist()
    rows = *graph, decimals(choices.data), decimals(choices.exit), choices.owner.tolist()
    costs: Any
    ones: Any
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
