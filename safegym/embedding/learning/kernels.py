"""Kernels, and the Nyström features that stand in for them on large logs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.errors import ArgumentError

Kernel = str | Callable[[np.ndarray, np.ndarray], Any]
NAMES = ("gaussian", "laplacian", "polynomial", "linear")
MIN_EXPONENT = -40
"""Kernel values are floored at the exponential of this, since subnormal numbers are slow."""
MAX_SEEDING_POINTS = 2048
"""Centres are chosen among at most this many points."""


@dataclass(frozen=True, eq=False)
class Basis:
    """The features k(c_i, z) of inputs z, each input first multiplied by its ``stretch``, an inverse bandwidth."""

    kernel: Kernel
    centres: np.ndarray
    """``(D, m)``, not stretched."""
    stretch: np.ndarray
    """``(D,)`` inverse bandwidths."""

    def __len__(self) -> int:
        return self.centres.shape[1]

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """``(m, n)`` features of ``(D, n)`` inputs, in the inputs' precision."""
        stretch = self.stretch[:, None].astype(inputs.dtype)
        centres = self.centres * stretch
        points = inputs * stretch
        if callable(self.kernel):
            return _call_user_kernel(self.kernel, centres.T, points.T)
        point_ones = np.ones((1, points.shape[1]), points.dtype)
        centre_ones = np.ones((1, len(self)), points.dtype)
        if self.kernel == "polynomial":  # (1 + c·z)³
            base = np.vstack([centres, centre_ones]).T @ np.vstack([points, point_ones])
            return np.multiply(base, base * base, out=base)
        # One product gives -|c - z|² / 2, with no further pass over the large array.
        left = np.vstack([centres, -0.5 * (centres * centres).sum(axis=0), centre_ones])
        right = np.vstack([points, point_ones, -0.5 * (points * points).sum(axis=0)])
        exponent = left.T @ right
        if self.kernel == "laplacian":  # exp(-|c - z|)
            exponent = -np.sqrt(2 * np.abs(exponent))
        return np.exp(np.maximum(exponent, MIN_EXPONENT, out=exponent), out=exponent)

    def whitener(self) -> np.ndarray:
        """``(m, r)`` matrix T for which the features Tᵀ k(z) have the kernel as their inner product."""
        values, vectors = np.linalg.eigh(self(self.centres.astype(float)))
        kept = values > 1e-8 * values.max(initial=0)
        return vectors[:, kept] / np.sqrt(values[kept])


def _call_user_kernel(kernel: Callable[..., Any], left: np.ndarray, right: np.ndarray) -> np.ndarray:
    values = np.asarray(kernel(left, right), right.dtype)
    if values.shape != (len(left), len(right)) or not np.isfinite(values).all():
        raise ArgumentError(
            f"The kernel returned shape {values.shape}, or a value that is not finite, for batches of {len(left)} and "
            f"{len(right)} rows. It must take (a, D) and (b, D) and return (a, b) numbers."
        )
    return values


def kmeans_plus_plus(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose centres by k-means++ seeding: each with a probability proportional to its squared distance from the
    others.

    Args:
        points: ``(D, n)`` points.
        count: The most centres.
        rng: For the draws.

    Returns:
        ``(D, c)`` distinct points, with c ≤ ``count``. Any prefix of them covers the points, tails included.
    """
    points = points[:, rng.permutation(points.shape[1])[:MAX_SEEDING_POINTS]]
    chosen = [0]
    distances = np.full(points.shape[1], np.inf)
    for draw in rng.random(count - 1):
        np.minimum(distances, ((points - points[:, chosen[-1], None]) ** 2).sum(axis=0), out=distances)
        mass = distances.cumsum()
        if not mass[-1]:
            break
        chosen.append(int(mass.searchsorted(draw * mass[-1], side="right")))
    return points[:, chosen]
