"""Bounds on the mean of the lowest share of a distribution on [0, 1]: its conditional value at risk, or CVaR.

Both bounds bet against the form of Rockafellar and Uryasev (2000),

    CVaR = max over t of  t - E[(t - X)+] / tail,

in which a quantile of X at ``tail`` attains the maximum. With ``tail = 1`` it is the mean. Each observation multiplies
a gambler's wealth by 1 - λ + λ Y, for a stake λ in [0, 1) and a payoff Y >= 0 whose mean is at most 1 under the
hypothesis. By Ville's inequality the wealth then ever reaches 1 / alpha with probability at most alpha.

Observations come in stages, and a stage's bet depends only on the stages before it, as in the predictable plug-in of
Waudby-Smith and Ramdas (2024). So the bounds hold wherever the sampling stops, and a poor bet only makes them wider.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

STAGE_GROWTH = 1.2
"""Each stage adds a fifth to the observations, so that a million of them need 76 histograms."""
_PRIOR_SQUARES = 0.05
"""Added to the sum of squared deviations, so that stakes stay moderate until a rare loss has had time to show.

At 1,000 observations it tightens the bound by about 15% where 1% are at the worst end, and widens it by about 10% where
none is.
"""
_CELLS = 48
"""The upper bound covers the thresholds t by this many cells of rank, cut again by as many of value."""
_BISECTIONS = 40
"""They narrow [0, 1] to 1e-12."""


def stage_of(numbers: ArrayLike) -> np.ndarray:
    """Group observations into stages of geometrically growing size: floor(log(1 + number) / log(STAGE_GROWTH)).

    Args:
        numbers: Positions in the order of sampling, from 0, in any shape.

    Returns:
        The stage of each, in the same shape.
    """
    return (np.log1p(numbers) / math.log(STAGE_GROWTH)).astype(int)


def tail_mean(values: np.ndarray, counts: np.ndarray, tail: float) -> float:
    """The mean of the lowest share of a sample.

    Args:
        values: ``(k,)`` in rising order.
        counts: ``(k,)`` how often each was seen.
        tail: The share, in (0, 1]. A value on its edge counts in part.

    Returns:
        The sample's CVaR: the integral of its quantile function from 0 to ``tail``, divided by ``tail``.
    """
    reached = np.minimum(np.cumsum(counts) / (tail * counts.sum()), 1)
    return float(np.diff(reached, prepend=0) @ values)


def tail_lower(values: np.ndarray, counts: np.ndarray, *, tail: float, alpha: float, planned: int) -> float:
    """A lower bound on the mean of the lowest share.

    If the CVaR is at most m, then E[min(X, t)] <= tail m + (1 - tail) t for every t. The payoff is the ratio of the
    two sides, with t a quantile of the earlier stages.

    Args:
        values: ``(k,)`` in [0, 1], in rising order.
        counts: ``(stages, k)`` how often each was seen in each stage of ``stage_of``.
        tail: The share, in (0, 1].
        alpha: The bound exceeds the truth with at most this probability.
        planned: The number of observations at which the bound is to be tightest. It must not depend on them.

    Returns:
        The bound, in [0, 1].
    """
    quantile_level = tail / (1 + 1 / math.sqrt(planned * tail))  # the distributions to rule out have a lower quantile
    thresholds = np.ones(len(counts))
    stakes = np.zeros(len(counts))
    for stage, earlier in _histories(counts):
        if tail < 1:
            thresholds[stage] = _quantiles(values, earlier, quantile_level)
        stake = _stake(np.minimum(values, thresholds[stage]), earlier, alpha, planned)
        # Before 1 / tail observations, even the least of them tends to lie above the quantile.
        stakes[stage] = stake * min(earlier.sum() * tail, 1)
    stages, columns = np.nonzero(counts)
    seen = values[columns]
    repeats = counts[stages, columns]
    staked = stakes[stages]

    def is_ruled_out(mean: float) -> bool:
        threshold = np.maximum(thresholds[stages], mean)  # a lower one could only lose
        payoffs = np.minimum(seen, threshold) / (tail * mean + (1 - tail) * threshold)
        return bool(np.log1p(staked * (payoffs - 1)) @ repeats >= -math.log(alpha))

    return _last_ruled_out(is_ruled_out, start=0.0, end=1.0)


def tail_upper(values: np.ndarray, counts: np.ndarray, *, tail: float, alpha: float, planned: int) -> float:
    """An upper bound on the mean of the lowest share.

    If the CVaR is over m, then E[(t - X)+] <= tail (t - m) at the true quantile t, which lies in (m, 1]. The payoff is
    the ratio of the two sides. That t is unknown, so m is ruled out only if the bet wins at every t in (m, 1].

    Within a cell of thresholds, take the payoff of an observation inside the cell as 0, which only lowers the wealth.
    Each payoff is then affine in 1 / (t - m), so the log of the wealth is concave, and least at an edge. The value at
    a lower edge is no less than that at the upper edge of the cell below, so the upper edges are enough.

    Args:
        values: ``(k,)`` in [0, 1], in rising order.
        counts: ``(stages, k)`` how often each was seen in each stage of ``stage_of``.
        tail: The share, in (0, 1].
        alpha: The bound is below the truth with at most this probability.
        planned: The number of observations at which the bound is to be tightest. It must not depend on them.

    Returns:
        The bound, in [0, 1].
    """
    if tail == 1:
        return 1 - tail_lower(1 - values[::-1], counts[:, ::-1], tail=1, alpha=alpha, planned=planned)
    stakes = np.zeros(len(counts))
    for stage, earlier in _histories(counts):
        stakes[stage] = _shortfall_stake(values, earlier, tail, alpha, planned)
    columns, stages = np.nonzero(counts.T)
    seen = values[columns]
    repeats = counts[stages, columns]
    staked = stakes[stages]
    # 1 - λ + λ Y = (1 - λ) (1 + odds Y), and the first factor is the same at every threshold.
    log_wealth_if_all_lost = np.log1p(-staked) @ repeats
    odds = staked / (1 - staked)
    by_rank = _quantiles(values, counts.sum(axis=0), np.geomspace(tail / 4, 1, _CELLS))
    by_value = np.linspace(seen[0], seen[-1], _CELLS)
    edges = np.unique(np.concatenate([by_rank, by_value, [1.0]]))

    def is_ruled_out(mean: float) -> bool:
        below = seen.searchsorted(mean, "left")
        for threshold in edges[edges > mean]:
            payoffs = (threshold - seen[:below]) / (tail * (threshold - mean))
            if log_wealth_if_all_lost + np.log1p(odds[:below] * payoffs) @ repeats[:below] < -math.log(alpha):
                return False
            below = seen.searchsorted(threshold, "right")
        return True

    return _last_ruled_out(is_ruled_out, start=1.0, end=0.0)


def _histories(counts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each stage after the first that has observations, with the ``(k,)`` counts of all the stages before it."""
    earlier = np.zeros(counts.shape[1])
    for stage, row in enumerate(counts):
        if row.any() and earlier.any():
            yield stage, earlier
        earlier = earlier + row


def _quantiles(values: np.ndarray, counts: np.ndarray, shares: ArrayLike) -> np.ndarray:
    """The least values at or below which these shares of the sample lie."""
    reached = np.cumsum(counts)
    return values[reached.searchsorted(np.asarray(shares) * reached[-1])]


def _stake(payoffs: np.ndarray, counts: np.ndarray, alpha: float, planned: int) -> float:
    """The stake for payoffs that are proportional to these ``(k,)``, which were seen ``counts`` times."""
    mean = np.average(payoffs, weights=counts)
    if mean == 0:
        return _stake_for(counts.sum(), alpha, planned)  # the variance if the next payoff were the first above 0
    squares = (payoffs / mean - 1) ** 2 @ counts
    return _stake_for((squares + _PRIOR_SQUARES) / counts.sum(), alpha, planned)


def _shortfall_stake(values: np.ndarray, counts: np.ndarray, tail: float, alpha: float, planned: int) -> float:
    """The stake on (t - X)+. If none has been above 0, it takes the least variance: that of ``tail`` equal payoffs."""
    shortfalls = np.maximum(_quantiles(values, counts, tail) - values, 0)
    if shortfalls @ counts == 0:
        return _stake_for(1 / tail - 1, alpha, planned)
    return _stake(shortfalls, counts, alpha, planned)


def _stake_for(variance: float, alpha: float, planned: int) -> float:
    """λ with odds λ / (1 - λ) = sqrt(2 log(1 / alpha) / (n variance)), the best for payoffs of mean 1 as n grows."""
    odds = math.sqrt(-2 * math.log(alpha) / (planned * variance))
    return odds / (1 + odds)


def _last_ruled_out(is_ruled_out: Callable[[float], bool], *, start: float, end: float) -> float:
    """By bisection, the mean furthest from ``start`` that is ruled out; ``start`` itself if none is."""
    for _ in range(_BISECTIONS):
        middle = (start + end) / 2
        if is_ruled_out(middle):
            start = middle
        else:
            end = middle
    return start
