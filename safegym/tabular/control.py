"""The safest policy, and the best way to a goal."""

from __future__ import annotations

from typing import Any, overload

from safegym.arguments import whole_number
from safegym.errors import ArgumentError
from safegym.mdp import MDP
from safegym.specs import MAX_HORIZON, Specification
from safegym.tabular import arguments
from safegym.tabular.arguments import Model
from safegym.tabular.learning import robust
from safegym.tabular.policies import as_table
from safegym.tabular.product import solving
from safegym.tabular.product.result import Satisfaction
from safegym.tabular.results import Reach, Safest, odds_of
from safegym.tabular.solvers.horizon import as_schedule, best_schedule, odds_within
from safegym.tabular.solvers.optimal import Game


@overload
def safest_policy(mdp: Model, spec: None = None, *, initial: Any = None) -> Safest: ...
@overload
def safest_policy(mdp: Model, spec: Specification, *, initial: Any = None) -> Satisfaction: ...
def safest_policy(mdp: Model, spec: Specification | None = None, *, initial: Any = None) -> Safest | Satisfaction:
    """The least risk from every state, and among the policies that achieve it, the likeliest to reach a goal.

    For a learned model, the policy whose upper bound on the risk is least.

    Args:
        mdp: The model.
        spec: Find the policy likeliest to meet this instead, with the memory that it needs.
        initial: The start, in place of the model's.
    """
    if spec is not None:
        return solving.maximize(mdp, spec, initial)
    start = arguments.model(mdp).initial if initial is None else mdp.start(initial)
    if isinstance(mdp, MDP):
        policy, risk, error = Game(mdp).safest()
        return Safest(mdp, policy, start, risk, error)
    policy = robust.safest(mdp)
    return Safest(mdp, policy, start, robust.worst_case(mdp, policy, robust.Event.UNSAFE), 0.0)


def reach_avoid(
    mdp: Model,
    policy: Any = None,
    horizon: int | Specification | None = None,
    *,
    spec: Specification | None = None,
    initial: Any = None,
) -> Reach | Satisfaction:
    """The probability of a goal before an unsafe event, within ``horizon`` steps if given. That is of success.

    With no ``policy``, the best one; with a horizon it has a table for each step. For a learned model, a lower bound.

    Args:
        mdp: The model.
        policy: The one to evaluate.
        horizon: The most steps.
        spec: What success means, in place of the model's goals and unsafe events. It brings its own horizon, and may
            also stand in the place of ``policy`` or ``horizon``.
        initial: The start, in place of the model's.
    """
    if spec is None and isinstance(policy, Specification):
        return reach_avoid(mdp, None, horizon, spec=policy, initial=initial)
    if spec is None and isinstance(horizon, Specification):
        return reach_avoid(mdp, policy, spec=horizon, initial=initial)
    if spec is not None:
        if horizon is not None:
            raise ArgumentError("The spec has a horizon of its own. Leave out horizon=.")
        return solving.maximize(mdp, spec, initial) if policy is None else solving.evaluate(mdp, policy, spec, initial)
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
