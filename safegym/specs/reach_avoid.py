"""Success as a safe set and a target: the spec whose monitor needs no memory, unless it has a running sum."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import EllipsisType
from typing import Any, Literal

import numpy as np

from safegym.errors import SpecError
from safegym.frames import Frame, Layout
from safegym.specs.conditions import Condition
from safegym.specs.monitor import Monitor, Outcome
from safegym.specs.reach_avoid_monitor import ReachAvoidMonitor, ReachAvoidReview
from safegym.specs.references import Reference
from safegym.specs.review import DIVERGED, Review
from safegym.specs.sets import Complement, Intersection, Predicate, Set, SetLike, Tube, UndefinedAs, Union, as_set
from safegym.specs.shapes import Box, Polytope
from safegym.specs.specification import Specification, checked_horizon, example_frame, made_finite
from safegym.specs.terms import Term

MISSED = ", missing "
"""Joins a reason to the part of the target that was missed."""
_VIOLATED = "violated: "
"""Begins the reason for leaving the safe set. Certificates store it, and a replay must give the same text."""
EVERYWHERE = "True"
"""The safe set of a spec that only has a target."""


@dataclass(frozen=True, init=False, eq=False)
class ReachAvoid(Specification):
    """Stay in ``safe`` and reach ``target`` within ``horizon`` transitions, that is, over x_0 to x_N.

    With no safe set, every finite state is safe. With no target, success is that x_0..x_N are all safe.
    With ``hitting="first"``, some x_j is in the target and x_0..x_j are safe. With ``hitting="terminal"``, x_N is in
    the target and x_0..x_N are safe.

    An episode that terminates before a first-hitting target has failed. ``on_termination`` decides any other
    termination that leaves the question open; without it, such an episode is undecided.

    Example:
        >>> ReachAvoid(safe="abs(x[0]) <= 1", target="abs(x[0]) <= 0.1", horizon=50)

    Args:
        safe: A ``Box``, ``Polytope`` or ``Tube``, a condition as text, or a function from states ``(n, d)`` to ``(n,)``
            booleans.
        target: In the same forms.
        horizon: N, the number of transitions.
        hitting: ``"first"`` or ``"terminal"``.
        on_termination: ``"success"``, ``"failure"`` or ``None``.

    Raises:
        SpecError: If there is no set or no horizon, an argument is invalid, or a tube does not have N + 1 sets.
        LimitError: If the horizon is above ``MAX_HORIZON``.
    """

    safe: Set
    target: Set | None
    horizon: int
    hitting: Literal["first", "terminal"]
    on_termination: Literal["success", "failure"] | None

    def __init__(
        self,
        safe: SetLike | None = None,
        target: SetLike | None = None,
        horizon: int | None = None,
        hitting: str = "first",
        *,
        on_termination: str | None = None,
    ) -> None:
        horizon = checked_horizon(horizon)
        if safe is None and target is None:
            raise SpecError('The spec has no set. Give safe=, as in "not terminated", or target=, or both.')
        if hitting not in ("first", "terminal"):
            raise SpecError(f'hitting is {hitting!r}. Use "first" or "terminal".')
        if on_termination not in (None, "success", "failure"):
            raise SpecError(f'on_termination is {on_termination!r}. Use "success" or "failure"; "end" goes with Spec.')
        vars(self).update(  # the dataclass is frozen
            safe=as_set(EVERYWHERE if safe is None else safe),
            target=None if target is None else as_set(target),
            horizon=horizon,
            hitting=hitting,
            on_termination=on_termination,
        )
        for part in self.walk():
            if isinstance(part, Tube) and len(part.sets) != self.horizon + 1:
                raise SpecError(
                    f"The tube has {len(part.sets)} sets, and a horizon of {horizon} needs {self.horizon + 1}: "
                    "one for each of x_0 to x_N."
                )

    def monitor(self, *, margins: bool = False) -> Monitor:
        return ReachAvoidMonitor(self, margins=margins and self.has_distance)

    def review(self, count: int) -> Review:
        return ReachAvoidReview(self, count)

    def judge(self, frame: Frame) -> np.ndarray:
        """Judge one step without a monitor.

        Args:
            frame: n episodes that were open until this step.

        Returns:
            ``(n,)`` ``Outcome`` values.

        Raises:
            SpecError: If the frame lacks a value that the spec reads. After step 0, a ``total`` needs the monitor.
        """
        frame, finite = made_finite(frame)
        target = self.target_at(frame.step)
        reached = None if target is None else target.holds(frame, UndefinedAs(skipped=False))
        return self.outcome(frame, self.safe.holds(frame, UndefinedAs(skipped=True)) & finite, reached)

    def target_at(self, step: int) -> Set | None:
        """The target, if being in it at this step counts."""
        return self.target if self.hitting == "first" or step >= self.horizon else None

    def outcome(self, frame: Frame, is_safe: np.ndarray, reached: np.ndarray | None) -> np.ndarray:
        """Combine the results of the set tests with the step's number and ending. Unsafe overrules reached.

        Args:
            frame: n episodes that were open until this step.
            is_safe: ``(n,)`` booleans for the safe set.
            reached: ``(n,)`` booleans for ``target_at(frame.step)``, or ``None`` if no target counts now.

        Returns:
            ``(n,)`` ``Outcome`` values.
        """
        outcome = np.zeros(len(frame), np.int8)
        if frame.step >= self.horizon:
            outcome[:] = Outcome.SUCCESS if self.target is None else Outcome.FAILURE
        else:
            if frame.truncated is not None:
                outcome[frame.truncated] = Outcome.UNDECIDED
            if frame.terminated is not None:
                outcome[frame.terminated] = self.termination_outcome
        if reached is not None:
            outcome[reached] = Outcome.SUCCESS
        outcome[~is_safe] = Outcome.FAILURE
        return outcome

    @property
    def termination_outcome(self) -> Outcome:
        """The outcome of a safe termination before the horizon, outside a first-hitting target."""
        if (self.target is not None and self.hitting == "first") or self.on_termination == "failure":
            return Outcome.FAILURE
        return Outcome.SUCCESS if self.on_termination == "success" else Outcome.UNDECIDED

    def explain(self, frame: Frame) -> list[str]:
        """Say why episodes did not succeed.

        Args:
            frame: The last step of n episodes that failed or are undecided.

        Returns:
            n reasons. That of an unsafe state names the first clause that it violates.
        """
        frame, finite = made_finite(frame)
        if frame.step >= self.horizon:
            reasons = np.full(len(frame), "target not reached", object)
        else:
            reasons = np.full(len(frame), "truncated before the horizon", object)
            if frame.terminated is not None:
                before = "target" if self.target is not None and self.hitting == "first" else "horizon"
                reasons[frame.terminated] = f"terminated before the {before}"
        self._name_missed_parts(frame, reasons)
        rows = np.arange(len(frame))
        for clause in self.safe.clauses(frame.step):
            if len(rows):
                held = clause.holds(frame.take(rows), UndefinedAs(skipped=True))
                unsafe = rows[~held]
                reasons[unsafe] = [_VIOLATED + text for text in clause.violated_constraints(frame.take(unsafe))]
                rows = rows[held]
        reasons[~finite] = DIVERGED
        return list(reasons)

    def _name_missed_parts(self, frame: Frame, reasons: np.ndarray) -> None:
        """Where the target has several parts, adds the first that the last state misses."""
        rows = np.flatnonzero(["target" in reason for reason in reasons])
        if self.target is None:
            return
        for clause in self.target.clauses(frame.step):
            if len(rows):
                held = clause.holds(frame.take(rows), UndefinedAs(skipped=False))
                missed = rows[~held]
                for row, text in zip(missed, clause.violated_constraints(frame.take(missed)), strict=True):
                    if text != str(self.target):
                        reasons[row] += f"{MISSED}{text}"
                rows = rows[held]

    def check(self, layout: Layout, states: np.ndarray | None = None, action_layout: Layout | None = None) -> None:
        frame = example_frame(layout, states)
        for part in self.walk():
            if not part.children():
                part.holds(frame, UndefinedAs(skipped=True))
        for reference in self.references():
            if reference.root not in ("info", "reward", "total"):
                reference(frame)

    def optimistic(self) -> ReachAvoid:
        target = None if self.target is None else _Optimistic(self.target)
        return self.replace(safe=_Optimistic(self.safe), target=target)

    @property
    def has_memory(self) -> bool:
        return bool(self.sums)

    @property
    def functions(self) -> list[Any]:
        return [part.function for part in self.walk() if isinstance(part, Predicate)]

    @cached_property
    def has_distance(self) -> bool:
        """Whether a margin can be finite."""
        return self.safe.has_distance or (self.target is not None and self.target.has_distance)

    @property
    def sums(self) -> dict[str, Term]:
        """The term inside each ``total(...)``, by its text."""
        conditions = [part for part in self.walk() if isinstance(part, Condition)]
        return {text: term for condition in conditions for text, term in condition.sums.items()}

    @cached_property
    def time_varying(self) -> bool:
        return any(isinstance(part, Tube) for part in self.walk())

    def replace(
        self,
        *,
        safe: SetLike | EllipsisType | None = ...,
        target: SetLike | EllipsisType | None = ...,
        horizon: int | EllipsisType = ...,
        hitting: str | EllipsisType = ...,
        on_termination: str | EllipsisType | None = ...,
    ) -> ReachAvoid:
        """A copy with the given arguments of ``ReachAvoid`` replaced. Those that are left out keep their values.

        Raises:
            SpecError: If the result is not a valid spec.
        """
        given: dict[str, Any] = {
            "safe": safe,
            "target": target,
            "horizon": horizon,
            "hitting": hitting,
            "on_termination": on_termination,
        }
        return replace(self, **{name: value for name, value in given.items() if value is not ...})

    def walk(self) -> Iterator[Set]:
        """Its sets, and all that they are made of."""
        yield from self.safe.walk()
        if self.target is not None:
            yield from self.target.walk()

    def references(self) -> Iterator[Reference]:
        return (r for part in self.walk() if isinstance(part, Condition) for r in part.references)

    def encode(self) -> dict[str, Any]:
        return {
            "safe": self.safe.encode(),
            "target": None if self.target is None else self.target.encode(),
            "horizon": self.horizon,
            "hitting": self.hitting,
            "on_termination": self.on_termination,
        }

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> ReachAvoid:
        """Rebuild a spec from the JSON data of ``encode``.

        Raises:
            SpecError: If the data names a Python function or an unknown set.
        """
        target = None if data["target"] is None else _decode(data["target"])
        return cls(
            _decode(data["safe"]),
            target,
            data["horizon"],
            data["hitting"],
            on_termination=data["on_termination"],
        )

    def __str__(self) -> str:
        steps = f"{self.horizon} step{'' if self.horizon == 1 else 's'}"
        keeping = "" if str(self.safe) == EVERYWHERE else f", keeping [{self.safe}]"
        if self.target is None:
            text = f"keep [{self.safe}] for {steps}"
        elif self.hitting == "first":
            text = f"reach [{self.target}] within {steps}{keeping}"
        else:
            text = f"be in [{self.target}] after {steps}{keeping}"
        return text + (f"; a termination is a {self.on_termination}" if self.on_termination else "")


@dataclass(frozen=True, repr=False)
class _Optimistic(Set):
    """A set in which every test on a NaN falls in favour of membership."""

    inner: Set

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return self.inner.holds(frame, undefined_as._replace(nan=True))

    def children(self) -> Sequence[Set]:
        return (self.inner,)

    def encode(self) -> dict[str, Any]:
        return self.inner.encode()

    def __str__(self) -> str:
        return str(self.inner)


def _decode(data: Mapping[str, Any]) -> Set:
    match data:
        case {"text": str(text)}:
            return Condition(text)
        case {"box": [low, high]}:
            return Box(low, high)
        case {"polytope": [A, b]}:
            return Polytope(A, b)
        case {"tube": [*parts]}:
            return Tube([_decode(part) for part in parts])
        case {"all": [*parts]}:
            return Intersection.of(*map(_decode, parts))
        case {"any": [*parts]}:
            return Union.of(*map(_decode, parts))
        case {"not": part}:
            return Complement(_decode(part))
        case {"function": name}:
            raise SpecError(f"The spec uses the Python function {name}, which no file can hold. Pass spec= again.")
    raise SpecError(f"The stored spec holds an unknown set, {data!r:.80}. Check that the file is whole.")
