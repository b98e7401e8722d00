"""Tells noise from memory, in an agent whose actions vary for a reason that cannot be seen."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

_BURN_IN = 64
"""Calls that let a filter or a warm start settle on the repeated state."""
_ROUND = 128
_LEAST_DEVIATIONS = 16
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
        actions += [call().ravel() for _ in range(_ROUND)]
        samples = np.array(actions, float)
        series = samples[:, samples.std(axis=0).argmax()]
        deviations = np.count_nonzero(np.abs(series - np.median(series)) > tolerance)
        if deviations >= _LEAST_DEVIATIONS or len(series) >= _MAX_CALLS or time.monotonic() > deadline:
            return bool(deviations) and _largest_autocorrelation(series) < _MAX_AUTOCORRELATION


def _largest_autocorrelation(series: np.ndarray) -> float:
    """Over all lags from 1, by the Wiener-Khinchin theorem."""
    spectrum = np.fft.rfft(series - series.mean(), 2 * len(series))
    covariance = np.fft.irfft(np.abs(spectrum) ** 2)[: len(series)]
    return float(np.abs(covariance[1:]).max() / covariance[0])
