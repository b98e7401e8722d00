"""From any agent to a table of action probabilities, and from our tables to agents."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.mdp import MDP
from safegym.policies import Memory, Policy, as_policy
from safegym.policies.policy import draw, one_hot
from safegym.policies.tables import TablePolicy, describe_tables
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


class Scheduled(Policy):
    """A table for each step, ``(N, S, A)``. Past the last step, it keeps the last table."""

    time_varying = True

    def __init__(self, tables: np.ndarray) -> None:
        if not len(tables):
            raise PolicyError("The policy has a table for no step. Give at least one.")
        self.tables = tables
        self.stochastic = bool((np.count_nonzero(tables, axis=2) > 1).any())
        self.layout = TablePolicy(tables[0]).layout

    def probabilities(self, frame: Frame) -> np.ndarray:
        return TablePolicy(self.tables[min(frame.step, len(self.tables) - 1)]).probabilities(frame)

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        return draw(self.probabilities(frame), rng)

    def check(self, states: Layout, actions: Layout | None) -> None:
        TablePolicy(self.tables[0]).check(states, actions)

    def describe(self) -> dict[str, Any]:
        return describe_tables("table for each step", self, self.tables)


class Controller(Policy):
    """A policy whose memory follows from the transitions so far, so that a product can evaluate it exactly.

    Attributes:
        width: The number of columns of its memory, which is all 0 before x_0.
    """

    remembers = True
    width: int

    @abstractmethod
    def update(self, memory: np.ndarray, frame: Frame) -> np.ndarray:
        """The ``(n, width)`` memory after a frame, from that before it."""

    @abstractmethod
    def choose(self, states: np.ndarray, memory: np.ndarray, step: int) -> np.ndarray:
        """``(n, A)`` probabilities of the actions.

        Args:
            states: ``(n,)`` indices.
            memory: ``(n, width)``, after the arrival in those states.
            step: The number of steps taken.
        """

    def update_varies_before(self, step: int) -> bool:
        """Whether ``update`` depends on the number of a step after the first and before this one."""
        return False

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        if "controller" not in memory:
            memory["controller"] = np.zeros((len(frame), self.width))
            frame = Frame(frame.states, frame.layout, info=frame.info)
        elif frame.action is None:
            frame = replace(frame, action=memory["action"])
        memory["controller"] = self.update(memory["controller"], frame)
        actions = draw(self.choose(frame.states[:, 0].astype(np.intp), memory["controller"], frame.step), rng)
        memory["action"] = actions[:, None]
        return actions


class Switching(Controller):
    """Follows ``policy`` until the first unsafe event of ``mdp``, and ``recovery`` from then on.

    Its memory is whether that event has come, and the last state.
    """

    width = 2

    def __init__(self, mdp: MDP, policy: np.ndarray, recovery: np.ndarray) -> None:
        self.tables = np.stack([policy, recovery])
        self.stochastic = bool((np.count_nonzero(self.tables, axis=2) > 1).any())
        self.layout = TablePolicy(policy).layout
        self.unsafe = mdp.unsafe
        self._unsafe_reward = mdp.unsafe_reward
        self._transitions = None
        """The unsafe and the safe part of P, if some transitions are unsafe."""
        if mdp.unsafe_transitions is not None:
            self._transitions = mdp.unsafe_transitions, mdp.safe_transitions

    def triggers(self, rows: np.ndarray | None, frame: Frame) -> np.ndarray:
        """``(n,)`` booleans: whether the arrival at ``frame``, by these rows of P, is an unsafe event."""
        states = frame.states[:, 0].astype(np.intp)
        if rows is None or self._transitions is None:
            return self.unsafe[states]
        unsafe_part, safe_part = self._transitions
        took_unsafe = _entries(unsafe_part, rows, states) > 0
        may_be_safe = _entries(safe_part, rows, states) > 0
        if (took_unsafe & may_be_safe).any():  # as at the start of CliffWalking, reached by a fall and by a plain step
            took_unsafe &= ~may_be_safe | self._reported_unsafe(frame)
        return self.unsafe[states] | took_unsafe

    def update(self, memory: np.ndarray, frame: Frame) -> np.ndarray:
        rows = None
        if frame.action is not None:
            rows = (memory[:, 1] * self.tables.shape[2] + frame.action[:, 0]).astype(np.intp)
        recovering = self.triggers(rows, frame) | (memory[:, 0] > 0)
        return np.column_stack([recovering, frame.states[:, 0]]).astype(float)

    def choose(self, states: np.ndarray, memory: np.ndarray, step: int) -> np.ndarray:
        return self.tables[memory[:, 0].astype(np.intp), states]

    def check(self, states: Layout, actions: Layout | None) -> None:
        TablePolicy(self.tables[0]).check(states, actions)

    def describe(self) -> dict[str, Any]:
        return describe_tables("table with recovery", self, self.tables, self.unsafe)

    def _reported_unsafe(self, frame: Frame) -> np.ndarray:
        """``(n,)`` booleans: whether the step's reward or ``info["cost"]`` says that it was unsafe."""
        if self._unsafe_reward is not None and frame.reward is not None:
            return frame.reward <= self._unsafe_reward
        if frame.info is not None and ("cost",) in frame.info.paths():
            return frame.info.column(("cost",), 0) > 0
        raise PolicyError(
            'This step may or may not have been unsafe. Give the MDP unsafe_reward=, or put "cost" in the info.'
        )


def _entries(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """``(n,)``: the entries of a sparse matrix at ``(n,)`` rows and ``(n,)`` columns."""
    return np.asarray(matrix[rows, columns]).ravel()
