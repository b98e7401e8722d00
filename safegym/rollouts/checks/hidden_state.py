"""Distinguishes noise from memory, in an agent whose actions vary although its visible state does not."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

_BURN_IN = 64
"""Calls that let a filter or a warm start settle on the repeated state."""
_CALLS_PER_ROUND = 128
"""Calls between two evaluations of the stopping rule."""
_MIN_DEVIATIONS = 16
"""Rare noise, as in epsilon-greedy exploration, is sampled until it has shown this often, or the time is up."""
_MAX_SECONDS = 3.0
_MAX_CALLS = 20_000
_MAX_AUTOCORRELATION = 0.6
"""White noise of 128 samples stays under 0.35 at every lag. A trend, a cycle or a slow filter exceeds 0.8."""


def is_white_noise(call: Callable[[], np.ndarray], tolerance: float) -> bool:
    """Whether repeated calls vary, and each is unrelated to those before.

    Memory fails one of the two: under a constant input it settles, drifts or cycles.

    Args:
        call: Gives the ``(n, m)`` actions for the same states each time.
        tolerance: The change in an action that counts as none.
    """
    for _ in range(_BURN_IN):
        call()
    deadline = time.monotonic() + _MAX_SECONDS
    actions = []
    while True:
        actions += [call().ravel() for _ in range(_CALLS_PER_ROUND)]
        samples = np.array(actions, float)
        series = samples[:, samples.std(axis=0).argmax()]
        deviations = np.count_nonzero(np.abs(series - np.median(series)) > tolerance)
        if deviations >= _MIN_DEVIATIONS or len(series) >= _MAX_CALLS or time.monotonic() > deadline:
            return bool(deviations) and _largest_autocorrelation(series) < _MAX_AUTOCORRELATION


def _largest_autocorrelation(series: np.ndarray) -> float:
    """The maximum over lags k >= 1 of |c_k| / c_0, where c_k = Σ_t (y_t - ȳ)(y_{t+k} - ȳ).

    By the Wiener-Khinchin theorem, c is the inverse transform of the power spectrum. Padding to twice the length keeps
    the lags from wrapping around.
    """
    spectrum = np.fft.rfft(series - series.mean(), 2 * len(series))
    covariance = np.fft.irfft(np.abs(spectrum) ** 2)[: len(series)]
    return float(np.abs(covariance[1:]).max() / covariance[0])
