"""What an embedding answers: a probability for every state and step, and the policy that maximises it."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from safegym.errors import ArgumentError, PolicyError
from safegym.frames import Frame, Layout
from safegym.policies import Memory, Policy
from safegym.specs import Outcome, ReachAvoid

SUCCESS, UNKNOWN, UNDECIDED = range(3)
"""The rows of an array of shares. What they leave of 1 is failure."""


def shares_of(outcome: np.ndarray) -> np.ndarray:
    """``(3, n)`` shares of ``Outcome`` values. An open episode has none yet."""
    shares = np.zeros((3, *outcome.shape), np.float32)
    shares[SUCCESS], shares[UNDECIDED] = outcome == Outcome.SUCCESS, outcome == Outcome.UNDECIDED
    return shares


class Safety(ABC):
    """The estimated probability of success V_k(x), for an episode that is at state x at step k.

    It is a fixed function of the state: the other states of a batch do not matter.
    """

    def __init__(self, spec: ReachAvoid, layout: Layout) -> None:
        self.spec, self.layout = spec, layout

    def __call__(self, states: Any, step: int = 0) -> np.ndarray:
        """``(n,)`` probabilities for states ``(n, d)``. What leaves the log's support counts as failure."""
        return self._answer(states, step, lambda rows: self._shares(rows, step)[[SUCCESS]], [1.0])[0]

    def unknown(self, states: Any, step: int = 0) -> np.ndarray:
        """``(n,)`` shares of the probability that leave the states and actions that the log covers."""
        return self._answer(states, step, lambda rows: self._shares(rows, step)[[UNKNOWN]], [0.0])[0]

    def interval(self, states: Any, step: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """``(n,)`` low and high ends. What is unknown or undecided fails in the first and succeeds in the second."""
        low, high = self._answer(states, step, lambda rows: self._ends(rows, step), [1.0, 1.0])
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

    def _answer(self, states: Any, step: int, solve: Any, on_success: list[float]) -> np.ndarray:
        check_step(step, self.spec.horizon)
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


def check_step(step: Any, last: int) -> None:
    if not isinstance(step, Integral) or not 0 <= int(step) <= last:
        raise ArgumentError(f"The step is {step!r}. Give a whole number from 0 to {last}.")


class ActionValues(ABC):
    """Q_k(x, u): the probability of success of taking u now, and the best candidate at every later step."""

    spec: ReachAvoid
    layout: Layout
    action_layout: Layout
    actions: np.ndarray

    @abstractmethod
    def __call__(self, states: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
        """``(n, k)`` values of actions ``(k, m)``, for finite states at which the question is open."""

    def best(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(n,)`` indices of the best candidates."""
        return self(states, step, self.actions).argmax(axis=1)


class MaximalPolicy(Policy):
    """Takes the candidate with the highest action value. Past the horizon it acts as at the last step."""

    time_varying = True

    def __init__(self, values: ActionValues) -> None:
        self.values, self.layout = values, values.layout

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        step = min(frame.step, self.values.spec.horizon - 1)
        chosen = self.values.actions[self.values.best(np.nan_to_num(frame.states), step)]
        return self.values.action_layout.unflatten(chosen)

    def check(self, states: Layout, actions: Layout | None) -> None:
        ours = self.values.layout, self.values.action_layout
        if states.size != ours[0].size or (actions is not None and actions.size != ours[1].size):
            raise PolicyError(
                f"The maximal policy maps {ours[0]} to {ours[1]}, and the spaces are {states} and {actions}. "
                "Fit the model to a log of this environment."
            )

    def describe(self) -> dict[str, Any]:
        import cloudpickle

        return {"kind": "maximal policy", "sha256": hashlib.sha256(cloudpickle.dumps(self.values)).hexdigest()}


@dataclass(frozen=True, repr=False)
class Maximal:
    """The policy that the embedding takes to be safest, among those that choose from ``actions``."""

    policy: MaximalPolicy
    safety: Safety

    @property
    def actions(self) -> np.ndarray:
        """``(k, m)`` candidates."""
        return self.policy.values.actions

    def action_values(self, states: Any, step: int = 0, actions: Any = None) -> np.ndarray:
        """``(n, k)`` probabilities of success of taking each action now, and the maximal policy afterwards.

        ``actions`` is ``(k, m)``, by default the candidates. An action that the log does not cover has the value 0.
        """
        values = self.policy.values
        check_step(step, values.spec.horizon)
        rows = values.layout.from_user(states)
        actions = values.actions if actions is None else values.action_layout.from_user(actions, "actions")
        outcome = values.spec.judge(Frame(rows, values.layout, step))
        answer = np.outer(outcome == Outcome.SUCCESS, np.ones(len(actions)))
        if (undone := outcome == Outcome.OPEN).any():
            answer[undone] = values(rows[undone], step, actions)
        return answer.clip(0, 1)

    def __repr__(self) -> str:
        return f"Maximal(the best of {len(self.actions)} actions to {self.safety.spec})"
