"""Neighbourhoods learned from the data: the leaves of a tree that splits only where the law of a target changes."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safegym.embedding.learning.members import MEMBERS, among, runs

MAX_LEAVES = 256
MAX_DEPTH = 16
TRIAL_ROWS = 2048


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
        flat, offsets, columns = features.ravel(), self.feature * count, np.arange(count)
        nodes = self.child[0] + (features[self.feature[0]] > self.threshold[0])
        for _ in range(self.depth - 1):
            nodes = self.child.take(nodes) + (flat.take(offsets.take(nodes) + columns) > self.threshold.take(nodes))
        return nodes


def grow(features: np.ndarray, targets: np.ndarray, smallest: int, rng: np.random.Generator, trial: bool) -> Tree:
    """A tree on ``(F, n)`` features whose leaves hold at least ``smallest`` rows, for ``(T, n)`` targets.

    With ``trial``, a node first looks for its split in a sample of its rows. That is quicker, and less exact.
    """
    nodes, depths = [(0, np.inf, 0)], [0]
    waiting: list[tuple[float, int, int, float, np.ndarray]] = []

    def consider(node: int, rows: np.ndarray) -> None:
        if len(rows) < 2 * smallest or depths[node] == MAX_DEPTH or not len(features):
            return
        for part in [rows[:TRIAL_ROWS], rows] if trial and len(rows) > 2 * TRIAL_ROWS else [rows]:
            if split := _split(features[:, part], targets[:, part], smallest):
                heapq.heappush(waiting, (-split[0] * len(rows) / len(part), node, *split[1:], rows))
                return

    consider(0, rng.permutation(features.shape[1]))
    while waiting and len(nodes) < 2 * MAX_LEAVES - 1:
        _, node, feature, threshold, rows = heapq.heappop(waiting)
        nodes[node] = (feature, threshold, len(nodes))
        above = features[feature, rows] > np.float32(threshold)
        for side in (~above, above):
            nodes.append((0, np.inf, len(nodes)))
            depths.append(depths[node] + 1)
            consider(len(nodes) - 1, rows[side])
    columns, thresholds, children = zip(*nodes, strict=True)
    return Tree(np.array(columns), np.array(thresholds, np.float32), np.array(children), max(depths))


def location_and_size(residuals: np.ndarray) -> np.ndarray:
    """``(2 d, n)`` targets for a tree: the arcsinh and the log-magnitude of ``(d, n)`` standardised residuals.

    Both are compressed, so that one large residual cannot make a split.
    """
    return np.vstack([np.arcsinh(residuals), np.log(np.abs(residuals) + 0.5)])


def _split(features: np.ndarray, targets: np.ndarray, smallest: int) -> tuple[float, int, float] | None:
    """Gain, feature and threshold of the best split, if chance alone would hardly give one so good."""
    count = features.shape[1]
    centred = targets - targets.mean(axis=1, keepdims=True, dtype=float)
    variances, axes = np.linalg.eigh(centred @ centred.T / count)
    kept = variances > max(1e-3 * variances[-1], 1e-9)
    if not kept.any():
        return None
    white = (centred.T @ (axes[:, kept] / np.sqrt(variances[kept]))).astype(np.float32)
    order = np.argsort(features, axis=1)
    left = np.arange(smallest, count - smallest + 1)
    gains = np.empty((len(features), len(left)), np.float32)
    batch = max(1, 2**20 // white.size)
    for start in range(0, len(features), batch):
        sums = white.take(order[start : start + batch], axis=0).cumsum(axis=1)[:, smallest - 1 : count - smallest]
        gains[start : start + batch] = np.einsum("fnt,fnt->fn", sums, sums)
    values = np.take_along_axis(features, order, axis=1)
    below, above = values[:, smallest - 1 : count - smallest], values[:, smallest : count - smallest + 1]
    gains *= (above > below) * (count / (left * (count - left))).astype(np.float32)
    # With no change in the law, a gain is chi-squared. The bar is near its upper quantile over all the tries.
    degrees, tries = int(kept.sum()), math.log(400 * len(features))
    if gains.max() < degrees + math.sqrt(2 * degrees * tries) + 1.5 * tries:
        return None
    feature, place = np.unravel_index((gains >= gains.max() * (1 - 1e-4)).argmax(), gains.shape)
    low, high = below[feature, place], above[feature, place]
    middle = (low + high) / 2
    return float(gains[feature, place]), int(feature), float(middle if middle < high else low)


@dataclass(frozen=True, eq=False)
class Pool:
    """Logged rows, grouped by leaf. A draw for new features is one of the rows of their leaf."""

    tree: Tree
    rows: np.ndarray
    starts: np.ndarray
    """Node i holds ``rows[starts[i] : starts[i + 1]]``."""
    seed: int

    @classmethod
    def of(cls, tree: Tree, leaves: np.ndarray, key: np.ndarray, rng: np.random.Generator) -> Pool:
        """Each leaf is sorted by ``key``, so that evenly spread draws cover its range evenly."""
        starts = np.append(0, np.bincount(leaves, minlength=len(tree.child)).cumsum())
        return cls(tree, np.lexsort((key, leaves)).astype(np.int32), starts, int(rng.integers(2**31)))

    @cached_property
    def _resampled(self) -> np.ndarray:
        """Each member's bootstrap sample of each leaf."""
        rng, sizes = np.random.default_rng(self.seed), np.diff(self.starts)
        first, size = np.repeat(self.starts[:-1], sizes), np.repeat(sizes, sizes)
        draws = (np.sort(first + (rng.random(len(size)) * size).astype(int)) for _ in range(MEMBERS - 1))
        return np.concatenate([self.rows, *(self.rows[draw] for draw in draws)])

    def draw(self, features: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int) -> np.ndarray:
        """``(n, S)`` rows, for ``(F, n)`` features and ``(n, S)`` numbers in [0, 1)."""
        leaves = self.tree(features)
        first = self.starts.take(leaves)
        places = (uniforms * (self.starts.take(leaves + 1) - first)[:, None]).astype(np.intp)
        places += (first + members * len(self.rows))[:, None]
        return (self._resampled if np.any(members) else self.rows).take(places)


def draw_rows(
    pools: Sequence[Pool], features: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
) -> np.ndarray:
    """``Pool.draw`` from each member's pool. The estimate has the first, and the other members share the rest."""
    if len(pools) == 1 or not np.any(members):
        return pools[0].draw(features, uniforms, members)
    rows = np.empty(uniforms.shape, np.int32)
    for which, part in runs(-(-members * (len(pools) - 1) // (MEMBERS - 1))):
        rows[part] = pools[which].draw(features[:, part], uniforms[part], among(members, part))
    return rows
