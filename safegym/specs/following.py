"""Follows episodes through a monitor when they are at different steps, and go on after their verdict."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from safegym.frames import Frame
from safegym.specs.monitor import Monitor, Outcome
from safegym.specs.specification import Specification

_LAST_DISTINCT_STEP = 3
"""Unless a spec varies with time, it treats this step and the later ones alike, up to the horizon."""


def widened(memory: np.ndarray, width: int) -> np.ndarray:
    """``(n, width)``: the memory with columns of zeros added. One that is already wider stays as it is."""
    lacking = width - memory.shape[1]
    return np.pad(memory, [(0, 0), (0, lacking)]) if lacking > 0 else memory


def advance_leniently(monitor: Monitor, memory: np.ndarray, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Advance a monitor, as if a step that violates the spec had not been taken.

    So the memory stays meaningful after a failure, and a violation that lasts is reported at each of its steps.

    Args:
        monitor: That of the spec.
        memory: ``(n, w)`` from the step before. It is ignored at step 0.
        frame: The n episodes at one step, up to the horizon.

    Returns:
        The ``(n,)`` outcomes of this step, and the next memory.
    """
    if frame.step == 0:
        reading = monitor.start(frame)
        return reading.outcome, reading.memory
    reading = monitor.advance(memory, frame)
    width = max(memory.shape[1], reading.memory.shape[1])
    has_failed = reading.outcome[:, None] == Outcome.FAILURE
    return reading.outcome, np.where(has_failed, widened(memory, width), widened(reading.memory, width))


class Follower:
    """The state of a spec in each of n slots, each of which plays one episode after another.

    Args:
        spec: The definition of success.
        count: n.

    Attributes:
        memory: ``(n, w)`` the monitor's memory, as ``advance_leniently`` keeps it.
        verdict: ``(n,)`` the first ``Outcome`` of each slot's episode that was not open.
        is_late: ``(n,)`` booleans: the episodes that were still open before the horizon, and did not succeed at it.
    """

    def __init__(self, spec: Specification, count: int) -> None:
        self.spec = spec
        self._monitor = spec.monitor()
        self._is_time_varying = spec.time_varying
        self.memory = self._monitor.blank(count)
        self.verdict = np.zeros(count, np.int8)
        self.is_late = np.zeros(count, bool)

    def advance(self, rows: np.ndarray, frame: Frame, steps: np.ndarray) -> np.ndarray:
        """Judge the next step of some slots. Step 0 begins a new episode.

        Args:
            rows: ``(k,)`` the slots.
            frame: Their k rows. Its own ``step`` is ignored.
            steps: ``(k,)`` the step of each. Those past the horizon are not judged.

        Returns:
            ``(k,)`` booleans: the steps that violate the spec or leave it undecided, in an episode that has not
            succeeded. The first of an episode is its failure.
        """
        horizon = self.spec.horizon
        self.verdict[rows[steps == 0]] = Outcome.OPEN
        self.is_late[rows[steps == 0]] = False
        if not self._is_time_varying:
            steps = np.where(steps < horizon, np.minimum(steps, _LAST_DISTINCT_STEP), steps)
        outcome = np.zeros(len(rows), np.int8)
        for step in np.unique(steps[steps <= horizon]).tolist():
            group = np.flatnonzero(steps == step)
            part = replace(frame if len(group) == len(rows) else frame.take(group), step=step)
            outcome[group], memory = advance_leniently(self._monitor, self.memory[rows[group]], part)
            self.memory = widened(self.memory, memory.shape[1])
            self.memory[rows[group]] = widened(memory, self.memory.shape[1])
        verdict = self.verdict[rows]
        self.is_late[rows] |= (verdict == Outcome.OPEN) & (outcome > Outcome.SUCCESS) & (steps == horizon)
        self.verdict[rows] = np.where(verdict == Outcome.OPEN, outcome, verdict)
        return (outcome > Outcome.SUCCESS) & (verdict != Outcome.SUCCESS)
