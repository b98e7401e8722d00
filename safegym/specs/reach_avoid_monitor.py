"""The monitor and the review of a ``ReachAvoid``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from safegym.frames import Frame
from safegym.specs.monitor import Monitor, Reading
from safegym.specs.registers import Registers
from safegym.specs.review import Findings, Review, signed_by_outcome
from safegym.specs.sets import Set, UndefinedAs
from safegym.specs.specification import made_finite
from safegym.specs.terms import Term


class _ReachAvoidLike(Protocol):
    """What the monitor and the review need of a ``ReachAvoid``, whose module imports this one."""

    @property
    def safe(self) -> Set: ...

    @property
    def sums(self) -> dict[str, Term]: ...

    @property
    def has_distance(self) -> bool: ...

    def target_at(self, step: int) -> Set | None: ...

    def judge(self, frame: Frame) -> np.ndarray: ...

    def outcome(self, frame: Frame, is_safe: np.ndarray, reached: np.ndarray | None) -> np.ndarray: ...

    def explain(self, frame: Frame) -> list[str]: ...


@dataclass(slots=True)
class _MarginReading(Reading):
    """A reading with the ``(n,)`` margins of the safe set, and of the target if it counts at this step."""

    safe: np.ndarray
    target: np.ndarray | None

    def take(self, rows: np.ndarray) -> _MarginReading:
        target = None if self.target is None else self.target[rows]
        return _MarginReading(self.outcome[rows], self.memory[rows], self.frame.take(rows), self.safe[rows], target)


class ReachAvoidMonitor(Monitor):
    """Its memory is a column for each running sum. With ``margins``, their signs decide, so no set is tested twice."""

    def __init__(self, spec: _ReachAvoidLike, *, margins: bool) -> None:
        self._spec = spec
        self._margins = margins
        self._registers = Registers(spec.sums, {})
        self.width = self._registers.width

    def advance(self, memory: np.ndarray, frame: Frame) -> Reading:
        spec = self._spec
        scope, memory = self._registers.advance(memory, frame)
        if not self._margins:
            return Reading(spec.judge(scope), memory, scope)
        tested, finite = made_finite(scope)
        safe = spec.safe.margin(tested, UndefinedAs(skipped=True))
        if finite is not np.True_:  # some state diverged
            safe = np.where(finite, safe, -np.inf)
        target_set = spec.target_at(frame.step)
        target = None if target_set is None else target_set.margin(tested, UndefinedAs(skipped=False))
        outcome = spec.outcome(frame, safe > 0, None if target is None else target > 0)
        return _MarginReading(outcome, memory, scope, safe, target)

    def totals(self, memory: np.ndarray) -> dict[str, np.ndarray]:
        return self._registers.totals(memory)


class ReachAvoidReview(Review):
    """The margin is max_j min(target(x_j), min_{k <= j} safe(x_k)) over the steps j at which the target counted.

    If there were none, it is min_k safe(x_k).
    """

    def __init__(self, spec: _ReachAvoidLike, count: int) -> None:
        self._spec = spec
        self._has_margins = not spec.has_distance  # they are all infinite, and the outcome gives their sign
        self._safe = np.full(count, np.inf)
        self._reached = np.full(count, np.nan)

    def add(self, rows: np.ndarray, reading: Reading) -> None:
        if not isinstance(reading, _MarginReading):
            return
        self._has_margins = True
        indices = slice(None) if len(rows) == len(self._safe) else rows
        safe = np.minimum(self._safe[indices], reading.safe)
        self._safe[indices] = safe
        if reading.target is not None:
            self._reached[indices] = np.fmax(self._reached[indices], np.minimum(safe, reading.target))

    def reasons(self, reading: Reading, indices: np.ndarray) -> list[str]:
        return self._spec.explain(reading.frame.take(indices))

    def findings(self, outcome: np.ndarray) -> Findings:
        found = Findings.blank(len(outcome))
        if self._has_margins:
            found.margin = signed_by_outcome(np.where(np.isnan(self._reached), self._safe, self._reached), outcome)
        return found
