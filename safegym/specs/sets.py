"""Sets of states, and the ways to combine them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safegym.errors import SpecError
from safegym.frames import Frame, Layout

NEAREST_ZERO = float(np.finfo(float).tiny)
"""The size of the margin of a test at its boundary. It is not 0, so that the sign of a margin is the test's truth."""


def signed(held: Any, distance: Any) -> np.ndarray:
    """Margins of the size of ``distance`` that are above 0 exactly where ``held``. A NaN stays one."""
    return np.copysign(np.maximum(np.abs(distance), NEAREST_ZERO), held - 0.5)


class MissingValue(SpecError):
    """Some row lacks a key of ``info``. That is no error if an ``and`` or an ``or`` has settled the row already."""


class Doubt(NamedTuple):
    """What a test gives when it cannot be decided. A negation flips both, so the doubt falls the same way."""

    skipped: bool
    """For a test on a value that only steps have, at x_0."""
    undefined: bool = False
    """For a test on a NaN."""

    def __invert__(self) -> Doubt:
        return Doubt(not self.skipped, not self.undefined)


class Set(ABC):
    """A set of states. Sets combine with ``&``, ``|`` and ``~``."""

    @abstractmethod
    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        """``(n,)`` booleans."""

    @abstractmethod
    def encode(self) -> dict[str, Any]:
        """The set as JSON data."""

    def margin(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        """``(n,)`` robustness: above 0 exactly where it ``holds``. It is infinite for a set that has no distance."""
        return np.where(self.holds(frame, doubt), np.inf, -np.inf)

    @property
    def has_distance(self) -> bool:
        """Whether a margin can be finite."""
        return any(child.has_distance for child in self.children())

    def contains(self, states: Any, step: int = 0) -> np.ndarray:
        """``(n,)`` booleans for states ``(n, d)``. A state that is not finite is in no set."""
        rows = np.atleast_2d(np.asarray(states))
        frame = Frame(rows, Layout.plain(rows.shape[1], rows.dtype), step)
        return self.holds(frame, Doubt(skipped=True)) & np.isfinite(rows).all(axis=1)

    def children(self) -> Sequence[Set]:
        return ()

    def walk(self) -> Iterator[Set]:
        """This set and all that it is made of."""
        yield self
        for child in self.children():
            yield from child.walk()

    def clauses(self, step: int) -> list[Set]:
        """Sets whose intersection is this one at ``step``: a failure names those that broke."""
        return [self]

    def breaches(self, frame: Frame) -> list[str]:
        """For states outside the set: what each of them breaks."""
        return [str(self)] * len(frame)

    def __and__(self, other: SetLike) -> Set:
        return Intersection.of(self, other)

    def __rand__(self, other: SetLike) -> Set:
        return Intersection.of(other, self)

    def __or__(self, other: SetLike) -> Set:
        return Union.of(self, other)

    def __ror__(self, other: SetLike) -> Set:
        return Union.of(other, self)

    def __invert__(self) -> Set:
        return Complement(self)

    def __bool__(self) -> bool:
        raise SpecError("`and`, `or` and `not` would drop a set silently. Combine sets with &, | and ~.")

    def __repr__(self) -> str:
        return str(self)


SetLike = Set | str | Callable[[Any], Any]


def as_set(value: SetLike) -> Set:
    if isinstance(value, Set):
        return value
    if isinstance(value, str):
        from safegym.specs.conditions import Condition  # which is itself built from the sets here

        return Condition(value)
    if callable(value):
        return Predicate(value)
    raise SpecError(
        f"{value!r} is not a set. Give safegym.Box, Polytope or Tube, a condition as text, "
        "or a function from a batch of states to booleans."
    )


@dataclass(frozen=True, repr=False)
class Predicate(Set):
    """The states for which a user's function is true."""

    function: Callable[[Any], Any]

    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        try:
            result = np.asarray(self.function(frame.layout.for_user(frame.states.copy())))
        except (IndexError, KeyError) as error:
            raise SpecError(f"The {self} does not fit states of {frame.layout}: {error}. Check its indices.") from error
        except ValueError as error:
            raise SpecError(
                f"The {self} raised ValueError: {error}. It takes a batch of states (n, d): write x[:, 0] for x[0], "
                "& for `and`, and (a < x) & (x < b) for a chain. A condition as text needs none of that."
            ) from error
        if result.shape not in ((len(frame),), (len(frame), 1)) or not _is_boolean(result):
            raise SpecError(
                f"The {self} returned {result.dtype} of shape {result.shape} for {len(frame)} states. It must "
                "take a batch and return one boolean for each row: write x[:, 0], not x[0]."
            )
        return result.astype(bool).reshape(-1)

    def encode(self) -> dict[str, Any]:
        return {"function": getattr(self.function, "__name__", type(self.function).__name__)}

    def __str__(self) -> str:
        return f"function {self.encode()['function']}"


def _is_boolean(values: np.ndarray) -> bool:
    return values.dtype == bool or bool(np.isin(values, (0, 1)).all())


@dataclass(frozen=True, repr=False)
class _Combination(Set):
    parts: tuple[Set, ...]

    @classmethod
    def of(cls, *values: SetLike) -> Set:
        sets = map(as_set, values)
        return cls(tuple(part for s in sets for part in (s.children() if type(s) is cls else [s])))

    def children(self) -> Sequence[Set]:
        return self.parts

    def _until(self, settling: bool, frame: Frame, doubt: Doubt) -> np.ndarray:
        """``settling`` where some part gives that. As in Python, a later part need not have a value there."""
        held, join = self.parts[0].holds(frame, doubt), np.logical_or if settling else np.logical_and
        for part in self.parts[1:]:
            try:
                held = join(held, part.holds(frame, doubt))
            except MissingValue:
                if len(rows := np.flatnonzero(held != settling)):
                    held[rows] = part.holds(frame.take(rows), doubt)
        return held

    def _joined_margin(self, settling: bool, frame: Frame, doubt: Doubt) -> np.ndarray:
        """As ``_until``, for margins."""
        margin = self.parts[0].margin(frame, doubt)
        join = np.maximum if settling else np.minimum
        for part in self.parts[1:]:
            try:
                margin = join(margin, part.margin(frame, doubt))
            except MissingValue:
                if len(rows := np.flatnonzero((margin > 0) != settling)):
                    margin = margin.copy()
                    margin[rows] = join(margin[rows], part.margin(frame.take(rows), doubt))
        return margin


class Intersection(_Combination):
    def margin(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return self._joined_margin(False, frame, doubt)

    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return self._until(False, frame, doubt)

    def clauses(self, step: int) -> list[Set]:
        return [clause for part in self.parts for clause in part.clauses(step)]

    def encode(self) -> dict[str, Any]:
        return {"all": [part.encode() for part in self.parts]}

    def __str__(self) -> str:
        return " and ".join(f"({part})" for part in self.parts)


class Union(_Combination):
    def margin(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return self._joined_margin(True, frame, doubt)

    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return self._until(True, frame, doubt)

    def encode(self) -> dict[str, Any]:
        return {"any": [part.encode() for part in self.parts]}

    def __str__(self) -> str:
        return " or ".join(f"({part})" for part in self.parts)


@dataclass(frozen=True, repr=False)
class Complement(Set):
    part: Set

    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return ~self.part.holds(frame, ~doubt)

    def margin(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return -self.part.margin(frame, ~doubt)

    def children(self) -> Sequence[Set]:
        return (self.part,)

    def encode(self) -> dict[str, Any]:
        return {"not": self.part.encode()}

    def __str__(self) -> str:
        return f"not {self.part}" if str(self.part).isidentifier() else f"not ({self.part})"


class Tube(Set):
    """A set for each step: ``sets[k]`` applies to x_k, so a horizon N takes N + 1 sets."""

    def __init__(self, sets: Sequence[SetLike]) -> None:
        if isinstance(sets, str | Set) or not len(sets):
            raise SpecError("A Tube takes a list with one set for each of x_0 to x_N.")
        self.sets = tuple(map(as_set, sets))

    def at(self, step: int) -> Set:
        if not 0 <= step < len(self.sets):
            raise SpecError(f"The tube has no set for step {step}. Give a step from 0 to {len(self.sets) - 1}.")
        return self.sets[step]

    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return self.at(frame.step).holds(frame, doubt)

    def margin(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return self.at(frame.step).margin(frame, doubt)

    def children(self) -> Sequence[Set]:
        return self.sets

    def clauses(self, step: int) -> list[Set]:
        return self.at(step).clauses(step)

    def encode(self) -> dict[str, Any]:
        return {"tube": [part.encode() for part in self.sets]}

    def __str__(self) -> str:
        texts = [str(part) for part in self.sets]
        firsts = [k for k, text in enumerate(texts) if k == 0 or text != texts[k - 1]]
        if len(firsts) > 4:
            return f"tube of {len(texts)} sets, from {texts[0]} to {texts[-1]}"
        return "; ".join(f"from step {k}: {texts[k]}" for k in firsts)
