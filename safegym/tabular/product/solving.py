"""From an MDP, a spec and perhaps a policy to the exact result."""

from __future__ import annotations

from typing import Any

import numpy as np

from safegym.errors import ArgumentError, PolicyError
from safegym.mdp import MDP
from safegym.policies import Policy
from safegym.policies.controllers import Controller, Scheduled
from safegym.policies.policy import one_hot
from safegym.policies.tables import TablePolicy
from safegym.specs import Outcome, Specification
from safegym.tabular import arguments
from safegym.tabular.numerics.choices import ROUNDOFF
from safegym.tabular.policies import as_agent, as_table, uniform
from safegym.tabular.product.construction import OUTCOMES, Product
from safegym.tabular.product.dynamics import FiniteDynamics
from safegym.tabular.product.joint import product_for
from safegym.tabular.product.optimal import TIE, best_actions, policy_of
from safegym.tabular.product.recursion import PolicyByStep, by_memory, by_state, outcomes_by_start, outcomes_by_step
from safegym.tabular.product.result import Satisfaction
from safegym.tabular.solvers.horizon import as_schedule

_ENDS = [Outcome.SUCCESS, Outcome.FAILURE, Outcome.UNDECIDED]


def dynamics_for(mdp: Any, spec: Any) -> FiniteDynamics:
    """The transitions on which a spec is judged.

    Args:
        mdp: A model with known probabilities.
        spec: A ``ReachAvoid`` or a ``Spec``.

    Raises:
        ArgumentError: If either argument is something else.
    """
    if not isinstance(spec, Specification):
        raise ArgumentError(f"The spec is {spec!r:.80}. Give a safegym.Spec or a safegym.ReachAvoid.")
    return FiniteDynamics.of_model(arguments.known(mdp, "A spec's exact probability"), spec)


def maximize(mdp: Any, spec: Specification, initial: Any) -> Satisfaction:
    """The policy that is likeliest to meet a spec, from every state.

    Args:
        mdp: A model with known probabilities.
        spec: What success means.
        initial: The start, or ``None`` for the model's.
    """
    product = product_for(dynamics_for(mdp, spec), spec)
    actions = best_actions(product)

    def choice(step: int) -> np.ndarray:
        return one_hot(actions[step], mdp.n_actions)

    return _result(mdp, spec, policy_of(product, spec, actions), product, choice, initial, best=True)


def evaluate(mdp: Any, policy: Any, spec: Specification, initial: Any) -> Satisfaction:
    """The probability that a policy meets a spec, from every state.

    Args:
        mdp: A model with known probabilities.
        policy: Any that ``as_table`` takes, a table for each step, or a result whose policy has memory.
        spec: What success means.
        initial: The start, or ``None`` for the model's.
    """
    dynamics = dynamics_for(mdp, spec)
    agent = None
    if policy is not None and not isinstance(policy, str | np.ndarray):
        agent = as_agent(policy)
    if isinstance(agent, Controller):
        agent.check(dynamics.layout, dynamics.action_layout)
        product = product_for(dynamics, spec, agent)
        choice = _only_available(mdp, product, by_memory(product, agent))
        return _result(mdp, spec, agent, product, choice, initial, best=False)
    is_table = policy is None or (isinstance(policy, np.ndarray) and policy.ndim < 3)
    tables = as_table(mdp, policy) if is_table else as_schedule(mdp, agent or policy, spec.horizon)
    product = product_for(dynamics, spec)
    choice = by_state(product, lambda step: tables[step] if tables.ndim == 3 else tables)
    agent = Scheduled(tables) if tables.ndim == 3 else TablePolicy(tables)
    return _result(mdp, spec, agent, product, choice, initial, best=False)


def _only_available(mdp: MDP, product: Product, choice: PolicyByStep) -> PolicyByStep:
    """Wrap a policy so that it raises ``PolicyError`` if it takes an action that its state lacks."""

    def checked(step: int) -> np.ndarray:
        table = choice(step)
        states = product.nodes.states[product.layers[step]]
        if ((table > 0) & ~mdp.available[states] & ~mdp.ends[states, None]).any():
            raise PolicyError("The policy takes an action that its state lacks. Give one that is for this model.")
        return table

    return checked


def _result(
    mdp: MDP, spec: Specification, policy: Policy, product: Product, choice: PolicyByStep, initial: Any, *, best: bool
) -> Satisfaction:
    """Evaluate a policy on the product: backwards for every start, and forwards from the start distribution."""
    start = mdp.initial if initial is None else mdp.start(initial)
    success, failure, undecided = outcomes_by_start(product, choice)[:, _ENDS].T
    course = None if start is None else outcomes_by_step(product, choice, start)[:, _ENDS]
    first_table = uniform(mdp)
    is_open = product.start_columns >= OUTCOMES
    if is_open.any():
        first_table[is_open] = choice(0)[product.start_columns[is_open] - OUTCOMES]
    roundings = product.steps * (product.dynamics.counts.max() + mdp.n_actions + 2)
    tie_error = product.steps * TIE if best else 0.0  # each step may take an action that is only nearly the best
    return Satisfaction(
        mdp=mdp,
        spec=spec,
        policy=policy,
        best=best,
        initial=start,
        probability=success,
        failure=failure,
        undecided=undecided,
        first_table=first_table,
        course=course,
        nodes=len(product.nodes),
        error=float(4 * roundings * ROUNDOFF + tie_error),
    )
