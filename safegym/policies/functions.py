"""Policies written as Python functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.policies.code import digest
from safegym.policies.guard import Guard
from safegym.policies.policy import Memory, Policy


class FunctionPolicy(Policy):
    """``function(states)``, from a batch of states ``(n, d)`` to a batch of actions.

    An object that also has ``reset()`` acts in one episode at a time, and is reset before each.
    """

    stochastic = None

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise PolicyError(f"{function!r} is not a function. Give one from a batch of states to actions.")
        self.function = function
        reset = getattr(getattr(function, "__self__", function), "reset", None)
        self._reset = reset if _takes_nothing_and_acts(reset) else None
        if self._reset is not None:
            self.remembers = self.sequential = True

    @property
    def foreign(self) -> bool:
        return True

    def check(self, states: Layout, actions: Layout | None) -> None:
        self.guard = None

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        plain = super().actions
        if self._reset is not None and frame.step == 0:
            self._reset()
        if self._acts_row_by_row() or not len(frame):
            return plain(frame, layout, rng, memory)
        guard = self.guard = self.guard or Guard(self.function)
        earlier = dict(memory)

        def call(rows: np.ndarray) -> np.ndarray:
            return plain(frame.take(rows), layout, rng, {key: values[rows] for key, values in earlier.items()})

        guard.recall(frame, lambda first: plain(first, layout, rng, {}))
        return guard(frame, lambda: plain(frame, layout, rng, memory), call)

    def _acts_row_by_row(self) -> bool:
        return self.sequential

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "guard": None}

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        states = frame.layout.for_user(frame.states.copy())  # the function may write into its argument
        return self._call(states, frame.step)

    def _call(self, states: Any, step: int) -> Any:
        return self.function(states, step) if self.time_varying else self.function(states)

    def describe(self) -> dict[str, Any]:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return {"kind": "function", "name": name, "sha256": digest(self.function)}


class TimeVarying(FunctionPolicy):
    """``function(states, step)``, where ``step`` counts from 0 in each episode."""

    time_varying = True


def _takes_nothing_and_acts(reset: Any) -> bool:
    """Whether it is a method that needs no argument and has a body."""
    if not inspect.ismethod(reset) or not getattr(getattr(reset, "__code__", None), "co_names", ()):
        return False
    parameters = inspect.signature(reset).parameters.values()
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
