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
"""Advice names no larger number of episodes."""
_DEFAULT_LIMIT = 100_000
_FAILURES_AT_LIMIT = 20
"""A threshold near 1 raises the default limit, until an agent at the threshold is expected to fail this often."""
_MARGIN = 1e-13
"""Wider than the bisection's last step, so that a run that stops as decided has bounds that decide."""

Verdict = Literal["certified", "refuted", "inconclusive"]
Stop = Literal["planned", "decided", "undecided", "limit", "interrupted"]
"""Why a run ended: at its fixed number of episodes; with a verdict; with so many undecided episodes that no verdict
can come; at ``max_episodes``; or by Ctrl-C."""


@dataclass(frozen=True)
class Plan:
    """The stopping rule of a run. The names of the fields are part of the checkpoint's format.

    Attributes:
        threshold: The probability of success to certify or refute, if any.
        confidence: The probability that each bound holds.
        total: The number of episodes if ``fixed``, and otherwise the most that are allowed.
        fixed: Whether to run exactly ``total`` episodes, or to stop at a verdict.
    """

    threshold: float | None
    confidence: float
    total: int
    fixed: bool

    @classmethod
    def of(cls, threshold: float | None, confidence: float, episodes: int | None, max_episodes: int | None) -> Plan:
        """The plan for these arguments of ``certify``. It raises ``ArgumentError`` if one is out of range."""
        confidence = level("confidence", confidence, 0.5)
        threshold = None if threshold is None else level("threshold", threshold, 0)
        most = None if max_episodes is None else whole_number("max_episodes", max_episodes)
        if episodes is not None:
            return cls(threshold, confidence, whole_number("episodes", episodes), fixed=True)
        if threshold is None:
            return cls(threshold, confidence, most or DEFAULT_EPISODES, fixed=True)
        default_limit = max(_DEFAULT_LIMIT, math.ceil(_FAILURES_AT_LIMIT / (1 - threshold)))
        return cls(threshold, confidence, most or default_limit, fixed=False)

    @property
    def alpha(self) -> float:
        """The probability that a bound may be wrong."""
        return 1 - self.confidence

    def fewest_to_certify(self) -> int:
        """The fewest episodes that can certify, if all succeed: the least n with threshold ** n <= alpha."""
        return math.ceil(math.log(self.alpha) / math.log(self.threshold)) if self.threshold else 0

    def episodes_to_decide(self, rate: float) -> int | None:
        """How many episodes give a verdict, if this share of them succeeds.

        Returns:
            The number under this plan's own bound, within about 2% and rounded up. ``None`` past ``MAX_ADVISED``.
        """
        stop: Stop = "planned" if self.fixed else "limit"

        def decides(trials: int) -> bool:
            return self.verdict(*self.bounds(round(rate * trials), 0, trials, stop)) != "inconclusive"

        # Double until there is a verdict, bisect to within 1%, and round up to three significant digits.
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
        """Apply the stopping rule after each episode of a block, so that the result does not depend on its size.

        Args:
            tally: The episodes before the block.
            outcome: ``(n,)`` the ``Outcome`` of each episode of the block, in order.

        Returns:
            How many of them count; and why the run stops after those, or ``None`` if it goes on.
        """
        if not self.fixed and self.threshold is not None:
            trials = tally.episodes + 1 + np.arange(len(outcome))
            successes = tally.successes + np.cumsum(outcome == Outcome.SUCCESS)
            not_failed = tally.successes + tally.undecided + np.cumsum(outcome != Outcome.FAILURE)
            decided = self._is_above_threshold(successes, trials) | self._is_below_threshold(not_failed, trials)
            # No verdict can come if the undecided episodes alone span the threshold.
            hopeless = (not_failed > successes) & ~decided
            if hopeless.any():
                hopeless &= self._is_below_threshold(successes, trials) & self._is_above_threshold(not_failed, trials)
            if (stops := np.flatnonzero(decided | hopeless)).size:
                return int(stops[0]) + 1, "decided" if decided[stops[0]] else "undecided"
        if tally.episodes + len(outcome) < self.total:
            return len(outcome), None
        return len(outcome), "planned" if self.fixed else "limit"

    def _is_above_threshold(self, successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return exceeds(successes, trials, (self.threshold or 0) + _MARGIN, self.alpha)

    def _is_below_threshold(self, successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return exceeds(trials - successes, trials, 1 - (self.threshold or 0) + _MARGIN, self.alpha)

    def bounds(self, successes: int, undecided: int, trials: int, stop: Stop) -> tuple[float, float]:
        """Bound the probability of success. Clopper-Pearson holds only at a number of episodes fixed in advance.

        Args:
            successes: The episodes that succeeded.
            undecided: These count as failures in the lower bound, and as successes in the upper.
            trials: All the episodes.
            stop: Any stop but ``"planned"`` may depend on the outcomes, and gets the anytime-valid bounds.

        Returns:
            The lower and the upper bound, each wrong with probability at most ``alpha``.
        """
        not_failed = successes + undecided
        if stop == "planned":
            lower = clopper_pearson_lower(successes, trials, self.alpha)
            return float(lower), float(clopper_pearson_upper(not_failed, trials, self.alpha))
        return (
            anytime_lower([1, 0], [successes, trials - successes], self.alpha),
            1 - anytime_lower([1, 0], [trials - not_failed, not_failed], self.alpha),
        )

    def verdict(self, lower: float, upper: float) -> Verdict | None:
        """Compare the bounds with the threshold. With no threshold, there is no verdict."""
        if self.threshold is None:
            return None
        if lower >= self.threshold:
            return "certified"
        if upper < self.threshold:
            return "refuted"
        return "inconclusive"
