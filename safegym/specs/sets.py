"""Sets of states, and the ways to combine them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from safegym.errors import SpecError
from safegym.frames import Frame, Layout

NEAREST_ZERO = float(np.finfo(float).tiny)
"""The size of the margin of a test at its boundary. It is not 0, so that the sign of a margin is the test's truth."""


_MAX_TUBE_SEGMENTS_SHOWN = 4
"""A tube with more runs of equal sets is printed by its first and last set only."""


def signed(held: Any, distance: Any) -> np.ndarray:
    """Margins of the size of ``distance`` that are above 0 exactly where ``held``. A NaN stays one."""
    return np.copysign(np.maximum(np.abs(distance), NEAREST_ZERO), held - 0.5)  # True - 0.5 > 0 > False - 0.5


class MissingValue(SpecError):
    """Some row lacks a key of ``info``. That is no error if an ``and`` or an ``or`` has settled the row already."""


class UndefinedAs(NamedTuple):
    """The truth value to give a test that has none.

    A negation flips both fields (``~``), so that ``x > 1`` and ``not x <= 1`` agree on an undefined ``x``.

    Attributes:
        skipped: For a test on a value that the step lacks, such as ``reward`` at x_0. It is true in a safe set and
            false in a target, so a skipped test neither fails an episode nor completes it.
        nan: For a test on a NaN. By default this counts against the episode.
    """

    skipped: bool
    nan: bool = False

    def __invert__(self) -> UndefinedAs:
        return UndefinedAs(not self.skipped, not self.nan)


class Set(ABC):
    """A set of states. Sets combine with ``&``, ``|`` and ``~``."""

    @abstractmethod
    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        """Test which rows of a frame are in the set.

        Args:
            frame: n states, with what the step to them returned.
            undefined_as: The result of a test that is skipped or meets a NaN.

        Returns:
            ``(n,)`` booleans.
        """

    @abstractmethod
    def encode(self) -> dict[str, Any]:
        """The set as JSON data."""

    def margin(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        """Measure how far each row is inside the set: its robustness (Donzé and Maler, 2010).

        Args:
            frame: n states, with what the step to them returned.
            undefined_as: The result of a test that is skipped or meets a NaN.

        Returns:
            ``(n,)`` floats, above 0 exactly where the set ``holds``. They are infinite for a set that has no distance.
        """
        return np.where(self.holds(frame, undefined_as), np.inf, -np.inf)

    @property
    def has_distance(self) -> bool:
        """Whether a margin can be finite."""
        return any(child.has_distance for child in self.children())

    def contains(self, states: Any, step: int = 0) -> np.ndarray:
        """Test which states are in the set. A state that is not finite is in no set.

        Args:
            states: ``(n, d)``, or one state ``(d,)``.
            step: Selects the set of a ``Tube``.

        Returns:
            ``(n,)`` booleans.

        Raises:
            SpecError: If the set does not fit states of this size.
        """
        rows = np.atleast_2d(np.asarray(states))
        frame = Frame(rows, Layout.plain(rows.shape[1], rows.dtype), step)
        return self.holds(frame, UndefinedAs(skipped=True)) & np.isfinite(rows).all(axis=1)

    def children(self) -> Sequence[Set]:
        """The sets that this one combines; none for a box, a function or a single test."""
        return ()

    def walk(self) -> Iterator[Set]:
        """This set and all that it is made of."""
        yield self
        for child in self.children():
            yield from child.walk()

    def clauses(self, step: int) -> list[Set]:
        """Sets whose intersection is this one at ``step``. A failure names the first that was violated."""
        return [self]

    def violated_constraints(self, frame: Frame) -> list[str]:
        """For each row of a frame of states outside the set, the text of a constraint that it violates."""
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


@singledispatch
def as_set(value: SetLike) -> Set:
    """Convert any form in which a user may give a set.

    The ``conditions`` module, which is built on this one, registers the conversion of text.

    Args:
        value: A ``Set``, a condition as text, or a function from states ``(n, d)`` to ``(n,)`` booleans.

    Returns:
        The set.

    Raises:
        SpecError: If the value is none of those, or the text does not parse.
    """
    if isinstance(value, Set):
        return value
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

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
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
    """An intersection or a union of ``parts``."""

    parts: tuple[Set, ...]

    @classmethod
    def of(cls, *values: SetLike) -> Set:
        """Combine the values, flattening nested combinations of the same kind: (a & b) & c has three parts."""
        parts: list[Set] = []
        for part in map(as_set, values):
            parts.extend(part.children() if type(part) is cls else [part])
        return cls(tuple(parts))

    def children(self) -> Sequence[Set]:
        return self.parts

    def _short_circuit(self, decisive: bool, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        """``(n,)`` booleans: ``or`` over the parts if ``decisive`` is true, and ``and`` if it is false.

        As in Python, a later part may lack its value in the rows that an earlier part has decided.
        """
        held = self.parts[0].holds(frame, undefined_as)
        join = np.logical_or if decisive else np.logical_and
        for part in self.parts[1:]:
            try:
                held = join(held, part.holds(frame, undefined_as))
            except MissingValue:
                if len(rows := np.flatnonzero(held != decisive)):
                    held[rows] = part.holds(frame.take(rows), undefined_as)
        return held

    def _joined_margin(self, decisive: bool, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        """As ``_short_circuit``, for margins: the maximum for ``or``, and the minimum for ``and``."""
        margin = self.parts[0].margin(frame, undefined_as)
        join = np.maximum if decisive else np.minimum
        for part in self.parts[1:]:
            try:
                margin = join(margin, part.margin(frame, undefined_as))
            except MissingValue:
                if len(rows := np.flatnonzero((margin > 0) != decisive)):
                    margin = margin.copy()
                    margin[rows] = join(margin[rows], part.margin(frame.take(rows), undefined_as))
        return margin


class Intersection(_Combination):
    """``a & b``. Its margin is the smallest of its parts' margins."""

    def margin(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return self._joined_margin(False, frame, undefined_as)

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return self._short_circuit(False, frame, undefined_as)

    def clauses(self, step: int) -> list[Set]:
        return [clause for part in self.parts for clause in part.clauses(step)]

    def encode(self) -> dict[str, Any]:
        return {"all": [part.encode() for part in self.parts]}

    def __str__(self) -> str:
        return " and ".join(f"({part})" for part in self.parts)


class Union(_Combination):
    """``a | b``. Its margin is the largest of its parts' margins."""

    def margin(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return self._joined_margin(True, frame, undefined_as)

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return self._short_circuit(True, frame, undefined_as)

    def encode(self) -> dict[str, Any]:
        return {"any": [part.encode() for part in self.parts]}

    def __str__(self) -> str:
        return " or ".join(f"({part})" for part in self.parts)


@dataclass(frozen=True, repr=False)
class Complement(Set):
    """``~part``. Its margin is the negative of the part's."""

    part: Set

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return ~self.part.holds(frame, ~undefined_as)

    def margin(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return -self.part.margin(frame, ~undefined_as)

    def children(self) -> Sequence[Set]:
        return (self.part,)

    def encode(self) -> dict[str, Any]:
        return {"not": self.part.encode()}

    def __str__(self) -> str:
        return f"not {self.part}" if str(self.part).isidentifier() else f"not ({self.part})"


class Tube(Set):
    """A set that changes with time.

    Args:
        sets: ``sets[k]`` applies to x_k, so a horizon N takes N + 1 sets.

    Raises:
        SpecError: If ``sets`` is empty, or is not a list of sets.
    """

    def __init__(self, sets: Sequence[SetLike]) -> None:
        if isinstance(sets, str | Set) or not len(sets):
            raise SpecError("A Tube takes a list with one set for each of x_0 to x_N.")
        self.sets = tuple(map(as_set, sets))

    def at(self, step: int) -> Set:
        """The set for x_step.

        Raises:
            SpecError: If the tube has no set for that step.
        """
        if not 0 <= step < len(self.sets):
            raise SpecError(f"The tube has no set for step {step}. Give a step from 0 to {len(self.sets) - 1}.")
        return self.sets[step]

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return self.at(frame.step).holds(frame, undefined_as)

    def margin(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return self.at(frame.step).margin(frame, undefined_as)

    def children(self) -> Sequence[Set]:
        return self.sets

    def clauses(self, step: int) -> list[Set]:
        return self.at(step).clauses(step)

    def encode(self) -> dict[str, Any]:
        return {"tube": [part.encode() for part in self.sets]}

    def __str__(self) -> str:
        texts = [str(part) for part in self.sets]
        segment_starts = [k for k, text in enumerate(texts) if k == 0 or text != texts[k - 1]]
        if len(segment_starts) > _MAX_TUBE_SEGMENTS_SHOWN:
            return f"tube of {len(texts)} sets, from {texts[0]} to {texts[-1]}"
        return "; ".join(f"from step {k}: {texts[k]}" for k in segment_starts)
