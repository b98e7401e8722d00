"""A learned step in the user's units, and whether the log covers it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from safegym.embedding.learning.columns import Columns, nearest
from safegym.embedding.learning.ensemble import members_of_rows
from safegym.embedding.learning.filters import Filters
from safegym.embedding.learning.kernels import Kernel
from safegym.embedding.learning.local_gain import LocalGain
from safegym.embedding.learning.location_scale import LocationScale
from safegym.embedding.learning.residual_model import ResidualModel, energy_scores, fit_residual_model, scoring_uniforms
from safegym.embedding.learning.support import Support

FEW_LEVELS = 8
"""A category with more values is likelier a count, whose changes follow a trend."""
MAX_REGIMES = 4
"""The most *regimes*: combinations of the state's categories, such as leg contacts, that get their own model."""
REGIME_ROWS = 50
"""The rows that a regime needs for each input. With fewer, it is better off sharing the others' model."""
NETWORK_COLUMNS = range(5, 21)
"""The numbers of continuous columns for which a network is tried. With fewer, a kernel and its neighbourhoods do as
well. With more, the covariance has too many entries.
"""
NETWORK_ROWS = 300
"""The rows that a network needs for each input. On fewer, it overfits the noise."""
NETWORK_TOLERANCE = 1.1
"""The network's energy score may be this many times the kernel's. One step hardly shows the direction of the noise."""
COMPARISON_ROWS = 4000
"""The rows on which the network and the kernel are scored."""
MAX_CODED_CATEGORIES = 12
"""Only this many categories define the regimes, so that a code fits in 64 bits."""
MIN_CLIPPED_STEPS = 3
"""A column is clipped at a logged extreme if this many steps arrive exactly there."""


class StepModel(Protocol):
    """What the solvers need of a learned step. ``states`` and ``actions`` describe the log's columns."""

    @property
    def states(self) -> Columns: ...

    @property
    def actions(self) -> Columns: ...

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample S next states for each of n pairs of a state and an action.

        The caller supplies the random numbers, so that it can stratify them or share them between rows.

        Args:
            states: ``(d, n)`` states.
            actions: ``(m, n)`` actions.
            uniforms: ``(n, S)`` numbers in [0, 1).
            member_ids: ``(n,)`` the ensemble member of each row, or one for all.

        Returns:
            ``(d, n * S)`` next states, with those of each row together; and ``(n,)`` whether the log covers the step.
        """


class Draw(NamedTuple):
    """S successors of each of n rows, before any sensor has clipped, rounded or wrapped them."""

    inputs: np.ndarray
    """``(D, n)`` encoded states and actions."""
    after: np.ndarray
    """``(d, n, S)``."""
    donors: np.ndarray
    """``(n, S)`` logged rows whose residuals were drawn."""
    covered: np.ndarray
    """``(n,)`` booleans."""


@dataclass(frozen=True, eq=False)
class SmoothDynamics:
    """The ``StepModel`` for up to some dozens of columns: a residual model for each regime, in the user's units.

    Attributes:
        states: The columns of the states.
        actions: The columns of the actions.
        inputs: ``(D, n)`` encoded states and actions of the log.
        changes: ``(d, n)`` its changes of state.
        episode_ids: ``(n,)`` its episodes.
        kernel: The user's kernel, or ``None`` to choose one.
        support: The inputs that the log covers.
        clip_limits: ``(2, d)`` ends at which a column is clipped, as by a wall or a speed limit; else infinite.
        regimes: Sorted codes of the regimes that have their own residual model. A last model serves all others.
        rows: The logged rows of each residual model.
        scales: ``(models, d)`` units in which each of them sees its changes.
        residual_models: One for each regime, and the last.
        local_gain: A correction for a policy that keeps to a narrow band of actions.
    """

    states: Columns
    actions: Columns
    inputs: np.ndarray
    changes: np.ndarray
    episode_ids: np.ndarray
    kernel: Kernel | None
    support: Support
    clip_limits: np.ndarray
    regimes: np.ndarray
    rows: tuple[np.ndarray, ...]
    scales: np.ndarray
    residual_models: tuple[ResidualModel | LocationScale, ...] = ()
    local_gain: LocalGain | None = None

    @classmethod
    def fit(
        cls,
        columns: tuple[Columns, Columns],
        steps: tuple[np.ndarray, np.ndarray, np.ndarray],
        episode_ids: np.ndarray,
        kernel: Kernel | None,
        rng: np.random.Generator,
    ) -> SmoothDynamics:
        """Fit the model to n finite transitions.

        Args:
            columns: The columns of the states and of the actions.
            steps: ``(d, n)`` states, ``(m, n)`` actions and ``(d, n)`` next states.
            episode_ids: ``(n,)`` episode numbers from 0. Validation holds out whole episodes.
            kernel: The user's kernel, or ``None`` to choose one.
            rng: For all sampling in the fit.
        """
        before, taken, after = steps
        states = columns[0].with_sensors(before, after)
        actions = columns[1]
        inputs = np.vstack([states.encode(before), actions.encode(taken)])
        changes = states.changes(before, after)
        codes = _category_codes(states, before)
        regimes = _common_codes(codes, REGIME_ROWS * (len(inputs) + 1))
        regime_ids = _regime_ids(regimes, codes)
        rows = tuple(np.flatnonzero(regime_ids == regime) for regime in range(len(regimes) + 1))
        parts = (changes.take(some, axis=1) for some in rows)
        # The floor gives a constant change a scale too.
        scales = np.array([np.maximum(part.std(axis=1), 1e-3 * np.abs(part).max(axis=1)) for part in parts])
        clip_limits = _clip_limits(states, before, after)
        support = Support.of(inputs, actions, rng)
        unfitted = cls(
            states, actions, inputs, changes, episode_ids, kernel, support, clip_limits, regimes, rows, scales
        )
        return unfitted.refit(0.0, rng)

    def refit(self, explained: np.ndarray | float, rng: np.random.Generator) -> SmoothDynamics:
        """The model of the logged changes less ``explained``, which is ``(d, n)`` or 0."""
        states = self.states
        copied = states.categories[[len(levels) <= FEW_LEVELS for levels in states.levels]]
        unexplained = self.changes - explained
        residual_models = []
        for rows, scale in zip(self.rows, np.where(self.scales > 0, self.scales, 1), strict=True):
            changes = (unexplained.take(rows, axis=1) / scale[:, None]).astype(np.float32)
            inputs = self.inputs.take(rows, axis=1)
            resolutions = states.resolutions / scale
            residual_models.append(
                fit_residual_model(inputs, changes, self.episode_ids[rows], copied, resolutions, self.kernel, rng)
            )
        return replace(self, residual_models=tuple(residual_models))

    def with_network(self, is_misfit: bool, rng: np.random.Generator) -> SmoothDynamics | None:
        """The model with a ``LocationScale`` step, or ``None`` where that does not suit.

        It suits continuous states and actions where one smooth mean does not fit, as with contacts. Elsewhere the
        kernel is more precise.

        Args:
            is_misfit: Whether the residuals show a pattern. Several modes show a misfit too.
            rng: For the fit, and for the rows on which it is compared with the kernel.
        """
        residual_model = self.residual_models[0]
        continuous = not len(self.states.categories) and not len(self.actions.categories)
        if self.kernel is not None or not continuous or len(self.states.numeric) not in NETWORK_COLUMNS:
            return None
        if len(self.episode_ids) < NETWORK_ROWS * len(self.inputs):
            return None
        if not isinstance(residual_model, ResidualModel) or not (is_misfit or len(residual_model.means) > 1):
            return None
        changes = (self.changes / np.where(self.scales > 0, self.scales, 1).T).astype(np.float32)
        network = LocationScale.fit(self.inputs, changes, self.episode_ids, rng)
        rows = rng.permutation(len(self.episode_ids))[:COMPARISON_ROWS]
        uniforms = scoring_uniforms(len(rows), rng)
        kernel_score, network_score = (
            energy_scores(each(self.inputs[:, rows], uniforms)[0], changes[:, rows], 1.0).mean()
            for each in (residual_model, network)
        )
        if network_score <= NETWORK_TOLERANCE * kernel_score:
            return replace(self, residual_models=(network,))
        return None

    def with_local_gain(self, actions: np.ndarray, rng: np.random.Generator) -> SmoothDynamics:
        """The model for a policy that takes the ``(m, p)`` actions. It differs if they lie in a narrow band."""
        rows = self.states.width + np.arange(len(self.actions.numeric))
        taken = self.actions.encode(actions)[: len(rows)]
        local_gain = LocalGain.fit(self.inputs, self.changes, self.residuals, rows, taken, rng)
        return replace(self, local_gain=local_gain)

    @cached_property
    def filters(self) -> Filters:
        """The linear filters that summarise an episode's past residuals. Categories are left out."""
        scales = self.scales.max(axis=0)
        scales[self.states.categories] = 0
        return Filters.of(self.residuals, scales, len(self.inputs), self.actions.width)

    @cached_property
    def residuals(self) -> np.ndarray:
        """``(d, n)`` residuals of the logged rows, in the user's units."""
        residuals = np.empty(self.changes.shape)
        for residual_model, rows, scale in zip(self.residual_models, self.rows, self.scales, strict=True):
            residuals[:, rows] = residual_model.residuals * scale[:, None]
        return residuals

    def redraw(self, rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """``(n, count)`` donors for n logged rows, spread evenly over each one's own neighbourhood."""
        donors = np.empty((len(rows), count), np.intp)
        for residual_model, own in zip(self.residual_models, self.rows, strict=True):
            some = np.isin(rows, own)
            uniforms = (np.arange(count) + rng.random((some.sum(), 1))) / count
            donors[some] = own[residual_model.donors(self.inputs.take(rows[some], axis=1), uniforms, 0)]
        return donors

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        draw = self.draw(states, actions, uniforms, member_ids)
        return self.observe(draw.after.reshape(len(states), -1)), draw.covered

    def observe(self, states: np.ndarray) -> np.ndarray:
        """Clip, wrap and round ``(d, n)`` states in place, as the log does, and return them."""
        for column in np.flatnonzero(np.isfinite(self.clip_limits).any(axis=0)):
            np.clip(states[column], *self.clip_limits[:, column], out=states[column])
        self.states.snap(states)
        return states

    def draw(self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int) -> Draw:
        """Successors of ``(d, n)`` states under ``(m, n)`` actions, for ``(n, S)`` numbers in [0, 1)."""
        covered = self.states.covers(states) & self.actions.covers(actions)
        if not covered.all():  # what lies far outside could overflow
            states = np.where(covered, states, self.states.low[:, None].astype(states.dtype))
            actions = np.where(covered, actions, self.actions.low[:, None])
        inputs = np.vstack([self.states.encode(states), self.actions.encode(actions)])
        after, donors, known = self._changes(states, inputs, uniforms, member_ids)
        after += states[:, :, None]
        if self.local_gain:
            after += self.local_gain(inputs, member_ids)[:, :, None]
        return Draw(inputs, after, donors, covered & known & self.support(inputs))

    def _changes(
        self, states: np.ndarray, inputs: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """``(d, n, S)`` changes in the user's units, their ``(n, S)`` donors in the log, and ``(n,)`` coverage."""
        scales = self.scales[:, :, None, None].astype(states.dtype)
        if not len(self.regimes):
            changes, donors, known = self.residual_models[0](inputs, uniforms, member_ids)
            return changes * scales[0], donors, known
        changes = np.empty((len(states), *uniforms.shape), states.dtype)
        donors = np.empty(uniforms.shape, np.intp)
        known = np.empty(len(uniforms), bool)
        regime_ids = _regime_ids(self.regimes, _category_codes(self.states, states))
        for regime, residual_model in enumerate(self.residual_models):
            if len(rows := np.flatnonzero(regime_ids == regime)):
                members = members_of_rows(member_ids, rows)
                drawn, own, known[rows] = residual_model(inputs.take(rows, axis=1), uniforms[rows], members)
                changes[:, rows] = drawn * scales[regime]
                donors[rows] = self.rows[regime].take(own)
        return changes, donors, known

    def __str__(self) -> str:
        return "; ".join(map(str, self.residual_models))


def _clip_limits(columns: Columns, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """``(2, d)`` lower and upper limits: a column's logged extreme if steps pile up exactly there, else infinite."""
    ends = np.array([columns.low, columns.high])
    ties = np.array([((after == end[:, None]) & (before != after)).sum(axis=1) for end in ends])
    clipped = (ties >= MIN_CLIPPED_STEPS) & ~columns.whole
    # Quantised readings tie anyway, so an extreme must be more common than the reading next to it.
    for column, quantiser in columns.quantisers.items():
        clipped[:, column] &= ties[:, column] > (after[column] == quantiser.readings[[1, -2], None]).sum(axis=1)
    clipped[:, list(columns.angles)] = False
    return np.where(clipped, ends, [[-np.inf], [np.inf]])


def _common_codes(codes: np.ndarray, enough: int) -> np.ndarray:
    """The sorted codes that have ``enough`` rows, and leave as many for all the others."""
    distinct, counts = np.unique(codes, return_counts=True)
    common = np.argsort(-counts)[: min((counts >= enough).sum(), MAX_REGIMES)]
    left = counts.sum() - counts[common].sum()
    return np.sort(distinct[common if left >= enough else common[:-1]])


def _category_codes(columns: Columns, states: np.ndarray) -> np.ndarray:
    """``(n,)``: one number for each combination of the categories, such as which legs touch the ground."""
    codes = np.zeros(states.shape[1], np.int64)
    for column, levels in zip(columns.categories[:MAX_CODED_CATEGORIES], columns.levels, strict=False):
        codes = codes * len(levels) + nearest(levels, states[column])
    return codes


def _regime_ids(regimes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """``(n,)`` the index of each code among the sorted ``regimes``, or ``len(regimes)`` for any other code."""
    regime_ids = regimes.searchsorted(codes)
    return np.where(np.append(regimes, -1)[regime_ids] == codes, regime_ids, len(regimes))
