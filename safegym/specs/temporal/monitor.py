"""The monitor of a ``Spec``."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from safegym.errors import SpecError
from safegym.frames import Frame
from safegym.specs.monitor import Monitor, Outcome, Reading
from safegym.specs.registers import Registers
from safegym.specs.specification import made_finite
from safegym.specs.temporal.lowering import CompiledSpec
from safegym.specs.temporal.obligations import StepTruth, Tracker
from safegym.storage.closures import HoldsClosures

_ON_TERMINATION = {None: Outcome.UNDECIDED, "success": Outcome.SUCCESS, "failure": Outcome.FAILURE}


@dataclass(slots=True)
class FormulaReading(Reading):
    """A reading with the signals and the state of each clause, from which a review explains it.

    Attributes:
        signals: ``(signals, n)`` margins of the conditions.
        violated: ``(clauses, n)`` booleans: the clauses that the trace has made false.
        pending: ``(clauses, n)`` booleans: those with obligations left.
    """

    signals: np.ndarray
    violated: np.ndarray
    pending: np.ndarray

    def take(self, rows: np.ndarray) -> FormulaReading:
        details = self.signals[:, rows], self.violated[:, rows], self.pending[:, rows]
        return FormulaReading(self.outcome[rows], self.memory[rows], self.frame.take(rows), *details)


class FormulaMonitor(HoldsClosures, Monitor):
    """Its memory is that of each clause's tracker, and then the registers.

    Args:
        compiled: The signals.
        trackers: One for each clause.
        horizon: The last step.
        on_termination: As for ``Spec``.
    """

    def __init__(
        self, compiled: CompiledSpec, trackers: Sequence[Tracker], horizon: int, on_termination: str | None
    ) -> None:
        self._signals = compiled.signals
        self._trackers = trackers
        self._horizon = horizon
        self._on_termination = on_termination
        self._registers = Registers(compiled.terms.sums, compiled.terms.lagged)
        self._tracker_width = sum(tracker.width for tracker in trackers)
        self.width = self._tracker_width + self._registers.width

    def advance(self, memory: np.ndarray, frame: Frame) -> FormulaReading:
        scope, registers = self._registers.advance(memory[:, self._tracker_width :], frame)
        self.width = self._tracker_width + self._registers.width
        tested, finite = made_finite(scope)
        signals = np.empty((len(self._signals), len(frame)))
        for index, signal in enumerate(self._signals):
            signals[index] = signal.condition.margin(tested, signal.undefined_as)

        step = StepTruth(signals > 0, max(self._horizon - frame.step, 0))
        obligations, violated, pending = self._track(memory, step, is_first=not frame.step)
        if self._on_termination == "end" and frame.terminated is not None and frame.terminated.any():
            # The trace of a terminated episode ends here, so take its step again with no steps remaining.
            rows = np.flatnonzero(frame.terminated)
            ending = StepTruth(step.truth[:, rows], 0)
            _, violated[:, rows], pending[:, rows] = self._track(memory[rows], ending, is_first=False)

        # Each assignment overrules those before it.
        outcome = np.zeros(len(frame), np.int8)
        if frame.truncated is not None:
            outcome[frame.truncated] = Outcome.UNDECIDED
        if frame.terminated is not None and self._on_termination != "end":
            outcome[frame.terminated] = _ON_TERMINATION[self._on_termination]
        outcome[~pending.any(axis=0)] = Outcome.SUCCESS
        outcome[violated.any(axis=0) | ~finite] = Outcome.FAILURE
        memory = np.hstack([obligations.T, registers]) if registers.shape[1] else obligations.T
        return FormulaReading(outcome, memory, scope, signals, violated, pending)

    def inputs(self, frame: Frame) -> np.ndarray:
        """The registers and the truth of each test, since the obligations decide which of them matter."""
        scope, registers = self._registers.advance(np.zeros((len(frame), self._registers.width)), frame)
        tested, _ = made_finite(scope)
        found = [registers.T]
        for signal in self._signals:
            for part in signal.condition.walk():
                with suppress(SpecError):  # alone, a test may read a key that another test guards
                    found.append(part.holds(tested, signal.undefined_as))
        return np.vstack(found, dtype=float)

    def totals(self, memory: np.ndarray) -> dict[str, np.ndarray]:
        return self._registers.totals(memory[:, self._tracker_width :])

    def _track(
        self, memory: np.ndarray, step: StepTruth, *, is_first: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The trackers' new ``(w, n)`` memory, and ``(clauses, n)`` booleans for violated and for pending clauses."""
        obligations = np.array(memory[:, : self._tracker_width].T, float, order="C")
        begins = np.full(len(memory), is_first)
        violated = np.empty((len(self._trackers), len(memory)), bool)
        pending = np.empty_like(violated)
        first = 0
        for clause, tracker in enumerate(self._trackers):
            own = obligations[first : first + tracker.width]
            violated[clause] = tracker.advance(own, begins, step)
            pending[clause] = own.any(axis=0)
            first += tracker.width
        return obligations, violated, pending
