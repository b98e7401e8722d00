"""Ending ``learn`` with the model of one step, whether or not a callback's request to stop is honoured.

ARS discards what ``on_step`` returns. A parent callback may do so too, and SB3's own parents do not pass
``on_training_end`` on to their children.
"""

from __future__ import annotations

import copy
import inspect
from typing import Any

from safegym.policies.sb3.gym_statistics import normalizers_in
from safegym.policies.sb3.inputs import parts_of

_ATTRIBUTES = ("num_timesteps", "exploration_rate", "weights")
"""Besides the networks: DQN's probability of a random action, and the vector from which ARS goes on."""


class Halt:
    """Made inside ``on_step``. It ends training as soon as the algorithm can, and puts back the model of this step.

    Until training ends, it stands in for two methods of the callback that the algorithm itself calls.

    Args:
        callback: The callback that asks to stop.
    """

    def __init__(self, callback: Any) -> None:
        model = callback.model
        self._model = model
        self._parameters = copy.deepcopy(model.get_parameters())
        self._attributes = {name: copy.deepcopy(getattr(model, name)) for name in _ATTRIBUTES if hasattr(model, name)}
        self._statistics = [(moments, copy.deepcopy(vars(moments))) for moments in _running_statistics(model)]
        self._root = _root_callback(model) or callback
        self._replaced = {name: vars(self._root).get(name) for name in ("on_step", "on_training_end")}
        self._root.on_step = self._on_late_step
        self._root.on_training_end = self._on_training_end

    def release(self) -> None:
        """Give the outermost callback its own methods back. A second call does nothing."""
        while self._replaced:
            name, method = self._replaced.popitem()
            delattr(self._root, name)
            if method is not None:
                setattr(self._root, name, method)

    def _on_late_step(self) -> bool:
        # Every algorithm's loop ends once its time steps are used up, whatever it does with the result.
        self._model.num_timesteps = max(self._model.num_timesteps, self._model._total_timesteps)
        return False

    def _on_training_end(self) -> None:
        self.release()
        self._model.set_parameters(self._parameters)
        vars(self._model).update(self._attributes)
        for moments, values in self._statistics:
            vars(moments).update(values)
        self._root.on_training_end()


def _running_statistics(model: Any) -> list[Any]:
    """Each ``RunningMeanStd`` that the model's observations pass through."""
    holders = [model.get_vec_normalize_env(), *normalizers_in(model.get_env())]
    found = [vars(holder).get("obs_rms") for holder in holders if holder is not None]
    return [moments for statistics in found if statistics is not None for moments in parts_of(statistics).values()]


def _root_callback(model: Any) -> Any:
    """The callback that the model's running method was given. A child has no link to it: ``parent`` skips lists."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_locals.get("self") is model and hasattr(frame.f_locals.get("callback"), "on_training_end"):
            return frame.f_locals["callback"]
        frame = frame.f_back
    return None
