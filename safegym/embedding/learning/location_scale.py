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
from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE, member_slices
from safegym.embedding.learning.perceptron import Perceptron
from safegym.embedding.learning.trees import ResidualPool, grow_tree, residual_targets

WIDTHS = (96, 96)
"""The units in each hidden layer."""
FEWEST_UPDATES = 2500
MOST_UPDATES = 6000
"""Between these, there is one gradient step for every four logged transitions."""
LEARNING_RATE = 0.005
INPUT_NOISE = 0.03
"""Noise on the training inputs. Simulated states lie a little off the logged manifold, as with a tiny contact force,
and the fit must be smooth there.
"""
MEMBER_UPDATES = 100
MEMBER_RATE = 0.002
"""A member is the network trained on for this long, under a Bayesian bootstrap of the episodes (Rubin, 1981)."""
DEGREES_OF_FREEDOM = 8.0
"""Of the Student likelihood, so that an impact does not drag the mean."""
LEAST_SPREAD = 1e-3
MOST_LOG_SPREAD = 3.0
"""Each s_j is exp(min(output, ``MOST_LOG_SPREAD``)) + ``LEAST_SPREAD``, so it neither vanishes nor overflows."""
SMALLEST_LEAF = 100
TREE_ROWS = 50_000
"""The most rows on which the tree of neighbourhoods is grown. A leaf has at least ``SMALLEST_LEAF``."""


@dataclass(frozen=True, eq=False)
class LocationScale:
    """Works like ``ResidualModel``, on inputs ``(D, n)`` and changes of state ``(d, n)`` of unit scale.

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
    pool: ResidualPool
    innovations: np.ndarray
    residuals: np.ndarray

    @classmethod
    def fit(
        cls, inputs: np.ndarray, changes: np.ndarray, episode_ids: np.ndarray, rng: np.random.Generator
    ) -> LocationScale:
        """Train the network and its ensemble.

        Args:
            inputs: ``(D, n)`` encoded states and actions.
            changes: ``(d, n)`` changes of state, of unit scale.
            episode_ids: ``(n,)`` episode numbers from 0. The bootstrap weighs whole episodes.
            rng: For the initial weights, the batches and the bootstrap.
        """
        design = with_ones(inputs)
        linear = np.linalg.lstsq(design.T.astype(float), changes.T)[0].T.astype(np.float32)
        white, loadings = _whiten(changes - linear @ design)

        output_count = len(white) * (len(white) + 3) // 2  # k means, k scales and k (k - 1) / 2 slopes
        network = Perceptron([len(inputs), *WIDTHS, output_count], rng)
        updates = int(np.clip(len(episode_ids) // 4, FEWEST_UPDATES, MOST_UPDATES))
        weights = np.ones(len(episode_ids), np.float32)
        network.train(inputs, partial(_loss_gradient, white, weights), updates, LEARNING_RATE, rng, INPUT_NOISE)
        ensemble = [copy.deepcopy(network) for _ in range(ENSEMBLE_SIZE - 1)]
        for member in ensemble:
            weights = rng.exponential(size=episode_ids.max() + 1).astype(np.float32)[episode_ids]
            member.train(inputs, partial(_loss_gradient, white, weights), MEMBER_UPDATES, MEMBER_RATE, rng, INPUT_NOISE)

        outputs = network(inputs)
        innovations, _ = _innovations(outputs, white)
        residuals = loadings @ (white - _components(outputs, np.zeros_like(white)[:, :, None])[:, :, 0])
        sample = rng.permutation(len(episode_ids))[:TREE_ROWS]
        tree = grow_tree(inputs[:, sample], residual_targets(innovations[:, sample]), SMALLEST_LEAF, rng, trial=True)
        pool = ResidualPool.of(tree, tree(inputs), innovations[0], rng)
        return cls(linear, loadings, (network, *ensemble), pool, innovations, residuals)

    def __call__(
        self, inputs: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As for ``ResidualModel``. There is only one mode, so every row is covered."""
        rows = self.donors(inputs, uniforms, member_ids)
        outputs = np.hstack([self.networks[member](inputs[:, part]) for member, part in member_slices(member_ids)])
        white = _components(outputs, self.innovations.take(rows, axis=1))
        changes = np.tensordot(self.loadings, white, 1) + (self.linear @ with_ones(inputs))[:, :, None]
        return changes, rows, np.ones(len(rows), bool)

    def donors(self, inputs: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int) -> np.ndarray:
        """``(n, S)`` logged rows from the neighbourhoods of ``(D, n)`` inputs, for ``(n, S)`` numbers in [0, 1)."""
        return self.pool.draw(inputs, uniforms, member_ids)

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


def _split_outputs(outputs: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """A network's outputs as m and s, ``(k, n)`` each, and for each j the ``(j, n)`` slopes a_j."""
    spreads = np.exp(np.minimum(outputs[size : 2 * size], MOST_LOG_SPREAD)) + LEAST_SPREAD
    return outputs[:size], spreads, np.split(outputs[2 * size :], np.arange(size - 1).cumsum())


def _components(outputs: np.ndarray, innovations: np.ndarray) -> np.ndarray:
    """``(k, n, S)`` whitened changes y from ``(k, n, S)`` innovations z, by the equation at the top of this module."""
    means, spreads, slopes = _split_outputs(outputs, len(innovations))
    white = means[:, :, None] + spreads[:, :, None] * innovations
    for j in range(1, len(white)):
        white[j] += np.einsum("kn,kns->ns", slopes[j], white[:j])
    return white


def _innovations(outputs: np.ndarray, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of ``_components``: the innovations z of whitened changes y, and the scales s. All are ``(k, n)``."""
    means, spreads, slopes = _split_outputs(outputs, len(white))
    errors = white - means
    for j in range(1, len(white)):
        errors[j] -= np.einsum("kn,kn->n", slopes[j], white[:j])
    return errors / spreads, spreads


def _loss_gradient(white: np.ndarray, weights: np.ndarray, outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The gradient of Student's negative log likelihood, with each term weighted by √s.

    A term is log s + (ν + 1)/2 log(1 + z²/ν). Without the weight, the sharpest components drown the gradient of the
    others' means (Seitzer et al., 2022).

    Args:
        white: ``(k, n)`` whitened changes of the whole log.
        weights: ``(n,)`` bootstrap weights.
        outputs: ``(b, outputs)`` the network's outputs for a batch.
        rows: ``(b,)`` the batch's rows in the log.

    Returns:
        ``(b, outputs)`` derivatives with respect to ``outputs``.
    """
    white = white.take(rows, axis=1)
    innovations, spreads = _innovations(np.ascontiguousarray(outputs.T), white)
    scores = (DEGREES_OF_FREEDOM + 1) * innovations / (DEGREES_OF_FREEDOM + innovations**2)
    emphasis = np.sqrt(spreads) * weights.take(rows)
    of_means = -emphasis * scores / spreads
    of_spreads = emphasis * (1 - scores * innovations) * (1 - LEAST_SPREAD / spreads)
    of_slopes = [of_means[j] * white[:j] for j in range(1, len(white))]
    return np.vstack([of_means, of_spreads, *of_slopes]).T
