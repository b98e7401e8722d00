"""Functions of one observation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from safegym.errors import PolicyError, SafeGymError
from safegym.frames import Frame
from safegym.policies.policy import Memory
from safegym.policies.sb3.inputs import joined
from safegym.policies.sb3.predictor import WrappedFunction


class UnbatchedFunction(WrappedFunction):
    """Calls a function on each observation, in the form in which a plain Gymnasium env returns it."""

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        if self.steps:
            parts = self._inputs(frame, memory)
            observations = [joined({key: part[row] for key, part in parts.items()}) for row in range(len(frame))]
        else:
            observations = frame.layout.unstack(frame.states.copy())  # the function may write into its argument
        try:
            actions = [_copied(self.call(observation, frame.step)) for observation in observations]
        except (SafeGymError, MemoryError):
            raise
        except Exception as error:
            raise PolicyError(
                f"The policy raised {type(error).__name__}: {error}. With batched=False it must take one observation "
                "and return one action. Bind any other argument, as in functools.partial(heuristic, env)."
            ) from error
        return _stacked(actions)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"signature": {"batched": False}}


def _copied(action: Any) -> Any:
    """A function may return the same buffer each time."""
    if isinstance(action, Mapping):
        return {key: _copied(part) for key, part in action.items()}
    if isinstance(action, tuple) and len(action) == 2 and action[1] is None:
        raise PolicyError("The policy returned (action, None), as SB3's predict does. Give the model itself.")
    if isinstance(action, tuple):  # the parts of a Tuple space, which a flat row holds in order
        return np.concatenate([np.ravel(part) for part in action])
    return np.asarray(action).copy()


def _stacked(actions: list[Any]) -> Any:
    if actions and isinstance(actions[0], dict):
        return {key: _stacked([action[key] for action in actions]) for key in actions[0]}
    return np.array(actions)
