"""The conditional mean: linear terms plus kernel ridge regression, with the ridge chosen by the evidence.

The evidence is the marginal likelihood of the equivalent Gaussian process, whose posterior also gives the members.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE, member_slices, members_of_rows
from safegym.embedding.learning.kernels import Basis

BLOCK_ROWS = 2048
"""Rows whose kernel features are computed at once, which bounds the memory."""
VARIANCE_FLOOR = 1e-7
"""A residual variance this far below the target's is as good as none, and not worth more features."""
MIN_EVIDENCE_GAIN = 3.0
"""The gain in twice the log evidence that the kernel part must bring."""
SLABS = np.array([[1.0], [1e-2], [1e-4]])
"""Prior variances of a linear coefficient that is not 0, each as likely as the others."""
RIDGES = np.logspace(3, -11, 43)
"""The ridges that are tried, relative to the largest eigenvalue of the kernel features."""
EIGENVALUE_ROUNDING = 1e-14
"""The rounding error of the eigenvalues of a matrix with a unit diagonal, in double precision."""
LINEAR_RIDGE = 1e-9
"""The ridge of the linear terms, per row. It only keeps collinear inputs solvable."""
INFINITE_RIDGE = 1e30
"""Switches the kernel part off."""
SHRINKAGE_ROUNDS = 10
"""Fixed-point iterations of the spike-and-slab prior."""
MAX_LOG_ODDS = 60
"""Keeps the odds that a term is present from overflowing."""


@dataclass(frozen=True, eq=False)
class Mean:
    """m(z) = W [1, z, k(z)]. Member 0 is the estimate; the others are draws from its posterior."""

    basis: Basis
    weights: np.ndarray
    """``(ENSEMBLE_SIZE, d, 1 + D + c)`` W, for a basis of c centres."""
    effective_parameters: np.ndarray
    """``(d,)`` effective numbers of parameters."""

    def without_outputs(self, outputs: np.ndarray) -> Mean:
        """A copy whose ``outputs``, given as indices, are always 0."""
        weights = self.weights.copy(order="K")
        weights[:, outputs] = 0
        return replace(self, weights=weights)

    def __call__(self, inputs: np.ndarray, member_ids: np.ndarray | int = 0) -> np.ndarray:
        """``(d, n)`` means of ``(D, n)`` inputs."""
        means = np.empty((self.weights.shape[1], inputs.shape[1]), np.float32)
        linear = 1 + len(inputs)
        curved = np.count_nonzero(self.weights[:, :, linear:], axis=(1, 2))
        for start in range(0, inputs.shape[1], BLOCK_ROWS):
            block = inputs[:, start : start + BLOCK_ROWS]
            out = means[:, start : start + BLOCK_ROWS]
            parts = member_slices(members_of_rows(member_ids, slice(start, start + BLOCK_ROWS)))
            features = self.basis(block) if any(curved[member] for member, _ in parts) else None
            for member, part in parts:
                weights = self.weights[member]
                out[:, part] = weights[:, 1:linear] @ block[:, part] + weights[:, :1]
                if features is not None:
                    out[:, part] += weights[:, linear:] @ features[:, part]
        return means


class NormalEquations:
    """The normal equations of one basis, and the ridge that each output's evidence prefers.

    The features are φ(z) = [1, z, Tᵀk(z)], with T the basis's whitener. ``gram`` is Σ φφᵀ, ``cross`` is Σ φyᵀ and
    ``squares`` is Σ yyᵀ.

    Args:
        basis: The kernel and its centres.
        inputs: ``(D, n)`` inputs z, of unit scale.
        targets: ``(d, n)`` targets y, of unit scale.
        weights: ``(n,)`` inverse variances of mean 1, or ``None`` for equal ones.
    """

    def __init__(
        self, basis: Basis, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        self.basis = basis
        self.count = inputs.shape[1]
        self.linear = 1 + len(inputs)
        self.whitener = basis.whitener()
        size = self.linear + self.whitener.shape[1]
        sums = np.zeros((size + len(targets), size + len(targets)))
        for start in range(0, self.count, BLOCK_ROWS):
            part = slice(start, start + BLOCK_ROWS)
            block = inputs[:, part]
            rows = np.vstack([np.ones(block.shape[1]), block, self.whitener.T @ basis(block), targets[:, part]])
            if weights is not None:
                rows *= np.sqrt(weights[part])
            sums += rows @ rows.T
        self.gram = sums[:size, :size]
        self.cross = sums[:size, size:]
        self.squares = sums[size:, size:]
        self._choose_ridges()

    def _choose_ridges(self) -> None:
        """Choose each output's ridge λ by the marginal likelihood.

        With the k linear terms projected out, one eigendecomposition (eigenvalues e) gives, for every λ, −2 log
        evidence = (n − k) log(unexplained sum of squares) + Σ log(1 + e/λ), up to a constant.
        """
        k = self.linear
        gram = self.gram
        cross = self.cross
        inverse = psd_inverse(gram[:k, :k], LINEAR_RIDGE * self.count)
        values, vectors = np.linalg.eigh(gram[k:, k:] - gram[k:, :k] @ inverse @ gram[:k, k:])
        values = np.maximum(values, 0)
        signal = (vectors.T @ (cross[k:] - gram[k:, :k] @ inverse @ cross[:k])) ** 2
        linear_error = np.maximum(np.diag(self.squares) - (cross[:k] * (inverse @ cross[:k])).sum(axis=0), 0)
        rounding = 1e-11 * np.trace(gram[k:, k:])
        ridges = np.append(INFINITE_RIDGE, RIDGES * max(values.max(initial=0), 1e-6 * self.count) + rounding)
        unexplained = np.maximum(linear_error - (1 / (values + ridges[:, None])) @ signal, 0)
        degrees = max(self.count - k, 1)
        log_determinants = np.log1p(values / ridges[:, None]).sum(axis=1)
        loss = degrees * np.log(unexplained + VARIANCE_FLOOR * self.count) + log_determinants[:, None]
        outputs = np.arange(len(linear_error))
        least_loss = loss.min(axis=0)
        best = np.where(least_loss < loss[0] - MIN_EVIDENCE_GAIN, loss.argmin(axis=0), 0)
        # Members bend as far as the data allow, so that curvature too slight to detect still widens the interval.
        loosest = len(ridges) - 1 - (loss[::-1] <= least_loss + 1).argmax(axis=0)
        self.ridge = ridges[best]
        self.loose_ridge = ridges[loosest]
        self.curved = bool(best.any())
        self.noise = unexplained[best, outputs] / degrees + 1e-12

    def error(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        """On other rows: the sum over outputs of the log mean absolute error, which is a Laplace log score."""
        rows = np.vstack([np.ones(inputs.shape[1]), inputs, self.whitener.T @ self.basis(inputs)])
        priors = np.where(np.arange(len(rows)) < self.linear, LINEAR_RIDGE * self.count, self.ridge[:, None])
        weights = [np.linalg.solve(self.gram + np.diag(p), c) for p, c in zip(priors, self.cross.T, strict=True)]
        errors = np.abs(targets - np.array(weights) @ rows).mean(axis=1)
        return float(np.log(errors + VARIANCE_FLOOR**0.5).sum())

    def solve(self, rng: np.random.Generator) -> Mean:
        """The fitted mean. Member 0 is the posterior mean, and ``rng`` draws the other members from the posterior."""
        (size, outputs) = self.cross.shape
        k = self.linear
        weights = np.zeros((ENSEMBLE_SIZE, outputs, size))
        effective_parameters = np.zeros(outputs)
        priors = np.zeros((outputs, size))
        for i in range(outputs):
            used = size if self.ridge[i] < INFINITE_RIDGE else k
            weights[0, i, :used], effective_parameters[i], priors[i, :k] = _sparse_solve(
                self.gram[:used, :used], self.cross[:used, i], k, self.ridge[i], self.noise[i]
            )
        priors[:, k:] = self.loose_ridge[:, None]
        fitted = weights[0] @ self.cross
        scatter = self.squares - fitted - fitted.T + weights[0] @ self.gram @ weights[0].T
        noise_covariance = scatter / max(self.count - effective_parameters.max(), 1)
        shocks = psd_root(noise_covariance) @ rng.normal(size=(ENSEMBLE_SIZE - 1, outputs, size))
        shocks = shocks @ psd_root(self.gram).T
        for i, prior in enumerate(priors):  # a draw is the solution for perturbed data and a perturbed prior mean
            right_side = shocks[:, i] + np.sqrt(self.noise[i] * prior) * rng.normal(size=(ENSEMBLE_SIZE - 1, size))
            unit = 1 / np.sqrt(np.diag(self.gram) + prior)  # scaling to a unit diagonal conditions the solve
            draws = np.linalg.solve((self.gram + np.diag(prior)) * np.outer(unit, unit), (right_side * unit).T).T * unit
            draws[:, 0] -= draws @ self.gram[0] / self.count  # resampling the residuals already moves the average
            weights[1:, i] = weights[0, i] + draws
        expanded = np.concatenate([weights[:, :, :k], weights[:, :, k:] @ self.whitener.T], axis=2)
        return Mean(self.basis, expanded.astype(np.float32), effective_parameters)


def psd_root(matrix: np.ndarray) -> np.ndarray:
    """R with R Rᵀ = ``matrix``, for ``(..., k, k)`` matrices that are positive semidefinite up to rounding."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(np.maximum(values, 0))[..., None, :]


def psd_inverse(matrix: np.ndarray, ridge: np.ndarray | float) -> np.ndarray:
    """(``matrix`` + diag(``ridge``))⁻¹, positive definite even where rounding left ``matrix`` indefinite.

    Args:
        matrix: ``(..., k, k)``, positive semidefinite up to rounding.
        ridge: A positive number, or ``(k,)`` of them.
    """
    total = matrix + ridge * np.eye(matrix.shape[-1])
    diagonal = np.maximum(np.diagonal(total, axis1=-2, axis2=-1), ridge)
    unit = diagonal**-0.5  # a unit diagonal keeps a large ridge on one term from drowning the others
    values, vectors = np.linalg.eigh(total * unit[..., None] * unit[..., None, :])
    floor = np.maximum((ridge / diagonal).min(axis=-1, keepdims=True, initial=1), EIGENVALUE_ROUNDING)
    vectors *= unit[..., None]
    return (vectors / np.maximum(np.abs(values), floor)[..., None, :]) @ vectors.swapaxes(-1, -2)


def _sparse_solve(
    gram: np.ndarray, cross: np.ndarray, k: int, ridge: float, noise: float
) -> tuple[np.ndarray, float, np.ndarray]:
    """Ridge regression for one output, with a spike-and-slab prior on the linear terms.

    Most outputs depend on few inputs, and the noise in the other coefficients would add up over a long horizon. So each
    linear term is shrunk by the probability that it is there at all. For an estimate b of variance v, the odds of that
    are the mean over the slabs s of N(b; 0, s + v) / N(b; 0, v).

    Args:
        gram: ``(p, p)`` Σ φφᵀ.
        cross: ``(p,)`` Σ φy.
        k: The number of linear terms. They come first, led by the intercept, which is not shrunk.
        ridge: The ridge of the kernel terms.
        noise: The variance of the residuals.

    Returns:
        ``(p,)`` weights, their effective number, and the ``(k,)`` ridges of the linear terms for the other members.
    """
    kernel_gram = gram[k:, k:] + ridge * np.eye(len(gram) - k)
    # The Schur complement needs a solve. With a tiny ridge, the rounding of an explicit inverse can make it indefinite.
    reduced = gram[:k, :k] - gram[:k, k:] @ np.linalg.solve(kernel_gram, gram[k:, :k])
    reduced_cross = cross[:k] - gram[:k, k:] @ np.linalg.solve(kernel_gram, cross[k:])
    least_ridge = 1e-10 * gram[0, 0] + noise / 100
    prior = np.full(k, least_ridge)
    unshrunk_variance = psd_inverse(reduced, prior).diagonal()
    for _ in range(SHRINKAGE_ROUNDS):
        covariance = psd_inverse(reduced, prior)
        linear = covariance @ reduced_cross
        determined = np.clip(1 - prior * covariance.diagonal(), 1e-9, 1)
        # Each term's estimate and variance with its own prior taken away, and the others' left in.
        alone = linear / determined
        variance = noise * covariance.diagonal() / determined
        odds = np.exp(np.minimum(alone**2 / (2 * variance) * SLABS / (SLABS + variance), MAX_LOG_ODDS))
        odds = (odds * np.sqrt(variance / (SLABS + variance))).mean(axis=0)
        prior[1:] = (least_ridge + noise / variance / odds)[1:]
    weights = np.append(linear, np.linalg.solve(kernel_gram, cross[k:] - gram[k:, :k] @ linear))
    effective_parameters = determined.sum() + len(kernel_gram) - ridge * np.trace(np.linalg.inv(kernel_gram))
    # Members keep part of the uncertainty about a dropped term, and most of it where inputs are collinear.
    return weights, effective_parameters, np.minimum(prior, 2 / unshrunk_variance) + noise
