"""A policy that keeps to a narrow band of the logged actions, where the actuator may respond unlike elsewhere.

A smooth fit blurs a dead band, and its posterior does not know that. So the response in the band is fitted again,
from the logged steps in it alone. The prior lets the local gain differ from the overall one by its whole size.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.columns import with_ones
from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE, member_slices

NARROW = 0.3
"""A band that holds more than this share of the log has shaped the overall fit."""
TAIL = 0.05
"""The share of the policy's actions that the band may leave out on either side."""
THINNEST = 0.05
"""The least width of a band, as a share of the logged range."""
PRIOR_LOG_ODDS = -3.0
"""That the response in a band differs. The estimate moves only on evidence; the interval widens anyway."""


@dataclass(frozen=True, eq=False)
class LocalGain:
    """A linear correction to the mean, for actions in a box."""

    rows: np.ndarray
    """``(m,)`` indices of the continuous actions among the inputs."""
    centre: np.ndarray
    """``(m, 1)`` centre of the box."""
    radius: np.ndarray
    """``(m, 1)`` its half-widths."""
    weights: np.ndarray
    """``(ENSEMBLE_SIZE, d, 1 + m)``, in the user's units."""

    @classmethod
    def fit(
        cls,
        inputs: np.ndarray,
        changes: np.ndarray,
        residuals: np.ndarray,
        rows: np.ndarray,
        taken: np.ndarray,
        rng: np.random.Generator,
    ) -> LocalGain | None:
        """The correction for a policy, or ``None`` if its actions are not in a narrow band.

        Args:
            inputs: ``(D, n)`` encoded states and actions of the log.
            changes: ``(d, n)`` changes of state.
            residuals: ``(d, n)`` what the overall fit leaves of them.
            rows: ``(m,)`` indices of the continuous actions among the inputs.
            taken: ``(m, p)`` encoded actions of the policy.
            rng: For the ensemble.
        """
        low, high = np.quantile(taken, [TAIL, 1 - TAIL], axis=1, keepdims=True)
        centre = (low + high) / 2
        # The extra 1% keeps actions at the very ends of the band inside it.
        radius = 1.01 * np.maximum(high - low, THINNEST * np.ptp(inputs[rows], axis=1, keepdims=True)) / 2
        offsets = (inputs[rows] - centre) / radius
        inside = (np.abs(offsets) <= 1).all(axis=0)
        if (np.abs(offsets) <= 1).mean(axis=1).min() > NARROW:
            return None
        gains = np.linalg.lstsq(with_ones(inputs).T.astype(float), changes.T)[0][1 + rows]
        overall_effects = np.abs(gains * radius)
        design = with_ones(offsets[:, inside])
        weights = np.zeros((ENSEMBLE_SIZE, len(changes), len(design)))
        noise = residuals.std(axis=1, dtype=float)
        for column in np.flatnonzero(noise > 0):
            # Bayesian linear regression in units of the prior and the noise, where the posterior precision is I + XXᵀ.
            prior = np.append(np.linalg.norm(overall_effects[:, column]), overall_effects[:, column])
            scaled = design * (prior / noise[column])[:, None]
            values, vectors = np.linalg.eigh(scaled @ scaled.T)
            values = 1 + np.maximum(values, 0)
            projected = vectors.T @ scaled @ residuals[column, inside] / noise[column]
            log_odds = PRIOR_LOG_ODDS + (projected**2 / values - np.log(values)).sum() / 2
            draws = projected / values + rng.normal(size=(ENSEMBLE_SIZE, len(values))) / np.sqrt(values)
            # The estimate is the posterior mean times sigmoid(log_odds), the probability that the band differs at all.
            draws[0] = projected / values * (1 + np.tanh(log_odds / 2)) / 2
            weights[:, column] = draws @ vectors.T * prior
        return cls(rows, centre, radius, weights)

    def __call__(self, inputs: np.ndarray, member_ids: np.ndarray | int) -> np.ndarray:
        """``(d, n)`` corrections at ``(D, n)`` inputs."""
        offsets = (inputs[self.rows] - self.centre) / self.radius
        design = with_ones(offsets) * (np.abs(offsets) <= 1).all(axis=0)
        return np.hstack([self.weights[member] @ design[:, part] for member, part in member_slices(member_ids)])
