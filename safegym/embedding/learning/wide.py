"""States of very many columns: a linear mean in which each column depends on few inputs, found by screening."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.embedding.learning.columns import Columns
from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE, member_slices
from safegym.embedding.learning.mean import psd_inverse, psd_root
from safegym.embedding.learning.support import Support
from safegym.embedding.learning.trees import ResidualPool, grow_tree

MAX_TERMS = 32
"""The most inputs on which one output may depend after screening."""
NEW_TERMS = 3
"""The inputs that a round of screening adds to each output."""
DENSE_UP_TO = 1024
"""With at most this many inputs, and three rows for each, a regression on all of them is tried too."""
BLOCK_NUMBERS = 2**22
"""The most numbers in a temporary array."""
SCREENING_ROUNDS = 12
"""The most rounds on all rows, after the first on a sample."""
MAX_ERROR_RATIO = 0.85
"""An output's screening goes on while a round cuts its squared error to below this share."""
MAX_TIED_ACTIONS = 24
"""The support looks for the states that correlate with this many of the action's inputs."""
MAX_TIED_STATES = 8
"""It watches at most this many of those states."""
TIE_STANDARD_ERRORS = 5
"""Each must correlate with an action by more than this many standard errors."""
MISFIT_STANDARD_ERRORS = 6.5
"""A correlation of the residuals beyond this shows a misfit. It is high since thousands are tested."""


@dataclass(frozen=True, eq=False)
class SparseLinearDynamics:
    """x'_i = x_i + Σ_t weights[i, t] z[terms[i, t]] + ε_i, with a whole logged row ε, which keeps its correlations."""

    states: Columns
    actions: Columns
    terms: np.ndarray
    """``(d, T)`` indices of inputs."""
    weights: np.ndarray
    """``(ENSEMBLE_SIZE, d, T)``."""
    residuals: np.ndarray
    scales: np.ndarray
    """``(d, 1)`` units of the weights and the residuals."""
    pool: ResidualPool
    support_inputs: np.ndarray
    """The inputs that ``support`` looks at: the actions, and the states most tied to them."""
    support: Support
    misfit: bool
    """Whether the residuals show curvature, or noise that depends on the state. This model has neither."""

    @classmethod
    def fit(
        cls,
        columns: tuple[Columns, Columns],
        steps: tuple[np.ndarray, np.ndarray, np.ndarray],
        rng: np.random.Generator,
    ) -> SparseLinearDynamics:
        """Fit the model to n finite transitions.

        Args:
            columns: The columns of the states and of the actions.
            steps: ``(d, n)`` states, ``(m, n)`` actions and ``(d, n)`` next states.
            rng: For the screening and the ensemble.
        """
        (states, actions) = columns
        (before, taken, after) = steps
        inputs = np.vstack([states.encode(before), actions.encode(taken)])
        changes = states.changes(before, after)
        scales = np.abs(changes).max(axis=1, keepdims=True)
        changes = (changes / np.where(scales > 0, scales, 1)).astype(np.float32)
        count = inputs.shape[1]
        unit = _normalised(inputs)
        terms, weights, residuals = _regress(inputs, changes, _screen(unit, _normalised(changes), rng), rng)
        if len(inputs) <= DENSE_UP_TO and count >= 3 * len(inputs):
            dense = _regress(inputs, changes, np.arange(len(inputs))[None], rng)
            _, _, dense_residuals = dense
            # Residuals are corrected for their degrees of freedom, so they stand for the error on new data.
            variance_ratios = (dense_residuals.var(axis=1) + 1e-30) / (residuals.var(axis=1) + 1e-30)
            if np.log(variance_ratios).mean() < -len(inputs) / count:
                terms, weights, residuals = dense

        action_inputs = np.arange(states.width, len(inputs))
        correlations = np.abs(unit[action_inputs[-MAX_TIED_ACTIONS:]] @ unit[: states.width].T).max(axis=0, initial=0)
        tied = min(MAX_TIED_STATES, (correlations > TIE_STANDARD_ERRORS / count**0.5).sum())
        support_inputs = np.append(np.argsort(-correlations)[:tied], action_inputs)

        # A tree with no features has one leaf, so all residuals share one pool.
        no_features = np.zeros((0, count), np.float32)
        single_leaf = grow_tree(no_features, no_features, 1, rng, trial=False)
        pool = ResidualPool.of(single_leaf, np.zeros(count, np.intp), residuals[0], rng)
        support = Support.of(inputs[support_inputs], actions, rng)
        misfit = _is_misfit(unit, terms, residuals)
        return cls(states, actions, terms, weights, residuals, scales, pool, support_inputs, support, misfit)

    def _matrix(self, member: int) -> Any:
        """A member's ``(d, D)`` weights: dense if all outputs share their terms, and else sparse."""
        from scipy import sparse

        weights = self.weights[member]
        size = self.states.width + self.actions.width
        if len(self.terms) == 1 < len(weights):
            return weights
        starts = np.arange(len(weights) + 1) * weights.shape[1]
        matrix = sparse.csr_array((weights.flatten(), self.terms.flatten(), starts), (len(weights), size))
        matrix.eliminate_zeros()
        return matrix

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """See ``StepModel.step``."""
        inputs = np.vstack([self.states.encode(states), self.actions.encode(actions)])
        changes = self.residuals.take(self.pool.draw(inputs, uniforms, member_ids), axis=1)
        for member, part in member_slices(member_ids):
            changes[:, part] += (self._matrix(member) @ inputs[:, part])[:, :, None]
        after = (states[:, :, None] + changes * self.scales[:, :, None].astype(states.dtype)).reshape(len(states), -1)
        self.states.snap(after)
        in_range = self.states.covers(states) & self.actions.covers(actions)
        return after, in_range & self.support(inputs[self.support_inputs])

    def __str__(self) -> str:
        terms = np.count_nonzero(self.weights[0]) / len(self.residuals)
        return f"linear mean with {terms:.1f} terms a column{', which does not fit' * self.misfit}"


def _normalised(rows: np.ndarray) -> np.ndarray:
    """Centred rows of length 1, whose products are correlations."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    centred /= np.sqrt(np.einsum("ij,ij->i", centred, centred))[:, None] + 1e-30
    return centred


def _screen(inputs: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Choose each output's inputs by forward selection, with backward elimination after each round.

    Args:
        inputs: ``(D, n)`` normalised inputs.
        targets: ``(d, n)`` normalised changes of state.
        rng: Chooses the rows of the first round.

    Returns:
        ``(d, T)`` indices of inputs, padded with -1.
    """
    size, count = inputs.shape
    # In standard errors. The largest of D unrelated correlations is about sqrt(2 log D).
    threshold = np.sqrt(2 * np.log(size)) + 0.5
    max_terms = min(MAX_TERMS, count // 8)
    terms = np.full((len(targets), 0), -1)
    residuals = targets.copy()
    active = np.arange(len(targets))
    # The strongest terms show in a few rows, so the first round is cheap.
    rounds: list[Any] = [rng.permutation(count)[: max(count // 5, 200)], *[slice(None)] * SCREENING_ROUNDS]
    for rows in rounds:
        if not len(active) or (terms >= 0).sum(axis=1).max(initial=0) + NEW_TERMS > max_terms:
            break
        seen = _normalised(inputs[:, rows])
        added = np.full((len(targets), NEW_TERMS), -1)
        for part in np.array_split(active, 1 + len(active) * size // BLOCK_NUMBERS):
            correlations = np.abs(_normalised(residuals[part][:, rows]) @ seen.T)
            own = np.arange(len(part))
            for slot in range(NEW_TERMS):
                best = correlations.argmax(axis=1)
                added[part, slot] = np.where(correlations[own, best] * seen.shape[1] ** 0.5 > threshold, best, -1)
                correlations[own, best] = 0
        terms = _compact(np.hstack([terms, added]))
        error_before = np.einsum("ij,ij->i", residuals, residuals)
        for part in np.array_split(active, 1 + len(active) * terms.shape[1] * count // BLOCK_NUMBERS):
            weights, inverse, residuals[part] = _solve(
                inputs[terms[part]] * (terms[part] >= 0)[:, :, None], targets[part]
            )
            variances = np.einsum("ij,ij,ikk->ik", residuals[part], residuals[part], inverse) / count
            terms[part] = np.where(weights**2 > (threshold - 1) ** 2 * variances, terms[part], -1)
        terms = _compact(terms)
        error_after = np.einsum("ij,ij->i", residuals, residuals)
        if isinstance(rows, slice):
            active = active[((error_after < MAX_ERROR_RATIO * error_before) & (error_after > 1e-10))[active]]
    return terms


def _compact(terms: np.ndarray) -> np.ndarray:
    """``(d, T)`` terms without duplicates, with the padding moved last and cut as short as it can be."""
    terms = -np.sort(-terms, axis=1)
    terms[:, 1:][terms[:, 1:] == terms[:, :-1]] = -1
    return -np.sort(-terms, axis=1)[:, : max((terms >= 0).sum(axis=1).max(), 1)]


def _solve(design: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weights, inverse Gram matrices and residuals, for ``(k or 1, T, n)`` designs and ``(k, n)`` targets."""
    gram = (design @ design.swapaxes(1, 2)).astype(float)
    inverse = psd_inverse(gram, 1e-6 * gram.max(initial=0) + 1e-12)
    if len(design) == 1:
        weights = (targets @ design[0].T @ inverse[0]).astype(np.float32)
        return weights, inverse, targets - weights @ design[0]
    weights = (inverse @ (design @ targets[:, :, None]))[:, :, 0].astype(np.float32)
    return weights, inverse, targets - (weights[:, None] @ design)[:, 0]


def _regress(
    inputs: np.ndarray, changes: np.ndarray, terms: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Terms without padding, every member's weights, and residuals. One row of terms serves all outputs."""
    count = inputs.shape[1]
    shared = len(terms) == 1
    centres = inputs.mean(axis=1)
    weights = np.zeros((ENSEMBLE_SIZE, len(changes), terms.shape[1]), np.float32)
    residuals = np.empty_like(changes)
    blocks = 1 if shared else 1 + terms.size * count // BLOCK_NUMBERS
    for part in np.array_split(np.arange(len(changes)), blocks):
        own = terms if shared else terms[part]
        average = changes[part].mean(axis=1, keepdims=True)
        design = (inputs[own] - centres[own][:, :, None]) * (own >= 0)[:, :, None]
        fitted, inverse, errors = _solve(design, changes[part] - average)
        # Correct for the fitted degrees of freedom.
        errors /= np.sqrt(1 - (1 + (own >= 0).sum(axis=1, keepdims=True)) / (count + 1))
        shocks = psd_root(inverse) @ rng.normal(size=(len(part), terms.shape[1], ENSEMBLE_SIZE))
        shocks[:, :, 0] = 0
        weights[:, part] = (fitted + shocks.transpose(2, 0, 1) * errors.std(axis=1, keepdims=True)) * (own >= 0)
        residuals[part] = errors + average - (fitted * centres[own] * (own >= 0)).sum(axis=1, keepdims=True)
    return np.maximum(terms, 0), weights, residuals


def _is_misfit(inputs: np.ndarray, terms: np.ndarray, residuals: np.ndarray) -> bool:
    """Tests each column's residuals, and their size, against powers of its first terms and of its own input."""
    # At most 1,000 outputs are tested.
    some = np.arange(0, len(residuals), 1 + len(residuals) // 1000)
    errors = _normalised(residuals[some])
    sizes = _normalised(np.abs(errors))
    threshold = MISFIT_STANDARD_ERRORS / inputs.shape[1] ** 0.5
    suspects = [] if len(terms) == 1 else list(terms[some, :3].T)
    for suspect in [some.clip(max=len(inputs) - 1), *suspects]:
        values = inputs[suspect]
        square = _normalised(values * values)
        cube = _normalised(values**3)
        cube = _normalised(cube - values * (values * cube).sum(axis=1, keepdims=True))
        for left, right in ((errors, square), (errors, cube), (sizes, values), (sizes, square)):
            if (np.abs(np.einsum("ij,ij->i", left, right)) > threshold)[residuals[some].std(axis=1) > 0].any():
                return True
    return False
