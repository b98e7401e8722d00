"""The totals of a run's episodes, as histograms, so that memory stays flat."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from safegym.certification.means.question import Question
from safegym.errors import ArgumentError
from safegym.stats.tails import stage_of, tail_lower, tail_mean, tail_upper

LEVELS = 2**14
"""Totals are rounded outwards to this many steps of their range."""
_BINS = 40
"""The bars of the histogram that the report shows."""


@dataclass(frozen=True)
class Histogram:
    """How many decided episodes had their total in each bin. ``edges`` has one more entry than ``counts``."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]


class Totals:
    """Accumulates the totals of episodes, which must be added in the order of their numbers.

    Each total is counted twice, rounded down for the lower bound and up for the upper, so that both stay valid.

    Args:
        question: The range and the tail.
        episodes: How many will be added in all.
        horizon: The most terms in a total, which bounds the rounding error of its sum.
    """

    def __init__(self, question: Question, *, episodes: int, horizon: int) -> None:
        self.question = question
        self.episodes = 0
        self.undecided = 0
        self._planned = episodes
        self._span = question.maximum - question.minimum
        self._relative_rounding_error = horizon * float(np.finfo(float).eps)
        shape = (int(stage_of(episodes)) + 1, LEVELS + 1)
        self._rounded_down = np.zeros(shape)
        self._rounded_up = np.zeros(shape)
        self._decided = np.zeros(LEVELS + 1)
        self._sums = np.zeros(LEVELS + 1)

    def add(self, totals: np.ndarray, is_decided: np.ndarray) -> None:
        """Count the next episodes. An undecided one could have had any total in the range.

        Args:
            totals: ``(n,)`` sums over the steps that each episode ran.
            is_decided: ``(n,)`` whether it ran to the horizon or terminated, with finite states.

        Raises:
            ArgumentError: If a total contradicts the range.
        """
        self._check(totals, is_decided)
        levels = np.where(is_decided, totals - self.question.minimum, 0) / self._span * LEVELS
        levels = levels.clip(0, LEVELS)  # after the check, this removes only the rounding error of the sum
        down = np.floor(levels).astype(int)
        up = np.where(is_decided, np.ceil(levels), LEVELS).astype(int)
        stages = stage_of(self.episodes + np.arange(len(totals)))
        np.add.at(self._rounded_down, (stages, down), 1)
        np.add.at(self._rounded_up, (stages, up), 1)
        np.add.at(self._decided, down[is_decided], 1)
        np.add.at(self._sums, down[is_decided], totals[is_decided])
        self.episodes += len(totals)
        self.undecided += int((~is_decided).sum())

    def _check(self, totals: np.ndarray, is_decided: np.ndarray) -> None:
        minimum = self.question.minimum
        maximum = self.question.maximum
        # A sum starts at 0, so one that was cut short may still have been on its way into the range.
        least = np.where(is_decided, minimum, min(minimum, 0))
        most = np.where(is_decided, maximum, max(maximum, 0))
        is_inside = (least - totals <= self._relative_rounding_error * abs(least)) & (
            totals - most <= self._relative_rounding_error * abs(most)
        )
        if is_inside.all():
            return
        row = int(is_inside.argmin())
        total = float(totals[row])
        found = f"Episode {self.episodes + row}'s total was {total}"
        if not is_decided[row] and math.isfinite(total):
            found += " when it was cut short"
        remedy = "Give a minimum= and a maximum= that hold for every possible episode, with room for rounding."
        if not math.isfinite(total):
            remedy = "Fix the term or the environment, so that every step adds a finite number."
        raise ArgumentError(f"{found}, outside {minimum} to {maximum}. {remedy}")

    def bounds(self, alpha: float) -> tuple[float, float]:
        """The lower and the upper bound on the mean of the question's tail, each wrong with probability ``alpha``."""
        minimum = self.question.minimum
        maximum = self.question.maximum
        if self._asks_for_highest:  # the highest share of X is the lowest share of 1 - X
            lower, upper = self._bounds_on_lowest_share(self._rounded_up[:, ::-1], self._rounded_down[:, ::-1], alpha)
            return self._interpolate(maximum, minimum, upper), self._interpolate(maximum, minimum, lower)
        lower, upper = self._bounds_on_lowest_share(self._rounded_down, self._rounded_up, alpha)
        return self._interpolate(minimum, maximum, lower), self._interpolate(minimum, maximum, upper)

    @property
    def _asks_for_highest(self) -> bool:
        return self.question.tail is not None and self.question.budget is not None

    @staticmethod
    def _interpolate(start: float, end: float, share: float) -> float:
        """The point at this share of the way from ``start`` to ``end``, and exactly ``end`` at a share of 1."""
        return end if share == 1 else start + share * (end - start)

    def _bounds_on_lowest_share(self, down: np.ndarray, up: np.ndarray, alpha: float) -> tuple[float, float]:
        """Bounds in [0, 1], from ``(stages, LEVELS + 1)`` counts of the totals rounded down and up."""
        tail = self.question.tail or 1.0
        lower = tail_lower(*_occupied_levels(down), tail=tail, alpha=alpha, planned=self._planned)
        upper = tail_upper(*_occupied_levels(up), tail=tail, alpha=alpha, planned=self._planned)
        return lower, upper

    def mean(self, tail: float | None = None) -> float:
        """The mean of the decided episodes, or of that share of them on the question's side. NaN if there is none."""
        values, counts = self._decided_values()
        if not counts.size:
            return math.nan
        if tail is not None and self._asks_for_highest:
            return -tail_mean(-values[::-1], counts[::-1], tail)
        return tail_mean(values, counts, tail or 1.0)

    def histogram(self) -> Histogram | None:
        """Over the totals that were seen; ``None`` if no episode was decided."""
        values, counts = self._decided_values()
        if not counts.size:
            return None
        margin = self._span / LEVELS
        edges = np.linspace(values[0] - margin, values[-1] + margin, _BINS + 1)
        heights = np.histogram(values, edges, weights=counts)[0]
        return Histogram(tuple(edges.tolist()), tuple(heights.astype(int).tolist()))

    def _decided_values(self) -> tuple[np.ndarray, np.ndarray]:
        """The ``(k,)`` mean totals and counts of the levels that were seen, in rising order."""
        seen = np.flatnonzero(self._decided)
        return self._sums[seen] / self._decided[seen], self._decided[seen]


def _occupied_levels(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``(k,)`` levels that were seen, as shares of the range, and their ``(stages, k)`` counts."""
    seen = np.flatnonzero(counts.any(axis=0))
    return seen / LEVELS, counts[:, seen]
