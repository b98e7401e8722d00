"""Start distributions that replace an environment's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import ArgumentError
from safegym.frames import Layout
from safegym.specs import Box

_FORMS = "Give a state, a list of states, a safegym.Box with finite bounds, or a function (count, rng) -> states."


@dataclass(frozen=True)
class Starts:
    """An initial state distribution. Exactly one of ``states``, ``box`` and ``sampler`` is set.

    Attributes:
        layout: The layout of the observations. A start may have another size, such as a simulator's full state.
        states: ``(k, d)`` equally likely states.
        box: A bounded box, which is sampled uniformly.
        sampler: The user's function.
    """

    layout: Layout
    states: np.ndarray | None = None
    box: Box | None = None
    sampler: Callable[..., Any] | None = None

    @classmethod
    def of(cls, value: Any, layout: Layout) -> Starts:
        """Interpret the user's ``starts=``.

        Args:
            value: A state ``(d,)``, states ``(k, d)``, a bounded ``Box`` of safegym or Gymnasium, or a function
                ``(count, rng) -> (count, d)``.
            layout: The layout of the observations.

        Raises:
            ArgumentError: If the states are empty or not finite, or the box is unbounded.
        """
        if isinstance(value, spaces.Box):
            value = Box(value.low, value.high)
        if isinstance(value, Box):
            if not (np.isfinite(value.low).all() and np.isfinite(value.high).all()):
                raise ArgumentError(f"The starts {value} are unbounded. {_FORMS}")
            return cls(layout, box=value)
        return cls(layout, sampler=value) if callable(value) else cls(layout, states=_rows(value, layout))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample ``(count, d)`` initial states from ``rng``.

        Raises:
            ArgumentError: If the user's sampler raises, or returns the wrong number of states.
        """
        if self.states is not None:
            return self.states[rng.integers(len(self.states), size=count)]
        if self.box is None:
            return self._sample(count, rng)
        low, high = self.box.bounds(self.box.low.size if self.box.low.ndim else self.layout.size)
        if len(low) != self.layout.size:
            return rng.uniform(low, high, (count, len(low)))
        # An integer column is uniform on [ceil(low), floor(high) + 1) and then rounded down, to include both ends.
        whole = self.layout.whole
        low = np.where(whole, np.ceil(low), low)
        high = np.where(whole, high // 1 + 1, high)
        draws = rng.uniform(low, high, (count, len(low)))
        return np.where(whole, np.floor(draws), draws)

    def _sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Call the user's sampler with the arguments that it asks for: ``count``, the generator, both or neither.

        The generator goes to a parameter named ``rng`` or ``generator``, or else to the second. A sampler that takes no
        count is called once for each state.
        """
        assert self.sampler is not None
        parameters = inspect.signature(self.sampler).parameters.values()
        names = [p.name for p in parameters if p.default is p.empty or p.name == "rng"][:2]
        rng_position = next((k for k, name in enumerate(names) if name in ("rng", "generator")), 1)
        arguments = [rng if k == rng_position else count for k in range(len(names))]
        takes_count = any(argument is not rng for argument in arguments)
        try:
            drawn = [self.sampler(*arguments) for _ in range(1 if takes_count else count)]
        except (AttributeError, TypeError, ValueError) as error:
            raise ArgumentError(f"The sampler of starts raised {error!r}. {_FORMS}") from error
        rows = np.vstack([_rows(part, self.layout) for part in drawn])
        if len(rows) != count:
            raise ArgumentError(f"The sampler gave {len(rows)} starts for {count} episodes. {_FORMS}")
        return rows

    def encode(self) -> dict[str, Any]:
        """JSON data for a certificate. Of a sampler, only the name is stored."""
        if self.states is not None:
            return {"states": self.states.tolist()}
        if self.box is not None:
            return self.box.encode()
        return {"sampler": getattr(self.sampler, "__name__", type(self.sampler).__name__)}


def decode_starts(data: Mapping[str, Any] | None) -> Any:
    """Recover the ``starts=`` argument of a stored run.

    Args:
        data: What ``Starts.encode`` returned, or ``None`` if the run used the environment's own starts.

    Returns:
        A ``Box``, a list of states, or ``None``.

    Raises:
        ArgumentError: If the starts were a function or too large to store, so that the user must pass them again.
    """
    if data is None:
        return None
    if "sampler" in data:
        raise ArgumentError(f"The starts came from the function {data['sampler']}. Pass starts= again.")
    if "count" in data:
        raise ArgumentError(f"The {data['count']:,} starts were too large to store. Pass starts= again.")
    return Box(*data["box"]) if "box" in data else data["states"]


def _rows(value: Any, layout: Layout) -> np.ndarray:
    """The user's states as a finite ``(k, d)`` array. A flat list is one state, or k states if d is 1."""
    try:
        if isinstance(value, list | tuple) and value and all(isinstance(part, Mapping) for part in value):
            value = np.vstack([layout.from_user(part) for part in value])
        rows = layout.from_user(value) if isinstance(value, Mapping) else np.array(value, float)
    except (TypeError, ValueError):
        raise ArgumentError(f"The starts {value!r:.80} are not states. {_FORMS}") from None
    if not rows.size or not np.isfinite(rows).all():
        raise ArgumentError(f"The starts are empty or not finite. {_FORMS}")
    if rows.ndim <= 1:
        return rows.reshape(-1, 1) if layout.size == 1 else rows.reshape(1, -1)
    return rows.reshape(len(rows), -1).astype(float)
