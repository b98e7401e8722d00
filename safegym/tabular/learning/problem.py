"""What a learner is told of an environment or a log: how states are numbered, and what is unsafe or a goal."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from scipy import sparse

from safegym.errors import ArgumentError, EnvError, LimitError, PolicyError
from safegym.frames import Frame, Layout
from safegym.frames.layers import changing_wrapper, layers
from safegym.mdp import MDP, States
from safegym.policies import Memory, Policy
from safegym.policies.policy import draw, one_hot
from safegym.policies.tables import TablePolicy
from safegym.rollouts import Source
from safegym.specs import Set
from safegym.specs.sets import UndefinedAs, as_set

MAX_PAIRS = 20_000_000


@dataclass(frozen=True)
class Numbering:
    """Numbers the values of a discrete space from 0 to ``size`` - 1. Several columns count in C order.

    Attributes:
        counts: How many values each of the d columns takes. Blackjack has three columns.
        first: The least value of each column.
    """

    counts: tuple[int, ...]
    first: tuple[int, ...]

    @classmethod
    def of(cls, layout: Layout, what: str) -> Numbering:
        """The numbering of a space. Raises an ``EnvError`` that names ``what`` if the space is not discrete."""
        if not layout.discrete.all():
            raise EnvError(f"The {what} are {layout}, not discrete. Use safegym.certify or safegym.fit for those.")
        counts = tuple(count for part in layout.fields for count in part.counts or ())
        return cls(counts, tuple(first for part in layout.fields for first in part.first or ()))

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    def index(self, values: np.ndarray) -> np.ndarray:
        """``(n,)`` numbers of ``(n, d)`` values. Raises ``EnvError`` if one is outside the space."""
        shifted = values - np.array(self.first)
        valid = (shifted >= 0) & (shifted < np.array(self.counts)) & (shifted == np.floor(shifted))
        if not valid.all():
            raise EnvError(f"The value {values[~valid.all(axis=1)][0].tolist()} is outside its space. Fix the space.")
        return np.ravel_multi_index(tuple(shifted.astype(np.intp).T), self.counts)

    def values(self, indices: np.ndarray) -> np.ndarray:
        """``(n, d)`` values of ``(n,)`` numbers: the inverse of ``index``."""
        return np.column_stack(np.unravel_index(indices, self.counts)) + np.array(self.first)


@dataclass(frozen=True, eq=False)
class DiscreteProblem:
    """A discrete environment as a learner sees it, with its transition probabilities unknown.

    Attributes:
        layout: That of the observations.
        states: Their numbering.
        actions: That of the actions.
        template: Names, labels and costs. Its probabilities mean nothing.
        table: The env's own table, with these labels, where it publishes one.
        unsafe_steps: A condition on a step's results that makes it unsafe, where the states alone do not tell.
        goal_steps: The same for a goal.
    """

    layout: Layout
    states: Numbering
    actions: Numbering
    template: MDP
    table: MDP | None
    unsafe_steps: Set | None
    goal_steps: Set | None

    @classmethod
    def of(
        cls, layout: Layout, states: Numbering, actions: Numbering, table: MDP | None, unsafe: Any, goal: Any
    ) -> DiscreteProblem:
        """Label the states of a problem.

        Args:
            layout: That of the observations.
            states: Their numbering.
            actions: That of the actions.
            table: The env's own table, if it publishes one.
            unsafe: States, or a condition as in a spec. ``None`` takes the table's.
            goal: In the same forms.

        Raises:
            ArgumentError: If nothing says what is unsafe.
            LimitError: If there are over ``MAX_PAIRS`` pairs of a state and an action.
        """
        if states.size * actions.size > MAX_PAIRS:
            raise LimitError(f"There are over {MAX_PAIRS:,} pairs of state and action. Use safegym.certify.")
        if table is None and unsafe is None:
            raise ArgumentError(
                'Nothing says what is unsafe. Give unsafe= and goal=, as states or as conditions such as "reward < 0".'
            )
        names = States(states.size) if table is None else table.states
        all_states = Frame(states.values(np.arange(states.size)), layout)
        unsafe_mask, unsafe_steps = _label(unsafe, "unsafe", names, all_states, table and table.unsafe)
        goal_mask, goal_steps = _label(goal, "goal", names, all_states, table and table.goal)
        labels: dict[str, Any] = {"unsafe": unsafe_mask, "goal": goal_mask}
        if table is not None and table.unsafe_transitions is not None:
            if unsafe_steps is None:
                by_reward = table.unsafe_reward is not None
                unsafe_steps = as_set(f"reward <= {table.unsafe_reward}" if by_reward else 'info["cost"] > 0')
            else:
                labels["unsafe_transitions"] = None
        if table is None:
            self_loops = sparse.kron(sparse.eye_array(states.size), np.ones((actions.size, 1)), format="csr")
            template = MDP(self_loops, **labels, terminal=np.ones(states.size, bool))  # so that none is a trap
            return cls(layout, states, actions, template, None, unsafe_steps, goal_steps)
        if unsafe is not None or goal is not None:
            table = table.replace(**labels)
        return cls(layout, states, actions, table, table, unsafe_steps, goal_steps)

    @classmethod
    def of_env(cls, source: Source, unsafe: Any, goal: Any) -> DiscreteProblem:
        """As ``of``, with the spaces and the table of an opened environment."""
        batch = source.batch
        states = Numbering.of(batch.layout, "observations")
        actions = Numbering.of(batch.action_layout, "actions")
        return cls.of(batch.layout, states, actions, _published(source, states, actions), unsafe, goal)

    def events(self, frame: Frame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """``(n,)`` each: the states of a frame, and whether arriving there is unsafe, and is a goal."""
        states = self.states.index(frame.states)
        unsafe = self.template.unsafe[states]
        goal = self.template.goal[states]
        for found, test in ((unsafe, self.unsafe_steps), (goal, self.goal_steps)):
            if test is not None:
                found |= test.holds(frame, UndefinedAs(skipped=False))
        return states, unsafe, goal


class NumberedTablePolicy(Policy):
    """A table over numbered states and actions, for any discrete spaces."""

    def __init__(self, problem: DiscreteProblem, table: Any) -> None:
        checked = TablePolicy(table)
        self.states = problem.states
        self.action_numbering = problem.actions
        self.stochastic = checked.stochastic
        table = checked.table
        shape = problem.states.size, problem.actions.size
        has_unknown_action = table.ndim == 1 and table.max() >= shape[1]
        if table.shape != shape[: table.ndim] or has_unknown_action:
            raise PolicyError(f"The table has shape {table.shape}. Give {shape[0]} actions, or probabilities {shape}.")
        self.table = table if table.ndim == 2 else one_hot(table, shape[1])

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        return self.action_numbering.values(draw(self.table[self.states.index(frame.states)], rng))


def _label(given: Any, what: str, names: States, all_states: Frame, default: Any) -> tuple[np.ndarray, Set | None]:
    """Resolve ``unsafe=`` or ``goal=`` to an ``(S,)`` mask, and to the condition if it was given as one."""
    if given is None:
        return names.mask(default, what), None
    if isinstance(given, str) and (given.isdecimal() or given in (names.names or ())):
        given = [given]
    if not (isinstance(given, str | Set) or callable(given)):
        return names.mask(given, what), None
    test = as_set(given)
    return test.holds(all_states, UndefinedAs(skipped=False)), test


def _published(source: Source, states: Numbering, actions: Numbering) -> MDP | None:
    """The table under any wrappers that leave the observations alone. It serves for labels, never for a bound."""
    if source.env is None:
        return getattr(source.system, "mdp", None)
    *wrappers, layer = layers(source.env)
    if any(isinstance(wrapper, gymnasium.ObservationWrapper) for wrapper in wrappers):
        return None
    rescaled = any(isinstance(wrapper, gymnasium.RewardWrapper) for wrapper in wrappers)
    if getattr(layer, "fickle_passenger", False):
        layer = copy.copy(layer)
        layer.fickle_passenger = False
    try:
        table = MDP.from_env(layer)
    except EnvError:
        return None
    if changing_wrapper(source.env):  # which may start episodes elsewhere
        table = table.replace(initial=None)
    fits = (table.n_states, table.n_actions) == (states.size, actions.size)
    return table if fits and not (rescaled and table.unsafe_reward is not None) else None
