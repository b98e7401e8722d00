"""Follows a batch of episodes step by step, keeping the running sums that a spec asks for."""

from __future__ import annotations

import numpy as np

from safegym.frames import Frame
from safegym.specs.conditions import one_number
from safegym.specs.reach_avoid import ReachAvoid


class Monitor:
    def __init__(self, spec: ReachAvoid) -> None:
        self.spec = spec
        self._sums = spec.sums

    def judge(self, frame: Frame, previous: Frame | None) -> np.ndarray:
        """Set ``frame.totals`` from those of the same rows one step before, and return the ``Outcome`` values."""
        if previous is not None and self._sums:
            totals: dict[str, np.ndarray] = {}
            frame.totals = totals
            for text, term in self._sums.items():
                totals[text] = previous.totals.get(text, 0.0) + one_number(term, frame, text).astype(float)
        return self.spec.judge(frame)
