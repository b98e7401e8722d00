"""The weights of the thesis's Algorithm 1. For speed, nearby queries share one matrix product.

That product leaves out the kernel values and the weights that are below the rounding error.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.linalg import get_lapack_funcs

from safegym.errors import ArgumentError

TILE_ROWS = 200
"""The most queries that share a product."""
UNDERFLOW = 745.0
"""exp(−x) is 0 in double precision past this."""


class Weights:
    """β(z) = W k(z) / Σ|W k(z)|, with W = (G + λMI)⁻¹ (Thorpe, 2019, eq. 2.7 to 2.10).

    Args:
        points: ``(M, D)`` logged pairs of a state and an action.
        sigma: The width σ of the Gaussian kernel.
        regularization: λ.

    Raises:
        ArgumentError: If λ is so small that the matrix is singular.
    """

    def __init__(self, points: np.ndarray, sigma: float, regularization: float) -> None:
        self.sigma = sigma
        self.centre = points.mean(axis=0, dtype=float)
        self.points = (points - self.centre) / sigma
        self.half_norms = 0.5 * np.einsum("ij,ij->i", self.points, self.points)
        # The condition number is at most 1 + 1/λ, so single precision is enough unless λ is small.
        self.dtype: type[np.floating] = np.float32 if regularization >= 0.1 else np.float64
        self.epsilon = float(np.finfo(self.dtype).eps)
        # A kernel value below exp(-cutoff) times the largest is lost in rounding.
        self.cutoff = -np.log(self.epsilon * min(regularization, 1))
        gram = self._kernel(self._exponents(self.points, slice(None))) / (regularization * len(points))
        gram[np.diag_indices_from(gram)] += 1  # the factor 1/λM cancels in β
        # LAPACK inverts in place through the Cholesky factor, and fills only the upper triangle.
        factorise, invert = get_lapack_funcs(("potrf", "potri"), (gram,))
        factor, failed = factorise(gram.T, overwrite_a=True)
        if failed:
            raise ArgumentError(f"The Gram matrix is singular at regularization={regularization:g}. Give a larger one.")
        upper = invert(factor, overwrite_c=True)[0]
        self.inverse = np.ascontiguousarray(upper + upper.T)
        self.inverse[np.diag_indices_from(gram)] /= 2

    def _exponents(self, queries: np.ndarray, near: np.ndarray | slice) -> np.ndarray:
        """``(n, p)`` values of −‖query − point‖² / 2, for the p logged points that ``near`` selects."""
        exponents = queries @ self.points[near].T
        exponents -= self.half_norms[near]
        exponents -= 0.5 * np.einsum("ij,ij->i", queries, queries)[:, None]
        return exponents

    def _kernel(self, exponents: np.ndarray) -> np.ndarray:
        """The exponential, floored well below the cutoff. It may overwrite its argument."""
        values = exponents.astype(self.dtype, copy=False)
        return np.exp(np.maximum(values, -self.cutoff - 8, out=values), out=values)  # subnormal numbers are slow

    def average(self, queries: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weighted sum Σ_i β_i(z) values_i at each query z.

        Args:
            queries: ``(n, D)`` pairs of a state and an action.
            values: ``(M,)``, one for each logged point.

        Returns:
            ``(n,)`` sums, and ``(n,)`` booleans that mark the queries whose kernel values all underflow. Their sum is
            0.
        """
        queries = (queries - self.centre) / self.sigma
        values = values.astype(self.dtype)
        sums = np.zeros(len(queries))
        underflows = np.zeros(len(queries), bool)
        for rows in _tiles(queries, np.arange(len(queries))):
            tile = queries[rows]
            # The distance to the tile's bounding box gives a lower bound on half the squared distance to any query in
            # it.
            gaps = np.maximum(np.maximum(tile.min(axis=0) - self.points, self.points - tile.max(axis=0)), 0)
            lower_bounds = 0.5 * np.einsum("ij,ij->i", gaps, gaps)
            farthest = 2.0  # a guess at how far past that bound a query's closest point lies
            for _ in range(2):  # a second time if some query's closest point was farther than supposed
                near = np.flatnonzero(lower_bounds <= lower_bounds.min() + farthest + self.cutoff)
                exponents = self._exponents(tile, near)
                largest = exponents.max(axis=1, keepdims=True)
                if -largest.min() <= lower_bounds.min() + farthest:
                    break
                farthest = -largest.min()
            exponents -= largest  # a common factor cancels in β
            kernel = self._kernel(exponents)
            inverse = self.inverse[near]
            relevant = np.flatnonzero(kernel.max(axis=0) @ np.abs(inverse) > self.epsilon)
            beta = kernel @ inverse.take(relevant, axis=1)
            sums[rows] = (beta @ values[relevant]) / (np.abs(beta, out=beta) @ np.ones(len(relevant), self.dtype))
            underflows[rows] = largest[:, 0] < -UNDERFLOW
        return np.where(underflows, 0, sums), underflows


def _tiles(points: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of rows that lie close together, by halving along the widest column."""
    if len(rows) <= TILE_ROWS:
        yield rows
        return
    part = points[rows]
    # About 100 rows are enough to find the widest column.
    widest = np.ptp(part[:: len(rows) // 100], axis=0).argmax()
    order = np.argpartition(part[:, widest], len(rows) // 2)
    for half in np.split(rows[order], [len(rows) // 2]):
        yield from _tiles(points, half)
