"""The residual embedding: a step is the mean of a mode plus a residual logged nearby.

x' = x + m_j(x, u) + ε_i, where i is a logged row of the leaf that (x, u) falls in, and j is that row's mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.kernels import Basis, Kernel
from safegym.embedding.learning.mean import Mean, NormalEquations
from safegym.embedding.learning.members import among
from safegym.embedding.learning.modes import NARROWEST, find_modes, separator
from safegym.embedding.learning.selection import choose_basis, held_out
from safegym.embedding.learning.support import Support
from safegym.embedding.learning.trees import Pool, draw_rows, grow, location_and_size

OUTLYING = 3.0
"""In robust standard deviations."""
SMALLEST_LEAF = 20
TREE_ROWS = 50_000
CONTEST_ROWS = 8000
POWER = 0.25
"""Of the distances in the energy score. At 1, the few rows at the edge of a jump would decide it alone."""


@dataclass(frozen=True, eq=False)
class Motion:
    """Works on inputs ``(D, n)`` and changes of state ``(d, n)``, both of unit scale."""

    means: tuple[Mean, ...]
    supports: tuple[Support, ...]
    """Of each mode but the first. The log may cover a region well, and yet show a jump only at its edge."""
    gates: np.ndarray
    """``(modes or 0, D)`` normals of the planes between modes, along which the tree may split."""
    pools: tuple[Pool, ...]
    """The estimate's; then, where it has several leaves, the other members'. Their trees saw part of the log."""
    modes: np.ndarray
    residuals: np.ndarray
    """``(d, rows)``."""

    def __call__(
        self, inputs: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For ``(n, S)`` numbers in [0, 1): ``(d, n, S)`` draws, their donors, and whether their modes were seen."""
        main, covered = self.means[0](inputs, members), np.ones(inputs.shape[1], bool)
        rows = self.donors(inputs, uniforms, members)
        changes = self.residuals.take(rows, axis=1)
        changes += main[:, :, None]
        if len(self.means) > 1:
            modes = self.modes.take(rows)
            for mode, mean in enumerate(self.means[1:], 1):
                if len(some := np.flatnonzero((modes == mode).any(axis=1))):
                    shift = mean(inputs[:, some], among(members, some))
                    changes[:, some] += (shift - main[:, some])[:, :, None] * (modes[some] == mode)
                    rare = (modes[some] == mode).mean(axis=1) < 0.1  # such draws must not void all the others
                    covered[some] &= rare | self.supports[mode - 1](inputs[:, some])
        return changes, rows, covered

    def donors(self, inputs: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int) -> np.ndarray:
        """``(n, S)`` logged rows."""
        return draw_rows(
            self.pools, np.vstack([inputs, self.gates @ inputs]) if len(self.gates) else inputs, uniforms, members
        )

    @property
    def leaves(self) -> int:
        """The number of neighbourhoods."""
        return (len(self.pools[0].tree.child) + 1) // 2

    def __str__(self) -> str:
        def kind(mean: Mean) -> str:
            curved = mean.weights[0, :, -len(mean.basis) :].any() and len(mean.basis)
            name = mean.basis.kernel if isinstance(mean.basis.kernel, str) else "own"
            return f"{name} kernel on {len(mean.basis)} centres" if curved else "linear"

        pools = f"{self.leaves} pool{'s' * (self.leaves > 1)}"
        return f"mean {' | '.join(map(kind, self.means))}, {pools} of residuals"


def fit_motion(
    inputs: np.ndarray,
    changes: np.ndarray,
    groups: np.ndarray,
    copied: np.ndarray,
    quanta: np.ndarray,
    kernel: Kernel | None,
    rng: np.random.Generator,
) -> Motion:
    """One smooth mean, or several modes if they score clearly better on held-out ``groups`` (episodes).

    The columns with the indices ``copied`` get no mean: a step between categories is taken whole from its donor.
    ``quanta`` holds the ``(d,)`` steps of quantised columns, and 0 for the others.
    """
    modes = find_modes(inputs, changes, quanta, rng)
    held = held_out(groups, rng)
    options = [np.zeros_like(modes), modes] if modes.any() else [modes]
    bases = [
        [
            choose_basis(inputs[:, labels == k], changes[:, labels == k], held[labels == k], kernel, rng)
            for k in range(labels.max() + 1)
        ]
        for labels in options
    ]
    winner = int(len(options) > 1 and _modes_win(inputs, changes, copied, held, options, bases, rng))
    return _fit(inputs, changes, copied, options[winner], bases[winner], rng, final=True)


def _modes_win(
    inputs: np.ndarray,
    changes: np.ndarray,
    copied: np.ndarray,
    held: np.ndarray,
    options: list[np.ndarray],
    bases: list[list[Basis]],
    rng: np.random.Generator,
) -> bool:
    """Whether the second of the ``options`` has a clearly lower energy score on the ``held`` rows."""
    rows = rng.permutation(len(held))[:CONTEST_ROWS]
    train, test = rows[~held[rows]], rows[held[rows]]
    if len(np.unique(options[1][train])) < len(bases[1]) or len(test) < 10:
        return False
    uniforms = (rng.random((len(test), 1)) + rng.permutation(16)) / 16
    scores = []
    for labels, basis in zip(options, bases, strict=True):
        motion = _fit(inputs[:, train], changes[:, train], copied, labels[train], basis, rng)
        scores.append(energy_scores(motion(inputs[:, test], uniforms)[0], changes[:, test], POWER))
    # Jumps that come by chance, wherever the state is, are better left among the residuals of one mean.
    drawn, true = motion.modes[motion.donors(inputs[:, test], uniforms, 0)], options[1][test, None]
    foreseen = max((drawn == k)[true[:, 0] == k].mean() - (drawn == k).mean() for k in np.unique(true))
    gain = scores[0] - scores[1]
    return bool(foreseen > 0.25 and gain.mean() > 2 * gain.std() / np.sqrt(len(gain)))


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
) -> Motion:
    """The motion with the given ``(n,)`` modes. Only a ``final`` one resists outliers and has pools for members."""
    means, residuals, marks = [], np.empty_like(changes), np.empty_like(changes)
    for mode, basis in enumerate(bases):
        rows = modes == mode
        means.append(NormalEquations(basis, inputs[:, rows], changes[:, rows]).solve(rng))
        if final:
            weights = _outlier_weights(changes[:, rows] - means[-1](inputs[:, rows]))
            means[-1] = NormalEquations(basis, inputs[:, rows], changes[:, rows], weights).solve(rng)
        means[-1].weights[:, copied] = 0
        errors = changes[:, rows] - means[-1](inputs[:, rows])
        # A fit follows its own noise a little, so its residuals are too small by this factor.
        residuals[:, rows] = errors / np.sqrt(np.maximum(1 - means[-1].freedom / rows.sum(), 0.25))[:, None]
        marks[:, rows] = errors / (np.abs(errors).mean(axis=1, keepdims=True) + 1e-5)
    labels = np.arange(len(bases) if len(bases) > 1 else 0)
    gates = np.array([separator(inputs, modes == mode, rng) for mode in labels], np.float32)
    gates = gates.reshape(len(labels), len(inputs))
    features, sample = np.vstack([inputs, gates @ inputs]), rng.permutation(len(modes))[:TREE_ROWS]
    targets = np.vstack([location_and_size(marks[:, sample]), 4.0 * (modes[sample] == labels[:, None])])
    tree = grow(features[:, sample], targets, SMALLEST_LEAF, rng, trial=True)
    residuals[copied] = changes[copied]
    # A leaf is sorted by mode, and then along the residuals' main axis, so that evenly spaced rows are typical.
    along = np.linalg.eigh(marks @ marks.T)[1][:, -1] @ marks
    key = modes + along / (2 * np.abs(along).max() + 1.0)
    supports = tuple(Support.around(inputs[:, modes == mode]) for mode in labels[1:])
    pools = [Pool.of(tree, tree(features), key, rng)]
    if final and tree.depth:
        pools += _member_pools(features, targets, sample, key, rng)
    return Motion(tuple(means), supports, gates, tuple(pools), modes.astype(np.int8), residuals)


def _outlier_weights(residuals: np.ndarray) -> np.ndarray:
    """``(n,)`` weights of mean 1. A row with an outlying residual counts as having that much more variance."""
    sizes = np.abs(residuals)
    standardised = (sizes / (1.48 * np.median(sizes, axis=1, keepdims=True) + NARROWEST)).max(axis=0)
    weights = np.maximum(standardised / OUTLYING, 1) ** -2
    return weights / weights.mean()


def _member_pools(
    features: np.ndarray, targets: np.ndarray, sample: np.ndarray, key: np.ndarray, rng: np.random.Generator
) -> list[Pool]:
    """Two pools whose trees saw different rows of the ``sample``, and so put the edges elsewhere."""
    pools = []
    for first in range(2):
        half = slice(first, TREE_ROWS // 4, 2)
        tree = grow(features[:, sample[half]], targets[:, half], SMALLEST_LEAF, rng, trial=True)
        pools.append(Pool.of(tree, tree(features), key, rng))
    return pools
