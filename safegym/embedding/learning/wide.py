"""States of very many columns: a linear mean in which each column depends on few inputs, found by screening."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.embedding.learning.columns import Columns
from safegym.embedding.learning.mean import psd_inverse, psd_root
from safegym.embedding.learning.members import MEMBERS, runs
from safegym.embedding.learning.support import Support
from safegym.embedding.learning.trees import Pool, grow

MAX_TERMS = 32
NEW_TERMS = 3
DENSE_UP_TO = 1024
BLOCK_NUMBERS = 2**22


@dataclass(frozen=True, eq=False)
class Wide:
    """x'_i = x_i + Σ_t weights[i, t] z[terms[i, t]] + ε_i, with a whole logged row ε, which keeps its correlations."""

    states: Columns
    actions: Columns
    terms: np.ndarray
    """``(d, T)`` indices of inputs."""
    weights: np.ndarray
    """``(MEMBERS, d, T)``."""
    residuals: np.ndarray
    scales: np.ndarray
    """``(d, 1)`` units of the weights and the residuals."""
    pool: Pool
    watched: np.ndarray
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
    ) -> Wide:
        (states, actions), (before, taken, after) = columns, steps
        inputs = np.vstack([states.encode(before), actions.encode(taken)])
        changes = states.changes(before, after)
        scales = np.abs(changes).max(axis=1, keepdims=True)
        changes = (changes / np.where(scales > 0, scales, 1)).astype(np.float32)
        unit = _unit(inputs)
        terms, weights, residuals = _regress(inputs, changes, _screen(unit, _unit(changes), rng), rng)
        if len(inputs) <= DENSE_UP_TO and inputs.shape[1] >= 3 * len(inputs):
            dense = _regress(inputs, changes, np.arange(len(inputs))[None], rng)
            # Residuals are corrected for their degrees of freedom, so they stand for the error on new data.
            if np.log((dense[2].var(axis=1) + 1e-30) / (residuals.var(axis=1) + 1e-30)).mean() < -len(inputs) / len(
                unit.T
            ):
                terms, weights, residuals = dense
        acting = np.arange(states.width, len(inputs))[-24:]
        ties = np.abs(unit[acting] @ unit[: states.width].T).max(axis=0, initial=0)
        watched = np.append(
            np.argsort(-ties)[: min(8, (ties > 5 / len(unit.T) ** 0.5).sum())], np.arange(states.width, len(inputs))
        )
        nowhere = np.zeros((0, inputs.shape[1]), np.float32)
        pool = Pool.of(grow(nowhere, nowhere, 1, rng, trial=False), np.zeros(len(unit.T), np.intp), residuals[0], rng)
        support = Support.of(inputs[watched], actions, rng)
        misfit = _misfit(unit, terms, residuals)
        return cls(states, actions, terms, weights, residuals, scales, pool, watched, support, misfit)

    def _matrix(self, member: int) -> Any:
        from scipy import sparse

        weights, size = self.weights[member], self.states.width + self.actions.width
        if len(self.terms) == 1 < len(weights):
            return weights
        starts = np.arange(len(weights) + 1) * weights.shape[1]
        matrix = sparse.csr_array((weights.flatten(), self.terms.flatten(), starts), (len(weights), size))
        matrix.eliminate_zeros()
        return matrix

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.vstack([self.states.encode(states), self.actions.encode(actions)])
        changes = self.residuals.take(self.pool.draw(inputs, uniforms, members), axis=1)
        for member, part in runs(members):
            changes[:, part] += (self._matrix(member) @ inputs[:, part])[:, :, None]
        after = (states[:, :, None] + changes * self.scales[:, :, None].astype(states.dtype)).reshape(len(states), -1)
        self.states.snap(after)
        return after, self.states.covers(states) & self.actions.covers(actions) & self.support(inputs[self.watched])

    def __str__(self) -> str:
        terms = np.count_nonzero(self.weights[0]) / len(self.residuals)
        return f"linear mean with {terms:.1f} terms a column{', which does not fit' * self.misfit}"


def _unit(rows: np.ndarray) -> np.ndarray:
    """Centred rows of length 1, whose products are correlations."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    centred /= np.sqrt(np.einsum("ij,ij->i", centred, centred))[:, None] + 1e-30
    return centred


def _screen(inputs: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``(d, T)`` terms, padded with -1. Each round adds the inputs most correlated with what is left."""
    size, count = inputs.shape
    bar, room = np.sqrt(2 * np.log(size)) + 0.5, min(MAX_TERMS, count // 8)
    terms, left, active = np.full((len(targets), 0), -1), targets.copy(), np.arange(len(targets))
    # The strongest terms show in a few rows, so the first round is cheap.
    rounds: list[Any] = [rng.permutation(count)[: max(count // 5, 200)], *[slice(None)] * 12]
    for rows in rounds:
        if not len(active) or (terms >= 0).sum(axis=1).max(initial=0) + NEW_TERMS > room:
            break
        seen, added = _unit(inputs[:, rows]), np.full((len(targets), NEW_TERMS), -1)
        for part in np.array_split(active, 1 + len(active) * size // BLOCK_NUMBERS):
            ties, own = np.abs(_unit(left[part][:, rows]) @ seen.T), np.arange(len(part))
            for slot in range(NEW_TERMS):
                best = ties.argmax(axis=1)
                added[part, slot] = np.where(ties[own, best] * seen.shape[1] ** 0.5 > bar, best, -1)
                ties[own, best] = 0
        terms, before = _packed(np.hstack([terms, added])), np.einsum("ij,ij->i", left, left)
        for part in np.array_split(active, 1 + len(active) * terms.shape[1] * count // BLOCK_NUMBERS):
            weights, inverse, left[part] = _solve(inputs[terms[part]] * (terms[part] >= 0)[:, :, None], targets[part])
            variances = np.einsum("ij,ij,ikk->ik", left[part], left[part], inverse) / count
            terms[part] = np.where(weights**2 > (bar - 1) ** 2 * variances, terms[part], -1)
        terms, after = _packed(terms), np.einsum("ij,ij->i", left, left)
        if isinstance(rows, slice):
            active = active[((after < 0.85 * before) & (after > 1e-10))[active]]
    return terms


def _packed(terms: np.ndarray) -> np.ndarray:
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
    count, shared, centres = inputs.shape[1], len(terms) == 1, inputs.mean(axis=1)
    weights, residuals = np.zeros((MEMBERS, len(changes), terms.shape[1]), np.float32), np.empty_like(changes)
    for part in np.array_split(np.arange(len(changes)), 1 if shared else 1 + terms.size * count // BLOCK_NUMBERS):
        own, average = terms if shared else terms[part], changes[part].mean(axis=1, keepdims=True)
        design = (inputs[own] - centres[own][:, :, None]) * (own >= 0)[:, :, None]
        fitted, inverse, errors = _solve(design, changes[part] - average)
        errors /= np.sqrt(1 - (1 + (own >= 0).sum(axis=1, keepdims=True)) / (count + 1))
        shocks = psd_root(inverse) @ rng.normal(size=(len(part), terms.shape[1], MEMBERS))
        shocks[:, :, 0] = 0
        weights[:, part] = (fitted + shocks.transpose(2, 0, 1) * errors.std(axis=1, keepdims=True)) * (own >= 0)
        residuals[part] = errors + average - (fitted * centres[own] * (own >= 0)).sum(axis=1, keepdims=True)
    return np.maximum(terms, 0), weights, residuals


def _misfit(inputs: np.ndarray, terms: np.ndarray, residuals: np.ndarray) -> bool:
    """Tests each column's residuals, and their size, against powers of its first terms and of its own input."""
    some = np.arange(0, len(residuals), 1 + len(residuals) // 1000)
    errors = _unit(residuals[some])
    sizes, bar = _unit(np.abs(errors)), 6.5 / inputs.shape[1] ** 0.5
    suspects = [] if len(terms) == 1 else list(terms[some, :3].T)
    for suspect in [some.clip(max=len(inputs) - 1), *suspects]:
        line = inputs[suspect]
        square, cube = _unit(line * line), _unit(line**3)
        cube = _unit(cube - line * (line * cube).sum(axis=1, keepdims=True))
        for left, right in ((errors, square), (errors, cube), (sizes, line), (sizes, square)):
            if (np.abs(np.einsum("ij,ij->i", left, right)) > bar)[residuals[some].std(axis=1) > 0].any():
                return True
    return False
