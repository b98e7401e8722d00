"""Margins, triggers and violations of a ``Spec``, from the stored signals of its episodes."""

from __future__ import annotations

import numpy as np

from safegym.specs.monitor import Outcome, Reading
from safegym.specs.review import DIVERGED, Findings, Review, Violation, signed_by_outcome
from safegym.specs.sets import NEAREST_ZERO
from safegym.specs.temporal.core import All, Delay, Node, Not, Until, leaves, negation
from safegym.specs.temporal.lowering import CompiledSpec, ImplicationTrigger, StepWindow
from safegym.specs.temporal.monitor import FormulaReading
from safegym.specs.temporal.robustness import Traces, values

TRACE_BUDGET = 2**24
"""The most margins of signals that a batch keeps. Past it, the later half of its episodes get no margin."""
_FIRST_STEPS = 256
"""The steps for which the trace has room at first. It doubles from there, up to the horizon."""
_CHUNK = 2**16
"""The numbers of one signal that are evaluated together, so that the passes over them stay in the cache."""


class FormulaReview(Review):
    """Stores the margin of every signal at every step, and evaluates the formulas on them once the episodes end.

    Args:
        compiled: The clauses and their signals.
        horizon: The last step.
        on_termination: As for ``Spec``.
        count: The number of episodes.
    """

    def __init__(self, compiled: CompiledSpec, horizon: int, on_termination: str | None, count: int) -> None:
        self._compiled = compiled
        self._names = list(compiled.roots)
        self._horizon = horizon
        self._on_termination = on_termination
        self._trace = np.zeros((0, len(compiled.signals), count))
        self._lengths = np.zeros(count, int)
        self._future = np.zeros(count, int)
        self._diverged = np.zeros(count, bool)
        self._failed = np.zeros((count, len(self._names)), bool)

    def add(self, rows: np.ndarray, reading: Reading) -> None:
        assert isinstance(reading, FormulaReading)
        step = reading.frame.step
        if step >= len(self._trace):
            self._grow()
        kept = rows.searchsorted(self._trace.shape[2])
        columns = slice(None) if kept == self._trace.shape[2] else rows[:kept]  # a slice avoids fancy indexing
        self._trace[step][:, columns] = reading.signals[:, :kept]
        if reading.outcome.any():
            indices = np.flatnonzero(reading.outcome)
            ended = rows[indices]
            self._lengths[ended] = step
            self._future[ended] = self._horizon - step
            if self._on_termination == "end" and reading.frame.terminated is not None:
                self._future[ended[reading.frame.terminated[indices]]] = 0
            self._diverged[ended] = _diverged(reading, indices)
            self._failed[ended] = _blamed(reading, indices) & (reading.outcome[indices, None] == Outcome.FAILURE)

    def _grow(self) -> None:
        """Make room for more steps in the ``(steps, signals, episodes)`` trace, dropping episodes to fit the budget."""
        steps, signals, episodes = self._trace.shape
        longer = min(max(2 * steps, _FIRST_STEPS), self._horizon + 1)
        while episodes > 1 and longer * signals * episodes > TRACE_BUDGET:
            episodes //= 2
        trace = np.zeros((longer, signals, episodes))
        trace[:steps] = self._trace[:, :, :episodes]
        self._trace = trace

    def reasons(self, reading: Reading, indices: np.ndarray) -> list[str]:
        assert isinstance(reading, FormulaReading)
        terminated = reading.frame.terminated
        causes = np.full(len(indices), "truncated with the verdict open", object)
        if terminated is not None:
            causes[terminated[indices]] = "terminated with the verdict open"
        causes[reading.violated[:, indices].any(axis=0)] = "violated"
        reasons = []
        for cause, blamed in zip(causes, _blamed(reading, indices).tolist(), strict=True):
            names = [name for name, is_blamed in zip(self._names, blamed, strict=True) if is_blamed]
            reasons.append(f"{cause}: {', '.join(names)}" if names else DIVERGED)
        return reasons

    def findings(self, outcome: np.ndarray) -> Findings:
        compiled = self._compiled
        found = Findings.blank(len(outcome), len(self._names), len(compiled.triggers))
        kept = self._trace.shape[2]
        size = max(_CHUNK // (self._lengths.max() + 1), 1)
        for first in range(0, kept, size):
            rows = slice(first, min(first + size, kept))
            traces = self._traces(rows)
            for column, root in enumerate(compiled.roots.values()):
                found.clause_margins[rows, column] = values(root, traces, 1)[0]
            found.margin[rows] = found.clause_margins[rows].min(axis=1)
            for column, trigger in enumerate(compiled.triggers):
                found.fired[rows, column] = _fired(trigger, traces, rows.stop - first)
        found.margin[self._diverged] = -np.inf
        found.margin = signed_by_outcome(found.margin, outcome)
        found.failed = self._failed
        found.traced[:kept] = True
        return found

    def _traces(self, rows: slice) -> Traces:
        lengths = self._lengths[rows]
        steps = int(lengths.max()) + 1
        signals = {index: self._trace[:steps, index, rows] for index in range(self._trace.shape[1])}
        absent = np.arange(steps)[:, None] > lengths if lengths.min() + 1 < steps else None
        return Traces(signals, steps, np.inf, absent)

    def violation(self, row: int) -> Violation | None:
        if not self._failed[row].any():
            return None
        name = self._names[self._failed[row].argmax()]
        last = int(self._lengths[row])
        if row >= self._trace.shape[2]:
            return Violation(name, None, last)
        root = self._compiled.roots[name]
        margins = {index: self._trace[: last + 1, index, row : row + 1] for index in leaves(root)}
        traces = Traces(margins, last + 1, np.inf, future=int(self._future[row]))
        violated = last - 1 if self._settled_by_action(root, traces) else last
        signals = {}
        for index, margin in margins.items():
            signal = self._compiled.signals[index]
            series = np.append(margin[1:], np.nan) if signal.late else margin[:, 0]
            signals[signal.text] = np.where(np.abs(series) <= NEAREST_ZERO, 0.0, series)
        return Violation(name, min(_trigger_step(root, traces, 0), violated), violated, signals)

    def _settled_by_action(self, root: Node, traces: Traces) -> bool:
        """Whether the clause is false whatever the last state, so that the action before it settled the failure."""
        late = [index for index in traces.signals if self._compiled.signals[index].late]
        if not late or traces.steps == 1:
            return False
        signals = {index: margin.copy() for index, margin in traces.signals.items()}
        for index in signals.keys() - late:
            signals[index][-1] = 0
        return bool(values(root, Traces(signals, traces.steps, np.inf, future=traces.future), 1)[0, 0] < 0)


def _diverged(reading: Reading, indices: np.ndarray) -> np.ndarray:
    return ~np.isfinite(reading.frame.states[indices]).all(axis=1)


def _blamed(reading: FormulaReading, indices: np.ndarray) -> np.ndarray:
    """``(m, clauses)`` booleans: the violated clauses, or else the open ones. A divergence is of no clause."""
    violated = reading.violated[:, indices]
    blamed = np.where(violated.any(axis=0), violated, reading.pending[:, indices])
    return (blamed & ~_diverged(reading, indices)).T


def _fired(trigger: ImplicationTrigger, traces: Traces, count: int) -> np.ndarray:
    """``(count,)`` booleans: whether it held at a step at which it mattered."""
    matters = np.ones((1, count), bool)
    for part in trigger.path:
        if isinstance(part, StepWindow):
            matters = _steps_in_window(matters, part, traces.steps)
        else:
            matters = matters & (values(part, traces, len(matters)) > 0)
        if traces.absent is not None:
            matters = matters & ~traces.absent[: len(matters)]
    return np.logical_or.reduce(matters, axis=0)


def _steps_in_window(marked: np.ndarray, window: StepWindow, steps: int) -> np.ndarray:
    """From ``(T, n)`` booleans, the steps that lie in the window of a marked one, up to the last that can."""
    length = steps if window.within is None else min(len(marked) + window.within, steps)
    if len(marked) == 1:
        return marked & (np.arange(length) >= window.after)[:, None]
    marked_before = np.zeros((len(marked) + 1, marked.shape[1]), np.int32)
    np.cumsum(marked, axis=0, out=marked_before[1:])
    now = np.arange(length)
    first = np.zeros_like(now) if window.within is None else (now - window.within).clip(0, len(marked))
    end = (now - window.after + 1).clip(0, len(marked))
    return marked_before[end] > marked_before[first]


def _trigger_step(node: Node, traces: Traces, step: int) -> int:
    """For a formula that fails at ``step`` of one trace: the step at which the obligation arose that was not met.

    It descends through ``and`` and ``always``, to their first part that is false or, if none is, open.
    """
    match node:
        case All(parts):
            signs = [np.sign(values(part, traces, step + 1)[step, 0]) for part in parts]
            return _trigger_step(parts[int(np.argmin(signs))], traces, step)
        case Delay(part=Not(Until(hold=None)) as part, steps=steps) if step + steps < traces.steps:
            return _trigger_step(part, traces, step + steps)
        case Not(Until(None, goal, within)):
            end = traces.steps if within is None else min(step + within + 1, traces.steps)
            signs_in_window = np.sign(-values(goal, traces, end)[step:, 0])
            if signs_in_window.min() <= 0:
                return _trigger_step(negation(goal), traces, step + int(signs_in_window.argmin()))
    return step
