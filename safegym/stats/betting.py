"""Bounds on a mean that stay valid however often they are read.

A gambler stakes a share L of their wealth on each observation X in [0, 1] exceeding m, so the wealth is
multiplied by 1 + L (X / m - 1). If the true mean is at most m, the wealth is a supermartingale, and by Ville's
inequality it ever reaches 1 / risk with probability at most risk. We average the wealth over a fixed set of stakes.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def _mixture() -> tuple[np.ndarray, np.ndarray]:
    """Stakes, and the logs of their weights."""
    arcsine = np.sin(np.pi / 2 * (np.arange(48) + 0.5) / 48) ** 2
    timid = np.geomspace(1e-8, 1e-3, 11)  # these refute a threshold very near 1
    # Staking everything is best against an agent that never fails, the commonest case.
    weights = np.concatenate([[0.2], np.full(48, 0.75 / 48), np.full(11, 0.05 / 11)])
    return np.concatenate([[1.0], arcsine, timid]), np.log(weights)


_STAKES, _LOG_WEIGHTS = _mixture()


def log_wealth(values: ArrayLike, counts: ArrayLike, mean: float) -> np.ndarray:
    """The log of the wealth won against ``mean``, after ``counts`` ``(..., k)`` observations of ``values`` ``(k,)``."""
    gains = np.log(np.maximum(1 + np.outer(np.asarray(values) / mean - 1, _STAKES), 1e-300))
    terms = np.asarray(counts, float) @ gains + _LOG_WEIGHTS
    top = terms.max(axis=-1)
    return top + np.log(np.exp(terms - top[..., None]).sum(axis=-1))


def anytime_lower(values: ArrayLike, counts: ArrayLike, risk: float) -> float:
    """The largest mean that the observations rule out. The wealth falls as the mean rises, so bisection finds it."""
    low, high = 0.0, 1.0
    for _ in range(48):
        middle = (low + high) / 2
        low, high = (middle, high) if log_wealth(values, counts, middle) >= -np.log(risk) else (low, middle)
    return low


def exceeds(successes: np.ndarray, trials: np.ndarray, probability: float, risk: float) -> np.ndarray:
    """For each pair of counts, whether they show that the probability of success is over ``probability``."""
    shown = successes > probability * trials  # otherwise every stake has lost
    counts = np.column_stack([successes, trials - successes])[shown]
    shown[shown] = log_wealth([1, 0], counts, probability) >= -np.log(risk)
    return shown
