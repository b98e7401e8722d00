"""What an embedding answers: a probability for every state and step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from safegym.arguments import whole_number
from safegym.embedding.product import nearest_memories, product
from safegym.errors import ArgumentError
from safegym.frames import Frame
from safegym.rollouts.threads import one_thread
from safegym.specs import Outcome, Specification
from safegym.transitions import Transitions

SUCCESS, UNKNOWN, UNDECIDED = range(3)
"""The rows of an array of shares. What they leave of 1 is failure."""
MOST_UNKNOWN = 0.5
"""Where more than this share of the probability is unknown, the log cannot answer."""
PASTS = 8
"""Where the memory is not given, the answer is the mean over those of so many episodes."""


def shares_of(outcome: np.ndarray) -> np.ndarray:
    """``(3, n)`` shares of ``Outcome`` values. An open episode has none yet."""
    shares = np.zeros((3, *outcome.shape), np.float32)
    shares[SUCCESS], shares[UNDECIDED] = outcome == Outcome.SUCCESS, outcome == Outcome.UNDECIDED
    return shares


class Answer(NamedTuple):
    """``(n,)`` each: the estimate, the ends of its interval, and the unknown share."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unknown: np.ndarray


class Safety(ABC):
    """The estimated probability of success V_k(x, m), for an episode at state x at step k, with the spec's memory m.

    It is a fixed function of the state: the other states of a batch do not matter.

    Attributes:
        memory_width: The columns of memory in the product states that its solver takes.
    """

    memory_width = 0

    def __init__(self, spec: Specification, log: Transitions) -> None:
        self.spec = spec
        self.log = log
        self.layout = log.layout

    def __call__(self, states: Any, step: int = 0, *, memory: Any = None) -> np.ndarray:
        """``(n,)`` probabilities of success. What leaves the log's support counts as failure.

        Args:
            states: ``(n, d)``.
            step: At which the episodes are in these states.
            memory: ``(n, w)``, or ``(w,)`` for all: ``reading.memory`` from ``spec.monitor()``, once it has read these
                states and found the episodes open. It matters past step 0, for a ``Spec`` or a ``total``. By default
                the answer is the mean over the memories with which the policy's own episodes come near each state.
        """
        return self.where_open(states, step, memory, lambda rows: self._shares(rows, step)[[SUCCESS]], [1.0])[0]

    def unknown(self, states: Any, step: int = 0, *, memory: Any = None) -> np.ndarray:
        """``(n,)`` shares of the probability that leave the states and actions that the log covers."""
        return self.where_open(states, step, memory, lambda rows: self._shares(rows, step)[[UNKNOWN]], [0.0])[0]

    def interval(self, states: Any, step: int = 0, *, memory: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """``(n,)`` low and high ends. What is unknown or undecided fails in the first and succeeds in the second."""
        low, high = self.where_open(states, step, memory, lambda rows: self._ends(rows, step), [1.0, 1.0])
        return low, high

    def answer(self, states: Any, step: int = 0, *, memory: Any = None) -> Answer:
        """The estimate, its interval and the unknown share, for the work of one of them."""
        return Answer(*self.where_open(states, step, memory, lambda rows: self._answer(rows, step), [1, 1, 1, 0]))

    def by_horizon(self, states: Any) -> np.ndarray | None:
        """``(N + 1,)`` mean values over the states, were the horizon 0 to N; ``None`` where that has no meaning."""
        return None

    @abstractmethod
    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(3, n)`` shares, for product states at which the question is open."""

    @abstractmethod
    def _ends(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(2, n)`` ends of the interval, for product states at which the question is open."""

    def _answer(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(4, n)``: the rows of an ``Answer``."""
        shares = self._shares(states, step)
        return np.vstack([shares[SUCCESS], self._ends(states, step), shares[UNKNOWN]])

    def _visited(self, step: int) -> np.ndarray:
        """``(m, d + w)`` product states of the policy's open episodes at about this step, for a spec with memory."""
        raise NotImplementedError

    @one_thread()
    def where_open(
        self, states: Any, step: int, memory: Any, solve: Callable[[np.ndarray], np.ndarray], on_success: list[float]
    ) -> np.ndarray:
        """``(k, n)``: what ``solve`` gives for open product states, ``on_success`` for successes, and else 0."""
        step = whole_number("The step", step, 0, self.spec.horizon)
        rows = self.layout.from_user(states)
        if not len(rows):
            return np.empty((len(on_success), 0))
        outcome, extended = self._read(Frame(rows, self.layout, step), self._checked(memory, len(rows), step))
        answer = np.outer(on_success, outcome == Outcome.SUCCESS).astype(float)
        is_open = outcome == Outcome.OPEN
        if is_open.any() and self.memory_width:
            distinct, back = np.unique(extended[is_open], axis=0, return_inverse=True)
            answer[:, is_open] = solve(distinct)[:, back.ravel()]
        elif is_open.any():
            answer[:, is_open] = solve(extended[is_open])
        return answer.clip(0, 1).reshape(len(answer), len(rows), -1).mean(axis=2)

    def _read(self, frame: Frame, memory: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Outcomes and product states: one for each state, or ``PASTS`` in a row where the memory is not known."""
        states = frame.states
        if not self.memory_width:
            return self.spec.judge(frame), states
        monitor = self.spec.monitor()
        if not frame.step:
            reading = monitor.start(frame)
            return reading.outcome, product(states, reading.memory, self.memory_width)
        if memory is not None:
            outcome = np.where(np.isfinite(states).all(axis=1), Outcome.OPEN, Outcome.FAILURE)
            return outcome, product(states, memory, self.memory_width)
        copies = frame.take(np.repeat(np.arange(len(frame)), PASTS))
        before = nearest_memories(self._visited(frame.step - 1), states, PASTS)
        after = nearest_memories(self._visited(frame.step), states, PASTS)
        outcome = monitor.advance(before, copies).outcome.reshape(-1, PASTS)
        outcome[(outcome == Outcome.OPEN).any(axis=1)] = Outcome.OPEN  # the question is about the episodes that go on
        return outcome.ravel(), product(copies.states, after, self.memory_width)

    def _checked(self, memory: Any, count: int, step: int) -> np.ndarray | None:
        """The user's memory as ``(count, w)`` floats."""
        if memory is None:
            return None
        advice = "Give reading.memory from spec.monitor(), with a row for each state."
        try:
            rows = np.atleast_2d(np.asarray(memory, float))
        except (TypeError, ValueError):
            raise ArgumentError(f"The memory is {memory!r:.80}. {advice}") from None
        fits = rows.ndim == 2 and self.spec.monitor().width <= rows.shape[1] <= self.memory_width
        if not fits or len(rows) not in (1, count):
            raise ArgumentError(f"The memory has the shape {rows.shape}, not {(count, self.memory_width)}. {advice}")
        if self.memory_width and step == self.spec.horizon:
            raise ArgumentError("No episode is open at the horizon, so none has a memory. Give an earlier step.")
        return np.broadcast_to(rows, (count, rows.shape[1]))

    def __repr__(self) -> str:
        return f"Safety(estimated probability to {self.spec})"
