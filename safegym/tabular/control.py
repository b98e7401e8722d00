"""The safest policy, and the best way to a goal."""

from __future__ import annotations

from typing import Any

from safegym.arguments import whole_number
from safegym.mdp import MDP
from safegym.specs import MAX_HORIZON
from safegym.tabular import arguments
from safegym.tabular.arguments import Model
from safegym.tabular.learning import robust
from safegym.tabular.policies import as_table
from safegym.tabular.results import Reach, Safest, odds_of
from safegym.tabular.solvers.horizon import as_schedule, best_schedule, odds_within
from safegym.tabular.solvers.optimal import Game


def safest_policy(mdp: Model, *, initial: Any = None) -> Safest:
    """The least risk from every state, and among the policies that achieve it, the likeliest to reach a goal.

    For a learned model, the policy whose upper bound on the risk is least.
    """
    start = arguments.model(mdp).initial if initial is None else mdp.start(initial)
    if isinstance(mdp, MDP):
        policy, risk, error = Game(mdp).safest()
        return Safest(mdp, policy, start, risk, error)
    policy = robust.safest(mdp)
    return Safest(mdp, policy, start, robust.worst_case(mdp, policy, robust.Event.UNSAFE), 0.0)


def reach_avoid(mdp: Model, policy: Any = None, horizon: int | None = None, *, initial: Any = None) -> Reach:
    """The probability of a goal before an unsafe event, within ``horizon`` steps if given. That is of success.

    With no ``policy``, the best one; with a horizon it has a table for each step. For a learned model, a lower bound.
    """
    start = arguments.model(mdp).initial if initial is None else mdp.start(initial)
    best = policy is None
    if horizon is not None:
        horizon = whole_number("horizon", horizon, 0, MAX_HORIZON)
        tables = best_schedule(mdp, horizon) if best else as_schedule(mdp, policy, horizon)
        odds = odds_within(mdp, tables, horizon)
        return Reach(mdp, tables, start, odds.goal, odds.error, horizon, best, odds)
    if best and isinstance(mdp, MDP):
        table, values, error = Game(mdp).likeliest()
        return Reach(mdp, table, start, values, error, None, best)
    table = (
        robust.best_response(mdp, robust.Event.NO_GOAL) if not isinstance(mdp, MDP) and best else as_table(mdp, policy)
    )
    odds = odds_of(mdp, table)
    return Reach(mdp, table, start, odds.goal, odds.error, None, best, odds)
