"""The user's own code in SB3's place: behind a ``VecEnv``'s wrappers, or with its ``predict`` protocol."""

from __future__ import annotations

import copy
import inspect
from contextlib import suppress
from typing import Any

import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.introspection.generators import global_generators, rewound
from safegym.introspection.snapshot import Snapshot
from safegym.policies.functions import FunctionPolicy
from safegym.policies.policy import Memory
from safegym.policies.sb3.inputs import InputStep, Parts, Stack, joined, parts_of


class WrappedFunction(FunctionPolicy):
    """A function that takes observations as a ``VecEnv``'s wrappers give them."""

    def __init__(self, policy: FunctionPolicy, steps: tuple[InputStep, ...]) -> None:
        super().__init__(policy.function)
        self.steps = steps
        self.time_varying = policy.time_varying
        self.remembers = any(isinstance(step, Stack) for step in steps)

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        return self.call(joined(self._inputs(frame, memory)), frame.step)

    def hashed_parts(self) -> Any:
        return self.function, self.steps

    def _inputs(self, frame: Frame, memory: Memory) -> Parts:
        parts = parts_of(frame.layout.unflatten(frame.states))
        for step in self.steps:
            parts = step(parts, memory)
        return copy.deepcopy(parts)  # the function may write into its argument


class PredictorPolicy(WrappedFunction):
    """Calls ``predictor.predict``, with whichever of SB3's keywords it takes.

    It is called for one episode at a time where a batch could tie episodes together: when it returns a state, whose
    batch axis is not known, and when it samples, since it may make one draw for the batch as DQN does.

    Args:
        predictor: The object that has ``predict``.
        steps: The preprocessing to apply first.
        deterministic: Passed on to ``predict``.
        masked: Whether to pass ``action_masks`` even though the signature does not name it.
    """

    def __init__(
        self, predictor: Any, steps: tuple[InputStep, ...], deterministic: bool, *, masked: bool = False
    ) -> None:
        super().__init__(FunctionPolicy(predictor.predict), steps)
        self.name = type(predictor).__name__
        self.deterministic = deterministic
        parameters = inspect.signature(predictor.predict).parameters
        is_estimator = hasattr(predictor, "get_params")  # a scikit-learn pipeline passes keywords on to its last step
        self._any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values()) and not is_estimator
        self._keywords = set(parameters)
        self.needs_masks = masked or "action_masks" in parameters

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        if not len(frame):
            return np.empty(0)
        parts = self._inputs(frame, memory)
        starts = np.full(len(frame), frame.step == 0)
        if self.deterministic and "state" not in memory:
            actions, state = self._predict(parts, None, starts, frame.masks)
            if state is None:
                return actions
        rows = []
        states = memory.get("state", np.full(len(frame), None, object)).copy()
        for row in range(len(frame)):
            masks = None if frame.masks is None else _rows(frame.masks, row)
            action, states[row] = self._predict(_rows(parts, row), states[row], starts[:1], masks)
            rows.append(np.atleast_1d(action))
        if any(state is not None for state in states):
            memory["state"] = states
        return np.concatenate(rows)

    def check(self, states: Layout, actions: Layout | None) -> None:
        super().check(states, actions)
        if states.space is None or self.needs_masks:
            return
        space = copy.deepcopy(states.space)
        space.seed(0)
        # Act on one sampled observation, to see whether predict returns a state.
        memory: Memory = {}
        snapshot = Snapshot(self.function)
        # A made-up observation may be one that it cannot handle.
        with suppress(Exception), rewound([*snapshot.generators, *global_generators()]):
            snapshot.renew_iterators()
            self.act(Frame(states.stack([space.sample()]), states), np.random.default_rng(0), memory)
        snapshot.restore()
        self.remembers |= "state" in memory

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"kind": "predictor", "name": self.name, "deterministic": bool(self.deterministic)}

    def _predict(self, parts: Parts, state: Any, starts: np.ndarray, masks: np.ndarray | None) -> tuple[Any, Any]:
        """The actions and the next state from one call of ``predict``."""
        offered = {"state": state, "episode_start": starts, "deterministic": self.deterministic}
        keywords = {name: value for name, value in offered.items() if self._any_keyword or name in self._keywords}
        if self.needs_masks:
            if masks is None:
                raise PolicyError("The agent takes action_masks. Give the environment an action_masks() method.")
            keywords["action_masks"] = masks
        result = self.function(joined(parts), **keywords)
        # scikit-learn's models, and others, return the actions alone.
        return result if isinstance(result, tuple) and len(result) == 2 else (result, None)


def _rows(values: Any, row: int) -> Any:
    """A batch of one, from a batch that may be nested."""
    if isinstance(values, dict):
        return {key: _rows(part, row) for key, part in values.items()}
    return tuple(_rows(part, row) for part in values) if isinstance(values, tuple) else values[row : row + 1]
