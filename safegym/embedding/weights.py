"""Algorithm 1 of the thesis, quickly: nearby queries share one product, which skips what rounding would lose."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.linalg import get_lapack_funcs

from safegym.errors import ArgumentError

TILE = 200
UNDERFLOW = 745.0
"""exp(−x) is 0 in double precision past this."""


class Weights:
    """β(z) = W k(z) / Σ|W k(z)|, with W = (G + λMI)⁻¹, over M logged points ``(M, D)``."""

    def __init__(self, points: np.ndarray, sigma: float, regularization: float) -> None:
        self.sigma, self.centre = sigma, points.mean(axis=0, dtype=float)
        self.points = (points - self.centre) / sigma
        self.halves = 0.5 * np.einsum("ij,ij->i", self.points, self.points)
        # The condition number is at most 1 + 1/λ, so single precision is enough unless λ is small.
        self.dtype: type[np.floating] = np.float32 if regularization >= 0.1 else np.float64
        self.tiny = float(np.finfo(self.dtype).eps)
        self.depth = -np.log(self.tiny * min(regularization, 1))
        gram = self._kernel(self._exponents(self.points, slice(None))) / (regularization * len(points))
        gram[np.diag_indices_from(gram)] += 1  # the factor 1/λM cancels in β
        factorise, invert = get_lapack_funcs(("potrf", "potri"), (gram,))
        factor, failed = factorise(gram.T, overwrite_a=True)
        if failed:
            raise ArgumentError(f"The Gram matrix is singular at regularization={regularization:g}. Give a larger one.")
        upper = invert(factor, overwrite_c=True)[0]
        self.inverse = np.ascontiguousarray(upper + upper.T)
        self.inverse[np.diag_indices_from(gram)] /= 2

    def _exponents(self, queries: np.ndarray, near: np.ndarray | slice) -> np.ndarray:
        exponents = queries @ self.points[near].T
        exponents -= self.halves[near]
        exponents -= 0.5 * np.einsum("ij,ij->i", queries, queries)[:, None]
        return exponents

    def _kernel(self, exponents: np.ndarray) -> np.ndarray:
        values = exponents.astype(self.dtype, copy=False)
        return np.exp(np.maximum(values, -self.depth - 8, out=values), out=values)  # subnormal numbers are slow

    def average(self, queries: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``(n,)`` sums Σ β_i values_i, and whether every kernel value of the query underflows."""
        queries, values = (queries - self.centre) / self.sigma, values.astype(self.dtype)
        sums, lost = np.zeros(len(queries)), np.zeros(len(queries), bool)
        for rows in _tiles(queries, np.arange(len(queries))):
            tile = queries[rows]
            gaps = np.maximum(np.maximum(tile.min(axis=0) - self.points, self.points - tile.max(axis=0)), 0)
            floors, farthest = 0.5 * np.einsum("ij,ij->i", gaps, gaps), 2.0
            for _ in range(2):  # a second time if some query's closest point was farther than supposed
                near = np.flatnonzero(floors <= floors.min() + farthest + self.depth)
                exponents = self._exponents(tile, near)
                tops = exponents.max(axis=1, keepdims=True)
                if -tops.min() <= floors.min() + farthest:
                    break
                farthest = -tops.min()
            exponents -= tops  # a common factor cancels in β
            kernel, inverse = self._kernel(exponents), self.inverse[near]
            felt = np.flatnonzero(kernel.max(axis=0) @ np.abs(inverse) > self.tiny)
            beta = kernel @ inverse.take(felt, axis=1)
            sums[rows] = (beta @ values[felt]) / (np.abs(beta, out=beta) @ np.ones(len(felt), self.dtype))
            lost[rows] = tops[:, 0] < -UNDERFLOW
        return np.where(lost, 0, sums), lost


def _tiles(points: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of rows that lie close together, by halving along the widest column."""
    if len(rows) <= TILE:
        yield rows
        return
    part = points[rows]
    order = np.argpartition(part[:, np.ptp(part[:: len(rows) // 100], axis=0).argmax()], len(rows) // 2)
    for half in np.split(rows[order], [len(rows) // 2]):
        yield from _tiles(points, half)
