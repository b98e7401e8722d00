"""The maximally safe policy, and the value of each action under it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.embedding.product import product
from safegym.embedding.safety import Safety
from safegym.errors import PolicyError
from safegym.frames import Frame, Layout, thinned
from safegym.policies import Memory, Policy
from safegym.rollouts.threads import one_thread
from safegym.specs import Monitor, Specification
from safegym.transitions import Transitions

Choice = Callable[[np.ndarray, int], np.ndarray]
"""From n product states and a step to ``(n,)`` indices of candidates."""
ActionValues = Callable[[np.ndarray, int, np.ndarray], np.ndarray]
"""From n open product states, a step and actions ``(k, m)`` to ``(k, n)`` probabilities."""


class MaximalPolicy(Policy):
    """Takes one of the ``candidates``. Past the horizon it acts as at the last step.

    For a spec with memory it runs the spec's monitor, whose memory it keeps as its own.

    Args:
        log: What the model was fitted to.
        spec: The question.
        candidates: ``(k, m)`` actions.
        choose: The solver's choice.
        monitor: The solver's, which has all its columns; ``None`` if the spec has no memory.
    """

    time_varying = True

    def __init__(
        self,
        log: Transitions,
        spec: Specification,
        candidates: np.ndarray,
        choose: Choice,
        monitor: Monitor | None = None,
    ) -> None:
        assert log.action_layout is not None
        self.layout: Layout = log.layout
        self.action_layout = log.action_layout
        self.last = spec.horizon - 1
        self.candidates = candidates
        self.choose = choose
        self.monitor = monitor
        self.remembers = monitor is not None
        self._examples = self.starting(thinned(log.states, 64))
        origin = hashlib.sha256(json.dumps([spec.encode(), candidates.tolist()]).encode())
        for values in log.columns().values():
            origin.update(np.ascontiguousarray(values).data)
        self._origin = origin.hexdigest()

    @one_thread()
    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        chosen = self.choose(self._product_states(frame, memory), min(frame.step, self.last))
        return self.action_layout.unflatten(self.candidates[chosen])

    def in_product(self, frame: Frame, rng: np.random.Generator) -> np.ndarray:
        """``(n, m)`` actions for a frame of product states."""
        return self.candidates[self.choose(frame.states, frame.step)]

    def starting(self, states: np.ndarray) -> np.ndarray:
        """The product states of ``(n, d)`` starts as the model knows them: with no info from the reset."""
        if self.monitor is None:
            return states
        return product(states, self.monitor.start(Frame(states, self.layout)).memory, self.monitor.width)

    def _product_states(self, frame: Frame, memory: Memory) -> np.ndarray:
        """Advances the monitor. With no memory yet, the frame is read as the first of its episodes."""
        states = np.where(np.isfinite(frame.states), frame.states, 0)
        if self.monitor is None:
            return states
        frame = replace(frame, layout=self.layout)
        if "monitor" not in memory:
            memory["monitor"] = self.monitor.start(replace(frame, step=0)).memory
            return self.starting(states)
        memory["monitor"] = self.monitor.advance(memory["monitor"], frame).memory
        return product(states, memory["monitor"], self.monitor.width)

    def check(self, states: Layout, actions: Layout | None) -> None:
        if states.size != self.layout.size or (actions is not None and actions.size != self.action_layout.size):
            raise PolicyError(
                f"The maximal policy maps {self.layout} to {self.action_layout}, and the spaces are {states} and "
                f"{actions}. Fit the model to a log of this environment."
            )

    def describe(self) -> dict[str, Any]:
        """Its solver holds caches, so the hash is of what it was made from and of some of its choices."""
        with one_thread():
            choices = [self.choose(self._examples, step).tolist() for step in (0, self.last)]
        return {"kind": "maximal policy", "sha256": hashlib.sha256(f"{self._origin} {choices}".encode()).hexdigest()}


@dataclass(frozen=True, repr=False)
class Maximal:
    """The policy that the embedding takes to be safest among those that choose from ``actions``, and its safety."""

    policy: MaximalPolicy
    safety: Safety
    values: ActionValues
    """The solver's own form of ``action_values``, which checks nothing."""

    @property
    def actions(self) -> np.ndarray:
        """``(k, m)`` candidates."""
        return self.policy.candidates

    def action_values(self, states: Any, step: int = 0, actions: Any = None, *, memory: Any = None) -> np.ndarray:
        """``(n, k)`` probabilities of success of taking each action now, and the maximal policy afterwards.

        ``actions`` is ``(k, m)``, by default the candidates. An action that the log does not cover has the value 0.
        ``memory`` is as for ``Safety``.
        """
        rows = self.actions if actions is None else self.policy.action_layout.from_user(actions, "actions")
        ones = [1.0] * len(rows)
        return self.safety.where_open(states, step, memory, lambda open_: self.values(open_, step, rows), ones).T

    def __repr__(self) -> str:
        return f"Maximal(the best of {len(self.actions)} actions to {self.safety.spec})"
