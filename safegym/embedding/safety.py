"""What an embedding answers: a probability for every state and step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.arguments import whole_number
from safegym.errors import SpecError
from safegym.frames import Frame
from safegym.rollouts.threads import one_thread
from safegym.specs import Outcome, ReachAvoid
from safegym.transitions import Transitions

SUCCESS, UNKNOWN, UNDECIDED = range(3)
"""The rows of an array of shares. What they leave of 1 is failure."""
MOST_UNKNOWN = 0.5
"""Where more than this share of the probability is unknown, the log cannot answer."""


def shares_of(outcome: np.ndarray) -> np.ndarray:
    """``(3, n)`` shares of ``Outcome`` values. An open episode has none yet."""
    shares = np.zeros((3, *outcome.shape), np.float32)
    shares[SUCCESS], shares[UNDECIDED] = outcome == Outcome.SUCCESS, outcome == Outcome.UNDECIDED
    return shares


class Safety(ABC):
    """The estimated probability of success V_k(x), for an episode that is at state x at step k.

    It is a fixed function of the state: the other states of a batch do not matter.
    """

    def __init__(self, spec: ReachAvoid, log: Transitions) -> None:
        self.spec, self.log, self.layout = spec, log, log.layout

    def __call__(self, states: Any, step: int = 0) -> np.ndarray:
        """``(n,)`` probabilities for states ``(n, d)``. What leaves the log's support counts as failure."""
        return self.where_open(states, step, lambda rows: self._shares(rows, step)[[SUCCESS]], [1.0])[0]

    def unknown(self, states: Any, step: int = 0) -> np.ndarray:
        """``(n,)`` shares of the probability that leave the states and actions that the log covers."""
        return self.where_open(states, step, lambda rows: self._shares(rows, step)[[UNKNOWN]], [0.0])[0]

    def interval(self, states: Any, step: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """``(n,)`` low and high ends. What is unknown or undecided fails in the first and succeeds in the second."""
        low, high = self.where_open(states, step, lambda rows: self._ends(rows, step), [1.0, 1.0])
        return low, high

    def by_horizon(self, states: Any) -> np.ndarray | None:
        """``(N + 1,)`` mean values over the states, were the horizon 0 to N; ``None`` where that has no meaning."""
        return None

    @abstractmethod
    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(3, n)`` shares, for states at which the question is open."""

    @abstractmethod
    def _ends(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(2, n)`` ends of the interval, for states at which the question is open."""

    @one_thread()
    def where_open(
        self, states: Any, step: int, solve: Callable[[np.ndarray], np.ndarray], on_success: list[float]
    ) -> np.ndarray:
        """``(k, n)``: what ``solve`` gives for open states, ``on_success`` for those that have succeeded, else 0."""
        step = whole_number("The step", step, 0, self.spec.horizon)
        if step and "total" in self.spec.reads:
            raise SpecError("Past step 0, the answer depends on the running sum so far, not only on the state. Use 0.")
        rows = self.layout.from_user(states)
        if not len(rows):
            return np.empty((len(on_success), 0))
        outcome = self.spec.judge(Frame(rows, self.layout, step))
        answer = np.outer(on_success, outcome == Outcome.SUCCESS)
        if (undone := outcome == Outcome.OPEN).any():
            answer[:, undone] = solve(rows[undone])
        return answer.clip(0, 1)

    def __repr__(self) -> str:
        return f"Safety(estimated probability to {self.spec})"
