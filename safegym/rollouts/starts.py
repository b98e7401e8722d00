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
    """Exactly one of: equally likely ``states`` ``(k, d)``, a uniform ``box``, a ``sampler``."""

    layout: Layout
    states: np.ndarray | None = None
    box: Box | None = None
    sampler: Callable[..., Any] | None = None

    @classmethod
    def of(cls, value: Any, layout: Layout) -> Starts:
        if isinstance(value, spaces.Box):
            value = Box(value.low, value.high)
        if isinstance(value, Box):
            if not (np.isfinite(value.low).all() and np.isfinite(value.high).all()):
                raise ArgumentError(f"The starts {value} are unbounded. {_FORMS}")
            return cls(layout, box=value)
        return cls(layout, sampler=value) if callable(value) else cls(layout, states=_rows(value, layout))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if self.states is not None:
            return self.states[rng.integers(len(self.states), size=count)]
        if self.box is None:
            return self._sample(count, rng)
        low, high = self.box.bounds(self.box.low.size if self.box.low.ndim else self.layout.size)
        if len(low) != self.layout.size:
            return rng.uniform(low, high, (count, len(low)))
        whole = self.layout.whole
        draws = rng.uniform(np.where(whole, np.ceil(low), low), np.where(whole, high // 1 + 1, high), (count, len(low)))
        return np.where(whole, np.floor(draws), draws)

    def _sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A sampler takes the generator as ``rng`` or second. One that takes no count gives one state a call."""
        assert self.sampler is not None
        parameters = inspect.signature(self.sampler).parameters.values()
        names = [p.name for p in parameters if p.default is p.empty or p.name == "rng"][:2]
        at = next((k for k, name in enumerate(names) if name in ("rng", "generator")), 1)
        arguments = [rng if k == at else count for k in range(len(names))]
        try:
            drawn = [self.sampler(*arguments) for _ in range(count if all(a is rng for a in arguments) else 1)]
        except (AttributeError, TypeError, ValueError) as error:
            raise ArgumentError(f"The sampler of starts raised {error!r}. {_FORMS}") from error
        rows = np.vstack([_rows(part, self.layout) for part in drawn])
        if len(rows) != count:
            raise ArgumentError(f"The sampler gave {len(rows)} starts for {count} episodes. {_FORMS}")
        return rows

    def encode(self) -> dict[str, Any]:
        if self.states is not None:
            return {"states": self.states.tolist()}
        if self.box is not None:
            return self.box.encode()
        return {"sampler": getattr(self.sampler, "__name__", type(self.sampler).__name__)}


def decode_starts(data: Mapping[str, Any] | None) -> Any:
    """What ``starts=`` was, from ``Starts.encode``."""
    if data is None:
        return None
    if "sampler" in data:
        raise ArgumentError(f"The starts came from the function {data['sampler']}. Pass starts= again.")
    if "count" in data:
        raise ArgumentError(f"The {data['count']:,} starts were too large to store. Pass starts= again.")
    return Box(*data["box"]) if "box" in data else data["states"]


def _rows(value: Any, layout: Layout) -> np.ndarray:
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
