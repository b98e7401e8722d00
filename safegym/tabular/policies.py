"""From any agent to a table of action probabilities."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.policies import Policy, as_policy
from safegym.policies.controllers import Scheduled, Switching
from safegym.policies.policy import one_hot
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.tabular.arguments import Model

_ROW_SUM_ROUNDING = 1e-15
"""A table whose rows sum to 1 this closely is used as it is, with no renormalising."""
_MAX_PROBES = 32
_PROBED_ACTIONS = 1_000
"""To see whether an agent is deterministic, it is called on all states twice, and again until it has taken about
``_PROBED_ACTIONS`` more actions, but at most ``_MAX_PROBES`` times."""


def as_table(mdp: Model, policy: Any, step: int | None = None) -> np.ndarray:
    """Convert any stationary policy to a table.

    Args:
        mdp: The model that the policy acts in.
        policy: A table, ``"uniform"``, a result, an SB3 agent or its path, or a function. ``None`` serves where no
            state has a choice.
        step: The step whose table to take, for a policy that varies in time.

    Returns:
        ``(S, A)`` probabilities. Of a policy with a recovery, those before the first unsafe event.

    Raises:
        PolicyError: If no table describes the policy, or it takes an action that a state lacks.
    """
    shape = mdp.available.shape
    if policy is None and np.count_nonzero(mdp.available[~mdp.ends]) > np.count_nonzero(~mdp.ends):
        raise PolicyError('The model has several actions. Give a policy: a table, an agent, or "uniform".')
    if policy is None or (isinstance(policy, str) and policy == "uniform"):
        return uniform(mdp)
    if isinstance(policy, np.ndarray) and policy.shape == shape and policy.dtype.kind in "biuf":
        totals = policy @ np.ones(shape[1])
        if np.abs(totals - 1).max() < _ROW_SUM_ROUNDING and policy.min() >= 0 and mdp.available.all():
            return policy.astype(float)
        policy = np.where((mdp.ends & (totals == 0))[:, None], 1 / shape[1], policy)  # no action is taken there
    agent = as_agent(policy)
    states = Layout.of(spaces.Discrete(mdp.n_states))
    actions = Layout.of(spaces.Discrete(mdp.n_actions))
    agent.check(states, actions)
    if isinstance(agent, Switching):
        table = agent.tables[0]
    elif agent.remembers or agent.needs_masks or (agent.time_varying and step is None):
        raise PolicyError(
            "The policy depends on the step, on the past or on action masks, so no table describes it. Give a "
            "horizon if it varies in time, or a spec if it was found for one; otherwise use safegym.certify."
        )
    else:
        table = _tabulate(agent, Frame(np.arange(mdp.n_states)[:, None], states, step or 0), actions)
    if not mdp.available.all():
        table = np.where(mdp.ends[:, None], uniform(mdp), table)
        unavailable = np.argwhere((table > 0) & ~mdp.available)
        if len(unavailable):
            state, action = unavailable[0]
            raise PolicyError(
                f"The policy takes the action {mdp.action_names[action]} in state {mdp.states.name(state)}, which "
                'lacks it. Give it probability 0 there; "uniform" does.'
            )
    return table


def uniform(mdp: Model) -> np.ndarray:
    """``(S, A)``: the policy that takes each available action with equal probability."""
    return mdp.available / mdp.available.sum(axis=1, keepdims=True)


def as_agent(policy: Any) -> Policy:
    """As ``as_policy``, and an ``(N, S, A)`` array is a table for each step."""
    return Scheduled(policy) if isinstance(policy, np.ndarray) and policy.ndim == 3 else as_policy(policy)


def _tabulate(agent: Policy, frame: Frame, actions: Layout) -> np.ndarray:
    """``(S, A)``: the agent's own probabilities on a frame of all states, or else its deterministic actions."""
    if (table := agent.probabilities(frame)) is not None:
        return table
    probes = []
    for seed in range(min(_MAX_PROBES, 2 + _PROBED_ACTIONS // len(frame))):
        with seeded_globals(stream(seed, "tabulate")):
            probes.append(agent.actions(frame, actions, np.random.default_rng(seed), {}))
    if any((call != probes[0]).any() for call in probes):
        raise PolicyError(
            "The policy acts at random, with probabilities that it does not tell. Give them as an (S, A) table."
        )
    n_actions = (actions.fields[0].counts or (0,))[0]
    return one_hot(probes[0], n_actions)
