"""V_k(x, m) for a window of steps, from the episodes that were open in it.

The windows are fitted from the last to the first. Each regresses both the episodes' outcomes and their λ-returns
(Sutton and Barto, 2018, section 12.1) on the product state, under a few kernels. Held-out episodes weigh those fits
against each other and against a constant (stacked regression; Breiman, 1996).

A λ-return holds estimates that were fitted to other episodes' outcomes. So each fold has its own returns, from fits
that never saw it: with shared ones, its outcomes would come back through them and inflate its score.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from safegym.embedding.episodes.regression import KernelFunction, Ridge, fit_kernel, kernel_basis
from safegym.embedding.product import product
from safegym.frames import thinned
from safegym.rollouts.samples import Samples

FOLDS = 4
"""Folds of whole episodes, for cross-validation."""
_WINDOWS = 10
"""The windows after that of the starts. Each has about as many samples."""
_MOST_ROWS = 3000
"""The most samples fitted in a window; the starts' window takes ``_MOST_STARTS``."""
_MOST_STARTS = 10_000
_CENTRES = 256
"""Nyström centres of each fit."""
_MOST_COLUMNS = 32
"""Of more columns, only this many are read: those whose ``_BINS`` quantile bins explain the most."""
_BINS = 6
_FEWEST_EPISODES = 20
"""A window with fewer episodes is a constant."""
_RIDGE = 0.02
"""Multiplied by the samples per episode, since the samples of one episode share its outcome."""
_SMOOTH_RIDGE = 200
"""The factor on the ridge of the fits that ``smooth`` adds. They halve the error over a parameter of a noisy line."""
_WIDTH = 2.0
"""The kernel's width, in root-mean-square distances from the mean."""
_METRIC_ROUNDS = 2
_METRIC_CENTRES = 120
_METRIC_RIDGE = 0.1
"""The metric is learned in ``_METRIC_ROUNDS`` rounds of a smaller and smoother fit, with this ridge."""
_STRETCHES = (1.0, 1.15, 1.35, 1.6, 2.0, 3.0)
"""The values of ``Window.stretch`` that are tried."""
_STACKING_PRIOR = 1.0
"""A prior worth this many squared errors holds each fit's weight near 0."""
_LEAST_WEIGHT = 0.02
"""A fit with a lower stacking weight is dropped."""
_VISITED_NUMBERS = 2048
_FEWEST_VISITED = 16
"""A window stores ``_VISITED_NUMBERS`` numbers of its samples, but at least this many rows."""


@dataclass(frozen=True)
class Window:
    """The estimate for the steps from ``first_step`` to the next window's.

    Attributes:
        first_step: The first step that it covers.
        last_step: The last step that was seen. Later steps get its estimate.
        rate: The share of successes among the episodes that were open.
        terms: Kernel fits, whose sum is added to the rate. Each takes the product state followed by the step.
        stretch: The result's distance from one half is multiplied by this, since kernels blur sharp edges.
        low: ``(d + w,)`` the least value seen in each column.
        high: ``(d + w,)`` the largest.
        variance: The estimate's variance, as a share of that of one episode's outcome.
        visited: ``(m, 1 + d + w)`` some of the steps and product states that were seen; ``None`` with no memory.
    """

    first_step: int
    last_step: int
    rate: float
    terms: tuple[KernelFunction, ...]
    stretch: float
    low: np.ndarray
    high: np.ndarray
    variance: float
    visited: np.ndarray | None = None

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(n,)`` probabilities of success at ``(n, d + w)`` product states."""
        inputs = np.column_stack([states, np.full(len(states), min(step, self.last_step))])
        values = self.rate + sum((term(inputs)[:, 0] for term in self.terms), np.zeros(len(states)))
        return _stretched(values, self.stretch)

    def excess(self, states: np.ndarray) -> np.ndarray:
        """``(n, d)``: how far each column lies outside what was seen, in units of its range."""
        outside = np.maximum(np.maximum(self.low - states, states - self.high), 0)
        return outside / np.maximum(self.high - self.low, 1e-3 * np.abs(self.high) + 1e-6)


def fit_windows(
    samples: Samples, success: np.ndarray, rng: np.random.Generator, *, smooth: bool = False
) -> tuple[list[Window], np.ndarray]:
    """Regress success on the sampled states.

    Args:
        samples: At least one, with every open start.
        success: ``(episodes,)`` booleans, by the episodes' numbers.
        rng: Chooses rows and centres.
        smooth: Also stack smoother fits at the starts. They suit a trend under much noise, as over a varied parameter.

    Returns:
        The windows in order of their steps; and for each episode, the prediction at its start by a fit that did not
        see it, or NaN where there is none.
    """
    later_steps = samples.steps[samples.steps > 0]
    quantiles = np.quantile(later_steps, np.arange(_WINDOWS) / _WINDOWS, method="lower") if len(later_steps) else []
    first_steps = np.unique([0, *quantiles])
    window_ids = first_steps.searchsorted(samples.steps, side="right") - 1
    returns = np.tile(success.astype(float), (FOLDS, 1))
    windows = []
    for index in reversed(range(len(first_steps))):
        inside = samples.take(window_ids == index)
        visited = _visited(inside)
        if index:  # at the start, the state fixes the memory
            inside = inside._replace(states=regressors(inside.states, inside.memory))
        most_rows = _MOST_ROWS if index else _MOST_STARTS
        seen = inside.take(rng.permutation(len(inside.steps))[:most_rows])
        ridges = (_RIDGE, _SMOOTH_RIDGE * _RIDGE) if smooth and not index else (_RIDGE,)
        outcomes = success[seen.episodes].astype(float)
        window, values = _fit_window(seen, outcomes, returns[:, seen.episodes], ridges, rng)
        window = replace(window, low=inside.states.min(axis=0), high=inside.states.max(axis=0))
        windows.append(replace(window, first_step=int(first_steps[index]), visited=visited))
        # The λ-return with λ = 1/2, for the next earlier window: the mean of this one's estimate and its return.
        counts = np.bincount(seen.episodes, minlength=len(success))
        sums = np.array([np.bincount(seen.episodes, each, len(success)) for each in values])
        estimates = sums / np.maximum(counts, 1)
        returns = np.where(counts > 0, (returns + estimates) / 2, returns)
    # The loop ends at the starts' window.
    at_starts = _held_out(estimates, np.arange(len(success)) % FOLDS)
    return windows[::-1], np.where(counts > 0, at_starts, np.nan)


def regressors(states: np.ndarray, memory: np.ndarray) -> np.ndarray:
    """``(n, d + w)`` finite product states."""
    return product(states, np.nan_to_num(memory, posinf=0, neginf=0), memory.shape[1])


def _visited(samples: Samples) -> np.ndarray | None:
    if not samples.memory.shape[1]:
        return None
    rows = np.column_stack([samples.steps, samples.states, samples.memory])
    return thinned(rows, max(_VISITED_NUMBERS // rows.shape[1], _FEWEST_VISITED))


def _held_out(by_fold: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """From ``(FOLDS, n, ...)``, each row's entry under its own fold: the one that did not see it."""
    return by_fold[folds, np.arange(len(folds))]


def _fit_window(
    seen: Samples, outcomes: np.ndarray, returns: np.ndarray, ridges: tuple[float, ...], rng: np.random.Generator
) -> tuple[Window, np.ndarray]:
    """Fit one window.

    Args:
        seen: Its ``n`` samples.
        outcomes: ``(n,)`` 1 for a success, else 0.
        returns: ``(FOLDS, n)`` λ-returns, each row from fits without that fold.
        ridges: Each kernel is fitted with each of these.
        rng: Chooses centres.

    Returns:
        The window, and ``(FOLDS, n)`` estimates, each row from fits without that fold.
    """
    episodes = len(np.unique(seen.episodes))
    rows_per_episode = len(outcomes) / episodes
    folds = seen.episodes % FOLDS
    rate = float(outcomes.mean())
    # As for a regression with 1 + 2d parameters.
    variance = min((1 + 2 * min(seen.states.shape[1], _MOST_COLUMNS)) / episodes, 1.0)
    constant = Window(0, int(seen.steps.max()), rate, (), 1.0, seen.states[0], seen.states[0], variance)
    rates = np.array([outcomes[folds != fold].mean() if (folds != fold).any() else 0.5 for fold in range(FOLDS)])
    values = np.repeat(rates[:, None], len(outcomes), axis=1)
    if episodes < _FEWEST_EPISODES or rate in (0.0, 1.0) or len(np.unique(folds)) < 2:
        return constant, values

    inputs = np.column_stack([seen.states, seen.steps])
    targets = np.column_stack([outcomes, _held_out(returns, folds)])
    columns = _columns_to_read(inputs, targets[:, 1])
    if not len(columns):
        return constant, values
    # A metric that was learned on one half of the episodes is judged on the other half alone.
    halves = [folds % 2 == half for half in range(2)]
    metrics = [_learn_metric(inputs[half], columns, targets[half, 1:], rows_per_episode, rng) for half in halves]
    plain, *learned = (
        Ridge(kernel_basis(inputs, columns, metric, _WIDTH, _CENTRES, rng), inputs, folds)
        for metric in (None, *metrics)
    )
    ridges = tuple(ridge * rows_per_episode for ridge in ridges)
    deviations = np.zeros((FOLDS, len(outcomes), 4 * len(ridges)))  # by kernel, then ridge, then the two targets
    for fold in np.unique(folds):
        fold_targets = np.column_stack([outcomes, returns[fold]])
        fits = (plain, learned[1 - fold % 2])
        deviations[fold] = np.hstack(
            [fit.predict_without(fold, fold_targets, ridge) for fit in fits for ridge in ridges]
        )
    held_out = _held_out(deviations, folds)
    for fold in np.unique(folds):
        others = folds != fold
        weights, stretch = _stack(held_out[others], outcomes[others], rates[folds[others]], rows_per_episode)
        values[fold] = _stretched(rates[fold] + deviations[fold] @ weights, stretch)

    weights, stretch = _stack(held_out, outcomes, rates[folds], rows_per_episode)
    plain_weights, learned_weights = weights.reshape(2, len(ridges), 2)
    terms = []
    for fit, shares in zip([plain, *learned], [plain_weights, learned_weights / 2, learned_weights / 2], strict=True):
        if shares.any():
            combined = np.sum(
                [fit.weights(targets, ridge) @ share for ridge, share in zip(ridges, shares, strict=True)], axis=0
            )
            terms.append(replace(fit.function, weights=combined[:, None].astype(np.float32)))
    return replace(constant, terms=tuple(terms), stretch=stretch), values


def _learn_metric(
    inputs: np.ndarray, columns: np.ndarray, returns: np.ndarray, rows_per_episode: float, rng: np.random.Generator
) -> np.ndarray | None:
    """``(k, k)``: the mean outer product of a fit's gradient, which stretches the directions that matter.

    See Radhakrishnan, Beaglehole, Pandit and Belkin (2024), recursive feature machines.
    """
    spread = inputs[:, columns].std(axis=0, dtype=float) if len(inputs) else np.zeros(1)
    if not (spread > 0).all() or np.ptp(returns) == 0:
        return None
    metric = None
    for _ in range(_METRIC_ROUNDS):
        function = fit_kernel(
            kernel_basis(inputs, columns, metric, _WIDTH, _METRIC_CENTRES, rng),
            inputs,
            returns,
            _METRIC_RIDGE * rows_per_episode,
        )
        gradients = function.gradients(inputs) * spread
        metric = gradients.T @ gradients
    return metric


def _columns_to_read(inputs: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Those that vary; of too many, those that explain the most alone."""
    varying = np.flatnonzero(np.ptp(inputs, axis=0) > 0)
    if len(varying) <= _MOST_COLUMNS:
        return varying
    bins = inputs[:, varying].argsort(axis=0, kind="stable").argsort(axis=0) * _BINS // len(inputs)
    centred = returns - returns.mean()
    explained = [(np.bincount(column, centred) ** 2).sum() for column in bins.T]
    return np.sort(varying[np.argsort(explained)[-_MOST_COLUMNS:]])


def _stack(
    deviations: np.ndarray, outcomes: np.ndarray, rates: np.ndarray, rows_per_episode: float
) -> tuple[np.ndarray, float]:
    """Stacked regression: non-negative least squares of the outcomes on the fits' held-out predictions.

    Args:
        deviations: ``(n, fits)`` predictions, as deviations from the constant.
        outcomes: ``(n,)`` 1 for a success, else 0.
        rates: ``(n,)`` the constant's held-out predictions.
        rows_per_episode: Scales the prior, since the rows of one episode are not independent.

    Returns:
        ``(fits,)`` weights, and the stretch with the least squared error.
    """
    prior = np.sqrt(_STACKING_PRIOR * rows_per_episode * outcomes.var()) * np.ones((1, deviations.shape[1]))
    weights = nnls(np.vstack([deviations, prior]), np.append(outcomes - rates, 0), maxiter=1000)[0]
    weights[weights < _LEAST_WEIGHT] = 0
    values = rates + deviations @ weights
    errors = [((_stretched(values, stretch) - outcomes) ** 2).sum() for stretch in _STRETCHES]
    # A stretch other than 1 must beat it by a margin.
    errors[0] -= _STACKING_PRIOR * rows_per_episode * outcomes.var()
    return weights, _STRETCHES[int(np.argmin(errors))]


def _stretched(values: np.ndarray, stretch: float) -> np.ndarray:
    return np.clip(0.5 + stretch * (values - 0.5), 0, 1)
