"""The cheapest policy whose risk is at most p, and the frontier of cost against risk."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arguments import probability, whole_number
from safegym.errors import ArgumentError, InfeasibleError, LimitError
from safegym.mdp import MDP
from safegym.tabular import arguments
from safegym.tabular.arguments import Model
from safegym.tabular.results import Constrained, Frontier
from safegym.tabular.solvers.master import lower_hull, price_between
from safegym.tabular.solvers.occupation import GAIN, Program
from safegym.tabular.solvers.phases import Phases

OVERSHOOT = 1e-11
"""A limit that the best policy misses by this little is met: the two differ by rounding."""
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
    """The least expected cost from ``initial``, over the policies that end and whose risk is at most ``max_risk``.

    ``min_goal`` is the least probability of a goal before an unsafe event. ``unsafe_cost`` is paid once, at the
    first unsafe event. Each of ``budgets`` is a pair of costs ``(S, A)`` >= 0 and a limit on their expected sum.
    For a learned model, the bounds on the risk and the goal meet the limits.
    """
    start, max_risk = arguments.model(mdp).start(initial), probability("max_risk", max_risk)
    min_goal = None if min_goal is None else probability("min_goal", min_goal)
    if not isinstance(unsafe_cost, Real) or not np.isfinite(unsafe_cost):
        raise ArgumentError(f"unsafe_cost is {unsafe_cost!r}. Give a finite number.")
    if budgets:
        arguments.known(mdp, "A budget")
    if not isinstance(mdp, MDP):
        from safegym.tabular.learning.planning import certified_policy  # which solves known models in turn

        return certified_policy(mdp, max_risk, start, min_goal, unsafe_cost)

    phases = Phases(mdp)
    at_start = [unsafe_cost * (start @ mdp.unsafe), start @ mdp.unsafe]
    costs, limits = [phases.both(mdp.cost) + unsafe_cost * phases.risk, phases.risk], [max_risk]
    if min_goal:
        costs, limits, at_start = [*costs, -phases.goal], [*limits, -min_goal], [*at_start, -(start @ mdp.goal)]
    for spending, limit in budgets:
        if (table := mdp.per_action(spending, "A budget's cost")).min() < 0 or not 0 <= limit < np.inf:
            raise ArgumentError("A budget has a negative cost or limit. Give costs and a finite limit of 0 or more.")
        scale = limit or 1.0
        costs, limits, at_start = [*costs, phases.both(table) / scale], [*limits, limit / scale], [*at_start, 0.0]
    room = np.array(limits) - at_start[1:]
    room[0] += max_risk == 1  # no limit at all

    program, riskless = None, room[0] == 0
    if riskless:  # decided on the graph, since a risk of 1e-20 is not 0
        with suppress(InfeasibleError):
            program = Program(phases, start, costs, phases.risk == 0)
    if program is None or (excess := program.make_feasible(room)).max() > OVERSHOOT:
        program = Program(phases, start, costs, np.ones(len(phases.rows), bool))
        excess = program.make_feasible(room)
        if riskless or excess.max() > OVERSHOOT:
            raise _infeasible(program, max_risk, at_start, min_goal, len(budgets))
    if excess.max() > 0:
        room = np.maximum(room, program.totals[:, 1].min()) if len(room) == 1 else room + excess.max()
    mix, bound = program.optimize(room)
    flow, policy = program.mixed(mix.shares)

    # What is reported comes from the policy itself, and must meet both the limits and the proved lower bound.
    values, error = phases.totals(policy, costs)
    entering = phases.entering(start)
    totals = np.array([entering[entering > 0] @ each[entering > 0] for each in values])
    prices = np.append(1, mix.prices)
    gap = (totals[0] - bound.totals[0] + mix.prices @ (room - bound.totals[1:])) / max(1, np.abs(totals) @ prices)
    error += bound.error + max(gap, (totals[1:] - room).max(), 0)
    if not error <= 1e-8:
        raise LimitError(
            f"The optimum could only be checked to {error:.1g}, because its policy lingers or its limit leaves almost "
            "no room. Give every step a small cost, or loosen the limits a little."
        )
    totals += at_start
    risk = np.clip(totals[1], 0, max_risk) if totals[1] <= max_risk + 1e-9 else totals[1]
    tables = _full_tables(phases, policy)
    measures = phases.measures(start, flow)
    return Constrained(mdp, tables[0], start, tables[1], float(totals[0]), float(risk), max_risk, error, measures)


def _full_tables(phases: Phases, policy: np.ndarray) -> np.ndarray:
    """Where a phase has no row, it takes the other's, and where neither has, the first available action."""
    tables = phases.tables(policy)
    for own, other in (tables, tables[::-1]):
        empty = ~own.any(axis=1)
        own[empty] = other[empty]
    empty = np.flatnonzero(~tables[0].any(axis=1))
    tables[:, empty, phases.mdp.available[empty].argmax(axis=1)] = 1
    return tables


def _infeasible(
    program: Program, max_risk: float, at_start: list[float], min_goal: float | None, budgets: int
) -> InfeasibleError:
    def least(total: int) -> float:
        return float(at_start[total] + program.add_corner(np.eye(len(at_start))[total], check=True).totals[total])

    risk = least(1)
    if risk > max_risk or len(at_start) == 2:
        shown = f"{risk:.10g}" if risk > OVERSHOOT else f"over 0, and under {OVERSHOOT:g}"
        message = f"No policy that ends has a risk of at most {max_risk:.10g}: the least possible is {shown}. "
        return InfeasibleError(message + "Raise max_risk, or change the start.", risk)
    goal = f", and the highest probability of a goal is {-least(2):.10g}" if min_goal else ""
    return InfeasibleError(
        f"No policy that ends meets all the limits together. The least risk possible is {risk:.10g}{goal}. "
        f"Loosen max_risk{', min_goal' * bool(min_goal)}{' or a budget' * bool(budgets)}.",
        risk,
    )


def frontier(mdp: MDP, initial: Any = None, *, unsafe_cost: float = 0.0, points: int = 40) -> Frontier:
    """The least cost for each limit on the risk, as the corners of a convex curve.

    The search stops at about ``points`` corners. The longest segments are split first, and the curve between the
    corners that were found is an upper bound.
    """
    start, phases = arguments.known(mdp, "The frontier").start(initial), Phases(mdp)
    points = max(whole_number("points", points, 0, 400), 2)
    costs = [phases.both(mdp.cost) + unsafe_cost * phases.risk, phases.risk]
    program = Program(phases, start, costs, np.ones(len(phases.rows), bool))
    for prices in np.eye(2):
        program.add_corner(prices, check=True)
    straight: set[tuple[int, int]] = set()
    while True:
        totals = program.totals
        hull = lower_hull(totals)
        open_ = [pair for pair in pairwise(hull) if pair not in straight]
        # The first segment is always settled, since the safest policy found so far may be dearer than it need be.
        if open_ and open_[0][0] == hull[0]:
            pair = open_[0]
        elif open_ and len(hull) < points:
            pair = max(open_, key=lambda pair: np.abs(np.prod(totals[pair[0]] - totals[pair[1]])))
        else:
            break
        straight.add(pair)
        if totals[pair[1], 1] - totals[pair[0], 1] > RESOLUTION:
            prices = np.array([1, price_between(totals[pair[0]], totals[pair[1]])])
            found = program.add_corner(prices, check=True)
            if len(program.corners) > len(totals) and found.totals @ prices >= (1 - GAIN) * (totals @ prices).min() > 0:
                program.corners.pop()  # it lies on the segment
    cost, risk = (totals[hull] + (start @ mdp.unsafe) * np.array([unsafe_cost, 1])).T
    distinct = np.append(np.diff(risk) > RESOLUTION, True)
    return Frontier(risk[distinct], cost[distinct], complete=not open_)
