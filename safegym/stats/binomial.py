"""One-sided bounds on a probability, from a number of trials that was fixed in advance."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv


def clopper_pearson_lower(successes: ArrayLike, trials: ArrayLike, alpha: float) -> np.ndarray:
    """The exact lower bound: the p with P(Binomial(trials, p) >= successes) = alpha.

    See Clopper and Pearson (1934). It is the alpha-quantile of Beta(successes, trials - successes + 1).

    Args:
        successes: Counts of any shape.
        trials: Counts that broadcast with ``successes``.
        alpha: The bound is wrong with at most this probability.

    Returns:
        The bounds, in the broadcast shape; 0 where there is no success.
    """
    k = np.asarray(successes, float)
    n = np.asarray(trials, float)
    return np.where(k > 0, betaincinv(np.maximum(k, 1), n - k + 1, alpha), 0.0)


def clopper_pearson_upper(successes: ArrayLike, trials: ArrayLike, alpha: float) -> np.ndarray:
    """The exact upper bound: the p with P(Binomial(trials, p) <= successes) = alpha.

    See Clopper and Pearson (1934). It is the (1 - alpha)-quantile of Beta(successes + 1, trials - successes).

    Args:
        successes: Counts of any shape.
        trials: Counts that broadcast with ``successes``.
        alpha: The bound is wrong with at most this probability.

    Returns:
        The bounds, in the broadcast shape; 1 where there is no failure.
    """
    k = np.asarray(successes, float)
    n = np.asarray(trials, float)
    return np.where(k < n, betaincinv(k + 1, np.maximum(n - k, 1), 1 - alpha), 1.0)
