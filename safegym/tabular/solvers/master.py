"""The best mix of a few known policies under some limits: the master problem of Dantzig and Wolfe (1960).

``totals`` is ``(k, 1 + m)``: each policy's cost, and then the m totals that have limits.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from safegym.errors import LimitError


class Mix(NamedTuple):
    shares: np.ndarray
    prices: np.ndarray
    """The Lagrange multiplier of each limit."""


def lower_hull(totals: np.ndarray) -> list[int]:
    """The corners of the frontier for one limit, from the safest policy to the cheapest."""
    hull: list[int] = []
    for k in np.lexsort((totals[:, 0], totals[:, 1])).tolist():
        if hull and totals[k, 0] >= totals[hull[-1], 0]:
            continue
        while len(hull) > 1 and price_between(totals[hull[-2]], totals[hull[-1]]) <= price_between(
            totals[hull[-1]], totals[k]
        ):
            hull.pop()
        hull.append(k)
    return hull


def price_between(safer: np.ndarray, cheaper: np.ndarray) -> float:
    """The multiplier at which two policies are equally good."""
    return float((safer[0] - cheaper[0]) / (cheaper[1] - safer[1]))


def cheapest_mix(totals: np.ndarray, limits: np.ndarray) -> Mix:
    """For limits that some mix meets."""
    if len(limits) > 1:
        scale = np.abs(totals[:, 0]).min() + 1
        solution = _highs(totals[:, 0] / scale, totals[:, 1:].T, limits, np.ones(len(totals)))
        return Mix(np.maximum(solution.x, 0), np.maximum(-solution.ineqlin.marginals, 0) * scale)
    hull, shares = lower_hull(totals), np.zeros(len(totals))
    place = int(totals[hull, 1].searchsorted(limits[0], "right"))
    if place == len(hull):
        shares[hull[-1]] = 1
        return Mix(shares, np.zeros(1))
    safer, cheaper = hull[place - 1], hull[place]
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


def _highs(cost: np.ndarray, rows: np.ndarray, limits: np.ndarray, shares: np.ndarray) -> Any:
    from scipy.optimize import linprog

    magnify = 1e3  # HiGHS drops entries under 1e-9, and its tolerances end at 1e-10
    options = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-10, "presolve": False}
    solution = linprog(cost, rows * magnify, limits * magnify, shares[None], [1], method="highs-ds", options=options)
    if not solution.success:
        raise LimitError(f"HiGHS could not mix the policies: {solution.message} Scale the costs to be nearer to 1.")
    solution.ineqlin.marginals *= magnify
    return solution
