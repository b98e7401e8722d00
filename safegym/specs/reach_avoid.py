"""The one definition of success, for episodes, embeddings and finite MDPs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

import numpy as np

from safegym.errors import LimitError, SpecError
from safegym.frames import Frame, Layout
from safegym.specs.conditions import Condition
from safegym.specs.references import Reference
from safegym.specs.sets import Complement, Doubt, Intersection, Set, SetLike, Tube, Union, as_set
from safegym.specs.shapes import Box, Polytope
from safegym.specs.terms import Term

MAX_HORIZON = 1_000_000
MISSED = ", missing "
"""Joins a reason to the part of the target that was missed."""
EVERYWHERE = "True"
"""The safe set of a spec that only has a target."""


class Outcome(IntEnum):
    OPEN = 0
    """The episode must go on."""
    SUCCESS = 1
    FAILURE = 2
    UNDECIDED = 3
    """It ended early with the question open: a failure in a lower bound, a success in an upper bound."""


@dataclass(frozen=True, init=False, eq=False)
class ReachAvoid:
    """Stay in ``safe`` and reach ``target`` within ``horizon`` transitions, that is, over x_0 to x_N.

    With no safe set, every finite state is safe. With no target, success is that x_0..x_N are all safe.
    With ``hitting="first"``, some x_j is in the target and x_0..x_j are safe. With ``hitting="terminal"``, x_N is in
    the target and x_0..x_N are safe.

    An episode that terminates before a first-hitting target has failed. ``on_termination`` decides any other
    termination that leaves the question open; without it, such an episode is undecided.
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
        if not isinstance(horizon, Integral) or isinstance(horizon, bool) or horizon < 0:
            raise SpecError(f"The horizon is {horizon!r}. Give the number of steps as a whole number, 0 or more.")
        if horizon > MAX_HORIZON:
            raise LimitError(f"The horizon is {horizon:,} steps; the limit is {MAX_HORIZON:,}. Shorten it.")
        if safe is None and target is None:
            raise SpecError('The spec has no set. Give safe=, as in "not terminated", or target=, or both.')
        if hitting not in ("first", "terminal"):
            raise SpecError(f'hitting is {hitting!r}. Use "first" or "terminal".')
        if on_termination not in (None, "success", "failure"):
            raise SpecError(f'on_termination is {on_termination!r}. Use "success" or "failure".')
        vars(self).update(
            safe=as_set(EVERYWHERE if safe is None else safe),
            target=None if target is None else as_set(target),
            horizon=int(horizon),
            hitting=hitting,
            on_termination=on_termination,
        )
        for part in self.walk():
            if isinstance(part, Tube) and len(part.sets) != self.horizon + 1:
                raise SpecError(
                    f"The tube has {len(part.sets)} sets, and a horizon of {horizon} needs {self.horizon + 1}: "
                    "one for each of x_0 to x_N."
                )

    def judge(self, frame: Frame) -> np.ndarray:
        """``(n,)`` ``Outcome`` values of episodes that were open until this frame."""
        frame, finite = _finite(frame)
        last = frame.step >= self.horizon
        outcome = np.zeros(len(frame), np.int8)
        if last:
            outcome[:] = Outcome.SUCCESS if self.target is None else Outcome.FAILURE
        else:
            if frame.truncated is not None:
                outcome[frame.truncated] = Outcome.UNDECIDED
            if frame.terminated is not None:
                outcome[frame.terminated] = self.termination_outcome
        if self.target is not None and (last or self.hitting == "first"):
            outcome[self.target.holds(frame, Doubt(skipped=False))] = Outcome.SUCCESS
        outcome[~(self.safe.holds(frame, Doubt(skipped=True)) & finite)] = Outcome.FAILURE
        return outcome

    @property
    def termination_outcome(self) -> Outcome:
        """The outcome of a safe termination before the horizon, outside a first-hitting target."""
        if (self.target is not None and self.hitting == "first") or self.on_termination == "failure":
            return Outcome.FAILURE
        return Outcome.SUCCESS if self.on_termination == "success" else Outcome.UNDECIDED

    def open_among(self, states: np.ndarray, layout: Layout) -> np.ndarray:
        """The starts at which the question is open, or all if there is none."""
        undone = self.judge(Frame(states, layout)) == Outcome.OPEN
        return states[undone] if undone.any() else states

    def explain(self, frame: Frame) -> list[str]:
        """For each row of a frame that ``judge`` did not pass: why, naming the first clause that broke."""
        frame, finite = _finite(frame)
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
                held = clause.holds(frame.take(rows), Doubt(skipped=True))
                reasons[rows[~held]] = [f"broke: {text}" for text in clause.breaches(frame.take(rows[~held]))]
                rows = rows[held]
        reasons[~finite] = "diverged: the state is not finite"
        return list(reasons)

    def _name_missed_parts(self, frame: Frame, reasons: np.ndarray) -> None:
        """Where the target has several parts, adds the first that the last state misses."""
        rows = np.flatnonzero(["target" in reason for reason in reasons])
        for clause in () if self.target is None else self.target.clauses(frame.step):
            if len(rows):
                held = clause.holds(frame.take(rows), Doubt(skipped=False))
                for row, text in zip(rows[~held], clause.breaches(frame.take(rows[~held])), strict=True):
                    reasons[row] += f"{MISSED}{text}" * (text != str(self.target))
                rows = rows[held]

    def check(self, layout: Layout, states: np.ndarray | None = None) -> None:
        """Raise now if a set does not fit the states. ``states`` are examples to try the user's functions on."""
        example = np.zeros((1, layout.size), layout.dtype) if states is None else states
        # On a square batch, a function written for one state would return the right number of values.
        frame = _finite(Frame(example[np.arange(3 if layout.size == 2 else 2) % len(example)], layout))[0]
        for part in self.walk():
            if not part.children():
                part.holds(frame, Doubt(skipped=True))
        for reference in self._references():
            if reference.root not in ("info", "reward", "total"):
                reference(frame)

    @cached_property
    def reads(self) -> frozenset[str]:
        """Which of ``"reward"``, ``"terminated"``, ``"info"`` and ``"total"`` its conditions use."""
        return frozenset(r.root for r in self._references()) & {"reward", "terminated", "info", "total"}

    @property
    def info_paths(self) -> list[tuple[str, ...]]:
        """The nested keys of ``info`` that its conditions use."""
        return list(dict.fromkeys(r.info_path for r in self._references() if r.root == "info"))

    @property
    def sums(self) -> dict[str, Term]:
        """The term inside each ``total(...)``, by its text."""
        return {key: term for p in self.walk() if isinstance(p, Condition) for key, term in p.sums.items()}

    @cached_property
    def time_varying(self) -> bool:
        return any(isinstance(part, Tube) for part in self.walk())

    def replace(self, **changes: Any) -> ReachAvoid:
        return replace(self, **changes)

    def walk(self) -> Iterator[Set]:
        """Its sets, and all that they are made of."""
        yield from self.safe.walk()
        if self.target is not None:
            yield from self.target.walk()

    def _references(self) -> Iterator[Reference]:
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
        target = None if data["target"] is None else _decode(data["target"])
        return cls(
            _decode(data["safe"]),
            target,
            data["horizon"],
            data["hitting"],
            on_termination=data["on_termination"],
        )

    def __str__(self) -> str:
        steps = f"{self.horizon} step{'s' * (self.horizon != 1)}"
        keeping = f", keeping [{self.safe}]" * (str(self.safe) != EVERYWHERE)
        if self.target is None:
            text = f"keep [{self.safe}] for {steps}"
        elif self.hitting == "first":
            text = f"reach [{self.target}] within {steps}{keeping}"
        else:
            text = f"be in [{self.target}] after {steps}{keeping}"
        return text + (f"; a termination is a {self.on_termination}" if self.on_termination else "")


def _finite(frame: Frame) -> tuple[Frame, Any]:
    """The frame with numbers that any set can test, and which of its rows were finite."""
    if frame.states.dtype.kind != "f" or np.isfinite(frame.states).all():
        return frame, np.True_
    finite = np.isfinite(frame.states)
    return replace(frame, states=np.where(finite, frame.states, 0)), finite.all(axis=1)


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
