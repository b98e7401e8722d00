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
"""Maps ``(n, d + w)`` product states and a step to ``(n,)`` indices of candidate actions."""
ActionValues = Callable[[np.ndarray, int, np.ndarray], np.ndarray]
"""Maps ``(n, d + w)`` open product states, a step and ``(k, m)`` actions to ``(k, n)`` probabilities of success."""
HASHED_STATES = 64
"""The policy's hash includes its choices at this many logged states."""


class MaximalPolicy(Policy):
    """Takes the candidate action that the solver found safest. Past the horizon it acts as at the last step.

    For a spec with memory it runs the spec's monitor, and keeps the monitor's memory as its own.

    Args:
        log: The transitions that the model was fitted to.
        spec: The spec whose probability of success it maximises.
        candidates: ``(k, m)`` actions.
        choose: The solver's map from product states to candidates.
        monitor: The solver's monitor, whose memory already has its full width; ``None`` if the spec has no memory.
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
        self.last_step = spec.horizon - 1
        self.candidates = candidates
        self.choose = choose
        self.monitor = monitor
        self.remembers = monitor is not None
        self._examples = self.starting(thinned(log.states, HASHED_STATES))
        origin = hashlib.sha256(json.dumps([spec.encode(), candidates.tolist()]).encode())
        for values in log.columns().values():
            origin.update(np.ascontiguousarray(values).data)
        self._source_hash = origin.hexdigest()

    @one_thread()
    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        chosen = self.choose(self._product_states(frame, memory), min(frame.step, self.last_step))
        return self.action_layout.unflatten(self.candidates[chosen])

    def in_product(self, frame: Frame, rng: np.random.Generator) -> np.ndarray:
        """``(n, m)`` actions for a frame that already holds product states, as the simulator's frames do."""
        return self.candidates[self.choose(frame.states, frame.step)]

    def starting(self, states: np.ndarray) -> np.ndarray:
        """The product states of episodes at step 0. As in the model, the reset gives no ``info``.

        Args:
            states: ``(n, d)`` start states.

        Returns:
            ``(n, d + w)`` product states.
        """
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
        """The kind and a hash, for a certificate.

        The solver fills caches as it is used, so hashing the object would not be stable. The hash covers the log, the
        spec, the candidates and a sample of the choices.
        """
        with one_thread():
            choices = [self.choose(self._examples, step).tolist() for step in (0, self.last_step)]
        return {
            "kind": "maximal policy",
            "sha256": hashlib.sha256(f"{self._source_hash} {choices}".encode()).hexdigest(),
        }


@dataclass(frozen=True, repr=False)
class Maximal:
    """The result of ``Model.maximize``.

    Attributes:
        policy: The policy that the model takes to be safest among those that choose from ``actions``.
        safety: That policy's estimated safety function.
        values: The solver's form of ``action_values``, which takes product states and checks nothing.
    """

    policy: MaximalPolicy
    safety: Safety
    values: ActionValues

    @property
    def actions(self) -> np.ndarray:
        """The ``(k, m)`` candidate actions that the policy chooses among."""
        return self.policy.candidates

    def action_values(self, states: Any, step: int = 0, actions: Any = None, *, memory: Any = None) -> np.ndarray:
        """Q_k(x, u): the probability of success of taking an action now, and the maximal policy afterwards.

        Args:
            states: ``(n, d)`` states.
            step: The step at which the episodes are in these states.
            actions: ``(k, m)`` actions, by default the candidates.
            memory: The spec's memory, as for calling a ``Safety``.

        Returns:
            ``(n, k)`` probabilities. An action that the log does not cover has the value 0.

        Raises:
            SafeGymError: If a shape is wrong, or the step is outside 0 to the horizon.
        """
        rows = self.actions if actions is None else self.policy.action_layout.from_user(actions, "actions")
        on_success = [1.0] * len(rows)

        def solve(open_states: np.ndarray) -> np.ndarray:
            return self.values(open_states, step, rows)

        return self.safety.where_open(states, step, memory, solve, on_success).T

    def __repr__(self) -> str:
        return f"Maximal(the best of {len(self.actions)} actions to {self.safety.spec})"
