"""Which combinations of state and action the log covers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.columns import Columns, with_ones
from safegym.embedding.learning.kernels import kmeans_plus_plus
from safegym.embedding.learning.modes import logistic_normal

MAX_CLUSTERS = 12
REACH = 1.5
"""An ellipsoid is this many times as wide as its farthest row needs."""
THINNEST = 0.01
"""The least standard deviation of an ellipsoid in any direction, for inputs of unit scale."""
SLACK = 0.1
"""A discrete action is covered this share of the states' range past the last state at which it was taken."""
BLOCK_ROWS = 4096
"""Rows that are tested at once, which bounds the memory."""
CLUSTERING_ROWS = 4000
"""The most rows on which k-means runs."""
CLUSTERING_ROUNDS = 6
"""Its iterations."""
ROWS_PER_INPUT = 40
"""The log gets one cluster for this many rows per input, up to ``MAX_CLUSTERS``."""
MIN_MISSING_ROWS = 25
"""A plane is placed only if the action would otherwise be expected over this many times beyond it."""
LARGE = 100
"""In spans of the states: an offset that switches a plane off for the other actions."""


@dataclass(frozen=True, eq=False)
class Support:
    """A union of ellipsoids around clusters of the inputs, cut by a plane for each discrete action.

    Where a controller ties the action to the state, the ellipsoids are thin across that tie, and the planes follow its
    switches. So another controller's actions fall outside, though each column stays within its range.
    """

    maps: np.ndarray
    """``(G, D, 1 + D)``: each takes [1, z] into the unit ball."""
    planes: np.ndarray
    """``(P, 1 + D)``: [1, z] is covered where no product is positive."""

    @classmethod
    def of(cls, inputs: np.ndarray, actions: Columns, rng: np.random.Generator) -> Support:
        """The support of a log's ``(D, n)`` inputs, whose last rows encode the ``actions``."""
        return cls(_ellipsoids(inputs, rng), _planes(inputs, actions, rng))

    @classmethod
    def around(cls, inputs: np.ndarray) -> Support:
        """One ellipsoid, which is the wider the fewer rows have shown its shape."""
        spare = max(inputs.shape[1] - 2 * len(inputs), 1)
        widening = np.float32(1.4 + len(inputs) / spare)
        no_planes = np.zeros((0, 1 + len(inputs)), np.float32)
        return cls(_enclosing(inputs)[None] / widening, no_planes)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """``(n,)`` whether the log covers each of ``(D, n)`` inputs."""
        lifted = with_ones(inputs)
        covered = (
            _squared_radii(self.maps[:1], lifted)[0] <= 1
        )  # the first holds most rows, which spares them the others
        if len(rest := np.flatnonzero(~covered)):
            covered[rest] = _squared_radii(self.maps, lifted[:, rest]).min(axis=0) <= 1
        return covered & (self.planes @ lifted <= 0).all(axis=0)


def _squared_radii(maps: np.ndarray, lifted: np.ndarray) -> np.ndarray:
    """``(G, n)`` squared norms of the ``(1 + D, n)`` points [1, z] under each map. At most 1 is inside."""
    radii = np.empty((len(maps), lifted.shape[1]), np.float32)
    for start in range(0, lifted.shape[1], BLOCK_ROWS):
        images = maps @ lifted[:, start : start + BLOCK_ROWS]
        radii[:, start : start + BLOCK_ROWS] = np.einsum("gdn,gdn->gn", images, images)
    return radii


def _enclosing(points: np.ndarray) -> np.ndarray:
    """``(D, 1 + D)`` map from [1, z] that takes an ellipsoid around the points to the unit ball."""
    centre = points.mean(axis=1, keepdims=True, dtype=float)
    covariance = (points - centre) @ (points - centre).T / points.shape[1] + THINNEST**2 * np.eye(len(points))
    whiten = np.linalg.inv(np.linalg.cholesky(covariance))
    ball = np.hstack([-whiten @ centre, whiten]).astype(np.float32)
    return ball / np.float32(REACH * np.sqrt(max(_squared_radii(ball[None], with_ones(points)).max(), 1)))


def _ellipsoids(inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``(G, D, 1 + D)`` maps of the ellipsoids around k-means clusters, the one that holds most rows first."""
    size, count = inputs.shape
    sample = inputs[:, rng.permutation(count)[:CLUSTERING_ROWS]]
    wanted = int(np.clip(count // (ROWS_PER_INPUT * (size + 1)), 1, MAX_CLUSTERS))
    centres = kmeans_plus_plus(sample, wanted, rng)

    def closest(points: np.ndarray) -> np.ndarray:
        return (points.T @ centres - 0.5 * (centres * centres).sum(axis=0)).argmax(axis=1)

    for _ in range(CLUSTERING_ROUNDS):
        labels = closest(sample)
        sizes = np.bincount(labels)
        clusters = np.flatnonzero(sizes >= min(3 * size + 3, sizes.max()))  # a smaller one shows no covariance
        centres = np.stack([sample[:, labels == cluster].mean(axis=1) for cluster in clusters], axis=1)
    labels = closest(inputs)
    maps = np.array([_enclosing(inputs[:, labels == cluster]) for cluster in np.unique(labels)])
    return maps[np.argsort(-(_squared_radii(maps, with_ones(sample)) <= 1).sum(axis=1))]


def _planes(inputs: np.ndarray, actions: Columns, rng: np.random.Generator) -> np.ndarray:
    """``(P, 1 + D)`` planes, one for each discrete action that was only taken on one side of the states."""
    states = len(inputs) - actions.width
    planes = []
    first = states + len(actions.numeric)
    for levels in actions.levels:
        indicators = slice(first, first + len(levels) - 1)
        first = indicators.stop
        for level in range(len(levels)):
            # On encoded inputs, this product is 1 where the action has this level, and 0 elsewhere.
            chosen = np.zeros(1 + len(inputs))
            chosen[0] = level == 0
            chosen[1:][indicators] = -0.5 if level == 0 else 0.5 * (np.arange(1, len(levels)) == level)
            taken = chosen[1:] @ inputs + chosen[0] > 0.5
            if taken.all() or not taken.any():
                continue
            normal = logistic_normal(inputs[:states], ~taken, rng)
            scores = normal @ inputs[:states]
            span = np.ptp(scores)
            edge = scores[taken].max()
            # A rare action may be absent from the far side only because few rows lie there.
            if (scores > edge).sum() * taken.mean() > MIN_MISSING_ROWS:
                plane = LARGE * span * chosen
                plane[0] -= LARGE * span + edge + SLACK * span
                plane[1 : 1 + states] = normal
                planes.append(plane)
    return np.array(planes, np.float32).reshape(len(planes), 1 + len(inputs))
