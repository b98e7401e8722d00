"""The cheapest policy whose risk is at most p, and the frontier of cost against risk."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arguments import probability, whole_number
from safegym.errors import ArgumentError
from safegym.mdp import MDP
from safegym.tabular import arguments
from safegym.tabular.arguments import Model
from safegym.tabular.constrained_lp import solve_known
from safegym.tabular.learning.planning import certified_policy
from safegym.tabular.results import Constrained, Frontier
from safegym.tabular.solvers.master import lower_hull, price_between
from safegym.tabular.solvers.occupation import MIN_IMPROVEMENT, OccupationLP
from safegym.tabular.solvers.phases import Phases

MAX_POINTS = 400
"""The most corners of a frontier that can be asked for."""
RESOLUTION = 1e-9
"""Of corners of the frontier that are this close in risk, the cheapest stands for all."""


def solve_constrained(
    mdp: Model,
    max_risk: float = 0.05,
    initial: Any = None,
    *,
    min_goal: float | None = None,
    unsafe_cost: float = 0.0,
    budgets: Sequence[tuple[ArrayLike, float]] = (),
) -> Constrained:
    """Solve the constrained MDP: minimise the expected cost subject to P(unsafe before goal) <= ``max_risk``.

    This is the slides' linear program over occupation measures. It ranges over the policies that end with probability
    1. For a learned model, the confidence bounds on the risk and the goal meet the limits, and the cost is low but not
    proved least.

    Args:
        mdp: A known or a learned model.
        max_risk: The highest probability of an unsafe event that is allowed.
        initial: The start, in place of the model's.
        min_goal: The least probability of a goal before an unsafe event.
        unsafe_cost: A cost that is paid once, at the first unsafe event.
        budgets: Further constraints, for a known model. Each is a pair of ``(S, A)`` costs >= 0 and a limit on their
            expected sum.

    Returns:
        The policy, which may be stochastic, with its cost, its risk, and the policy to follow after an unsafe event.

    Raises:
        InfeasibleError: If no policy meets the limits. The message gives the least possible risk.
        UnboundedError: If the start can reach a cycle of negative cost.
        LimitError: If the optimum cannot be verified to 1e-8.
        ArgumentError: If there is no start, or an argument is out of range.
    """
    start = arguments.model(mdp).start(initial)
    max_risk = probability("max_risk", max_risk)
    min_goal = None if min_goal is None else probability("min_goal", min_goal)
    if not isinstance(unsafe_cost, Real) or not np.isfinite(unsafe_cost):
        raise ArgumentError(f"unsafe_cost is {unsafe_cost!r}. Give a finite number.")
    if budgets:
        arguments.known(mdp, "A budget")
    if isinstance(mdp, MDP):
        return solve_known(mdp, max_risk, start, min_goal, unsafe_cost, budgets)
    return certified_policy(mdp, max_risk, start, min_goal, unsafe_cost)


def frontier(mdp: MDP, initial: Any = None, *, unsafe_cost: float = 0.0, points: int = 40) -> Frontier:
    """The Pareto frontier of cost against risk: the least expected cost for each limit on the risk.

    The curve is convex and piecewise linear, and each corner is a deterministic policy.

    Args:
        mdp: A model with known probabilities.
        initial: The start, in place of the model's.
        unsafe_cost: A cost that is paid once, at the first unsafe event.
        points: The search stops at about this many corners, having split the longest segments first.

    Returns:
        The corners. If some are missing, the curve through the others is an upper bound.

    Raises:
        InfeasibleError: If no policy is sure to end from the start.
        UnboundedError: If the start can reach a cycle of negative cost.
        ArgumentError: If the model is learned, or there is no start.
    """
    start = arguments.known(mdp, "The frontier").start(initial)
    phases = Phases(mdp)
    points = max(whole_number("points", points, 0, MAX_POINTS), 2)
    costs = [phases.both(mdp.cost) + unsafe_cost * phases.risk, phases.risk]
    program = OccupationLP(phases, start, costs, np.ones(len(phases.rows), bool))
    for prices in np.eye(2):  # the two ends of the curve: the cheapest policy and the safest
        program.add_corner(prices, check=True)
    searched: set[tuple[int, int]] = set()
    while True:
        totals = program.totals
        hull = lower_hull(totals)
        unsearched = [segment for segment in pairwise(hull) if segment not in searched]
        # The first segment is always searched, since the safest policy found so far may cost more than it need.
        if unsearched and unsearched[0][0] == hull[0]:
            segment = unsearched[0]
        elif unsearched and len(hull) < points:
            # The segment with the largest bounding box.
            segment = max(unsearched, key=lambda ends: np.abs(np.prod(totals[ends[0]] - totals[ends[1]])))
        else:
            break
        searched.add(segment)
        safer = totals[segment[0]]
        cheaper = totals[segment[1]]
        if cheaper[1] - safer[1] > RESOLUTION:
            # At the multiplier that makes both ends equally good, any better policy lies below the segment.
            prices = np.array([1, price_between(safer, cheaper)])
            found = program.add_corner(prices, check=True)
            is_new = len(program.corners) > len(totals)
            if is_new and found.totals @ prices >= (1 - MIN_IMPROVEMENT) * (totals @ prices).min() > 0:
                program.corners.pop()  # it lies on the segment
    unsafe_start = (start @ mdp.unsafe) * np.array([unsafe_cost, 1])
    cost, risk = (totals[hull] + unsafe_start).T
    distinct = np.append(np.diff(risk) > RESOLUTION, True)
    return Frontier(risk[distinct], cost[distinct], complete=not unsearched)
