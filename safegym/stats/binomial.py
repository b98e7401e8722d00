"""One-sided bounds on a probability, from a number of trials that was fixed in advance."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv


def clopper_pearson_lower(successes: ArrayLike, trials: ArrayLike, risk: float) -> np.ndarray:
    """The p with P(Binomial(trials, p) >= successes) = risk (Clopper and Pearson, 1934).

    It exceeds the true probability with probability at most ``risk``.
    """
    k, n = np.asarray(successes, float), np.asarray(trials, float)
    return np.where(k > 0, betaincinv(np.maximum(k, 1), n - k + 1, risk), 0.0)


def clopper_pearson_upper(successes: ArrayLike, trials: ArrayLike, risk: float) -> np.ndarray:
    k, n = np.asarray(successes, float), np.asarray(trials, float)
    return np.where(k < n, betaincinv(k + 1, np.maximum(n - k, 1), 1 - risk), 1.0)
