"""When to stop, and which bound is valid at that stop."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from safegym.arguments import level, whole_number
from safegym.certification.running.tally import Tally
from safegym.specs import Outcome
from safegym.stats.betting import anytime_lower, exceeds
from safegym.stats.binomial import clopper_pearson_lower, clopper_pearson_upper

DEFAULT_EPISODES = 1000
MAX_ADVISED = 10**10
Verdict = Literal["certified", "refuted", "inconclusive"]
Stop = Literal["planned", "decided", "undecided", "limit", "interrupted"]


@dataclass(frozen=True)
class Plan:
    """Run exactly ``total`` episodes if ``fixed``; otherwise until a verdict, and ``total`` at most."""

    threshold: float | None
    confidence: float
    total: int
    fixed: bool

    @classmethod
    def of(cls, threshold: float | None, confidence: float, episodes: int | None, max_episodes: int | None) -> Plan:
        confidence = level("confidence", confidence, 0.5)
        threshold = None if threshold is None else level("threshold", threshold, 0)
        most = None if max_episodes is None else whole_number("max_episodes", max_episodes)
        if episodes is not None:
            return cls(threshold, confidence, whole_number("episodes", episodes), fixed=True)
        if threshold is None:
            return cls(threshold, confidence, most or DEFAULT_EPISODES, fixed=True)
        return cls(threshold, confidence, most or max(100_000, math.ceil(20 / (1 - threshold))), fixed=False)

    @property
    def risk(self) -> float:
        return 1 - self.confidence

    def clean_run(self) -> int:
        """The fewest episodes that can certify the threshold."""
        return math.ceil(math.log(self.risk) / math.log(self.threshold)) if self.threshold else 0

    def episodes_to_decide(self, rate: float) -> int | None:
        """How many episodes give a verdict, if this share of them succeeds.

        Returns:
            The number under this plan's own bound, within about 2% and rounded up. ``None`` past ``MAX_ADVISED``.
        """
        stop: Stop = "planned" if self.fixed else "limit"

        def decides(trials: int) -> bool:
            return self.verdict(*self.bounds(round(rate * trials), 0, trials, stop)) != "inconclusive"

        low = self.total
        high = 2 * low
        while not decides(high):
            low = high
            high *= 2
            if high > MAX_ADVISED:
                return None
        while high - low > max(high // 100, 1):
            middle = (low + high) // 2
            if decides(middle):
                high = middle
            else:
                low = middle
        unit = 10 ** max(len(str(high)) - 3, 0)
        return math.ceil(high / unit) * unit

    def stop_within(self, tally: Tally, outcome: np.ndarray) -> tuple[int, Stop | None]:
        """How many of the next episodes count, and why the run stops after them, if it does."""
        if not self.fixed and self.threshold is not None:
            trials = tally.episodes + 1 + np.arange(len(outcome))
            sure = tally.successes + np.cumsum(outcome == Outcome.SUCCESS)
            possible = tally.successes + tally.undecided + np.cumsum(outcome != Outcome.FAILURE)
            decided = self._above(sure, trials) | self._below(possible, trials)
            hopeless = (possible > sure) & ~decided
            if hopeless.any():
                hopeless &= self._below(sure, trials) & self._above(possible, trials)
            if (stops := np.flatnonzero(decided | hopeless)).size:
                return int(stops[0]) + 1, "decided" if decided[stops[0]] else "undecided"
        if tally.episodes + len(outcome) < self.total:
            return len(outcome), None
        return len(outcome), "planned" if self.fixed else "limit"

    def _above(self, successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return exceeds(successes, trials, (self.threshold or 0) + _MARGIN, self.risk)

    def _below(self, successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return exceeds(trials - successes, trials, 1 - (self.threshold or 0) + _MARGIN, self.risk)

    def bounds(self, successes: int, undecided: int, trials: int, stop: Stop) -> tuple[float, float]:
        """Clopper-Pearson holds only at a number of episodes fixed in advance."""
        possible = successes + undecided
        if stop == "planned":
            lower = clopper_pearson_lower(successes, trials, self.risk)
            return float(lower), float(clopper_pearson_upper(possible, trials, self.risk))
        return (
            anytime_lower([1, 0], [successes, trials - successes], self.risk),
            1 - anytime_lower([1, 0], [trials - possible, possible], self.risk),
        )

    def verdict(self, lower: float, upper: float) -> Verdict | None:
        if self.threshold is None:
            return None
        return "certified" if lower >= self.threshold else "refuted" if upper < self.threshold else "inconclusive"


_MARGIN = 1e-13
"""Wider than the bisection's last step, so that a run that stops as decided has bounds that decide."""
