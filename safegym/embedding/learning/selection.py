"""Choosing the kernel, its bandwidths and its number of centres, by the error on held-out episodes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from safegym.embedding.learning.kernels import Basis, Kernel, spread_out
from safegym.embedding.learning.mean import FINEST, NormalEquations

SEARCH_ROWS = 4000
SIZES = (48, 128, 320)
"""Numbers of centres. With no more rows than centres, the solve is exact."""
FEW_INPUTS = 5
"""With more, one bandwidth for all may be too blunt to show which inputs matter."""
WORTHWHILE = 0.04
"""More centres slow every later step, so they must cut the error by this share."""


def held_out(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``(n,)`` booleans: a third of the episodes, or, where there are few, of the stretches of the log."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if sizes.max() > len(groups) / 6:
        groups = np.arange(len(groups)) * 24 // len(groups)
    return rng.permutation(groups.max() + 1)[groups] % 3 == 0


def choose_basis(
    inputs: np.ndarray, targets: np.ndarray, held: np.ndarray, kernel: Kernel | None, rng: np.random.Generator
) -> Basis:
    """For ``(D, n)`` inputs and ``(d, n)`` targets of unit scale."""
    rows, tests = (rng.permutation(np.flatnonzero(side))[:SEARCH_ROWS] for side in (~held, held))
    training, trial = (inputs[:, rows], targets[:, rows]), (inputs[:, tests[:2000]], targets[:, tests[:2000]])
    unit = np.full(len(inputs), max(len(inputs), 1) ** -0.5)
    if kernel == "linear" or not len(inputs) or len(rows) < 2 * len(inputs) + 8 or len(tests) < 4:
        return Basis("gaussian", inputs[:, :0], unit)

    def best_of(*bases: Basis) -> tuple[float, NormalEquations]:
        fits = (NormalEquations(basis, *training) for basis in bases)
        return min(((fit.error(*trial), fit) for fit in fits), key=lambda pair: pair[0])

    def scaled(kind: Kernel, stretch: np.ndarray, count: int, *factors: float) -> list[Basis]:
        centres = spread_out(inputs * stretch[:, None], count, rng) / stretch[:, None]
        basis = Basis(kind, centres.astype(np.float32), stretch)
        return [replace(basis, stretch=stretch * factor) for factor in factors]

    if kernel is None:
        first = scaled("gaussian", unit, SIZES[0], 0.7, 1.5, 1, 0.5)
        error, best = best_of(*first[:2], replace(first[2], kernel="polynomial"), replace(first[3], kernel="laplacian"))
    else:
        error, best = best_of(*scaled(kernel, unit, SIZES[0], 0.7, 0.3, 1.5))
    if len(inputs) > FEW_INPUTS and (stretch := _screened(*training)) is not None:
        focused = best_of(*scaled(kernel or "gaussian", stretch, SIZES[0], 0.7, 1.5))
        error, best = min((error, best), focused, key=lambda pair: pair[0])
    for count in SIZES[1:] if best.curved else ():
        factors = [0.5, 1, 1.6] if count < SIZES[-1] else [1.2]
        lower, larger = best_of(*scaled(best.basis.kernel, best.basis.stretch, count, *factors))
        if lower > error - WORTHWHILE:
            break
        error = lower
        best = larger
    return best.basis


def _screened(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    """``(D,)`` stretches that favour the inputs along which a linear fit's residuals bend; ``None`` if none do."""
    design = np.vstack([np.ones(inputs.shape[1]), inputs])
    residuals = targets - np.linalg.lstsq(design.T, targets.T)[0].T @ design
    residuals /= residuals.std(axis=1, keepdims=True) + FINEST**0.5
    bends = np.zeros(len(inputs))
    for i, line in enumerate(inputs):
        bins = np.searchsorted(np.quantile(line, np.arange(1, 8) / 8), line) == np.arange(8)[:, None]
        squares = ((residuals @ bins.T) ** 2 / np.maximum(bins.sum(axis=1), 1)).sum(axis=1)
        bends[i] = max(squares.max() - 25, 0) ** 0.25  # chi-squared with 6 degrees of freedom seldom passes 25
    stretch = np.maximum(bends, 0.03 * bends.max())
    return stretch / np.linalg.norm(stretch) if bends.any() else None
