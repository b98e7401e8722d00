"""The residual embedding: a step is the mean of a mode plus a residual logged nearby.

x' = x + m_j(x, u) + ε_i, where i is a logged row of the leaf that (x, u) falls in, and j is that row's mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.ensemble import members_of_rows
from safegym.embedding.learning.kernels import Basis, Kernel
from safegym.embedding.learning.mean import Mean, NormalEquations
from safegym.embedding.learning.modes import MEDIAN_TO_SIGMA, MIN_SPREAD, find_modes, logistic_normal
from safegym.embedding.learning.selection import choose_basis, held_out
from safegym.embedding.learning.support import Support
from safegym.embedding.learning.trees import ResidualPool, draw_rows, grow_tree, residual_targets

OUTLYING = 3.0
"""A row whose residual is over this many robust standard deviations gets less weight."""
SMALLEST_LEAF = 20
TREE_ROWS = 50_000
"""The most rows on which the tree of neighbourhoods is grown. A leaf has at least ``SMALLEST_LEAF``."""
COMPARISON_ROWS = 8000
"""The most rows on which several modes are compared with one mean."""
POWER = 0.25
"""The exponent β of the energy score. At 1, the few rows at the edge of a jump would decide it alone."""
FEWEST_TEST_ROWS = 10
"""With fewer held-out rows, one mean is kept."""
SCORING_DRAWS = 16
"""Draws for each row in an energy score."""
MIN_PREDICTABILITY = 0.25
"""Some mode must be drawn this much more often at the rows that have it than at all rows."""
RARE_MODE = 0.1
"""A mode with a smaller share of a row's draws does not make that row unknown, even outside its support."""
MODE_EMPHASIS = 4.0
"""The size of a mode's indicator among the tree's targets, next to residuals of unit scale."""


@dataclass(frozen=True, eq=False)
class ResidualModel:
    """The distribution of the change of state, given the inputs. Both have unit scale.

    Attributes:
        means: The conditional mean of each mode.
        supports: The support of each mode but the first. The log may cover a region well, and yet show a jump only at
            its edge.
        gates: ``(modes or 0, D)`` normals of the planes between modes, along which the tree may split.
        pools: The estimate's neighbourhoods; then, where its tree splits at all, those of the other members.
        modes: ``(rows,)`` the mode of each logged transition.
        residuals: ``(d, rows)`` its change less the mean of its mode.
    """

    means: tuple[Mean, ...]
    supports: tuple[Support, ...]
    gates: np.ndarray
    pools: tuple[ResidualPool, ...]
    modes: np.ndarray
    residuals: np.ndarray

    def __call__(
        self, inputs: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sample changes of state.

        Args:
            inputs: ``(D, n)`` encoded states and actions.
            uniforms: ``(n, S)`` numbers in [0, 1), which choose the donors.
            member_ids: ``(n,)`` the ensemble member of each row, or one for all.

        Returns:
            ``(d, n, S)`` changes, their ``(n, S)`` donors, and ``(n,)`` whether the drawn modes were logged near there.
        """
        main = self.means[0](inputs, member_ids)
        covered = np.ones(inputs.shape[1], bool)
        rows = self.donors(inputs, uniforms, member_ids)
        changes = self.residuals.take(rows, axis=1)
        changes += main[:, :, None]
        if len(self.means) > 1:
            modes = self.modes.take(rows)
            for mode, mean in enumerate(self.means[1:], 1):
                if len(some := np.flatnonzero((modes == mode).any(axis=1))):
                    shift = mean(inputs[:, some], members_of_rows(member_ids, some))
                    changes[:, some] += (shift - main[:, some])[:, :, None] * (modes[some] == mode)
                    rare = (modes[some] == mode).mean(axis=1) < RARE_MODE
                    covered[some] &= rare | self.supports[mode - 1](inputs[:, some])
        return changes, rows, covered

    def donors(self, inputs: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int) -> np.ndarray:
        """``(n, S)`` logged rows from the neighbourhoods of ``(D, n)`` inputs, for ``(n, S)`` numbers in [0, 1)."""
        features = np.vstack([inputs, self.gates @ inputs]) if len(self.gates) else inputs
        return draw_rows(self.pools, features, uniforms, member_ids)

    def __str__(self) -> str:
        def kind(mean: Mean) -> str:
            curved = mean.weights[0, :, -len(mean.basis) :].any() and len(mean.basis)
            name = mean.basis.kernel if isinstance(mean.basis.kernel, str) else "own"
            return f"{name} kernel on {len(mean.basis)} centres" if curved else "linear"

        leaves = (len(self.pools[0].tree.child) + 1) // 2
        pools = f"{leaves} pool{'s' * (leaves > 1)}"
        return f"mean {' | '.join(map(kind, self.means))}, {pools} of residuals"


def fit_residual_model(
    inputs: np.ndarray,
    changes: np.ndarray,
    episode_ids: np.ndarray,
    copied: np.ndarray,
    resolutions: np.ndarray,
    kernel: Kernel | None,
    rng: np.random.Generator,
) -> ResidualModel:
    """Fit one smooth mean, or several modes if they score clearly better on held-out episodes.

    Args:
        inputs: ``(D, n)`` encoded states and actions.
        changes: ``(d, n)`` changes of state, of unit scale.
        episode_ids: ``(n,)`` episode numbers.
        copied: Indices of the columns that get no mean. A step between categories is taken whole from its donor.
        resolutions: ``(d,)`` steps of the quantised columns, and 0 for the others.
        kernel: The user's kernel, or ``None`` to choose one.
        rng: For all sampling in the fit.
    """
    modes = find_modes(inputs, changes, resolutions, rng)
    held = held_out(episode_ids, rng)
    labelings = [np.zeros_like(modes), modes] if modes.any() else [modes]
    bases = [
        [
            choose_basis(inputs[:, labels == k], changes[:, labels == k], held[labels == k], kernel, rng)
            for k in range(labels.max() + 1)
        ]
        for labels in labelings
    ]
    winner = int(len(labelings) > 1 and _modes_win(inputs, changes, copied, held, labelings, bases, rng))
    return _fit(inputs, changes, copied, labelings[winner], bases[winner], rng, final=True)


def _modes_win(
    inputs: np.ndarray,
    changes: np.ndarray,
    copied: np.ndarray,
    held: np.ndarray,
    labelings: list[np.ndarray],
    bases: list[list[Basis]],
    rng: np.random.Generator,
) -> bool:
    """Whether the second labeling (modes) beats the first (one mean) on the ``held`` rows, by two standard errors."""
    rows = rng.permutation(len(held))[:COMPARISON_ROWS]
    train = rows[~held[rows]]
    test = rows[held[rows]]
    if len(np.unique(labelings[1][train])) < len(bases[1]) or len(test) < FEWEST_TEST_ROWS:
        return False
    uniforms = scoring_uniforms(len(test), rng)
    scores = []
    for labels, basis in zip(labelings, bases, strict=True):
        residual_model = _fit(inputs[:, train], changes[:, train], copied, labels[train], basis, rng)
        scores.append(energy_scores(residual_model(inputs[:, test], uniforms)[0], changes[:, test], POWER))
    # Jumps that the state does not predict are better left among the residuals of one mean.
    drawn = residual_model.modes[residual_model.donors(inputs[:, test], uniforms, 0)]
    true = labelings[1][test, None]
    predictability = max((drawn == k)[true[:, 0] == k].mean() - (drawn == k).mean() for k in np.unique(true))
    gain = scores[0] - scores[1]
    return bool(predictability > MIN_PREDICTABILITY and gain.mean() > 2 * gain.std() / np.sqrt(len(gain)))


def scoring_uniforms(count: int, rng: np.random.Generator) -> np.ndarray:
    """``(count, SCORING_DRAWS)`` stratified numbers in [0, 1), shuffled so that neighbouring draws are unrelated."""
    return (rng.random((count, 1)) + rng.permutation(SCORING_DRAWS)) / SCORING_DRAWS


def energy_scores(draws: np.ndarray, observed: np.ndarray, power: float) -> np.ndarray:
    """``(n,)`` E‖X − y‖^β − ½ E‖X − X'‖^β, for ``(d, n, S)`` draws X and ``(d, n)`` observations y. Lower is better.

    The score is proper for 0 < β < 2 (Gneiting and Raftery, 2007).
    """
    errors = np.linalg.norm(draws - observed[:, :, None], axis=0)
    apart = np.linalg.norm(draws - np.roll(draws, 1, axis=2), axis=0)
    return (errors**power - apart**power / 2).mean(axis=1)


def _fit(
    inputs: np.ndarray,
    changes: np.ndarray,
    copied: np.ndarray,
    modes: np.ndarray,
    bases: Sequence[Basis],
    rng: np.random.Generator,
    final: bool = False,
) -> ResidualModel:
    """The model with the given ``(n,)`` modes. Only a ``final`` one resists outliers and has pools for members."""
    means = []
    residuals = np.empty_like(changes)
    standardised = np.empty_like(changes)
    for mode, basis in enumerate(bases):
        rows = modes == mode
        mean = NormalEquations(basis, inputs[:, rows], changes[:, rows]).solve(rng)
        if final:
            weights = _outlier_weights(changes[:, rows] - mean(inputs[:, rows]))
            mean = NormalEquations(basis, inputs[:, rows], changes[:, rows], weights).solve(rng)
        mean = mean.without_outputs(copied)
        means.append(mean)
        errors = changes[:, rows] - mean(inputs[:, rows])
        # A fit follows its own noise a little, so its residuals are too small by this factor. At most they are doubled.
        shrinkage = np.sqrt(np.maximum(1 - mean.effective_parameters / rows.sum(), 0.25))
        residuals[:, rows] = errors / shrinkage[:, None]
        standardised[:, rows] = errors / (np.abs(errors).mean(axis=1, keepdims=True) + 1e-5)
    labels = np.arange(len(bases) if len(bases) > 1 else 0)
    gates = np.array([logistic_normal(inputs, modes == mode, rng) for mode in labels], np.float32)
    gates = gates.reshape(len(labels), len(inputs))
    features = np.vstack([inputs, gates @ inputs])
    sample = rng.permutation(len(modes))[:TREE_ROWS]
    targets = np.vstack([residual_targets(standardised[:, sample]), MODE_EMPHASIS * (modes[sample] == labels[:, None])])
    tree = grow_tree(features[:, sample], targets, SMALLEST_LEAF, rng, trial=True)
    residuals[copied] = changes[copied]
    # A leaf is sorted by mode, and then along the residuals' main axis, so that evenly spaced rows are typical.
    main_axis = np.linalg.eigh(standardised @ standardised.T)[1][:, -1]
    along = main_axis @ standardised
    key = modes + along / (2 * np.abs(along).max() + 1.0)
    supports = tuple(Support.around(inputs[:, modes == mode]) for mode in labels[1:])
    pools = [ResidualPool.of(tree, tree(features), key, rng)]
    if final and tree.depth:
        pools += _ensemble_pools(features, targets, sample, key, rng)
    return ResidualModel(tuple(means), supports, gates, tuple(pools), modes.astype(np.int8), residuals)


def _outlier_weights(residuals: np.ndarray) -> np.ndarray:
    """``(n,)`` weights of mean 1. A row with an outlying residual counts as having that much more variance."""
    sizes = np.abs(residuals)
    standardised = (sizes / (MEDIAN_TO_SIGMA * np.median(sizes, axis=1, keepdims=True) + MIN_SPREAD)).max(axis=0)
    weights = np.maximum(standardised / OUTLYING, 1) ** -2
    return weights / weights.mean()


def _ensemble_pools(
    features: np.ndarray, targets: np.ndarray, sample: np.ndarray, key: np.ndarray, rng: np.random.Generator
) -> list[ResidualPool]:
    """Two pools whose trees saw different rows of the ``sample``, and so put the edges elsewhere."""
    pools = []
    for first in range(2):
        half = slice(first, TREE_ROWS // 4, 2)
        tree = grow_tree(features[:, sample[half]], targets[:, half], SMALLEST_LEAF, rng, trial=True)
        pools.append(ResidualPool.of(tree, tree(features), key, rng))
    return pools
