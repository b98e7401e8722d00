"""Hidden state: the part of a step's residual that the episode's earlier steps predict.

This is the innovations form of a state-space model (Ljung, System Identification, 1999), with a fixed bank of linear
filters in place of a fitted state. The residual is e = W_age φ(past, x, u) + ε, and ε is drawn from the log.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.columns import with_ones
from safegym.embedding.learning.dynamics import SmoothDynamics
from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE, member_slices
from safegym.embedding.learning.filters import Filters

STAGE_AGES = np.array([0, 1, 2, 3, 5, 9, 17, 33])
"""A step's *age* is the number of earlier steps in its run. A *stage*, with its own weights, begins at each of these
ages. Like a Kalman gain, the weights change fastest at first.
"""
LONGEST_RUN = 500
"""A longer run is cut into parts. The filters then advance many parts at once, and more steps have a short past."""
FEWEST_ROWS = 200
"""The test for hidden state needs this many rows that follow another."""
MAX_BATCH_NUMBERS = 6_000_000
"""Rows times features in a batch. The first batch fits the weights."""
FOLDS = 3
"""Folds of that test. Each is a contiguous part of the shuffled runs."""
MIN_STANDARD_ERRORS = 2.5
"""In standard errors over held-out episodes. Useless features lose there on average, so this is strict."""
SMALLEST_GAIN = 0.003
"""The share of a component's held-out squared error that history must remove."""
BLOCK_STEPS = 16
"""Innovations are summed over this many steps, to see what persists in them."""
MIN_VOLATILITY = 0.2
"""A noise level that drifts by this share counts as hidden state, even if the mean is unpredictable."""
NEIGHBOURS = 32
"""Draws that estimate a neighbourhood's mean residual."""
RIDGES = np.logspace(-7, 4, 23)
"""The ridges, per row, among which the marginal likelihood chooses."""
FEWEST_BLOCKS = 20
"""With fewer blocks of ``BLOCK_STEPS``, nothing is concluded about what persists."""


@dataclass(frozen=True)
class Past:
    """What n simulated episodes remember."""

    filtered: np.ndarray
    """``(H, n)`` states of the filters."""
    levels: np.ndarray
    """``(k, n)`` noise levels, which each episode draws at its first step."""
    age: int
    """The number of steps that they have taken."""

    def take(self, paths: np.ndarray) -> Past:
        return Past(self.filtered.take(paths, axis=1), self.levels.take(paths, axis=1), self.age)


@dataclass(frozen=True, eq=False)
class HiddenStateModel:
    """A learned step whose residuals depend on the past, in k uncorrelated components."""

    dynamics: SmoothDynamics
    filters: Filters
    weights: np.ndarray
    """``(ENSEMBLE_SIZE, stages, k, F)`` regression weights W, on the F features of the past."""
    spreads: np.ndarray
    """``(ENSEMBLE_SIZE, stages, k, k)`` factors of the innovations, before any sensor rounds them."""
    innovations: np.ndarray
    """``(k, rows)``, each divided by its spread and by the noise level of its run."""
    levels: np.ndarray
    """``(k, rows)`` noise levels of the logged runs. Each run has the same share of them, however long it was."""

    def empty_past(self, count: int) -> Past:
        """The past of ``count`` episodes at their first step."""
        return Past(np.zeros((self.filters.size, count), np.float32), np.ones((len(self.levels), count), np.float32), 0)

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int, past: Past
    ) -> tuple[np.ndarray, np.ndarray, Past]:
        """``StepModel.step`` for one successor of each row. It also returns the ``past``, extended by this step."""
        dynamics = self.dynamics
        draw = dynamics.draw(states, actions, uniforms, member_ids)
        donors = draw.donors[:, 0]
        features = self.filters.features(past.filtered, draw.inputs)
        stage = _stages(past.age)
        levels = past.levels if past.age else self.levels.take(donors, axis=1)
        residuals = self.innovations.take(donors, axis=1) * levels
        for member, part in member_slices(member_ids):
            residuals[:, part] = self.spreads[member, stage] @ residuals[:, part]
            residuals[:, part] += self.weights[member, stage] @ features[:, part]
        exact = draw.after[:, :, 0]
        # Replace the donor's residual, which the draw holds, with the one that this past gives.
        exact += self.filters.loadings @ (residuals - self.filters.components(dynamics.residuals.take(donors, axis=1)))
        after = dynamics.observe(exact.copy())
        if dynamics.states.quantisers:  # the filters see what the sensor reads, as they did in the log
            residuals += self.filters.components(dynamics.states.changes(exact, after))
        filtered = self.filters.update(past.filtered, residuals, draw.inputs, past.age)
        return after, draw.covered, Past(filtered, levels, past.age + 1)


def history_gain(dynamics: SmoothDynamics, run_ids: np.ndarray, rng: np.random.Generator) -> float:
    """How much an episode's past tells of its residuals; 0 if the state is Markov as far as held-out episodes show.

    Args:
        dynamics: The Markov model of n logged steps.
        run_ids: ``(n,)`` numbers of their unbroken runs. The rows of a run are in order of time.
        rng: For the held-out episodes.

    Returns:
        The shares of held-out squared error that the past removes, summed over the components in which that is
        significant. If there is none, the relative spread of a hidden noise level.
    """
    if len(run_ids) - len(np.unique(run_ids)) < FEWEST_ROWS:
        return 0.0
    filters = dynamics.filters
    if not len(filters.projection):
        return 0.0
    rows = _batches(run_ids, filters, rng)[0]
    ages = _ages(run_ids[rows])
    inputs = dynamics.inputs[:, rows]
    logged = filters.components(dynamics.residuals)
    residuals = logged[:, rows]
    filtered = filters.along_runs(residuals, inputs, ages)
    # An error of the mean also lasts, while the state stays near. The neighbourhood's mean residual accounts for that.
    markov = np.vstack([with_ones(inputs), logged[:, dynamics.redraw(rows, NEIGHBOURS, rng)].mean(axis=2)])
    for past in filters.short_summary(filtered), filters.features(filtered, inputs)[1 + len(inputs) :]:
        if gain := _held_out_gain(markov, past, residuals, rng):
            return gain
    redrawn = logged[:, dynamics.redraw(rows, 1, rng)[:, 0]]
    volatility = float(_persistence(residuals, redrawn, ages)[1].max())
    return volatility if volatility >= MIN_VOLATILITY else 0.0


def _batches(run_ids: np.ndarray, filters: Filters, rng: np.random.Generator) -> list[np.ndarray]:
    """The logged rows as whole runs in a random order, in parts that fit in memory."""
    rows = np.argsort(rng.permutation(run_ids.max() + 1)[run_ids], kind="stable")
    return np.array_split(rows, 1 + len(rows) * filters.size // MAX_BATCH_NUMBERS)


def fit_history(markov: SmoothDynamics, run_ids: np.ndarray, rng: np.random.Generator) -> HiddenStateModel:
    """Fit a model with memory, where ``history_gain`` is above 0.

    A Markov mean absorbs the part of the hidden state that correlates with the observed one. So there is one round of
    backfitting: regress on the past, fit the mean again to what that leaves, and regress once more.

    Args:
        markov: The Markov model of n logged steps.
        run_ids: ``(n,)`` numbers of their unbroken runs. The rows of a run are in order of time.
        rng: For the batches, the new mean and the ensemble.
    """
    filters = markov.filters
    batches = _batches(run_ids, filters, rng)
    batch_ages = [_ages(run_ids[rows]) for rows in batches]

    def regress(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and their predictions of ``(k, n)`` residuals."""
        predicted = np.empty_like(residuals)
        for rows, ages in zip(batches, batch_ages, strict=True):
            inputs = markov.inputs[:, rows]
            features = filters.features(filters.along_runs(residuals[:, rows], inputs, ages), inputs)
            stages = _stages(ages)
            if rows is batches[0]:
                weights = _regress_by_age(features, residuals[:, rows], stages, rng)
            for stage, own in enumerate(weights[0]):
                predicted[:, rows[stages == stage]] = own @ features[:, stages == stage]
        return weights, predicted

    _, predicted = regress(filters.components(markov.residuals))
    explained = filters.loadings @ predicted
    dynamics = markov.refit(explained, rng)
    residuals = filters.components(dynamics.residuals + explained)
    weights, predicted = regress(residuals)
    rows = np.concatenate(batches)
    ages = np.concatenate(batch_ages)
    stages = _stages(ages)

    # Standardise the innovations by stage. One row's worth of the pooled variance serves as a prior.
    errors = (residuals - predicted)[:, rows]
    pooled = (errors**2).mean(axis=1) + 1e-12
    squares = np.array([np.bincount(stages, row**2, len(STAGE_AGES)) for row in errors]).T
    spreads = np.sqrt((squares + pooled) / (np.bincount(stages, minlength=len(STAGE_AGES))[:, None] + 1))
    innovations = np.empty_like(errors)
    innovations[:, rows] = errors / spreads[stages].T
    # If a noise level lasts through each run, divide it out too. A simulated episode then draws its own.
    donors = dynamics.redraw(rows, 1, rng)[:, 0]
    is_volatile = _persistence(innovations[:, rows], innovations[:, donors], ages)[1] >= MIN_VOLATILITY
    levels = np.where(is_volatile[:, None], _noise_levels(innovations, run_ids), np.float32(1))
    innovations /= levels[:, run_ids]
    # What still persists is hidden state that the model misses. Members get that much more or less noise.
    leftover = np.hypot(*_persistence(innovations[:, rows], innovations[:, donors], ages))
    signs = np.append(0, np.resize([1, -1], ENSEMBLE_SIZE - 1))
    factors = _before_rounding(spreads, innovations, filters.projection * markov.states.resolutions)
    factors = factors * (1 + leftover / 2) ** signs[:, None, None, None]
    shuffled = levels[:, rng.permutation(np.resize(np.unique(run_ids), len(run_ids)))]
    return HiddenStateModel(dynamics, filters, weights, factors.astype(np.float32), innovations, shuffled)


def _noise_levels(innovations: np.ndarray, run_ids: np.ndarray) -> np.ndarray:
    """``(k, runs)`` root mean squares of ``(k, n)`` innovations. A short run's are shrunk toward 1."""
    squares = np.array([np.bincount(run_ids, component**2) for component in innovations])
    return np.sqrt((squares + 1) / (np.bincount(run_ids) + 1)).astype(np.float32)


def _before_rounding(spreads: np.ndarray, innovations: np.ndarray, sensor_steps: np.ndarray) -> np.ndarray:
    """``(ages, k, k)`` maps from standardised innovations to those of the readings before they were rounded.

    A logged innovation holds a rounding error, and a simulated reading is rounded again. So the variance q² / 12 of
    each quantised column is taken out (Sheppard's correction).

    Args:
        spreads: ``(ages, k)`` standard deviations of the logged innovations.
        innovations: ``(k, n)``, divided by those.
        sensor_steps: ``(k, d)`` one step of each column's sensor, in components; 0 where there is no rounding.
    """
    correlation = innovations @ innovations.T / innovations.shape[1] + 1e-6 * np.eye(len(innovations))
    cholesky = np.linalg.cholesky(correlation)
    roots = spreads[:, :, None] * cholesky
    white_steps = np.linalg.solve(roots, sensor_steps[None])
    shares, axes = np.linalg.eigh(white_steps @ white_steps.swapaxes(1, 2) / 12)
    shrink = (axes * np.sqrt(np.maximum(1 - shares, 0))[:, None]) @ axes.swapaxes(1, 2)
    return roots @ shrink @ np.linalg.inv(cholesky)


def _stages(ages: np.ndarray | int) -> np.ndarray:
    """The stage of each age, as an index into ``STAGE_AGES``."""
    return np.asarray(STAGE_AGES.searchsorted(ages, side="right") - 1)


def _ages(run_ids: np.ndarray) -> np.ndarray:
    """``(n,)`` numbers of earlier steps, where the rows of each run are together."""
    rows = np.arange(len(run_ids))
    starts_run = np.append(True, run_ids[1:] != run_ids[:-1])
    first_rows = np.maximum.accumulate(rows * starts_run)
    return (rows - first_rows) % LONGEST_RUN


def _held_out_gain(markov: np.ndarray, past: np.ndarray, residuals: np.ndarray, rng: np.random.Generator) -> float:
    """The significant shares of squared error that the features ``past`` remove beyond ``markov``, when held out."""
    count = residuals.shape[1]
    losses = np.empty((2, *residuals.shape))
    folds = np.arange(count) * FOLDS // count
    for fold in range(FOLDS):
        held = folds == fold
        for loss, features in zip(losses, (markov, np.vstack([markov, past])), strict=True):
            weights = _bayesian_ridge(features[:, ~held], residuals[:, ~held], rng)[0]
            loss[:, held] = (residuals[:, held] - weights @ features[:, held]) ** 2
    gains = losses[0] - losses[1]
    # Consecutive rows are correlated, so the standard error comes from sums over blocks.
    blocks = np.add.reduceat(gains, np.arange(0, count, BLOCK_STEPS), axis=1)
    margin = MIN_STANDARD_ERRORS * blocks.std(axis=1) / np.sqrt(blocks.shape[1])
    significant = blocks.mean(axis=1) > margin
    shares = gains.mean(axis=1) / (losses[0].mean(axis=1) + 1e-12)
    return float(shares[significant & (shares > SMALLEST_GAIN)].sum())


def _persistence(real: np.ndarray, redrawn: np.ndarray, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How blocks of consecutive residuals ``(k, n)`` differ significantly from the model's independent draws.

    Returns:
        ``(k,)`` relative errors in the spread of a block's sum, and ``(k,)`` relative spreads of its noise level.
    """
    ends = np.flatnonzero(ages % BLOCK_STEPS == BLOCK_STEPS - 1)
    if len(ends) < FEWEST_BLOCKS:
        return np.zeros(len(real)), np.zeros(len(real))
    blocks = np.array([real, redrawn])[:, :, ends[:, None] - np.arange(BLOCK_STEPS)]
    sampling_error = 3 * np.sqrt(4 / len(ends))  # three standard errors of the log of a ratio of two variances
    sums = blocks.sum(axis=3).var(axis=2) + 1e-12
    drift = np.expm1(np.maximum(np.abs(np.log(sums[0] / sums[1])) - sampling_error, 0) / 2)
    # A hidden noise level lasts from one block to the next. The burst that a passing state brings does not.
    levels = np.log(np.abs(blocks).mean(axis=3) + 1e-6)
    levels -= levels.mean(axis=2, keepdims=True)
    real_products, redrawn_products = levels[:, :, 1:] * levels[:, :, :-1]
    excess = real_products - redrawn_products  # its mean is the excess covariance of neighbouring blocks
    lasting = excess.mean(axis=1) - 3 * excess.std(axis=1) / np.sqrt(len(ends))
    return np.minimum(drift, 1), np.sqrt(np.maximum(lasting, 0))


def _regress_by_age(
    features: np.ndarray, residuals: np.ndarray, stages: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """``(ENSEMBLE_SIZE, ages, k, F)`` weights. Those of each age are shrunk toward the next older one."""
    weights = np.empty((ENSEMBLE_SIZE, len(STAGE_AGES), len(residuals), len(features)), np.float32)
    # The first fit leaves out about the youngest quarter of the rows, whose filters have yet to settle.
    settled = stages >= np.quantile(stages, 0.25, method="lower")
    older = _bayesian_ridge(features[:, settled], residuals[:, settled], rng)
    for stage in reversed(range(len(STAGE_AGES))):
        rows = stages == stage
        if rows.any():
            older = older + _bayesian_ridge(features[:, rows], residuals[:, rows] - older[0] @ features[:, rows], rng)
        weights[:, stage] = older
    return weights


def _bayesian_ridge(features: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Bayesian linear regression, in which the marginal likelihood chooses each output's ridge λ.

    The posterior has the mean (XXᵀ + λI)⁻¹ X y and the covariance σ² (XXᵀ + λI)⁻¹. With σ² profiled out, λ minimises n
    log(yᵀy − yᵀXᵀ(XXᵀ + λI)⁻¹Xy) + log det(I + XXᵀ/λ).

    Args:
        features: ``(F, n)`` X.
        targets: ``(k, n)``, with one y in each row.
        rng: For the posterior draws.

    Returns:
        ``(ENSEMBLE_SIZE, k, F)`` weights: the posterior mean, and then draws.
    """
    count = features.shape[1]
    features = features.astype(float)
    values, vectors = np.linalg.eigh(features @ features.T)
    totals = np.maximum(values, 0) + count * RIDGES[:, None]
    signal = targets @ features.T @ vectors
    unexplained = np.maximum((targets.astype(float) ** 2).sum(axis=1) - (1 / totals) @ signal.T**2, 1e-9 * count)
    log_determinants = np.log(totals / (count * RIDGES[:, None])).sum(axis=1)
    best = (count * np.log(unexplained) + log_determinants[:, None]).argmin(axis=0)
    noise = unexplained[best, np.arange(len(targets))][:, None] / count
    shocks = rng.normal(size=(ENSEMBLE_SIZE, *signal.shape))
    shocks[0] = 0
    return ((signal / totals[best] + shocks * np.sqrt(noise / totals[best])) @ vectors.T).astype(np.float32)
