"""The best mix of a few known policies under some limits: the master problem of Dantzig and Wolfe (1960).

``totals`` is ``(k, 1 + m)``: each policy's cost, and then the m totals that have limits.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from safegym.errors import LimitError

_CONSTRAINT_SCALE = 1e3
"""Multiplies the constraints, since HiGHS drops entries under 1e-9 and its tolerances end at 1e-10."""


class Mix(NamedTuple):
    """A mixture of k policies.

    Attributes:
        shares: ``(k,)`` weights that sum to 1.
        prices: ``(m,)``: the Lagrange multiplier of each limit.
    """

    shares: np.ndarray
    prices: np.ndarray


def lower_hull(totals: np.ndarray) -> list[int]:
    """For one limit: the indices of the policies on the lower convex hull, from the safest to the cheapest."""
    hull: list[int] = []
    for k in np.lexsort((totals[:, 0], totals[:, 1])).tolist():
        if hull and totals[k, 0] >= totals[hull[-1], 0]:
            continue
        while len(hull) > 1:
            before, last = totals[hull[-2:]]
            if not price_between(before, last) <= price_between(last, totals[k]):
                break  # the curve is convex at ``last``
            hull.pop()
        hull.append(k)
    return hull


def price_between(safer: np.ndarray, cheaper: np.ndarray) -> float:
    """The Lagrange multiplier λ at which two policies' (cost, risk) have the same cost + λ risk."""
    return float((safer[0] - cheaper[0]) / (cheaper[1] - safer[1]))


def cheapest_mix(totals: np.ndarray, limits: np.ndarray) -> Mix:
    """The mixture with the least cost within ``(m,)`` limits, which some mixture must meet.

    With one limit, it mixes the two corners of the hull on either side of it. With several, HiGHS solves the LP.
    """
    if len(limits) > 1:
        scale = np.abs(totals[:, 0]).min() + 1
        solution = _highs(totals[:, 0] / scale, totals[:, 1:].T, limits, np.ones(len(totals)))
        return Mix(np.maximum(solution.x, 0), np.maximum(-solution.ineqlin.marginals, 0) * scale)
    hull = lower_hull(totals)
    shares = np.zeros(len(totals))
    n_within_limit = int(totals[hull, 1].searchsorted(limits[0], "right"))
    if n_within_limit == len(hull):
        shares[hull[-1]] = 1
        return Mix(shares, np.zeros(1))
    safer = hull[n_within_limit - 1]
    cheaper = hull[n_within_limit]
    shares[cheaper] = (limits[0] - totals[safer, 1]) / (totals[cheaper, 1] - totals[safer, 1])
    shares[safer] = 1 - shares[cheaper]
    return Mix(shares, np.array([price_between(totals[safer], totals[cheaper])]))


def nearest_mix(totals: np.ndarray, limits: np.ndarray) -> Mix:
    """The mix whose largest excess over a limit is least. Its prices sum to 1."""
    if len(limits) == 1:
        return Mix(np.eye(len(totals))[totals[:, 1].argmin()], np.ones(1))
    rows = np.column_stack([totals[:, 1:].T, -np.ones(len(limits))])
    solution = _highs(np.eye(len(totals) + 1)[-1], rows, limits, np.append(np.ones(len(totals)), 0))
    return Mix(np.maximum(solution.x[:-1], 0), np.maximum(-solution.ineqlin.marginals, 0))


def _highs(cost: np.ndarray, rows: np.ndarray, limits: np.ndarray, is_weight: np.ndarray) -> Any:
    """Minimise ``cost @ x`` subject to ``rows @ x <= limits``, ``is_weight @ x == 1`` and x >= 0."""
    from scipy.optimize import linprog

    options = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-10, "presolve": False}
    solution = linprog(
        cost,
        A_ub=rows * _CONSTRAINT_SCALE,
        b_ub=limits * _CONSTRAINT_SCALE,
        A_eq=is_weight[None],
        b_eq=[1],
        method="highs-ds",
        options=options,
    )
    if not solution.success:
        raise LimitError(f"HiGHS could not mix the policies: {solution.message} Scale the costs to be nearer to 1.")
    solution.ineqlin.marginals *= _CONSTRAINT_SCALE
    return solution
