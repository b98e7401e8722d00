"""The safety function: an estimated probability of success for every state and step.

Solvers compute *outcome shares*, arrays ``(3, n)`` of the probabilities of success, of leaving the log's support
(unknown), and of an episode that ends before the spec is decided. The rest of 1 is failure.
"""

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
"""The rows of an array of outcome shares."""
MOST_UNKNOWN = 0.5
"""Where more than this share of the probability is unknown, the log cannot answer."""
MEMORY_SAMPLES = 8
"""Where the spec's memory is not given, the answer is the mean over the memories of this many episodes."""


def shares_of(outcome: np.ndarray) -> np.ndarray:
    """``(3, n)`` shares of ``Outcome`` values. An open episode has none yet."""
    shares = np.zeros((3, *outcome.shape), np.float32)
    shares[SUCCESS] = outcome == Outcome.SUCCESS
    shares[UNDECIDED] = outcome == Outcome.UNDECIDED
    return shares


class Answer(NamedTuple):
    """Everything that a safety function says about n states. Each field is ``(n,)``.

    Attributes:
        value: The estimated probability of success.
        low: The lower end of its interval.
        high: The upper end.
        unknown: The probability of leaving the states and actions that the log covers.
    """

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unknown: np.ndarray


class Safety(ABC):
    """The estimated probability of success V_k(x, m), for an episode at state x at step k, with the spec's memory m.

    ``Model.evaluate`` returns one. It is a fixed function of the state: the other states of a batch do not matter.

    Attributes:
        spec: What success means.
        log: The transitions behind the estimate.
        layout: The layout of their states.
        memory_width: w, the columns of memory in the product states that its solver takes.
    """

    memory_width = 0

    def __init__(self, spec: Specification, log: Transitions) -> None:
        self.spec = spec
        self.log = log
        self.layout = log.layout

    def __call__(self, states: Any, step: int = 0, *, memory: Any = None) -> np.ndarray:
        """Estimate the probability of success. Leaving the log's support counts as failure.

        Args:
            states: ``(n, d)`` states, or one state.
            step: The step at which the episodes are in these states, from 0 to the horizon.
            memory: ``(n, w)``, or ``(w,)`` for all: ``reading.memory`` from ``spec.monitor()``, once it has read these
                states and found the episodes open. It matters past step 0, for a ``Spec`` or a ``total``. By default
                the answer is the mean over the memories with which the policy's own episodes come near each state.

        Returns:
            ``(n,)`` probabilities.

        Raises:
            SafeGymError: If a shape is wrong, or the step is outside 0 to the horizon.
        """
        return self.where_open(states, step, memory, lambda rows: self._shares(rows, step)[[SUCCESS]], [1.0])[0]

    def unknown(self, states: Any, step: int = 0, *, memory: Any = None) -> np.ndarray:
        """The probability that an episode leaves the states and actions that the log covers, while still open.

        Args:
            states: ``(n, d)`` states.
            step: Their step.
            memory: The spec's memory, as for calling the function. The errors are the same too.

        Returns:
            ``(n,)`` probabilities. Above one half, the log cannot answer for that state.
        """
        return self.where_open(states, step, memory, lambda rows: self._shares(rows, step)[[UNKNOWN]], [0.0])[0]

    def interval(self, states: Any, step: int = 0, *, memory: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """An interval around the estimate. Its coverage is measured in the benchmarks, and not guaranteed.

        Args:
            states: ``(n, d)`` states.
            step: Their step.
            memory: The spec's memory, as for calling the function. The errors are the same too.

        Returns:
            ``(n,)`` lower ends and ``(n,)`` upper ends. Unknown and undecided episodes count as failures in the first,
            and as successes in the second.
        """
        low, high = self.where_open(states, step, memory, lambda rows: self._interval(rows, step), [1.0, 1.0])
        return low, high

    def answer(self, states: Any, step: int = 0, *, memory: Any = None) -> Answer:
        """The estimate, its interval and the unknown share at once, which is faster than three calls.

        Args:
            states: ``(n, d)`` states.
            step: Their step.
            memory: The spec's memory, as for calling the function. The errors are the same too.

        Returns:
            Four ``(n,)`` arrays, by name.
        """
        return Answer(*self.where_open(states, step, memory, lambda rows: self._answer(rows, step), [1, 1, 1, 0]))

    def by_horizon(self, states: Any) -> np.ndarray | None:
        """How the probability of success depends on the horizon.

        Args:
            states: ``(n, d)`` start states.

        Returns:
            ``(N + 1,)`` mean probabilities over the states, were the horizon 0, 1, ..., N. ``None`` where the spec
            belongs to one horizon, as a tube or a formula does, or where the method has no such curve.
        """
        return None

    @abstractmethod
    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(3, n)`` shares, for product states at which the spec is open."""

    @abstractmethod
    def _interval(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(2, n)`` ends of the interval, for product states at which the spec is open."""

    def _answer(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(4, n)``: the rows of an ``Answer``."""
        shares = self._shares(states, step)
        return np.vstack([shares[SUCCESS], self._interval(states, step), shares[UNKNOWN]])

    def _visited(self, step: int) -> np.ndarray:
        """``(m, d + w)`` product states of the policy's open episodes at about this step, for a spec with memory."""
        raise NotImplementedError

    @one_thread()
    def where_open(
        self, states: Any, step: int, memory: Any, solve: Callable[[np.ndarray], np.ndarray], on_success: list[float]
    ) -> np.ndarray:
        """Check the user's arguments, and call a solver for the states at which the spec is still open.

        Args:
            states: ``(n, d)`` states, as the user gave them.
            step: Their step.
            memory: The user's memory, or ``None``.
            solve: Maps ``(p, d + w)`` open product states to ``(k, p)`` results.
            on_success: The k results of a state that has already succeeded. Those of other decided states are 0.

        Returns:
            ``(k, n)`` results in [0, 1].
        """
        step = whole_number("The step", step, 0, self.spec.horizon)
        rows = self.layout.from_user(states)
        if not len(rows):
            return np.empty((len(on_success), 0))
        outcome, product_states = self._read(
            Frame(rows, self.layout, step), self._checked_memory(memory, len(rows), step)
        )
        answer = np.outer(on_success, outcome == Outcome.SUCCESS).astype(float)
        is_open = outcome == Outcome.OPEN
        if is_open.any() and self.memory_width:
            distinct, inverse = np.unique(product_states[is_open], axis=0, return_inverse=True)
            answer[:, is_open] = solve(distinct)[:, inverse.ravel()]
        elif is_open.any():
            answer[:, is_open] = solve(product_states[is_open])
        # Average over each state's sampled memories. Where the memory is known, there is only one.
        return answer.clip(0, 1).reshape(len(answer), len(rows), -1).mean(axis=2)

    def _read(self, frame: Frame, memory: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Outcomes and product states: one for each state, or ``MEMORY_SAMPLES`` where the memory is not known."""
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
        copies = frame.take(np.repeat(np.arange(len(frame)), MEMORY_SAMPLES))
        before = nearest_memories(self._visited(frame.step - 1), states, MEMORY_SAMPLES)
        after = nearest_memories(self._visited(frame.step), states, MEMORY_SAMPLES)
        outcome = monitor.advance(before, copies).outcome.reshape(-1, MEMORY_SAMPLES)
        # If any sampled memory leaves the state open, the question is about the episodes that go on.
        outcome[(outcome == Outcome.OPEN).any(axis=1)] = Outcome.OPEN
        return outcome.ravel(), product(copies.states, after, self.memory_width)

    def _checked_memory(self, memory: Any, count: int, step: int) -> np.ndarray | None:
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
