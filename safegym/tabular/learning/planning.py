"""A cheap policy whose bounds, in a learned model, meet the limits."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from safegym.errors import InfeasibleError, LimitError
from safegym.tabular.constrained import solve_constrained
from safegym.tabular.learning.model import LearnedMDP
from safegym.tabular.learning.robust import Event, adversary, best_response, worst_case
from safegym.tabular.results import Constrained
from safegym.tabular.solvers.phases import Measures, Phases

ROUNDS = 10


def certified_policy(
    model: LearnedMDP, max_risk: float, start: np.ndarray, min_goal: float | None, unsafe_cost: float
) -> Constrained:
    """Solves the known model that is worst for the last policy, and tightens its limits by what the bounds exceed.

    Each candidate is judged by its own bounds, and the cheapest that passes is returned. So the bounds always hold,
    and the cost is low but not proved least.
    """
    size, estimate, entering = model.n_states, Phases(model.completed(model.frequencies)), np.pad(start, (0, 3))
    costs, first = estimate.both(estimate.mdp.cost) + unsafe_cost * estimate.risk, estimate.entering(entering)
    passed: list[tuple[float, float, np.ndarray, np.ndarray]] = []

    def padded(table: np.ndarray) -> np.ndarray:
        return np.pad(table, ((0, 3), (0, 0)), constant_values=1 / model.n_actions)

    def judge(table: np.ndarray, recovery: np.ndarray) -> tuple[np.ndarray, float, float]:
        risks = worst_case(model, table, Event.UNSAFE)
        risk = model.mean_from(start, risks)
        goal = 1 - model.mean_from(start, worst_case(model, table, Event.NO_GOAL)) if min_goal else 1.0
        if risk <= max_risk and goal >= (min_goal or 0):
            (values,), _ = estimate.totals(estimate.weights(padded(table), padded(recovery)), [costs])
            cost = float(first[first > 0] @ values[first > 0] + unsafe_cost * start @ model.unsafe)
            passed.extend([(cost, risk, table, recovery)] if np.isfinite(cost) else [])
        return risks, risk, goal

    surest = best_response(model, Event.NO_GOAL)
    highest = judge(surest, surest)[2]
    risks, least, _ = judge(best_response(model, Event.UNSAFE), surest)
    limit, floor = max_risk, min_goal
    for _ in range(ROUNDS if least <= max_risk else 0):
        with suppress(LimitError):
            try:
                worst = model.completed(adversary(model, risks))
                found = solve_constrained(worst, limit, entering, min_goal=floor, unsafe_cost=unsafe_cost)
            except InfeasibleError:
                limit, floor = (limit + max_risk) / 2, floor and min_goal and (floor + min_goal) / 2
                continue
            risks, risk, goal = judge(found.policy[:size], found.recovery[:size])
            if 0 <= max_risk - risk <= 2e-3 * max_risk and goal >= (min_goal or 0):
                break
            limit = float(np.clip(max_risk * 0.999 - (risk - found.risk), limit / 2, 1))
            floor = min_goal and min(min_goal + 1e-4 + max(entering @ found.odds.goal - goal, 0), 1)
    if not passed:
        goal_text = f", and of a goal at least {highest:.4g}" * bool(min_goal)
        raise InfeasibleError(
            f"The samples certify no policy that ends within the limits: the best bound on the risk is {least:.4g}"
            f"{goal_text}. Learn from more steps, give support=, or loosen the limits.",
            least,
        )
    cost, risk, table, recovery = min(passed, key=lambda candidate: candidate[0])
    measures = estimate.measures(entering, estimate.flow(estimate.weights(padded(table), padded(recovery)), first))
    return Constrained(
        model, table, start, recovery, cost, risk, max_risk, 0.0, Measures(*(m[:size] for m in measures))
    )
