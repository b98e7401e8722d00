"""Jumps, contacts and switches: *modes* of transitions that follow different linear models, and the planes between
them.
"""

from __future__ import annotations

import numpy as np

from safegym.embedding.learning.columns import with_ones

MAX_MODES = 4
OUTLYING = 5.0
"""A row that is this many robust standard deviations from a mode's fit is left for a later mode."""
MIN_SPREAD = 0.01
"""The least standard deviation of a mode's residuals, for changes of unit scale."""
SAMPLE_ROWS = 8000
"""The most rows on which modes are sought."""
MEDIAN_TO_SIGMA = 1.48
"""The standard deviation of a normal variable, over its median absolute deviation."""
TRIMMING_ROUNDS = 8
"""Refits in least trimmed squares."""
ROWS_PER_CLASS = 4000
"""The most rows of either class in a logistic regression."""
NEWTON_STEPS = 15
"""Iterations of that regression."""
LOGISTIC_RIDGE = 1e-3
"""Keeps its weights finite where a plane separates the classes exactly."""


def find_modes(
    inputs: np.ndarray, targets: np.ndarray, resolutions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Label each transition with its mode. Each mode is the linear model that fits most of the rows that remain.

    Args:
        inputs: ``(D, n)`` encoded states and actions.
        targets: ``(d, n)`` changes of state, of unit scale.
        resolutions: ``(d,)`` steps of the quantised columns, else 0. No mode is much narrower, so that one step of a
            sensor is not taken for a jump.
        rng: Chooses the sample.

    Returns:
        ``(n,)`` labels from 0. All are 0 if one model fits.
    """
    narrowest = np.maximum(resolutions / 2, MIN_SPREAD)
    design = with_ones(inputs)
    sample = rng.permutation(inputs.shape[1])[:SAMPLE_ROWS]
    rest = sample
    enough = 2 * len(design)
    fits: list[tuple[np.ndarray, np.ndarray, float]] = []
    while len(rest) >= enough and len(fits) < MAX_MODES:
        last = len(fits) == MAX_MODES - 1 or len(rest) < 3 * enough
        slope, spread = _fit_mode(design[:, rest], targets[:, rest], narrowest, trimmed=not last)
        outlying = (np.abs(targets[:, rest] - slope @ design[:, rest]) > OUTLYING * spread).any(axis=0)
        fits.append((slope, spread, max(len(rest) - outlying.sum(), 1) / len(sample)))
        rest = rest[outlying]
    if len(fits) < 2:
        return np.zeros(inputs.shape[1], np.intp)
    # The negative log likelihood of Student's t with 15 degrees of freedom, (15 + 1)/2 log(1 + r²/15). Its heavy tails
    # give a row that fits no mode to the widest one.
    costs = [
        (8 * np.log1p(((targets - slope @ design) / spread) ** 2 / 15) + np.log(spread)).sum(axis=0) - np.log(share)
        for slope, spread, share in fits
    ]
    # Drop the modes that win too few rows to fit a linear model.
    used = np.bincount(np.argmin(costs, axis=0), minlength=len(fits)) >= len(design) + 2
    return np.argmin([cost for cost, use in zip(costs, used, strict=True) if use] or costs[:1], axis=0)


def _fit_mode(
    design: np.ndarray, targets: np.ndarray, narrowest: np.ndarray, trimmed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """``(d, 1 + D)`` slopes and ``(d, 1)`` spreads. Trimming refits on the closer half (least trimmed squares)."""
    design = design.astype(float)
    targets = targets.astype(float)
    kept = np.ones(design.shape[1], bool)
    for iteration in range(TRIMMING_ROUNDS if trimmed else 1):
        part = design[:, kept]
        slope = np.linalg.solve(part @ part.T + 1e-6 * np.eye(len(part)), part @ targets[:, kept].T).T
        errors = np.abs(targets - slope @ design)
        typical = MEDIAN_TO_SIGMA * np.median(errors, axis=1) if trimmed else np.sqrt((errors**2).mean(axis=1))
        spread = np.maximum(typical, narrowest)[:, None]
        distances = (errors / spread).max(axis=0)
        # The last rounds take back every row within three standard deviations.
        kept = distances <= max(np.median(distances), 3.0 if iteration > 4 else 0.0)
    return slope.astype(np.float32), spread.astype(np.float32)


def logistic_normal(inputs: np.ndarray, inside: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The direction that best separates two classes, by logistic regression with Newton's method.

    Args:
        inputs: ``(D, n)`` points.
        inside: ``(n,)`` booleans that mark one class.
        rng: Samples each class.

    Returns:
        The ``(D,)`` unit normal of the separating plane, pointing towards the marked class.
    """
    rows = np.concatenate([rng.permutation(np.flatnonzero(side))[:ROWS_PER_CLASS] for side in (inside, ~inside)])
    design = np.vstack([np.ones(len(rows)), inputs[:, rows]])
    weights = np.zeros(1 + len(inputs))
    for _ in range(NEWTON_STEPS):
        probability = 0.5 + 0.5 * np.tanh(weights @ design / 2)  # the sigmoid, in a form that cannot overflow
        curvature = (design * (probability * (1 - probability) + 1e-6)) @ design.T + LOGISTIC_RIDGE * np.eye(
            len(design)
        )
        weights += np.linalg.solve(curvature, design @ (inside[rows] - probability) - LOGISTIC_RIDGE * weights)
    return (weights[1:] / (np.linalg.norm(weights[1:]) + 1e-30)).astype(np.float32)
