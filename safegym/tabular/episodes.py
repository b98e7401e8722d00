"""The exact probability that an episode of a finite environment meets a spec."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import gymnasium
import numpy as np

from safegym.envs.finite import FiniteSystem, GridSystem
from safegym.envs.single import SystemEnv
from safegym.errors import EnvError, LimitError
from safegym.frames import Frame, Layout
from safegym.frames.layers import changing_wrapper, layers, time_limit_of
from safegym.mdp import MDP
from safegym.mdp.toy_text import read_outcomes
from safegym.policies import Policy
from safegym.policies.controllers import Controller
from safegym.policies.policy import one_hot
from safegym.specs import Outcome, Specification
from safegym.tabular.policies import as_agent
from safegym.tabular.product.construction import Limits, Product
from safegym.tabular.product.dynamics import FiniteDynamics
from safegym.tabular.product.joint import product_for
from safegym.tabular.product.optimal import ActionValues
from safegym.tabular.product.recursion import PolicyByStep, by_memory, by_state, optimal_values, outcomes_by_step
from safegym.tabular.product.solving import dynamics_for

MAX_WORK = 1e9
"""Steps times transitions, past which the exact value is not worth its time beside a certificate."""
MAX_STEPS = 100_000
QUICK_LIMITS = Limits(nodes=200_000, monitoring=2**26, entries=2**25, work=2**28)
"""The same for a product with memory. Each takes a few seconds at most to reach."""
_TOY_TEXT_CLASSES = {"FrozenLakeEnv", "CliffWalkingEnv", "TaxiEnv"}


class _UnknownProbabilities(Exception):
    """The policy does not tell the distribution of its actions."""


def exact_success(
    env: Any, policy: Any, spec: Specification, *, starts: np.ndarray | None = None
) -> tuple[float, float] | None:
    """The exact probability that an episode of a finite environment meets a spec.

    Args:
        env: A Gymnasium environment. Its time limit truncates the episodes.
        policy: An agent, a table or a result.
        spec: A ``ReachAvoid`` or a ``Spec``.
        starts: ``(n, 1)`` equally likely start states, in place of the env's.

    Returns:
        The probability with undecided episodes counted as failures, and then as successes. ``None`` where the env has
        no known table, a wrapper may change it, the policy's distribution is unknown, the spec reads what the table
        does not hold, or the product with its monitor is large.
    """
    agent = as_agent(policy)
    if agent.needs_masks or (agent.remembers and not isinstance(agent, Controller)) or spec.env_attributes:
        return None
    dynamics = _dynamics(env, spec)
    if dynamics is None or (initial := dynamics.outcomes.initial) is None:
        return None
    steps = min(spec.horizon, _time_limit(env))
    if steps > MAX_STEPS or steps * len(dynamics.outcomes.row) > MAX_WORK:
        return None
    layout = Layout.of(env.observation_space, getattr(env.unwrapped, "state_names", ()))
    agent.check(layout, dynamics.action_layout)
    every_state = Frame(np.arange(dynamics.n_states)[:, None], layout)
    if starts is not None:
        initial = np.bincount(np.ravel(starts).astype(int), minlength=dynamics.n_states)
    possible_starts = np.flatnonzero(initial)
    try:
        first_table = None if isinstance(agent, Controller) else _table(agent, every_state)
        product = product_for(dynamics, spec, agent, starts=possible_starts, time_limit=steps, limits=QUICK_LIMITS)
        choice = _choice(product, agent, every_state, first_table)
        decided = outcomes_by_step(product, choice, initial[possible_starts] / initial.sum()).sum(axis=0)
    except (LimitError, _UnknownProbabilities):
        return None
    success = min(float(decided[Outcome.SUCCESS]), 1.0)
    return success, min(success + float(decided[Outcome.UNDECIDED]), 1.0)


def risks_by_step(env: Any, agent: Policy, spec: Specification) -> np.ndarray | None:
    """The probability that an open episode does not succeed, from each state at each step, to guide a search.

    Returns:
        ``(steps + 1, S)``; ``None`` for an agent or a spec with memory, and otherwise as for ``exact_success``.
    """
    is_plain = not (agent.needs_masks or agent.remembers or spec.has_memory or spec.env_attributes)
    dynamics = _dynamics(env, spec) if is_plain else None
    steps = int(min(spec.horizon, _time_limit(env)))
    if (
        dynamics is None
        or steps * len(dynamics.outcomes.row) > MAX_WORK
        or steps * dynamics.n_states > QUICK_LIMITS.entries
    ):
        return None
    every_state = Frame(np.arange(dynamics.n_states)[:, None], Layout.of(env.observation_space))
    decided = (np.arange(len(Outcome)) > Outcome.SUCCESS).astype(float)
    risks = np.zeros((steps + 1, dynamics.n_states))
    later = np.zeros(0)
    try:
        product = product_for(dynamics, spec, agent, time_limit=steps, limits=QUICK_LIMITS)
        table = agent.probabilities(every_state)
        if table is None:  # a function's actions are taken to be the same at every call
            actions = agent.actions(every_state, dynamics.action_layout, np.random.default_rng(0), {})
            choice = by_state(product, lambda step: one_hot(actions, dynamics.n_actions))
        else:
            choice = _choice(product, agent, every_state, table)
        for step, matrix in product.transitions(reversed(range(product.steps))):
            by_action = (matrix @ np.concatenate([decided, later])).reshape(-1, dynamics.n_actions)
            later = np.einsum("na,na->n", choice(step), by_action)
            risks[step, product.nodes.states[product.layers[step]]] = later
    except Exception:  # past the limits, or a function that raises at a state which it never meets
        return None
    return risks


def action_values(mdp: MDP, spec: Specification) -> np.ndarray | ActionValues:
    """The optimal action values Q*_k: the probability of success after taking an action at step k, then acting
    optimally.

    They are for an episode whose verdict is still open. An undecided episode, and an action that the state lacks, count
    as failures.

    Args:
        mdp: A model with known probabilities.
        spec: What success means. Its ``reward`` is that of the environment that the model was read from; otherwise it
            is, like ``info``, that of ``safegym/MDP-v0``.

    Returns:
        ``(horizon, S, A)`` for a ``ReachAvoid`` with no ``total``. The values of any other spec also depend on its
        monitor's memory, and are an ``ActionValues``.

    Raises:
        LimitError: If the product of the model with the monitor is too large.
    """
    product = product_for(dynamics_for(mdp, spec), spec)
    if spec.has_memory:
        return ActionValues.of(product)
    backups = optimal_values(product)
    values = np.zeros((spec.horizon, mdp.n_states, mdp.n_actions))
    for step, layer_values in backups:
        values[step] = layer_values
    return values


def _choice(product: Product, agent: Policy, every_state: Frame, first: np.ndarray | None) -> PolicyByStep:
    """The agent's action probabilities on the product. ``first`` is its table at step 0, if it has no memory."""
    if isinstance(agent, Controller):
        return by_memory(product, agent)
    if first is not None and not agent.time_varying:
        return by_state(product, lambda step: first)
    return by_state(product, lambda step: _table(agent, replace(every_state, step=step)))


def _table(agent: Policy, frame: Frame) -> np.ndarray:
    table = agent.probabilities(frame)
    if table is None:
        raise _UnknownProbabilities
    return table


def _dynamics(env: Any, spec: Specification) -> FiniteDynamics | None:
    """The env's transitions, if its class is known to follow its table. A subclass might not, and gets ``None``."""
    if not isinstance(env, gymnasium.Env) or changing_wrapper(env):
        return None
    base: Any = env.unwrapped
    if type(base) is SystemEnv and type(base.system) in (FiniteSystem, GridSystem):
        return FiniteDynamics.of_system(cast(FiniteSystem, base.system))
    is_toy_text = type(base).__name__ in _TOY_TEXT_CLASSES and type(base).__module__.startswith(
        "gymnasium.envs.toy_text"
    )
    if not is_toy_text or "info" in spec.reads:
        return None
    try:
        outcomes = read_outcomes(base)
    except EnvError:
        return None
    return FiniteDynamics(outcomes, np.ones((base.observation_space.n, base.action_space.n), bool), {})


def _time_limit(env: Any) -> float:
    """The shortest time limit among the env's wrappers; infinite if there is none."""
    return min(filter(None, map(time_limit_of, layers(env))), default=np.inf)
