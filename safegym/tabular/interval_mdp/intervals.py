"""Intervals on transition probabilities that hold however the samples were steered and whenever they stopped."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, xlog1py, xlogy

_BISECTIONS = 42
"""Each halves the bracket around an end of an interval, which leaves it under 3e-13 wide. Its outer end is kept."""


def confidence_sequence(hits: np.ndarray, tries: np.ndarray, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Anytime-valid intervals on Bernoulli probabilities, from the Beta(½, ½) mixture (Robbins, 1970).

    After k hits in n tries, the interval holds each p with p^k (1 - p)^(n - k) >= alpha B(k + ½, n - k + ½) / B(½, ½).
    The likelihood ratio is a martingale, so by Ville's inequality the true p ever leaves it with probability at most
    alpha.

    Args:
        hits: ``(m,)`` whole numbers k.
        tries: ``(m,)`` whole numbers n.
        alpha: 1 - confidence, for each interval.

    Returns:
        The ``(m,)`` lower ends and the ``(m,)`` upper ends.
    """
    base = tries.max(initial=0) + 1
    pairs, inverse = np.unique(tries * base + hits, return_inverse=True)  # each distinct pair is solved once
    n, k = np.divmod(pairs, base)
    min_log_likelihood = betaln(k + 0.5, n - k + 0.5) - betaln(0.5, 0.5) + np.log(alpha)
    # Row 0 brackets the lower end, between the frequency and 0. Row 1 brackets the upper, between it and 1.
    inside = np.tile(k / np.maximum(n, 1), (2, 1))
    outside = np.outer([0.0, 1.0], np.ones(len(k)))
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        plausible = xlogy(k, middle) + xlog1py(n - k, -middle) >= min_log_likelihood
        inside = np.where(plausible, middle, inside)
        outside = np.where(plausible, outside, middle)
    return outside[0][inverse], outside[1][inverse]


def unseen_mass(distinct: np.ndarray, tries: np.ndarray, possible: float, alpha: float) -> np.ndarray:
    """An anytime-valid upper bound on the missing mass: the probability of all outcomes that were never seen.

    A set that misses the mass M holds the first n samples with probability (1 - M)^n. Each of the at most K^m sets of m
    outcomes gets an equal part of alpha / (m (m + 1)). So M <= 1 - exp(-(m ln K + ln(m (m + 1) / alpha)) / n).

    Args:
        distinct: m, the number of different outcomes seen, for each distribution.
        tries: n, the number of samples, in the same shape.
        possible: K, the number of outcomes that there could be.
        alpha: 1 - confidence, for each bound.

    Returns:
        Bounds in the same shape, which are 1 where there is no sample.
    """
    m = np.maximum(distinct, 1)
    log_inverse_alpha = m * np.log(possible) + np.log(m * (m + 1.0) / alpha)
    return np.where(tries > 0, -np.expm1(-log_inverse_alpha / np.maximum(tries, 1)), 1.0)


@dataclass(frozen=True, eq=False)
class SampledStarts:
    """Confidence bounds on a start distribution that is known only from samples.

    Attributes:
        low: ``(S,)`` lower bounds.
        high: ``(S,)`` upper bounds, which are 0 for the states that were never seen.
        unseen: An upper bound on all those states together.
    """

    low: np.ndarray
    high: np.ndarray
    unseen: float

    @classmethod
    def of(cls, counts: np.ndarray, possible: int, alpha: float) -> SampledStarts:
        """From ``(S,)`` counts of starts. Half of alpha is for the ``possible`` states, half for the unseen."""
        hits = counts.astype(np.int64)
        low, high = confidence_sequence(hits, np.full(len(hits), hits.sum()), alpha / 2 / possible)
        unseen = unseen_mass(np.array(np.count_nonzero(hits)), hits.sum(), possible, alpha / 2)
        return cls(low, high * (hits > 0), float(unseen))

    def highest_mean(self, values: np.ndarray) -> float:
        """The highest mean of ``(S,)`` probabilities within the bounds. A start that was never seen counts as 1."""
        order = np.argsort(-values)
        outcomes = np.append(1.0, values[order])
        capacity = np.append(self.unseen, (self.high - self.low)[order])
        # Each start gets its lower bound, and the rest of the probability fills the worst starts first.
        extra = np.diff(np.minimum(np.cumsum(capacity), 1 - self.low.sum()), prepend=0)
        return min(float(self.low @ values + extra @ outcomes), 1.0)
