"""The conditional mean: linear terms plus kernel ridge regression, with the ridge chosen by the evidence.

The evidence is the marginal likelihood of the equivalent Gaussian process, whose posterior also gives the members.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.kernels import Basis
from safegym.embedding.learning.members import MEMBERS, among, runs

BLOCK = 2048
FINEST = 1e-7
"""A residual variance this far below the target's is as good as none, and not worth more features."""
DECISIVE = 3.0
"""The gain in twice the log evidence that the kernel part must bring."""
SLABS = np.array([[1.0], [1e-2], [1e-4]])
"""Variances of a coefficient that is there, each as likely as the others."""
RIDGES = np.logspace(3, -11, 43)
EIGENVALUE_ROUNDING = 1e-14
"""Of a matrix with a unit diagonal, in double precision."""


@dataclass(frozen=True, eq=False)
class Mean:
    """m(z) = W [1, z, k(z)]. Member 0 is the estimate; the others are draws from its posterior."""

    basis: Basis
    weights: np.ndarray
    """``(MEMBERS, d, 1 + D + m)``."""
    freedom: np.ndarray
    """``(d,)`` effective numbers of parameters."""

    def __call__(self, inputs: np.ndarray, members: np.ndarray | int = 0) -> np.ndarray:
        """``(d, n)`` means of ``(D, n)`` inputs."""
        means = np.empty((self.weights.shape[1], inputs.shape[1]), np.float32)
        linear = 1 + len(inputs)
        curved = np.count_nonzero(self.weights[:, :, linear:], axis=(1, 2))
        for start in range(0, inputs.shape[1], BLOCK):
            block, out = inputs[:, start : start + BLOCK], means[:, start : start + BLOCK]
            parts = runs(among(members, slice(start, start + BLOCK)))
            features = self.basis(block) if any(curved[member] for member, _ in parts) else None
            for member, part in parts:
                weights = self.weights[member]
                out[:, part] = weights[:, 1:linear] @ block[:, part] + weights[:, :1]
                if features is not None:
                    out[:, part] += weights[:, linear:] @ features[:, part]
        return means


class NormalEquations:
    """The normal equations of one basis, and the ridge that each output's evidence prefers.

    Inputs ``(D, n)`` and targets ``(d, n)`` have unit scale. Any ``(n,)`` weights are inverse variances of mean 1.
    """

    def __init__(
        self, basis: Basis, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        self.basis, self.count, self.linear = basis, inputs.shape[1], 1 + len(inputs)
        self.whitener = basis.whitener()
        size = self.linear + self.whitener.shape[1]
        sums = np.zeros((size + len(targets), size + len(targets)))
        for start in range(0, self.count, BLOCK):
            part = slice(start, start + BLOCK)
            block = inputs[:, part]
            rows = np.vstack([np.ones(block.shape[1]), block, self.whitener.T @ basis(block), targets[:, part]])
            if weights is not None:
                rows *= np.sqrt(weights[part])
            sums += rows @ rows.T
        self.gram, self.cross, self.squares = sums[:size, :size], sums[:size, size:], sums[size:, size:]
        self._choose_ridges()

    def _choose_ridges(self) -> None:
        """With the linear terms projected out, one eigendecomposition gives the evidence of every ridge."""
        k, gram, cross = self.linear, self.gram, self.cross
        inverse = psd_inverse(gram[:k, :k], 1e-9 * self.count)
        values, vectors = np.linalg.eigh(gram[k:, k:] - gram[k:, :k] @ inverse @ gram[:k, k:])
        values = np.maximum(values, 0)
        signal = (vectors.T @ (cross[k:] - gram[k:, :k] @ inverse @ cross[:k])) ** 2
        plain = np.maximum(np.diag(self.squares) - (cross[:k] * (inverse @ cross[:k])).sum(axis=0), 0)
        rounding = 1e-11 * np.trace(gram[k:, k:])
        ridges = np.append(1e30, RIDGES * max(values.max(initial=0), 1e-6 * self.count) + rounding)
        left = np.maximum(plain - (1 / (values + ridges[:, None])) @ signal, 0)
        spare = max(self.count - k, 1)
        loss = spare * np.log(left + FINEST * self.count) + np.log1p(values / ridges[:, None]).sum(axis=1)[:, None]
        outputs, least = np.arange(len(plain)), loss.min(axis=0)
        best = np.where(least < loss[0] - DECISIVE, loss.argmin(axis=0), 0)
        # Members bend as far as the data allow, so that curvature too slight to detect still widens the interval.
        loosest = len(ridges) - 1 - (loss[::-1] <= least + 1).argmax(axis=0)
        self.ridge, self.loose_ridge, self.curved = ridges[best], ridges[loosest], bool(best.any())
        self.noise = left[best, outputs] / spare + 1e-12

    def error(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        """On other rows: the sum over outputs of the log mean absolute error, which is a Laplace log score."""
        rows = np.vstack([np.ones(inputs.shape[1]), inputs, self.whitener.T @ self.basis(inputs)])
        priors = np.where(np.arange(len(rows)) < self.linear, 1e-9 * self.count, self.ridge[:, None])
        weights = [np.linalg.solve(self.gram + np.diag(p), c) for p, c in zip(priors, self.cross.T, strict=True)]
        return float(np.log(np.abs(targets - np.array(weights) @ rows).mean(axis=1) + FINEST**0.5).sum())

    def solve(self, rng: np.random.Generator) -> Mean:
        (size, outputs), k = self.cross.shape, self.linear
        weights, freedom, priors = np.zeros((MEMBERS, outputs, size)), np.zeros(outputs), np.zeros((outputs, size))
        for i in range(outputs):
            used = size if self.ridge[i] < 1e30 else k
            weights[0, i, :used], freedom[i], priors[i, :k] = _sparse_solve(
                self.gram[:used, :used], self.cross[:used, i], k, self.ridge[i], self.noise[i]
            )
        priors[:, k:] = self.loose_ridge[:, None]
        fitted = weights[0] @ self.cross
        scatter = self.squares - fitted - fitted.T + weights[0] @ self.gram @ weights[0].T
        shocks = psd_root(scatter / max(self.count - freedom.max(), 1)) @ rng.normal(size=(MEMBERS - 1, outputs, size))
        shocks = shocks @ psd_root(self.gram).T
        for i, prior in enumerate(priors):  # a draw is the solution for perturbed data and a perturbed prior mean
            pull = shocks[:, i] + np.sqrt(self.noise[i] * prior) * rng.normal(size=(MEMBERS - 1, size))
            unit = 1 / np.sqrt(np.diag(self.gram) + prior)
            draws = np.linalg.solve((self.gram + np.diag(prior)) * np.outer(unit, unit), (pull * unit).T).T * unit
            draws[:, 0] -= draws @ self.gram[0] / self.count  # resampling the residuals already moves the average
            weights[1:, i] = weights[0, i] + draws
        expanded = np.concatenate([weights[:, :, :k], weights[:, :, k:] @ self.whitener.T], axis=2)
        return Mean(self.basis, expanded.astype(np.float32), freedom)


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
    """Ridge weights, their effective number, and the ``(k,)`` ridges of the linear terms for the other members.

    Most outputs depend on few inputs, and the noise in the other coefficients would add up over a long horizon. So
    each linear term is shrunk by the probability that it is there at all, under a spike-and-slab prior.
    """
    kernel_gram = gram[k:, k:] + ridge * np.eye(len(gram) - k)
    # The Schur complement needs a solve. With a tiny ridge, the rounding of an explicit inverse can make it indefinite.
    reduced = gram[:k, :k] - gram[:k, k:] @ np.linalg.solve(kernel_gram, gram[k:, :k])
    pull = cross[:k] - gram[:k, k:] @ np.linalg.solve(kernel_gram, cross[k:])
    least = 1e-10 * gram[0, 0] + noise / 100
    prior = np.full(k, least)
    broad = psd_inverse(reduced, prior).diagonal()
    for _ in range(10):
        covariance = psd_inverse(reduced, prior)
        linear, determined = covariance @ pull, np.clip(1 - prior * covariance.diagonal(), 1e-9, 1)
        # Each term's estimate and variance with its own prior taken away, and the others' left in.
        alone, variance = linear / determined, noise * covariance.diagonal() / determined
        odds = np.exp(np.minimum(alone**2 / (2 * variance) * SLABS / (SLABS + variance), 60))
        odds = (odds * np.sqrt(variance / (SLABS + variance))).mean(axis=0)
        prior[1:] = (least + noise / variance / odds)[1:]
    weights = np.append(linear, np.linalg.solve(kernel_gram, cross[k:] - gram[k:, :k] @ linear))
    freedom = determined.sum() + len(kernel_gram) - ridge * np.trace(np.linalg.inv(kernel_gram))
    # Members keep part of the doubt about a dropped term, and so most of it where inputs move together in the log.
    return weights, freedom, np.minimum(prior, 2 / broad) + noise
