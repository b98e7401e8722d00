"""Choosing the kernel, its bandwidths and its number of centres, by the error on held-out episodes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from safegym.embedding.learning.kernels import Basis, Kernel, kmeans_plus_plus
from safegym.embedding.learning.mean import VARIANCE_FLOOR, NormalEquations

SEARCH_ROWS = 4000
"""The most training rows in the search. Candidates are scored on half as many."""
SIZES = (48, 128, 320)
"""Numbers of centres. With no more rows than centres, the solve is exact."""
FEW_INPUTS = 5
"""With more, one bandwidth for all may be too blunt to show which inputs matter."""
WORTHWHILE = 0.04
"""More centres slow every later step, so they must cut the error by this share."""
SCREENING_BINS = 8
"""Quantile bins of an input, among which the mean residual is compared."""
CURVATURE_THRESHOLD = 25
"""With no curvature the statistic is chi-squared with 6 degrees of freedom, which seldom passes this."""
LEAST_STRETCH = 0.03
"""Every input keeps this share of the largest inverse bandwidth."""


def held_out(episode_ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``(n,)`` booleans: a third of the episodes, or, where there are few, of the stretches of the log."""
    _, episode_ids, sizes = np.unique(episode_ids, return_inverse=True, return_counts=True)
    if sizes.max() > len(episode_ids) / 6:
        # One episode is too large a part of the log, so cut the log into 24 stretches instead.
        episode_ids = np.arange(len(episode_ids)) * 24 // len(episode_ids)
    return rng.permutation(episode_ids.max() + 1)[episode_ids] % 3 == 0


def choose_basis(
    inputs: np.ndarray, targets: np.ndarray, held: np.ndarray, kernel: Kernel | None, rng: np.random.Generator
) -> Basis:
    """Search greedily for the kernel, then the inputs that matter, then the number of centres.

    Args:
        inputs: ``(D, n)`` inputs of unit scale.
        targets: ``(d, n)`` targets of unit scale.
        held: ``(n,)`` booleans that mark the validation rows.
        kernel: The user's kernel, or ``None`` to choose one.
        rng: Chooses rows and centres.

    Returns:
        The basis with the least validation error. It has no centres if the mean is to be linear, or the rows are too
        few.
    """
    rows, tests = (rng.permutation(np.flatnonzero(side))[:SEARCH_ROWS] for side in (~held, held))
    scored = tests[: SEARCH_ROWS // 2]
    training = (inputs[:, rows], targets[:, rows])
    validation = (inputs[:, scored], targets[:, scored])
    unit = np.full(len(inputs), max(len(inputs), 1) ** -0.5)
    if kernel == "linear" or not len(inputs) or len(rows) < 2 * len(inputs) + 8 or len(tests) < 4:
        return Basis("gaussian", inputs[:, :0], unit)

    def best_of(*bases: Basis) -> tuple[float, NormalEquations]:
        """The least validation error among the bases, and that fit."""
        fits = (NormalEquations(basis, *training) for basis in bases)
        return min(((fit.error(*validation), fit) for fit in fits), key=lambda pair: pair[0])

    def scaled(kind: Kernel, stretch: np.ndarray, count: int, *factors: float) -> list[Basis]:
        """Bases that share ``count`` centres, with the inverse bandwidths multiplied by each factor."""
        centres = kmeans_plus_plus(inputs * stretch[:, None], count, rng) / stretch[:, None]
        basis = Basis(kind, centres.astype(np.float32), stretch)
        return [replace(basis, stretch=stretch * factor) for factor in factors]

    if kernel is None:
        wide, narrow, polynomial, laplacian = scaled("gaussian", unit, SIZES[0], 0.7, 1.5, 1, 0.5)
        polynomial = replace(polynomial, kernel="polynomial")
        laplacian = replace(laplacian, kernel="laplacian")
        error, best = best_of(wide, narrow, polynomial, laplacian)
    else:
        error, best = best_of(*scaled(kernel, unit, SIZES[0], 0.7, 0.3, 1.5))
    if len(inputs) > FEW_INPUTS and (stretch := _screened(*training)) is not None:
        focused = best_of(*scaled(kernel or "gaussian", stretch, SIZES[0], 0.7, 1.5))
        error, best = min((error, best), focused, key=lambda pair: pair[0])
    if not best.curved:
        return best.basis
    for count in SIZES[1:]:
        factors = [0.5, 1, 1.6] if count < SIZES[-1] else [1.2]
        larger_error, larger = best_of(*scaled(best.basis.kernel, best.basis.stretch, count, *factors))
        if larger_error > error - WORTHWHILE:
            break
        error = larger_error
        best = larger
    return best.basis


def _screened(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    """``(D,)`` stretches that favour the inputs along which a linear fit's residuals bend; ``None`` if none do."""
    design = np.vstack([np.ones(inputs.shape[1]), inputs])
    residuals = targets - np.linalg.lstsq(design.T, targets.T)[0].T @ design
    residuals /= residuals.std(axis=1, keepdims=True) + VARIANCE_FLOOR**0.5
    curvature = np.zeros(len(inputs))
    for i, values in enumerate(inputs):
        edges = np.quantile(values, np.arange(1, SCREENING_BINS) / SCREENING_BINS)
        bins = np.searchsorted(edges, values) == np.arange(SCREENING_BINS)[:, None]
        squares = ((residuals @ bins.T) ** 2 / np.maximum(bins.sum(axis=1), 1)).sum(axis=1)
        curvature[i] = max(squares.max() - CURVATURE_THRESHOLD, 0) ** 0.25
    stretch = np.maximum(curvature, LEAST_STRETCH * curvature.max())
    return stretch / np.linalg.norm(stretch) if curvature.any() else None
