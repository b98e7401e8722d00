"""Anytime-valid bounds on a mean: they hold however often they are read, and wherever the sampling stops.

The method is testing by betting (Waudby-Smith and Ramdas, 2024). A gambler stakes a share λ of their wealth on each
observation X in [0, 1] exceeding m, so the wealth is multiplied by 1 + λ (X / m - 1). If the true mean is at most m,
the wealth is a supermartingale, and by Ville's inequality it ever reaches 1 / alpha with probability at most alpha.
We average the wealth over a fixed set of stakes, which keeps it a supermartingale.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

_ARCSINE_STAKES = 48
_TINY_STAKES = 11
_BISECTIONS = 48
"""They narrow [0, 1] to 4e-15."""
_SMALLEST_FACTOR = 1e-300
"""Stands in for a total loss, whose log would give NaN when multiplied by a count of 0."""


def _mixture() -> tuple[np.ndarray, np.ndarray]:
    """The ``(60,)`` stakes, and the logs of their weights. Any fixed choice is valid; it only affects tightness."""
    angles = np.pi / 2 * (np.arange(_ARCSINE_STAKES) + 0.5) / _ARCSINE_STAKES
    groups = [
        (np.array([1.0]), 0.2),  # staking everything is best against an agent that never fails, the commonest case
        (np.sin(angles) ** 2, 0.75),  # the arcsine law covers every success rate
        (np.geomspace(1e-8, 1e-3, _TINY_STAKES), 0.05),  # these refute a threshold very near 1
    ]
    stakes = np.concatenate([group for group, _ in groups])
    weights = np.concatenate([np.full(len(group), weight / len(group)) for group, weight in groups])
    return stakes, np.log(weights)


_STAKES, _LOG_WEIGHTS = _mixture()


def log_wealth(values: ArrayLike, counts: ArrayLike, mean: float) -> np.ndarray:
    """The log of the wealth W = Σ_λ w_λ Π_i (1 + λ (X_i / mean - 1)), where w_λ is the weight of stake λ.

    Args:
        values: ``(k,)`` the distinct observations, in [0, 1].
        counts: ``(..., k)`` how often each was seen.
        mean: The hypothesis is that the true mean is at most this. It must be positive.

    Returns:
        ``(...)`` log W. The hypothesis is rejected at level alpha where this reaches -log(alpha).
    """
    factors = 1 + np.outer(np.asarray(values) / mean - 1, _STAKES)
    log_factors = np.log(np.maximum(factors, _SMALLEST_FACTOR))
    terms = np.asarray(counts, float) @ log_factors + _LOG_WEIGHTS
    largest = terms.max(axis=-1)  # log-sum-exp over the stakes
    return largest + np.log(np.exp(terms - largest[..., None]).sum(axis=-1))


def anytime_lower(values: ArrayLike, counts: ArrayLike, alpha: float) -> float:
    """The lower bound sup {m : W(m) >= 1 / alpha}. The wealth W falls as m rises, so bisection finds it.

    Args:
        values: ``(k,)`` the distinct observations, in [0, 1].
        counts: ``(k,)`` how often each was seen.
        alpha: The bound ever exceeds the true mean with at most this probability.

    Returns:
        The largest mean that the observations rule out; 0 if they rule out none.
    """
    low = 0.0
    high = 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if log_wealth(values, counts, middle) >= -np.log(alpha):
            low = middle
        else:
            high = middle
    return low


def exceeds(successes: np.ndarray, trials: np.ndarray, probability: float, alpha: float) -> np.ndarray:
    """Test whether the probability of success is over a value, by W(probability) >= 1 / alpha.

    Args:
        successes: ``(n,)`` counts, such as the running total after each episode.
        trials: ``(n,)`` counts.
        probability: The value to exceed.
        alpha: Along one sequence of trials, any test passes falsely with at most this probability.

    Returns:
        ``(n,)`` booleans.
    """
    shown = successes > probability * trials  # otherwise every stake has lost
    counts = np.column_stack([successes, trials - successes])[shown]
    shown[shown] = log_wealth([1, 0], counts, probability) >= -np.log(alpha)
    return shown
