"""Policies for finite state spaces that depend on the step, or on the transitions so far."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.policies.policy import Memory, draw
from safegym.policies.tables import ArrayPolicy, TablePolicy, describe_tables


class Scheduled(ArrayPolicy):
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


class Controller(ArrayPolicy):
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


class UnsafeEvents(NamedTuple):
    """What a policy must know of a finite MDP to notice an unsafe event.

    Attributes:
        states: ``(S,)`` booleans: the unsafe states.
        transitions: The unsafe and the safe part of P, each ``(S * A, S)``, if some transitions are unsafe.
        reward: A step with at most this reward took an unsafe transition.
    """

    states: np.ndarray
    transitions: tuple[sparse.csr_array, sparse.csr_array] | None
    reward: float | None


class Switching(Controller):
    """Follows ``policy`` until the first unsafe event, and ``recovery`` from then on.

    Its memory is whether that event has come, and the last state.
    """

    width = 2

    def __init__(self, events: UnsafeEvents, policy: np.ndarray, recovery: np.ndarray) -> None:
        self.tables = np.stack([policy, recovery])
        self.stochastic = bool((np.count_nonzero(self.tables, axis=2) > 1).any())
        self.layout = TablePolicy(policy).layout
        self.unsafe = events.states
        self._transitions = events.transitions
        self._unsafe_reward = events.reward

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
