"""Kernel ridge regression on Nyström centres (Williams and Seeger, 2001), with predictions for held-out folds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

_JITTER = 1e-5
_CHUNK = 4096
_MOST_DIRECTIONS = 12


@dataclass(frozen=True)
class KernelFunction:
    """f(x) = offset + Σ_j weights_j exp(-‖(x[columns] - mean) @ projection - centre_j‖).

    Attributes:
        columns: ``(k,)`` indices of the inputs that it reads.
        mean: ``(k,)``.
        projection: ``(k, r)``.
        centres: ``(m, r)``.
        weights: ``(m, outputs)``.
        offset: ``(outputs,)``.
    """

    columns: np.ndarray
    mean: np.ndarray
    projection: np.ndarray
    centres: np.ndarray
    weights: np.ndarray
    offset: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """``(n, outputs)`` for inputs ``(n, d)``."""
        parts = np.array_split(inputs, 1 + len(inputs) // _CHUNK)
        return np.concatenate([self.features(part) @ self.weights for part in parts]) + self.offset

    def features(self, inputs: np.ndarray) -> np.ndarray:
        """``(n, m)`` values of the kernel."""
        return _kernel(self._project(inputs), self.centres)

    def gradients(self, inputs: np.ndarray) -> np.ndarray:
        """``(n, k)``: of its first output, with respect to the columns that it reads."""
        points = self._project(inputs)
        features = _kernel(points, self.centres)
        distances = -np.log(np.maximum(features, 1e-300))
        pulls = np.where(distances > 1e-3, features * self.weights[:, 0] / np.maximum(distances, 1e-3), 0)
        return (pulls @ self.centres - pulls.sum(axis=1, keepdims=True) * points) @ self.projection.T

    def _project(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs[:, self.columns].astype(float) - self.mean) @ self.projection


def _kernel(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    points = points.astype(float)
    centres = centres.astype(float)
    squared = points @ (-2 * centres.T)
    squared += (points**2).sum(axis=1)[:, None]
    squared += (centres**2).sum(axis=1)
    distances = np.sqrt(np.maximum(squared, 0, out=squared), out=squared)
    return np.exp(np.negative(distances, out=distances), out=distances)


def basis(
    inputs: np.ndarray,
    columns: np.ndarray,
    metric: np.ndarray | None,
    width: float,
    count: int,
    rng: np.random.Generator,
) -> KernelFunction:
    """A function with no weights yet.

    Args:
        inputs: ``(n, d)``.
        columns: ``(k,)`` those that it reads. None is constant.
        metric: ``(k, k)`` of squared distances between standardised rows, or ``None`` for the identity.
        width: The kernel's, in root-mean-square distances from the mean.
        count: The most centres, which are distinct rows.
        rng: Chooses them.
    """
    chosen = inputs[:, columns].astype(float)
    mean = chosen.mean(axis=0)
    projection = np.diag(1 / chosen.std(axis=0))
    if metric is not None:
        variances, directions = np.linalg.eigh(metric)
        projection = projection @ (directions * np.sqrt(variances.clip(0)))[:, -_MOST_DIRECTIONS:]
    points = (chosen - mean) @ projection
    size = width * max(np.sqrt((points**2).sum(axis=1).mean()), 1e-12)
    centres = (points[rng.permutation(len(points))[: 8 * count]] / size).astype(np.float16)  # a file holds them
    first_seen = np.sort(np.unique(centres, axis=0, return_index=True)[1])
    centres = centres[first_seen[:count]]
    return KernelFunction(columns, mean, projection / size, centres, np.zeros((len(centres), 1)), np.zeros(1))


def fitted(function: KernelFunction, inputs: np.ndarray, targets: np.ndarray, ridge: float) -> KernelFunction:
    """The basis with its weights, for ``(n, outputs)`` targets."""
    weights = Ridge(function, inputs, np.zeros(len(inputs), int)).weights(targets, ridge)
    return replace(function, weights=weights.astype(np.float32), offset=targets.mean(axis=0))


class Ridge:
    """The normal equations of one basis, kept by fold so that each further fit is one small solve.

    Args:
        function: The basis.
        inputs: ``(n, d)``.
        folds: ``(n,)`` the fold of each row, from 0.
    """

    def __init__(self, function: KernelFunction, inputs: np.ndarray, folds: np.ndarray) -> None:
        self.function = function
        self._features = function.features(inputs)
        self._folds = folds
        by_fold = {int(fold): self._features[folds == fold] for fold in np.unique(folds)}
        self._grams = {fold: features.T @ features for fold, features in by_fold.items()}
        self._prior = _kernel(function.centres, function.centres) + _JITTER * np.eye(len(function.centres))

    def without(self, fold: int, targets: np.ndarray, ridge: float) -> np.ndarray:
        """``(n, outputs)``: at every row, a fit to the other folds' ``(n, outputs)`` targets, less their mean."""
        is_used = self._folds != fold
        centred = np.where(is_used[:, None], targets - targets[is_used].mean(axis=0), 0)
        matrix = sum(self._grams.values()) - self._grams[fold] + ridge * self._prior
        return self._features @ _solve(matrix, self._features.T @ centred)

    def weights(self, targets: np.ndarray, ridge: float) -> np.ndarray:
        """``(m, outputs)`` from all rows, for targets less their mean."""
        centred = targets - targets.mean(axis=0)
        return _solve(sum(self._grams.values()) + ridge * self._prior, self._features.T @ centred)


def _solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For a matrix that is positive definite but for rounding."""
    rounding = 1e-12 * np.trace(matrix) * np.eye(len(matrix))
    return linalg.cho_solve(linalg.cho_factor(matrix + rounding, check_finite=False), right, check_finite=False)
