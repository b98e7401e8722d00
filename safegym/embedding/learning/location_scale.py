"""A step whose mean and covariance are a network's outputs, for large logs of mechanical systems.

Noise on a robot's actions enters along directions that turn with its pose. A residual that is borrowed from a nearby
state points a little askew, and an unstable system amplifies that. So the residual is standardised where it was
logged, and scaled back where it is used. With y the whitened change of state, for each component j:

    y_j = m_j(x, u) + Σ_{k<j} a_jk(x, u) y_k + s_j(x, u) z_j,

where z is that of a logged transition near (x, u). This is the modified Cholesky form of Pourahmadi (1999).
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np

from safegym.embedding.learning.columns import with_ones
from safegym.embedding.learning.members import MEMBERS, runs
from safegym.embedding.learning.perceptron import Perceptron
from safegym.embedding.learning.trees import Pool, grow, location_and_size

WIDTHS = (96, 96)
FEWEST_UPDATES = 2500
MOST_UPDATES = 6000
"""Between these, there is one gradient step for every four logged transitions."""
RATE = 0.005
INPUT_NOISE = 0.03
"""Simulated states lie a little off the logged manifold, as with a tiny contact force. They must not jolt the fit."""
MEMBER_UPDATES = 100
MEMBER_RATE = 0.001
"""A member is the network trained on for this long, under a Bayesian bootstrap of the episodes (Rubin, 1981)."""
DEGREES_OF_FREEDOM = 8.0
"""Of the Student likelihood, so that an impact does not drag the mean."""
LEAST_SPREAD = 1e-3
MOST_LOG_SPREAD = 3.0
SMALLEST_LEAF = 100
TREE_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class LocationScale:
    """Works like ``Motion``, on inputs ``(D, n)`` and changes of state ``(d, n)`` of unit scale.

    Attributes:
        linear: ``(d, 1 + D)`` least-squares fit. The network models what that leaves.
        loadings: ``(d, k)``, from the whitened components y to changes.
        networks: One for each member.
        pool: The neighbourhoods from which z is drawn.
        innovations: ``(k, rows)`` z of each logged transition.
        residuals: ``(d, rows)`` changes less those that z = 0 gives.
    """

    linear: np.ndarray
    loadings: np.ndarray
    networks: tuple[Perceptron, ...]
    pool: Pool
    innovations: np.ndarray
    residuals: np.ndarray

    @classmethod
    def fit(
        cls, inputs: np.ndarray, changes: np.ndarray, groups: np.ndarray, rng: np.random.Generator
    ) -> LocationScale:
        """``groups`` holds the ``(n,)`` numbers of the transitions' episodes."""
        design = with_ones(inputs)
        linear = np.linalg.lstsq(design.T.astype(float), changes.T)[0].T.astype(np.float32)
        white, loadings = _whiten(changes - linear @ design)

        network = Perceptron([len(inputs), *WIDTHS, len(white) * (len(white) + 3) // 2], rng)
        updates = int(np.clip(len(groups) // 4, FEWEST_UPDATES, MOST_UPDATES))
        weights = np.ones(len(groups), np.float32)
        network.train(inputs, partial(_loss_gradient, white, weights), updates, RATE, rng, INPUT_NOISE)
        members = [copy.deepcopy(network) for _ in range(MEMBERS - 1)]
        for member in members:
            weights = rng.exponential(size=groups.max() + 1).astype(np.float32)[groups]
            member.train(inputs, partial(_loss_gradient, white, weights), MEMBER_UPDATES, MEMBER_RATE, rng, INPUT_NOISE)

        outputs = network(inputs)
        innovations, _ = _innovations(outputs, white)
        residuals = loadings @ (white - _components(outputs, np.zeros_like(white)[:, :, None])[:, :, 0])
        sample = rng.permutation(len(groups))[:TREE_ROWS]
        tree = grow(inputs[:, sample], location_and_size(innovations[:, sample]), SMALLEST_LEAF, rng, trial=True)
        pool = Pool.of(tree, tree(inputs), innovations[0], rng)
        return cls(linear, loadings, (network, *members), pool, innovations, residuals)

    def __call__(
        self, inputs: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For ``(n, S)`` numbers in [0, 1): ``(d, n, S)`` draws, their donors, and ``(n,)`` times True."""
        rows = self.donors(inputs, uniforms, members)
        outputs = np.hstack([self.networks[member](inputs[:, part]) for member, part in runs(members)])
        white = _components(outputs, self.innovations.take(rows, axis=1))
        changes = np.tensordot(self.loadings, white, 1) + (self.linear @ with_ones(inputs))[:, :, None]
        return changes, rows, np.ones(len(rows), bool)

    def donors(self, inputs: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int) -> np.ndarray:
        """``(n, S)`` logged rows."""
        return self.pool.draw(inputs, uniforms, members)

    def __str__(self) -> str:
        return "mean and covariance from a network"


def _whiten(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``(k, n)`` principal components of ``(d, n)`` residuals, largest first; and the ``(d, k)`` way back."""
    units = residuals.std(axis=1, keepdims=True) + 1e-6
    variances, axes = np.linalg.eigh(np.cov(residuals / units))
    kept = np.flatnonzero(variances > 1e-6)[::-1]
    spreads = np.sqrt(variances[kept])
    white = (axes[:, kept] / spreads).T @ (residuals / units)
    return white.astype(np.float32), (units * axes[:, kept] * spreads).astype(np.float32)


def _parts(outputs: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """A network's outputs as m and s, ``(k, n)`` each, and for each j the ``(j, n)`` slopes a_j."""
    spreads = np.exp(np.minimum(outputs[size : 2 * size], MOST_LOG_SPREAD)) + LEAST_SPREAD
    return outputs[:size], spreads, np.split(outputs[2 * size :], np.arange(size - 1).cumsum())


def _components(outputs: np.ndarray, innovations: np.ndarray) -> np.ndarray:
    """``(k, n, S)``: y from z."""
    means, spreads, slopes = _parts(outputs, len(innovations))
    white = means[:, :, None] + spreads[:, :, None] * innovations
    for j in range(1, len(white)):
        white[j] += np.einsum("kn,kns->ns", slopes[j], white[:j])
    return white


def _innovations(outputs: np.ndarray, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """z from y, and s. All are ``(k, n)``."""
    means, spreads, slopes = _parts(outputs, len(white))
    errors = white - means
    for j in range(1, len(white)):
        errors[j] -= np.einsum("kn,kn->n", slopes[j], white[:j])
    return errors / spreads, spreads


def _loss_gradient(white: np.ndarray, weights: np.ndarray, outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Of Student's negative log likelihood, with each term weighted by √s.

    Without that weight, the sharpest components drown the gradient of the others' means (Seitzer et al., 2022).
    """
    white = white.take(rows, axis=1)
    innovations, spreads = _innovations(np.ascontiguousarray(outputs.T), white)
    scores = (DEGREES_OF_FREEDOM + 1) * innovations / (DEGREES_OF_FREEDOM + innovations**2)
    emphasis = np.sqrt(spreads) * weights.take(rows)
    of_means = -emphasis * scores / spreads
    of_spreads = emphasis * (1 - scores * innovations) * (1 - LEAST_SPREAD / spreads)
    return np.vstack([of_means, of_spreads, *(of_means[j] * white[:j] for j in range(1, len(white)))]).T
