"""The cheapest policy of a known model under limits, verified against the lower bound of its linear program."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from safegym.errors import ArgumentError, InfeasibleError, LimitError
from safegym.mdp import MDP
from safegym.tabular.falls import find_falls
from safegym.tabular.results import Constrained
from safegym.tabular.solvers.occupation import OccupationLP
from safegym.tabular.solvers.phases import Phases

FEASIBILITY_TOLERANCE = 1e-11
"""A limit that the best policy misses by this little is met: the two differ by rounding."""
MAX_ERROR = 1e-8
"""The accuracy that every exact result promises."""
RISK_ROUNDING = 1e-9
"""A computed risk that exceeds its limit by this little is reported as the limit."""

# The order of the expected totals. The budgets follow these, and the goal is there only with ``min_goal``.
_COST = 0
_RISK = 1
_MINUS_GOAL = 2


def solve_known(
    mdp: MDP,
    max_risk: float,
    start: np.ndarray,
    min_goal: float | None,
    unsafe_cost: float,
    budgets: Sequence[tuple[ArrayLike, float]] = (),
) -> Constrained:
    """``solve_constrained`` for a known model and ``(S,)`` start probabilities.

    The cost and each constraint are expected totals of a number on each row of ``Phases``. The probability of an
    unsafe event is such a total, since only the first one counts.
    """
    tables = [mdp.per_action(budget_cost, "A budget's cost") for budget_cost, _ in budgets]
    phases = Phases(mdp, tables)
    costs = [phases.both(mdp.cost) + unsafe_cost * phases.risk, phases.risk]
    limits = [max_risk]
    at_start = [unsafe_cost * (start @ mdp.unsafe), start @ mdp.unsafe]  # each total before the first step
    if min_goal:  # negated, so that it is an upper limit like the others
        costs.append(-phases.goal)
        limits.append(-min_goal)
        at_start.append(-(start @ mdp.goal))
    for table, (_, limit) in zip(tables, budgets, strict=True):
        if table.min() < 0 or not 0 <= limit < np.inf:
            raise ArgumentError("A budget has a negative cost or limit. Give costs and a finite limit of 0 or more.")
        scale = limit or 1.0  # so that the tolerances are relative to the limit
        costs.append(phases.both(table) / scale)
        limits.append(limit / scale)
        at_start.append(0.0)
    remaining = np.array(limits) - at_start[1:]
    if max_risk == 1:  # no limit at all, so rounding must not make it bind
        remaining[0] += 1

    program = None
    must_be_riskless = remaining[0] == 0
    if must_be_riskless:  # decided on the graph, since a risk of 1e-20 is not 0
        with suppress(InfeasibleError):
            program = OccupationLP(phases, start, costs, phases.risk == 0)
    if program is None or (excess := program.make_feasible(remaining)).max() > FEASIBILITY_TOLERANCE:
        program = OccupationLP(phases, start, costs, np.ones(len(phases.rows), bool))
        excess = program.make_feasible(remaining)
        if must_be_riskless or excess.max() > FEASIBILITY_TOLERANCE:
            raise _infeasible(program, max_risk, at_start, min_goal, len(budgets))
    if excess.max() > 0:  # missed by rounding alone, so relax the limits by that much
        if len(remaining) == 1:
            remaining = np.maximum(remaining, program.totals[:, _RISK].min())
        else:
            remaining = remaining + excess.max()
    mix, dual_optimum = program.optimize(remaining)
    occupation, policy = program.mixed(mix.shares)

    # What is reported comes from the policy itself, and must meet both the limits and the proved lower bound.
    values, error = phases.totals(policy, costs)
    entering = phases.entering(start)
    is_start = entering > 0  # other states may have infinite values
    totals = np.array([entering[is_start] @ each[is_start] for each in values])
    duality_gap = totals[_COST] - dual_optimum.totals[_COST] + mix.prices @ (remaining - dual_optimum.totals[1:])
    duality_gap /= max(1, np.abs(totals) @ np.append(1, mix.prices))
    error += dual_optimum.error + max(duality_gap, (totals[1:] - remaining).max(), 0)
    if not error <= MAX_ERROR:
        raise LimitError(
            f"The optimum could only be checked to {error:.1g}, because its policy lingers or its limit leaves almost "
            "no room. Give every step a small cost, or loosen the limits a little."
        )
    totals += at_start
    risk = totals[_RISK]
    if risk <= max_risk + RISK_ROUNDING:
        risk = np.clip(risk, 0, max_risk)
    table, recovery = _full_tables(phases, policy)
    measures = phases.measures(start, occupation)
    found = Constrained(mdp, table, start, recovery, float(totals[_COST]), float(risk), max_risk, error, measures)
    solve_again = partial(solve_known, mdp, max_risk, start, min_goal, budgets=budgets)
    return replace(found, find_falls=partial(find_falls, mdp, found, unsafe_cost, solve_again))


def _full_tables(phases: Phases, policy: np.ndarray) -> np.ndarray:
    """``(2, S, A)``: the policy before and after the first unsafe event, with an action in every state.

    Where a phase has no row, it takes the other's, and where neither has, the first available action.
    """
    tables = phases.tables(policy)
    for own, other in (tables, tables[::-1]):
        empty = ~own.any(axis=1)
        own[empty] = other[empty]
    empty = np.flatnonzero(~tables[0].any(axis=1))
    tables[:, empty, phases.mdp.available[empty].argmax(axis=1)] = 1
    return tables


def _infeasible(
    program: OccupationLP, max_risk: float, at_start: list[float], min_goal: float | None, n_budgets: int
) -> InfeasibleError:
    """The error that says which limits cannot be met, and what is possible."""

    def least(total: int) -> float:
        corner = program.add_corner(np.eye(len(at_start))[total], check=True)
        return float(at_start[total] + corner.totals[total])

    risk = least(_RISK)
    if risk > max_risk or not (min_goal or n_budgets):
        shown = f"{risk:.10g}" if risk > FEASIBILITY_TOLERANCE else f"over 0, and under {FEASIBILITY_TOLERANCE:g}"
        message = f"No policy that ends has a risk of at most {max_risk:.10g}: the least possible is {shown}. "
        return InfeasibleError(message + f"Raise max_risk, or change the start.{program.phases.trap_advice()}", risk)
    possible = f"The least risk possible is {risk:.10g}"
    to_loosen = "max_risk"
    if min_goal:
        possible += f", and the highest probability of a goal is {-least(_MINUS_GOAL):.10g}"
        to_loosen += ", min_goal"
    if n_budgets:
        to_loosen += " or a budget"
    return InfeasibleError(f"No policy that ends meets all the limits together. {possible}. Loosen {to_loosen}.", risk)
