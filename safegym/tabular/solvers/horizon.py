"""Reaching a goal within a number of steps, by backward recursion."""

from __future__ import annotations

from typing import Any

import numpy as np

from safegym.errors import LimitError
from safegym.mdp import MDP
from safegym.tabular.arguments import Model
from safegym.tabular.interval_mdp.robust import Event, backup
from safegym.tabular.numerics.choices import ROUNDOFF
from safegym.tabular.policies import as_agent, as_table
from safegym.tabular.solvers.chains import Odds

MAX_SCHEDULE = 2**30
"""The most steps times states times actions, in a schedule of one byte an entry."""


def check_size(mdp: Model, horizon: int, most: int = MAX_SCHEDULE) -> None:
    """Raise ``LimitError`` if a table for each step would have over ``most`` entries in all."""
    if horizon * mdp.n_states * mdp.n_actions > most:
        raise LimitError(f"{horizon:,} steps of this model come to over {most:,} entries. Shorten the horizon.")


def best_schedule(mdp: Model, horizon: int) -> np.ndarray:
    """``(max(horizon, 1), S, A)`` one-hot tables: the policy likeliest to reach a goal within the horizon."""
    check_size(mdp, horizon)
    schedule = np.zeros((max(horizon, 1), mdp.n_states, mdp.n_actions), np.uint8)
    states = np.arange(mdp.n_states)
    values = mdp.goal.astype(float)
    is_open = ~mdp.unsafe & ~mdp.goal
    for table in schedule[::-1]:
        q_values = np.where(mdp.available, _goal_next(mdp, values), -1)
        best = q_values.argmax(axis=1)
        table[states, best] = 1
        values = np.where(is_open, q_values[states, best], mdp.goal)
    return schedule


def as_schedule(mdp: Model, policy: Any, horizon: int) -> np.ndarray:
    """The policy as ``(S, A)`` probabilities, or as ``(max(horizon, 1), S, A)`` if it varies in time."""
    if isinstance(policy, str) or not (agent := as_agent(policy)).time_varying:
        return as_table(mdp, policy)
    check_size(mdp, horizon, MAX_SCHEDULE // 8)  # these entries are floats of 8 bytes
    return np.stack([as_table(mdp, agent, step) for step in range(max(horizon, 1))])


def odds_within(mdp: Model, tables: np.ndarray, horizon: int) -> Odds:
    """The three probabilities within a horizon, under an ``(S, A)`` or a ``(horizon, S, A)`` policy.

    Each is a sum of products of positive numbers, so a step adds a relative error of a few roundings.
    """
    goal = mdp.goal.astype(float)
    unsafe = mdp.unsafe.astype(float)
    is_open = ~mdp.unsafe & ~mdp.goal
    for step in reversed(range(horizon)):
        table = tables[step] if tables.ndim == 3 else tables
        goal = np.where(is_open, np.einsum("sa,sa->s", table, _goal_next(mdp, goal)), mdp.goal)
        unsafe = np.where(is_open, np.einsum("sa,sa->s", table, _unsafe_next(mdp, unsafe)), mdp.unsafe)
    if not isinstance(mdp, MDP):
        return Odds(np.maximum(goal, 0), np.minimum(unsafe, 1), np.where(is_open, np.minimum(1 - goal, 1), 0), 0.0)
    roundings_per_step = np.diff(mdp.P.indptr).max() + mdp.n_actions + 2
    error = horizon * roundings_per_step * ROUNDOFF
    never = 1 - goal - unsafe
    return Odds(np.minimum(goal, 1), np.minimum(unsafe, 1), np.where(never > 2 * error, never, 0), float(4 * error))


def _goal_next(mdp: Model, values: np.ndarray) -> np.ndarray:
    """``(S, A)``: the Bellman backup of ``(S,)`` probabilities of a goal; for a learned model, its lower bound."""
    rows = mdp.safe_transitions @ values if isinstance(mdp, MDP) else 1 - backup(mdp, 1 - values, Event.NO_GOAL)
    return rows.reshape(mdp.available.shape)


def _unsafe_next(mdp: Model, values: np.ndarray) -> np.ndarray:
    """``(S, A)``: the Bellman backup of ``(S,)`` risks; for a learned model, its upper bound."""
    if isinstance(mdp, MDP):
        return (mdp.safe_transitions @ values + mdp.transition_risk).reshape(mdp.available.shape)
    return backup(mdp, values, Event.UNSAFE).reshape(mdp.available.shape)
