"""Intervals on transition probabilities that hold however the samples were steered and whenever they stopped."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, xlog1py, xlogy


def confidence_sequence(hits: np.ndarray, tries: np.ndarray, risk: float) -> tuple[np.ndarray, np.ndarray]:
    """The p at which the Beta(1/2, 1/2) mixture's likelihood ratio is under 1 / ``risk`` (Robbins, 1970).

    The ratio is a martingale, so by Ville's inequality the true p ever leaves with probability at most ``risk``.
    """
    pairs, inverse = np.unique(tries * (tries.max(initial=0) + 1) + hits, return_inverse=True)
    n, k = np.divmod(pairs, tries.max(initial=0) + 1)
    floor = betaln(k + 0.5, n - k + 0.5) - betaln(0.5, 0.5) + np.log(risk)
    inside, outside = np.tile(k / np.maximum(n, 1), (2, 1)), np.outer([0.0, 1.0], np.ones(len(k)))
    for _ in range(42):
        middle = (inside + outside) / 2
        plausible = xlogy(k, middle) + xlog1py(n - k, -middle) >= floor
        inside, outside = np.where(plausible, middle, inside), np.where(plausible, outside, middle)
    return outside[0][inverse], outside[1][inverse]


def unseen_mass(distinct: np.ndarray, tries: np.ndarray, possible: float, risk: float) -> np.ndarray:
    """An upper bound on the probability of all that ``tries`` samples with ``distinct`` outcomes did not show.

    A set that misses the mass M holds the first n samples with probability (1 - M)^n. Each of the at most
    ``possible``^m sets of m outcomes gets an equal part of ``risk`` / (m (m + 1)).
    """
    m = np.maximum(distinct, 1)
    evidence = m * np.log(possible) + np.log(m * (m + 1.0) / risk)
    return np.where(tries > 0, -np.expm1(-evidence / np.maximum(tries, 1)), 1.0)


@dataclass(frozen=True, eq=False)
class SampledStarts:
    """``(S,)`` bounds on a start distribution, for the states that were seen, and one on all the others together."""

    low: np.ndarray
    high: np.ndarray
    unseen: float

    @classmethod
    def of(cls, counts: np.ndarray, possible: int, risk: float) -> SampledStarts:
        hits = counts.astype(np.int64)
        low, high = confidence_sequence(hits, np.full(len(hits), hits.sum()), risk / 2 / possible)
        unseen = unseen_mass(np.array(np.count_nonzero(hits)), hits.sum(), possible, risk / 2)
        return cls(low, high * (hits > 0), float(unseen))

    def highest_mean(self, values: np.ndarray) -> float:
        """Of ``(S,)`` probabilities. A start that was never seen counts as 1."""
        order = np.argsort(-values)
        worth, room = np.append(1.0, values[order]), np.append(self.unseen, (self.high - self.low)[order])
        given = np.diff(np.minimum(np.cumsum(room), 1 - self.low.sum()), prepend=0)
        return min(float(self.low @ values + given @ worth), 1.0)
