"""Where a step's events happen, such as a termination or a cost: a draw is a logged step that arrived alike."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.columns import with_ones
from safegym.embedding.learning.modes import separator
from safegym.embedding.learning.trees import Pool, draw_rows, grow

TREE_ROWS = 40_000
BLURS = (0.0, 0.01, 0.1)
MAX_CURVED = 10
"""With more columns than this, no quadric is tried."""


@dataclass(frozen=True, eq=False)
class Events:
    pools: tuple[Pool, ...]
    """The estimate's, then those of the other members. Each of these saw half the log, and so puts edges elsewhere."""
    quadric: np.ndarray | None
    """A quadratic form on [1, x'], as one more feature: it follows an oblique or round edge, as a tree cannot."""

    @classmethod
    def fit(
        cls, features: np.ndarray, size: int, targets: np.ndarray, redrawn: np.ndarray, rng: np.random.Generator
    ) -> Events:
        """``features`` ``(F, n)`` begin with the ``size`` inputs of the next state; ``targets`` is ``(T, n)``.

        ``redrawn`` holds the features of a sample of logged steps, with next states drawn from the learned dynamics.
        """
        unusual = (targets != np.median(targets, axis=1, keepdims=True)).any(axis=0)
        # Rare events all stay in the sample: they alone show where an edge lies.
        rows = np.concatenate([rng.permutation(np.flatnonzero(side))[:TREE_ROWS] for side in (unusual, ~unusual)])
        halves = rows[::2], rows[1::2]

        def pool(features: np.ndarray, rows: np.ndarray, smallest: int) -> Pool:
            tree = grow(features[:, rows], targets[:, rows], smallest, rng, trial=False)
            return Pool.of(tree, tree(features), targets.sum(axis=0), rng)

        def mistakes(features: np.ndarray) -> int:
            tree = grow(features[:, halves[0]], unusual[None, halves[0]].astype(np.float32), 1, rng, trial=False)
            leaves = tree(features[:, halves[0]])
            votes = np.bincount(leaves, unusual[halves[0]] - 0.5, len(tree.child))
            return int(((votes[tree(features[:, halves[1]])] > 0) != unusual[halves[1]]).sum())

        quadric = None
        if size <= MAX_CURVED and 10 <= unusual.sum() < len(unusual) / 2 and (plain := mistakes(features)) > 3:
            trial = _quadric(features[:size, halves[0]], unusual[halves[0]], rng)
            if mistakes(_extended(features, trial)) < 0.7 * plain:
                quadric = _quadric(features[:size], unusual, rng)
        features, redrawn = _extended(features, quadric), _extended(redrawn, quadric)
        # An edge may be finer than the dynamics can follow, such as a speed of exactly 0. Logged steps, drawn again,
        # then miss their events. So the features are blurred until those come as often as in the log.
        for blur in BLURS:
            blurred = features + blur * rng.standard_normal(features.shape, np.float32) if blur else features
            main, expected = pool(blurred, rows, 20 if blur else 1), unusual.mean() * redrawn.shape[1]
            drawn = unusual[main.draw(redrawn, rng.random((redrawn.shape[1], 1)), 0)].sum()
            if abs(drawn - expected) <= 0.2 * expected + 3 * (drawn + expected) ** 0.5:
                break
        return cls((main, *(pool(blurred, half, 20 if blur else 1) for half in halves)), quadric)

    def draw(self, features: np.ndarray, uniforms: np.ndarray, members: np.ndarray) -> np.ndarray:
        """``(n,)`` logged rows, for ``(n,)`` numbers in [0, 1)."""
        return draw_rows(self.pools, _extended(features, self.quadric), uniforms[:, None], members)[:, 0]


def _quadric(arrived: np.ndarray, inside: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    lifted = with_ones(arrived)
    left, right = np.triu_indices(len(lifted))
    form = np.zeros((len(lifted), len(lifted)), np.float32)
    form[left[1:], right[1:]] = separator(lifted[left[1:]] * lifted[right[1:]], inside, rng)
    return form


def _extended(features: np.ndarray, quadric: np.ndarray | None) -> np.ndarray:
    if quadric is None:
        return features
    lifted = with_ones(features[: len(quadric) - 1])
    return np.vstack([features, (lifted * (quadric @ lifted)).sum(axis=0)])
