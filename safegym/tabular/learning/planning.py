"""A cheap policy whose bounds, in a learned model, meet the limits."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from safegym.errors import InfeasibleError, LimitError
from safegym.tabular.constrained_lp import solve_known
from safegym.tabular.falls import find_falls
from safegym.tabular.interval_mdp.model import EXTRA_STATES, LearnedMDP
from safegym.tabular.interval_mdp.robust import Event, adversary, best_response, worst_case
from safegym.tabular.results import Constrained
from safegym.tabular.solvers.phases import Measures, Phases

MAX_ROUNDS = 10
_CLOSE_ENOUGH = 2e-3
"""The search stops at a policy whose bound is under ``max_risk`` by at most this fraction of it."""
_RISK_TARGET = 0.999
"""Each round aims the bound at this fraction of ``max_risk``, which is the middle of that range."""
_GOAL_MARGIN = 1e-4
"""Each round aims the bound on the goal this far above ``min_goal``."""


class _Candidate(NamedTuple):
    """A policy whose bounds meet the limits, with its estimated cost and its bound on the risk."""

    cost: float
    risk: float
    policy: np.ndarray
    recovery: np.ndarray


def certified_policy(
    model: LearnedMDP, max_risk: float, start: np.ndarray, min_goal: float | None, unsafe_cost: float
) -> Constrained:
    """``solve_constrained`` for a learned model and ``(S,)`` start probabilities.

    Each round solves the known model that is worst for the last policy, and then tightens that model's limits by what
    the new policy's bounds exceed. Each candidate is judged by its own bounds, and the cheapest that passes is
    returned. So the bounds always hold, and the cost is low but not proved least.

    Raises:
        InfeasibleError: If no candidate's bounds meet the limits.
    """
    n_states = model.n_states
    estimate = Phases(model.with_probabilities(model.frequencies))  # the empirical model, which gives the costs
    padded_start = np.pad(start, (0, EXTRA_STATES))
    costs = estimate.both(estimate.mdp.cost) + unsafe_cost * estimate.risk
    entering = estimate.entering(padded_start)
    candidates: list[_Candidate] = []

    def row_probabilities(policy: np.ndarray, recovery: np.ndarray) -> np.ndarray:
        """Two ``(S, A)`` tables as one policy of ``estimate``."""
        tables = np.pad([policy, recovery], ((0, 0), (0, EXTRA_STATES), (0, 0)), constant_values=1 / model.n_actions)
        return estimate.weights(tables[0], tables[1])

    def consider(policy: np.ndarray, recovery: np.ndarray) -> tuple[np.ndarray, float, float]:
        """Keep a policy if it passes. Returns its bounds: ``(S,)`` risks, and the risk and goal from the start."""
        risks = worst_case(model, policy, Event.UNSAFE)
        risk = model.mean_from(start, risks)
        goal = 1 - model.mean_from(start, worst_case(model, policy, Event.NO_GOAL)) if min_goal else 1.0
        if risk <= max_risk and goal >= (min_goal or 0):
            (values,), _ = estimate.totals(row_probabilities(policy, recovery), [costs])
            cost = float(entering[entering > 0] @ values[entering > 0] + unsafe_cost * start @ model.unsafe)
            if np.isfinite(cost):
                candidates.append(_Candidate(cost, risk, policy, recovery))
        return risks, risk, goal

    likeliest = best_response(model, Event.NO_GOAL)
    _, _, highest_goal = consider(likeliest, likeliest)
    risks, least_risk, _ = consider(best_response(model, Event.UNSAFE), likeliest)
    risk_limit = max_risk
    goal_limit = min_goal
    for _ in range(MAX_ROUNDS if least_risk <= max_risk else 0):
        try:
            worst = model.with_probabilities(adversary(model, risks))
            found = solve_known(worst, risk_limit, worst.start(padded_start), goal_limit, unsafe_cost)
            risks, risk, goal = consider(found.policy[:n_states], found.recovery[:n_states])
            if 0 <= max_risk - risk <= _CLOSE_ENOUGH * max_risk and goal >= (min_goal or 0):
                break
            risk_limit = float(np.clip(max_risk * _RISK_TARGET - (risk - found.risk), risk_limit / 2, 1))
            if min_goal:
                goal_limit = min(min_goal + _GOAL_MARGIN + max(padded_start @ found.odds.goal - goal, 0), 1)
        except InfeasibleError:  # tightened too far, so go halfway back
            risk_limit = (risk_limit + max_risk) / 2
            if min_goal and goal_limit:
                goal_limit = (goal_limit + min_goal) / 2
        except LimitError:  # this round's optimum could not be verified, but the earlier candidates stand
            continue
    if not candidates:
        goal_text = f", and of a goal at least {highest_goal:.4g}" if min_goal else ""
        raise InfeasibleError(
            f"The samples certify no policy that ends within the limits: the best bound on the risk is {least_risk:.4g}"
            f"{goal_text}. Learn from more steps, give support=, or loosen the limits.{estimate.trap_advice()}",
            least_risk,
        )
    best = min(candidates, key=lambda candidate: candidate.cost)
    occupation = estimate.flow(row_probabilities(best.policy, best.recovery), entering)
    padded_measures = estimate.measures(padded_start, occupation)
    measures = Measures(*(measure[:n_states] for measure in padded_measures))
    found = Constrained(model, best.policy, start, best.recovery, best.cost, best.risk, max_risk, 0.0, measures)
    # Falls are judged in the empirical model, under the risk that the policy has there.
    estimated_risk = min(float(occupation @ estimate.risk + start @ model.unsafe), 1.0)
    in_estimate = replace(found, risk=estimated_risk, measures=padded_measures)
    solve_again = partial(solve_known, estimate.mdp, estimated_risk, padded_start, None)
    return replace(found, find_falls=partial(find_falls, estimate.mdp, in_estimate, unsafe_cost, solve_again))
