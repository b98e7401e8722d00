"""Shares the time between all the starts and the one that seems worst, until the question is answered."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from safegym.proofs.bounds import StartBounds, success_bounds
from safegym.proofs.grid.boxes import compiled_scan
from safegym.proofs.pilot import Pilot
from safegym.proofs.problem import Problem
from safegym.proofs.refinement import Refinement
from safegym.proofs.starts import StartBoxes
from safegym.rollouts.progress import Progress

_SPARE_STEPS = 6
_SUSPECT_RATIO = {True: 3.0, False: 0.25}
"""The time for the worst start over that for all, by whether an episode from it was seen to fail."""
_SUSPECT_MEMORY = 0.2
_SUSPICIOUS_SHARE = 1e-4
"""A start is looked at apart once the lower bound on its risk is this share of what is allowed."""
_CLOSE_ENOUGH = 1e-3
"""With no threshold, the work ends once the mean gap is this share of the mean risk, or of the mean success."""
_NO_GAP = 1e-24
_MAP_GAP = 0.1
_MAP_SECONDS = 0.5
"""After a refutation, the rounds over all the starts go on until their mean gap or their time reaches one of these."""


class _OutOfTime(Exception):
    pass


@dataclass
class Findings:
    """The best that is known so far.

    Attributes:
        bounds: For all the starts.
        start: ``(d,)`` the start with the greatest lower bound on its risk.
        least_risk: That bound.
        rounds: How many are complete.
        cells: Those of the round that gave ``bounds``.
        ending: ``"answered"``, ``"time"``, ``"memory"`` or ``"interrupted"``.
    """

    bounds: StartBounds
    start: np.ndarray
    least_risk: float = 0.0
    rounds: int = 0
    cells: int = 0
    ending: str = "answered"

    @property
    def worst_success(self) -> tuple[float, float]:
        lower, upper = success_bounds(np.array([self.least_risk, self.bounds.worst[1]]))
        return float(lower), float(upper)

    def note(self, bounds: StartBounds) -> None:
        """Take in a round's lower bound."""
        self.rounds += 1
        if bounds.worst[0] >= self.least_risk:
            # In this order, an interruption between the two leaves a true statement.
            start = bounds.worst_start
            self.least_risk = 0.0
            self.start = start
            self.least_risk = bounds.worst[0]


def solve(
    problem: Problem, starts: StartBoxes, pilot: Pilot, threshold: float | None, deadline: float, line: Progress
) -> Findings:
    """Refine until the threshold is decided, the gap is closed, ``time.monotonic()`` passes the deadline, or Ctrl-C."""
    findings = Findings(StartBounds.unknown(starts), starts.low[0])
    try:
        compiled_scan()  # now, or its time would count as that of a round
        _Solver(problem, starts, pilot, threshold, deadline, line, findings).run()
    except _OutOfTime:
        findings.ending = "time"
    except KeyboardInterrupt:
        findings.ending = "interrupted"
    return findings


class _Solver:
    def __init__(
        self,
        problem: Problem,
        starts: StartBoxes,
        pilot: Pilot,
        threshold: float | None,
        deadline: float,
        line: Progress,
        findings: Findings,
    ) -> None:
        self.threshold = threshold
        self.deadline = deadline
        self.line = line
        self.findings = findings
        self.allowed = None if threshold is None else 1 - threshold
        last_step = 2 * pilot.longest + _SPARE_STEPS
        looks_apart = threshold is not None and not starts.is_one_state
        self.everywhere = Refinement(problem, starts, [1] if looks_apart else [0, 1], self.allowed, last_step)
        self.suspect = Refinement(problem, starts, [0], self.allowed, last_step, _SUSPECT_MEMORY)
        self.looks_apart = looks_apart
        self.has_suspect = False
        self.was_seen_to_fail = pilot.suspect is not None
        if looks_apart and pilot.suspect is not None:
            self._suspect(pilot.suspect)

    def run(self) -> None:
        while not self._is_answered():
            left = self.deadline - time.monotonic()
            can_go_on = self.everywhere.can_improve(left)
            is_due = self.suspect.seconds <= _SUSPECT_RATIO[self.was_seen_to_fail] * self.everywhere.seconds
            if self.has_suspect and self.suspect.can_improve(left) and (is_due or not can_go_on):
                self._refine_suspect(left)
            elif can_go_on:
                self._refine_everywhere(left)
            else:
                self.findings.ending = "memory" if self.everywhere.is_at_limit else "time"
                return

    def _refine_everywhere(self, left: float) -> None:
        bounds = self.everywhere.run_round(left, self._check_time)
        findings = self.findings
        if self._badness(bounds) <= self._badness(findings.bounds):
            findings.bounds = bounds
            findings.cells = self.everywhere.cells_used
        findings.note(bounds)
        is_suspicious = self.allowed is not None and bounds.worst[0] > _SUSPICIOUS_SHARE * self.allowed
        if self.looks_apart and is_suspicious and not (self.was_seen_to_fail and self.has_suspect):
            self._suspect(bounds.worst_start)

    def _refine_suspect(self, left: float) -> None:
        bounds = self.suspect.run_round(left, self._check_time)
        self.findings.note(bounds)
        assert self.allowed is not None
        if bounds.worst[1] <= self.allowed:
            self.has_suspect = False
            self.was_seen_to_fail = False

    def _suspect(self, start: np.ndarray) -> None:
        self.suspect.starts = StartBoxes(start[None], start[None])
        self.has_suspect = True

    def _badness(self, bounds: StartBounds) -> tuple[float, ...]:
        return (bounds.mean_gap,) if self.threshold is None else (bounds.worst[1], bounds.mean_gap)

    def _is_answered(self) -> bool:
        if not self.everywhere.rounds and self.findings.least_risk == 0:
            return False
        if self.threshold is not None:
            lower, upper = self.findings.worst_success
            return lower >= self.threshold or (upper < self.threshold and self._has_map())
        bounds = self.findings.bounds
        least, most = (bounds.weights * bounds.at_centres).reshape(2, -1).sum(axis=1)
        return bounds.mean_gap <= _CLOSE_ENOUGH * min(least, 1 - most) + _NO_GAP

    def _has_map(self) -> bool:
        self.has_suspect = False
        is_clear = self.findings.bounds.mean_gap <= _MAP_GAP
        return self.everywhere.rounds > 0 and (is_clear or self.everywhere.seconds >= _MAP_SECONDS)

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise _OutOfTime
        self.line.update(self._status)

    def _status(self) -> str:
        lower, upper = self.findings.worst_success
        return f"round {self.findings.rounds + 1}: the worst start succeeds with {lower:.6g} to {upper:.6g}"
