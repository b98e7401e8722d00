"""Kernels, and the Nyström features that stand in for them on large logs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.errors import ArgumentError

Kernel = str | Callable[[np.ndarray, np.ndarray], Any]
NAMES = ("gaussian", "laplacian", "polynomial", "linear")


@dataclass(frozen=True, eq=False)
class Basis:
    """The features k(c_i, z) of inputs z, each input first multiplied by its ``stretch``, an inverse bandwidth."""

    kernel: Kernel
    centres: np.ndarray
    """``(D, m)``, not stretched."""
    stretch: np.ndarray
    """``(D,)``."""

    def __len__(self) -> int:
        return self.centres.shape[1]

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """``(m, n)`` features of ``(D, n)`` inputs, in the inputs' precision."""
        stretch = self.stretch[:, None].astype(inputs.dtype)
        centres, points = self.centres * stretch, inputs * stretch
        if callable(self.kernel):
            return _checked(self.kernel, centres.T, points.T)
        ones = np.ones((1, points.shape[1]), points.dtype), np.ones((1, len(self)), points.dtype)
        if self.kernel == "polynomial":
            base = np.vstack([centres, ones[1]]).T @ np.vstack([points, ones[0]])
            return np.multiply(base, base * base, out=base)
        # One product gives -|c - z|² / 2, with no further pass over the large array.
        left = np.vstack([centres, -0.5 * (centres * centres).sum(axis=0), ones[1]])
        exponent = left.T @ np.vstack([points, ones[0], -0.5 * (points * points).sum(axis=0)])
        if self.kernel == "laplacian":
            exponent = -np.sqrt(2 * np.abs(exponent))
        return np.exp(np.maximum(exponent, -40, out=exponent), out=exponent)  # subnormal numbers are slow

    def whitener(self) -> np.ndarray:
        """``(m, r)`` matrix T for which the features Tᵀ k(z) have the kernel as their inner product."""
        values, vectors = np.linalg.eigh(self(self.centres.astype(float)))
        kept = values > 1e-8 * values.max(initial=0)
        return vectors[:, kept] / np.sqrt(values[kept])


def _checked(kernel: Callable[..., Any], left: np.ndarray, right: np.ndarray) -> np.ndarray:
    values = np.asarray(kernel(left, right), right.dtype)
    if values.shape != (len(left), len(right)) or not np.isfinite(values).all():
        raise ArgumentError(
            f"The kernel returned shape {values.shape}, or a value that is not finite, for batches of {len(left)} and "
            f"{len(right)} rows. It must take (a, D) and (b, D) and return (a, b) numbers."
        )
    return values


def spread_out(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to ``count`` distinct columns of ``(D, n)``. Any prefix covers the points, tails included (k-means++)."""
    points = points[:, rng.permutation(points.shape[1])[:2048]]
    chosen, distances = [0], np.full(points.shape[1], np.inf)
    for draw in rng.random(count - 1):
        np.minimum(distances, ((points - points[:, chosen[-1], None]) ** 2).sum(axis=0), out=distances)
        mass = distances.cumsum()
        if not mass[-1]:
            break
        chosen.append(int(mass.searchsorted(draw * mass[-1], side="right")))
    return points[:, chosen]
