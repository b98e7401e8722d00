"""The safest policy, and the best way to a goal."""

from __future__ import annotations

from typing import Any, overload

from safegym.arguments import whole_number
from safegym.errors import ArgumentError
from safegym.mdp import MDP
from safegym.specs import MAX_HORIZON, Specification
from safegym.tabular import arguments
from safegym.tabular.arguments import Model
from safegym.tabular.interval_mdp import robust
from safegym.tabular.policies import as_table
from safegym.tabular.product import solving
from safegym.tabular.product.result import Satisfaction
from safegym.tabular.results import Reach, Safest, odds_of
from safegym.tabular.solvers.horizon import as_schedule, best_schedule, odds_within
from safegym.tabular.solvers.optimal import ReachAvoidProblem


@overload
def safest_policy(mdp: Model, spec: None = None, *, initial: Any = None) -> Safest: ...
@overload
def safest_policy(mdp: Model, spec: Specification, *, initial: Any = None) -> Satisfaction: ...
def safest_policy(mdp: Model, spec: Specification | None = None, *, initial: Any = None) -> Safest | Satisfaction:
    """Find the policy with the least risk from every state: min over π of P(unsafe before goal).

    Among the policies that attain it, the one likeliest to reach a goal is chosen. For a learned model, it is the
    policy whose upper bound on the risk is least.

    Args:
        mdp: A known or a learned model.
        spec: Find the policy likeliest to meet this instead, with the memory that it needs. The model must be known.
        initial: The start, in place of the model's.

    Returns:
        A ``Safest``, with a deterministic ``(S, A)`` policy and its ``(S,)`` risk; with a spec, a ``Satisfaction``.

    Raises:
        LimitError: If the optimum cannot be proved, or the product with the spec's monitor is too large.
    """
    if spec is not None:
        return solving.maximize(mdp, spec, initial)
    start = arguments.model(mdp).initial if initial is None else mdp.start(initial)
    if isinstance(mdp, MDP):
        policy, risk, error = ReachAvoidProblem(mdp).safest()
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
    """The reach-avoid probability: that of reaching a goal before any unsafe event.

    With a horizon N it is V_0 of the recursion V_k(s) = max_a Σ P(s' | s, a) V_(k+1)(s') over safe transitions, with V
    = 1 at goals, V = 0 at unsafe states, and V_N = 0 elsewhere. A given policy replaces the maximum.

    Args:
        mdp: A known or a learned model. For a learned one, the probability is a lower bound.
        policy: The one to evaluate. By default the best is found, which has a table for each step of a horizon.
        horizon: The most steps; by default there is no limit.
        spec: What success means, in place of the model's goals and unsafe events. It brings its own horizon, and may
            also stand in the place of ``policy`` or ``horizon``.
        initial: The start, in place of the model's.

    Returns:
        A ``Reach``, or with a spec a ``Satisfaction``. Each has the ``(S,)`` ``probability`` and the ``policy``.

    Raises:
        ArgumentError: If both a spec and a horizon are given.
        LimitError: If the tables for all steps, or the product with the spec's monitor, are too large.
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
        table, values, error = ReachAvoidProblem(mdp).likeliest()
        return Reach(mdp, table, start, values, error, None, best)
    if best and not isinstance(mdp, MDP):
        table = robust.best_response(mdp, robust.Event.NO_GOAL)
    else:
        table = as_table(mdp, policy)
    odds = odds_of(mdp, table)
    return Reach(mdp, table, start, odds.goal, odds.error, None, best, odds)
