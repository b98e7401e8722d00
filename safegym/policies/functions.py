"""Policies written as Python functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.policies.batching import BatchCheck
from safegym.policies.code import digest
from safegym.policies.policy import Memory, Policy


class FunctionPolicy(Policy):
    """A policy that calls ``function(states)``.

    Episodes call ``act`` through ``rollouts.checks.agent.FreshAgent``. Estimates and finite MDPs call ``actions``.

    Args:
        function: From a batch of states ``(n, d)`` to n actions.

    Raises:
        PolicyError: If it is not callable.
    """

    stochastic = None

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise PolicyError(f"{function!r} is not a function. Give one from a batch of states to actions.")
        self.function = function
        self.episode_reset = _reset_method(getattr(function, "__self__", function))
        self.always_resets = self.episode_reset is not None and not inspect.ismethod(function)
        self._batch_check: BatchCheck | None = None

    @property
    def foreign(self) -> bool:
        return True

    def check(self, states: Layout, actions: Layout | None) -> None:
        self._batch_check = None  # between two estimates, the user may have changed the function

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        if not len(frame):
            return super().actions(frame, layout, rng, memory)
        if self._batch_check is None:
            self._batch_check = BatchCheck(self, self.function)
        return self._batch_check.actions(frame, layout, rng, memory)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batch_check": None}

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        states = frame.layout.for_user(frame.states.copy())  # the function may write into its argument
        return self.call(states, frame.step)

    def call(self, states: Any, step: int) -> Any:
        """The function's output, unchecked. It gets ``step`` only if the policy is time-varying."""
        return self.function(states, step) if self.time_varying else self.function(states)

    def describe(self) -> dict[str, Any]:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return {"kind": "function", "name": name, "sha256": digest(self.hashed_parts())}

    def hashed_parts(self) -> Any:
        return self.function


class TimeVarying(FunctionPolicy):
    """A policy that also reads the time, as ``function(states, step)``.

    Args:
        function: From states ``(n, d)`` and the step, which counts from 0 in each episode, to n actions.

    Raises:
        PolicyError: If it is not callable.
    """

    time_varying = True


def _reset_method(owner: Any) -> Callable[[], Any] | None:
    """Its ``reset``, if that needs no argument. That of an environment starts an episode, and is not the agent's."""
    reset = getattr(owner, "reset", None)
    if not inspect.ismethod(reset) or isinstance(owner, gymnasium.Env):
        return None
    if not getattr(getattr(reset, "__code__", None), "co_names", ()):  # an empty one, as base classes have
        return None
    parameters = inspect.signature(reset).parameters.values()
    optional = all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return reset if optional else None
