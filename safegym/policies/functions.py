"""Policies written as Python functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Frame
from safegym.policies.code import digest
from safegym.policies.policy import Memory, Policy


class FunctionPolicy(Policy):
    """``function(states)``, from a batch of states ``(n, d)`` to a batch of actions."""

    stochastic = None

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise PolicyError(f"{function!r} is not a function. Give one from a batch of states to actions.")
        self.function = function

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
