"""Neighbourhoods learned from the data: the leaves of a tree that splits only where a target's distribution changes."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE, member_slices, members_of_rows

MAX_LEAVES = 256
MAX_DEPTH = 16
TRIAL_ROWS = 2048
"""The sample in which a large node first looks for its split."""
MAX_SPLIT_NUMBERS = 2**20
"""The most cumulative sums that are held at once."""
TIE = 1e-4
"""Splits whose gains are within this share of the best are tied. The first feature then wins."""


@dataclass(frozen=True, eq=False)
class Tree:
    """Node i sends a row to ``child[i] + (row[feature[i]] > threshold[i])``. A leaf is its own child."""

    feature: np.ndarray
    threshold: np.ndarray
    child: np.ndarray
    depth: int

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """``(n,)`` leaves of ``(F, n)`` features."""
        count = features.shape[1]
        if not self.depth:
            return np.zeros(count, np.intp)
        flat = features.ravel()
        offsets = self.feature * count
        columns = np.arange(count)
        nodes = self.child[0] + (features[self.feature[0]] > self.threshold[0])
        for _ in range(self.depth - 1):
            values = flat.take(offsets.take(nodes) + columns)  # features[feature[nodes], columns], but faster
            nodes = self.child.take(nodes) + (values > self.threshold.take(nodes))
        return nodes


def grow_tree(features: np.ndarray, targets: np.ndarray, smallest: int, rng: np.random.Generator, trial: bool) -> Tree:
    """Grow a regression tree best-first, until no split is significant or it has ``MAX_LEAVES``.

    Args:
        features: ``(F, n)`` values on which it may split.
        targets: ``(T, n)`` values whose mean it follows.
        smallest: The fewest rows in a leaf.
        rng: Shuffles the rows.
        trial: Whether a large node first looks for its split in a sample of its rows. That is quicker, and less exact.
    """
    nodes = [(0, np.inf, 0)]  # feature, threshold and first child
    depths = [0]
    # A heap of possible splits: minus the gain, the node, the feature, the threshold and the node's rows.
    queue: list[tuple[float, int, int, float, np.ndarray]] = []

    def consider(node: int, rows: np.ndarray) -> None:
        """Queue the node's best significant split, if any. A gain found in a sample is scaled up to the whole node."""
        if len(rows) < 2 * smallest or depths[node] == MAX_DEPTH or not len(features):
            return
        parts = [rows[:TRIAL_ROWS], rows] if trial and len(rows) > 2 * TRIAL_ROWS else [rows]
        for part in parts:
            if split := _split(features[:, part], targets[:, part], smallest):
                gain, feature, threshold = split
                heapq.heappush(queue, (-gain * len(rows) / len(part), node, feature, threshold, rows))
                return

    consider(0, rng.permutation(features.shape[1]))
    while queue and len(nodes) < 2 * MAX_LEAVES - 1:
        _, node, feature, threshold, rows = heapq.heappop(queue)
        nodes[node] = (feature, threshold, len(nodes))
        above = features[feature, rows] > np.float32(threshold)
        for side in (~above, above):
            nodes.append((0, np.inf, len(nodes)))
            depths.append(depths[node] + 1)
            consider(len(nodes) - 1, rows[side])
    columns, thresholds, children = zip(*nodes, strict=True)
    return Tree(np.array(columns), np.array(thresholds, np.float32), np.array(children), max(depths))


def residual_targets(residuals: np.ndarray) -> np.ndarray:
    """``(2 d, n)`` targets for a tree: the arcsinh and the log-magnitude of ``(d, n)`` standardised residuals.

    Both are compressed, so that one large residual cannot make a split.
    """
    return np.vstack([np.arcsinh(residuals), np.log(np.abs(residuals) + 0.5)])


def _split(features: np.ndarray, targets: np.ndarray, smallest: int) -> tuple[float, int, float] | None:
    """The best split of ``(F, n)`` features for ``(T, n)`` targets, if it is statistically significant.

    The targets are whitened. With s their sum over the l rows to the left, the gain is ‖s‖² n / (l (n − l)), which is
    the fall in squared error.

    Returns:
        The gain, the feature and the threshold; or ``None``.
    """
    count = features.shape[1]
    centred = targets - targets.mean(axis=1, keepdims=True, dtype=float)
    variances, axes = np.linalg.eigh(centred @ centred.T / count)
    kept = variances > max(1e-3 * variances[-1], 1e-9)
    if not kept.any():
        return None
    white = (centred.T @ (axes[:, kept] / np.sqrt(variances[kept]))).astype(np.float32)
    order = np.argsort(features, axis=1)
    left_counts = np.arange(smallest, count - smallest + 1)
    gains = np.empty((len(features), len(left_counts)), np.float32)
    batch = max(1, MAX_SPLIT_NUMBERS // white.size)
    for start in range(0, len(features), batch):
        sums = white.take(order[start : start + batch], axis=0).cumsum(axis=1)[:, smallest - 1 : count - smallest]
        gains[start : start + batch] = np.einsum("fnt,fnt->fn", sums, sums)
    values = np.take_along_axis(features, order, axis=1)
    below = values[:, smallest - 1 : count - smallest]
    above = values[:, smallest : count - smallest + 1]
    gains *= (above > below) * (count / (left_counts * (count - left_counts))).astype(np.float32)
    # If the distribution does not change, a gain is chi-squared. The bar is near its upper quantile over all the tries,
    # which are counted as 400 for each feature.
    degrees = int(kept.sum())
    log_tries = math.log(400 * len(features))
    if gains.max() < degrees + math.sqrt(2 * degrees * log_tries) + 1.5 * log_tries:
        return None
    feature, place = np.unravel_index((gains >= gains.max() * (1 - TIE)).argmax(), gains.shape)
    low = below[feature, place]
    high = above[feature, place]
    middle = (low + high) / 2
    return float(gains[feature, place]), int(feature), float(middle if middle < high else low)


@dataclass(frozen=True, eq=False)
class ResidualPool:
    """Logged rows, grouped by leaf. A draw for new features is one of the rows of their leaf."""

    tree: Tree
    rows: np.ndarray
    starts: np.ndarray
    """Node i holds ``rows[starts[i] : starts[i + 1]]``."""
    seed: int
    """Fixes the members' bootstrap samples, which are drawn when first needed."""

    @classmethod
    def of(cls, tree: Tree, leaves: np.ndarray, key: np.ndarray, rng: np.random.Generator) -> ResidualPool:
        """Each leaf is sorted by ``key``, so that evenly spread draws cover its range evenly."""
        starts = np.append(0, np.bincount(leaves, minlength=len(tree.child)).cumsum())
        return cls(tree, np.lexsort((key, leaves)).astype(np.int32), starts, int(rng.integers(2**31)))

    @cached_property
    def _resampled(self) -> np.ndarray:
        """Each member's bootstrap sample of each leaf."""
        rng = np.random.default_rng(self.seed)
        sizes = np.diff(self.starts)
        first = np.repeat(self.starts[:-1], sizes)
        size = np.repeat(sizes, sizes)
        draws = (np.sort(first + (rng.random(len(size)) * size).astype(int)) for _ in range(ENSEMBLE_SIZE - 1))
        return np.concatenate([self.rows, *(self.rows[draw] for draw in draws)])

    def draw(self, features: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int) -> np.ndarray:
        """``(n, S)`` rows, for ``(F, n)`` features and ``(n, S)`` numbers in [0, 1)."""
        leaves = self.tree(features)
        first = self.starts.take(leaves)
        places = (uniforms * (self.starts.take(leaves + 1) - first)[:, None]).astype(np.intp)
        places += (first + member_ids * len(self.rows))[:, None]
        return (self._resampled if np.any(member_ids) else self.rows).take(places)


def draw_rows(
    pools: Sequence[ResidualPool], features: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int
) -> np.ndarray:
    """``ResidualPool.draw`` from each member's pool. The estimate has the first, and the others share the rest."""
    if len(pools) == 1 or not np.any(member_ids):
        return pools[0].draw(features, uniforms, member_ids)
    rows = np.empty(uniforms.shape, np.int32)
    pool_ids = -(-member_ids * (len(pools) - 1) // (ENSEMBLE_SIZE - 1))  # rounded up, so only member 0 gets pool 0
    for which, part in member_slices(pool_ids):
        rows[part] = pools[which].draw(features[:, part], uniforms[part], members_of_rows(member_ids, part))
    return rows
