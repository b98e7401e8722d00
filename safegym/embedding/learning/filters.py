"""A summary of an episode's past, of fixed size: recent values and running averages of residuals and inputs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.columns import with_ones

LAGS = 6
"""The longest delay that is followed exactly."""
RATES = np.array([0.25, 0.12, 0.06, 0.02, 0.0], np.float32)
"""Of the exponential averages, which see through sensor noise. The last is the plain mean, for a constant load."""
GAIN_PRIORS = np.array([2.0, 16.0], np.float32)
"""Ridges of the running regressions of residuals on actions, in steps of a typical action."""
NEGLIGIBLE = 0.02
"""Residuals below this share of the changes, or of the other residuals, are as good as none."""
LARGEST = 30.0
"""In standard deviations. Residuals are clipped there, so that no feedback through the filters can overflow."""


@dataclass(frozen=True, eq=False)
class Filters:
    """Linear filters of the k uncorrelated components of the residuals, and of the D encoded states and actions.

    They also regress the residuals on each action as the episode goes on, which shows an actuator's hidden gain.
    """

    projection: np.ndarray
    """``(k, d)``, from residuals in the user's units to uncorrelated components of variance 1."""
    loadings: np.ndarray
    """``(d, k)``, from those components back to residuals."""
    inputs: int
    """D, the number of encoded inputs."""
    actions: int
    """m, the number of those that are actions. They come last."""

    @classmethod
    def of(cls, residuals: np.ndarray, scales: np.ndarray, inputs: int, actions: int) -> Filters:
        """Decorrelate the residuals by Gram–Schmidt, from the noisiest column to the quietest.

        A quiet column's residuals are often misfit. In this order they cannot leak into a noisy column, as they
        would through principal components.

        Args:
            residuals: ``(d, n)`` residuals in the user's units.
            scales: ``(d,)`` typical sizes of the changes of state. A column of size 0 is left out.
            inputs: D.
            actions: m.
        """
        units = residuals.std(axis=1)
        columns = np.flatnonzero((units > NEGLIGIBLE * scales) & (scales > 0))
        covariance = residuals @ residuals.T / residuals.shape[1]
        projection = np.zeros((0, len(residuals)))
        for column in columns[np.argsort(-units[columns] / scales[columns])]:
            direction = (np.arange(len(residuals)) == column) / units[column]
            direction -= (projection @ covariance @ direction) @ projection
            variance = direction @ covariance @ direction
            if variance > NEGLIGIBLE:
                projection = np.vstack([projection, direction / np.sqrt(variance)])
        loadings = np.zeros(projection.T.shape)
        loadings[columns] = covariance[columns] @ projection.T
        return cls(projection, loadings, inputs, actions)

    @property
    def size(self) -> int:
        """H, the length of the summary."""
        components = len(self.projection)
        return (LAGS + len(RATES)) * (components + self.inputs) + (components + 1) * self.actions

    def short_summary(self, filtered: np.ndarray) -> np.ndarray:
        """``(2 k + D, n)``: the last residual and the slowest averages. So few regressors can show a weak effect."""
        components = len(self.projection)
        width = components + self.inputs
        slowest = (LAGS + len(RATES) - 2) * width
        return np.vstack([filtered[:components], filtered[slowest : slowest + width]])

    def components(self, residuals: np.ndarray) -> np.ndarray:
        """``(d, n)`` residuals in the user's units to ``(k, n)``."""
        return (self.projection @ residuals).astype(np.float32)

    def update(self, filtered: np.ndarray, residuals: np.ndarray, inputs: np.ndarray, age: int) -> np.ndarray:
        """Advance the summaries by one step.

        With the signal s = (residuals, inputs), a summary stacks the last ``LAGS`` values of s, an average a ← a + rate
        (s − a) for each of ``RATES``, and the running sums of residual × action and of action².

        Args:
            filtered: ``(H, n)`` summaries before the step.
            residuals: ``(k, n)`` components of its residuals.
            inputs: ``(D, n)`` its encoded states and actions.
            age: The number of earlier steps.

        Returns:
            ``(H, n)`` summaries after it.
        """
        actions = inputs[self.inputs - self.actions :]
        residuals = residuals.clip(-LARGEST, LARGEST)
        signal = np.vstack([residuals, inputs])
        width, count = signal.shape
        lagged = LAGS * width
        averaged = lagged + len(RATES) * width
        rates = np.where(RATES > 0, RATES, np.float32(1 / (age + 1)))[:, None, None]
        averages = filtered[lagged:averaged].reshape(len(RATES), width, count)
        averages = averages + rates * (signal - averages)
        products = np.vstack([(residuals[:, None] * actions).reshape(-1, count), actions**2])
        sums = filtered[averaged:] + products
        return np.vstack([signal, filtered[: lagged - width], averages.reshape(-1, count), sums])

    def along_runs(self, residuals: np.ndarray, inputs: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """``(H, n)`` summaries before each of n logged steps. A row with an age above 0 follows the row before it."""
        filtered = np.zeros((len(ages), self.size), np.float32)
        by_age = np.split(np.argsort(ages, kind="stable"), np.bincount(ages).cumsum()[:-1])
        for age, rows in enumerate(by_age[1:]):
            filtered[rows] = self.update(filtered[rows - 1].T, residuals[:, rows - 1], inputs[:, rows - 1], age).T
        return filtered.T

    def features(self, filtered: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """``(F, n)`` regressors: 1, the inputs, the filters, and each action times its estimated gains."""
        count = inputs.shape[1]
        components = len(self.projection)
        averaged = len(filtered) - (components + 1) * self.actions
        sums = filtered[averaged:].reshape(components + 1, self.actions, count)
        actions = inputs[self.inputs - self.actions :]
        # Each gain is the ridge estimate Σ residual × action / (Σ action² + prior).
        gains = [(sums[:-1] * actions / (sums[-1] + prior)).reshape(-1, count) for prior in GAIN_PRIORS]
        return np.vstack([with_ones(inputs), filtered[:averaged], *gains])
