"""Jumps, contacts and switches: groups of transitions that follow different laws, and the planes between them."""

from __future__ import annotations

import numpy as np

from safegym.embedding.learning.columns import with_ones

MAX_MODES = 4
OUTLYING = 5.0
"""In robust standard deviations."""
NARROWEST = 0.01


def find_modes(inputs: np.ndarray, targets: np.ndarray, quanta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``(n,)`` labels from 0. Each mode is the linear law that fits most of the rows that earlier ones left.

    No law is much sharper than the ``(d,)`` ``quanta`` of the readings, so one tick of a sensor is no jump.
    """
    narrowest = np.maximum(quanta / 2, NARROWEST)
    design = with_ones(inputs)
    rest = sample = rng.permutation(inputs.shape[1])[:8000]
    enough = 2 * len(design)
    laws: list[tuple[np.ndarray, np.ndarray, float]] = []
    while len(rest) >= enough and len(laws) < MAX_MODES:
        last = len(laws) == MAX_MODES - 1 or len(rest) < 3 * enough
        slope, spread = _law(design[:, rest], targets[:, rest], narrowest, trimmed=not last)
        outlying = (np.abs(targets[:, rest] - slope @ design[:, rest]) > OUTLYING * spread).any(axis=0)
        laws.append((slope, spread, max(len(rest) - outlying.sum(), 1) / len(sample)))
        rest = rest[outlying]
    if len(laws) < 2:
        return np.zeros(inputs.shape[1], np.intp)
    # A heavy-tailed likelihood gives a row that fits no law to the widest one.
    costs = [
        (8 * np.log1p(((targets - slope @ design) / spread) ** 2 / 15) + np.log(spread)).sum(axis=0) - np.log(share)
        for slope, spread, share in laws
    ]
    used = np.bincount(np.argmin(costs, axis=0), minlength=len(laws)) >= len(design) + 2
    return np.argmin([cost for cost, use in zip(costs, used, strict=True) if use] or costs[:1], axis=0)


def _law(
    design: np.ndarray, targets: np.ndarray, narrowest: np.ndarray, trimmed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Slopes and ``(d, 1)`` spreads. Trimming refits on the closer half, as in least trimmed squares."""
    design, targets, kept = design.astype(float), targets.astype(float), np.ones(design.shape[1], bool)
    for turn in range(8 if trimmed else 1):
        part = design[:, kept]
        slope = np.linalg.solve(part @ part.T + 1e-6 * np.eye(len(part)), part @ targets[:, kept].T).T
        errors = np.abs(targets - slope @ design)
        typical = 1.48 * np.median(errors, axis=1) if trimmed else np.sqrt((errors**2).mean(axis=1))
        spread = np.maximum(typical, narrowest)[:, None]
        distances = (errors / spread).max(axis=0)
        kept = distances <= max(np.median(distances), 3.0 if turn > 4 else 0.0)
    return slope.astype(np.float32), spread.astype(np.float32)


def separator(inputs: np.ndarray, inside: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``(D,)`` unit normal of the plane that best parts the rows marked ``inside`` from the rest (logistic)."""
    rows = np.concatenate([rng.permutation(np.flatnonzero(side))[:4000] for side in (inside, ~inside)])
    design, weights = np.vstack([np.ones(len(rows)), inputs[:, rows]]), np.zeros(1 + len(inputs))
    for _ in range(15):
        chance = 0.5 + 0.5 * np.tanh(weights @ design / 2)
        curvature = (design * (chance * (1 - chance) + 1e-6)) @ design.T + 1e-3 * np.eye(len(design))
        weights += np.linalg.solve(curvature, design @ (inside[rows] - chance) - 1e-3 * weights)
    return (weights[1:] / (np.linalg.norm(weights[1:]) + 1e-30)).astype(np.float32)
