"""Kernel ridge regression on Nyström centres (Williams and Seeger, 2001), with predictions for held-out folds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

_JITTER = 1e-5
"""Added to the diagonal of the centres' Gram matrix, to keep it positive definite."""
_CHUNK = 4096
"""Rows evaluated at once, which bounds the memory."""
_MOST_DIRECTIONS = 12
"""A learned metric keeps this many of its leading eigenvectors."""


@dataclass(frozen=True)
class KernelFunction:
    """f(x) = offset + Σ_j weights_j exp(-‖(x[columns] - mean) @ projection - centre_j‖).

    Attributes:
        columns: ``(k,)`` indices of the inputs that it reads.
        mean: ``(k,)`` means of those inputs.
        projection: ``(k, r)`` map into the space where the kernel has width 1.
        centres: ``(m, r)`` Nyström centres in that space.
        weights: ``(m, outputs)`` weights of the centres.
        offset: ``(outputs,)`` means of the targets.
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
        """``(n, k)`` gradients of the first output, with respect to the columns that it reads.

        For a projected point p, the gradient of exp(−‖p − c‖) is exp(−‖p − c‖) (c − p) / ‖p − c‖. It has no limit at c,
        so centres within 0.001 of p are left out.
        """
        points = self._project(inputs)
        features = _kernel(points, self.centres)
        distances = -np.log(np.maximum(features, 1e-300))
        slopes = np.where(distances > 1e-3, features * self.weights[:, 0] / np.maximum(distances, 1e-3), 0)
        return (slopes @ self.centres - slopes.sum(axis=1, keepdims=True) * points) @ self.projection.T

    def _project(self, inputs: np.ndarray) -> np.ndarray:
        return (inputs[:, self.columns].astype(float) - self.mean) @ self.projection


def _kernel(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The ``(n, m)`` Laplacian kernel exp(−‖p − c‖), for ``(n, r)`` points and ``(m, r)`` centres."""
    points = points.astype(float)
    centres = centres.astype(float)
    squared = points @ (-2 * centres.T)
    squared += (points**2).sum(axis=1)[:, None]
    squared += (centres**2).sum(axis=1)
    distances = np.sqrt(np.maximum(squared, 0, out=squared), out=squared)
    return np.exp(np.negative(distances, out=distances), out=distances)


def kernel_basis(
    inputs: np.ndarray,
    columns: np.ndarray,
    metric: np.ndarray | None,
    width: float,
    count: int,
    rng: np.random.Generator,
) -> KernelFunction:
    """Choose the projection and the centres of a kernel regression.

    Args:
        inputs: ``(n, d)`` training inputs.
        columns: ``(k,)`` indices of the inputs to read. Each must vary.
        metric: ``(k, k)`` Mahalanobis matrix on the standardised columns, or ``None`` for the identity.
        width: The kernel's width, in root-mean-square distances from the mean.
        count: The most centres. They are distinct rows of the inputs.
        rng: Chooses the centres.

    Returns:
        A function whose weights are all 0, for ``fit_kernel`` or ``Ridge``.
    """
    chosen = inputs[:, columns].astype(float)
    mean = chosen.mean(axis=0)
    projection = np.diag(1 / chosen.std(axis=0))
    if metric is not None:
        variances, directions = np.linalg.eigh(metric)
        projection = projection @ (directions * np.sqrt(variances.clip(0)))[:, -_MOST_DIRECTIONS:]
    points = (chosen - mean) @ projection
    size = width * max(np.sqrt((points**2).sum(axis=1).mean()), 1e-12)
    # Draw spare candidates, since duplicates are dropped. Half precision keeps a certificate's file small.
    centres = (points[rng.permutation(len(points))[: 8 * count]] / size).astype(np.float16)
    first_seen = np.sort(np.unique(centres, axis=0, return_index=True)[1])
    centres = centres[first_seen[:count]]
    return KernelFunction(columns, mean, projection / size, centres, np.zeros((len(centres), 1)), np.zeros(1))


def fit_kernel(function: KernelFunction, inputs: np.ndarray, targets: np.ndarray, ridge: float) -> KernelFunction:
    """The basis ``function``, fitted to ``(n, d)`` inputs and ``(n, outputs)`` targets. See ``Ridge``."""
    weights = Ridge(function, inputs, np.zeros(len(inputs), int)).weights(targets, ridge)
    return replace(function, weights=weights.astype(np.float32), offset=targets.mean(axis=0))


class Ridge:
    """The normal equations (ΦᵀΦ + λK) w = Φᵀy of one basis, kept by fold so that each further fit is one small solve.

    Φ holds the kernel between the rows and the centres, K that between the centres, and λ is the ``ridge``.

    Args:
        function: The basis.
        inputs: ``(n, d)`` training inputs.
        folds: ``(n,)`` the fold of each row, from 0.
    """

    def __init__(self, function: KernelFunction, inputs: np.ndarray, folds: np.ndarray) -> None:
        self.function = function
        self._features = function.features(inputs)
        self._folds = folds
        by_fold = {int(fold): self._features[folds == fold] for fold in np.unique(folds)}
        self._grams = {fold: features.T @ features for fold, features in by_fold.items()}
        self._prior = _kernel(function.centres, function.centres) + _JITTER * np.eye(len(function.centres))

    def predict_without(self, fold: int, targets: np.ndarray, ridge: float) -> np.ndarray:
        """``(n, outputs)`` predictions at all rows, from the centred ``(n, outputs)`` targets outside ``fold``."""
        is_used = self._folds != fold
        centred = np.where(is_used[:, None], targets - targets[is_used].mean(axis=0), 0)
        matrix = sum(self._grams.values()) - self._grams[fold] + ridge * self._prior
        return self._features @ _solve(matrix, self._features.T @ centred)

    def weights(self, targets: np.ndarray, ridge: float) -> np.ndarray:
        """``(m, outputs)`` from all rows, for targets less their mean."""
        centred = targets - targets.mean(axis=0)
        return _solve(sum(self._grams.values()) + ridge * self._prior, self._features.T @ centred)


def _solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A Cholesky solve, for a matrix that is positive definite up to rounding."""
    rounding = 1e-12 * np.trace(matrix) * np.eye(len(matrix))
    return linalg.cho_solve(linalg.cho_factor(matrix + rounding, check_finite=False), right, check_finite=False)
