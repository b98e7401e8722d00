"""Termination, reward and info of a simulated step.

They are copied from a logged transition in the same leaf of a tree, which is grown to predict them from the next state,
the state and the action.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.columns import with_ones
from safegym.embedding.learning.modes import logistic_normal
from safegym.embedding.learning.trees import ResidualPool, draw_rows, grow_tree

TREE_ROWS = 40_000
"""The most rows with an event, and the most without, on which a tree is grown."""
BLURS = (0.0, 0.01, 0.1)
"""Standard deviations of the noise added to the features, tried in turn."""
MAX_QUADRIC_INPUTS = 10
"""With more columns than this, no quadric is tried."""
MIN_QUADRIC_EVENTS = 10
"""A quadric is tried only with this many logged events."""
MAX_TOLERATED_ERRORS = 3
"""A tree with no more held-out errors than this needs no quadric."""
QUADRIC_ERROR_RATIO = 0.7
"""A quadric is kept if it cuts the held-out errors to below this share."""
BLURRED_LEAF = 20
"""The fewest rows in a leaf of a tree on blurred features."""
RATE_TOLERANCE = 0.2
"""Simulated events may differ in number from logged ones by this share, plus three standard errors."""


@dataclass(frozen=True, eq=False)
class Events:
    """Chooses the logged transition whose termination, reward and info a simulated step gets."""

    pools: tuple[ResidualPool, ...]
    """The estimate's, then those of the other members. Each of these saw half the log, and so puts edges elsewhere."""
    quadric: np.ndarray | None
    """A quadratic form on [1, x'], as one more feature: it follows an oblique or round edge, as a tree cannot."""

    @classmethod
    def fit(
        cls, features: np.ndarray, size: int, targets: np.ndarray, redrawn: np.ndarray, rng: np.random.Generator
    ) -> Events:
        """Grow the trees.

        Args:
            features: ``(F, n)`` features of the logged steps. They begin with the encoded next state.
            size: The number of inputs in that encoding.
            targets: ``(T, n)`` what the spec reads of each step. A step has an *event* if any differs from its median.
            redrawn: ``(F, p)`` features of a sample of logged steps, with next states drawn from the learned dynamics.
            rng: For the samples and the blur.
        """
        has_event = (targets != np.median(targets, axis=1, keepdims=True)).any(axis=0)
        # Rare events all stay in the sample: they alone show where an edge lies.
        rows = np.concatenate([rng.permutation(np.flatnonzero(side))[:TREE_ROWS] for side in (has_event, ~has_event)])
        halves = rows[::2], rows[1::2]

        def pool(features: np.ndarray, rows: np.ndarray, smallest: int) -> ResidualPool:
            tree = grow_tree(features[:, rows], targets[:, rows], smallest, rng, trial=False)
            return ResidualPool.of(tree, tree(features), targets.sum(axis=0), rng)

        def held_out_errors(features: np.ndarray) -> int:
            """How many rows of the second half a tree grown on the first misclassifies."""
            train, test = halves
            tree = grow_tree(features[:, train], has_event[None, train].astype(np.float32), 1, rng, trial=False)
            votes = np.bincount(tree(features[:, train]), has_event[train] - 0.5, len(tree.child))
            predicted = votes[tree(features[:, test])] > 0
            return int((predicted != has_event[test]).sum())

        quadric = None
        if size <= MAX_QUADRIC_INPUTS and MIN_QUADRIC_EVENTS <= has_event.sum() < len(has_event) / 2:
            plain_errors = held_out_errors(features)
            if plain_errors > MAX_TOLERATED_ERRORS:
                trial = _fit_quadric(features[:size, halves[0]], has_event[halves[0]], rng)
                if held_out_errors(_with_quadric(features, trial)) < QUADRIC_ERROR_RATIO * plain_errors:
                    quadric = _fit_quadric(features[:size], has_event, rng)
        features = _with_quadric(features, quadric)
        redrawn = _with_quadric(redrawn, quadric)
        # An edge may be finer than the dynamics can follow, such as a speed of exactly 0. Logged steps, drawn again,
        # then miss their events. So the features are blurred until those come as often as in the log.
        for blur in BLURS:
            blurred = features + blur * rng.standard_normal(features.shape, np.float32) if blur else features
            smallest = BLURRED_LEAF if blur else 1
            main = pool(blurred, rows, smallest)
            expected = has_event.mean() * redrawn.shape[1]
            drawn = has_event[main.draw(redrawn, rng.random((redrawn.shape[1], 1)), 0)].sum()
            if abs(drawn - expected) <= RATE_TOLERANCE * expected + 3 * (drawn + expected) ** 0.5:
                break
        return cls((main, *(pool(blurred, half, smallest) for half in halves)), quadric)

    def draw(self, features: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray) -> np.ndarray:
        """``(n,)`` logged rows, for ``(F, n)`` features and ``(n,)`` numbers in [0, 1)."""
        return draw_rows(self.pools, _with_quadric(features, self.quadric), uniforms[:, None], member_ids)[:, 0]


def _fit_quadric(arrived: np.ndarray, inside: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The form Q for which [1, x′]ᵀ Q [1, x′] best separates the rows ``inside``, by logistic regression."""
    lifted = with_ones(arrived)
    left, right = np.triu_indices(len(lifted))
    form = np.zeros((len(lifted), len(lifted)), np.float32)
    form[left[1:], right[1:]] = logistic_normal(lifted[left[1:]] * lifted[right[1:]], inside, rng)
    return form


def _with_quadric(features: np.ndarray, quadric: np.ndarray | None) -> np.ndarray:
    """``(F, n)`` features, with the value of the quadric, if there is one, as a last row."""
    if quadric is None:
        return features
    lifted = with_ones(features[: len(quadric) - 1])
    return np.vstack([features, (lifted * (quadric @ lifted)).sum(axis=0)])
