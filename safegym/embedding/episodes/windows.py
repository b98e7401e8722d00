"""V_k(x, m) for a window of steps, from the episodes that were open in it.

The windows are fitted from the last to the first. Each regresses both the episodes' outcomes and their λ-returns
(Sutton and Barto, 2018, section 12.1) on the product state, under a few kernels. Held-out episodes weigh those fits
against each other and against a constant (stacked regression; Breiman, 1996).

A λ-return holds estimates that were fitted to other episodes' outcomes. So each fold has its own returns, from fits
that never saw it: with shared ones, its outcomes would come back through them and flatter its score.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from safegym.embedding.episodes.regression import KernelFunction, Ridge, basis, fitted
from safegym.embedding.product import product
from safegym.frames import thinned
from safegym.rollouts.samples import Samples

FOLDS = 4
_WINDOWS = 10
"""Of equal numbers of samples, besides that of the starts."""
_MOST_ROWS = 3000
_MOST_STARTS = 10_000
_CENTRES = 256
_MOST_COLUMNS = 32
_BINS = 6
_FEWEST_EPISODES = 20
_RIDGE = 0.02
"""For each sample of an episode, since the samples of one episode share its outcome."""
_WIDTH = 2.0
_METRIC_ROUNDS = 2
_METRIC_CENTRES = 120
_METRIC_RIDGE = 0.1
_STRETCHES = (1.0, 1.15, 1.35, 1.6, 2.0, 3.0)
_CAUTION = 1.0
"""A prior worth this many squared errors holds each fit's weight near 0."""
_LEAST_WEIGHT = 0.02
_VISITED_NUMBERS = 2048
_FEWEST_VISITED = 16
"""What a window keeps of its samples, which a certificate's file then holds."""


@dataclass(frozen=True)
class Window:
    """The estimate for the steps from ``first_step`` to the next window's.

    Attributes:
        rate: The share of successes among the episodes that were open.
        terms: Their sum is added to it. Each takes the product state followed by the step.
        stretch: The result's distance from one half is multiplied by this, since kernels blur sharp edges.
        low: ``(d + w,)`` the least of each column that was seen; ``high`` the largest.
        last_step: The last that was seen.
        variance: Of the estimate, as a share of one episode's.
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
        """``(n,)`` probabilities."""
        inputs = np.column_stack([states, np.full(len(states), min(step, self.last_step))])
        values = self.rate + sum((term(inputs)[:, 0] for term in self.terms), np.zeros(len(states)))
        return _stretched(values, self.stretch)

    def excess(self, states: np.ndarray) -> np.ndarray:
        """``(n, d)``: how far each column lies outside what was seen, in units of its range."""
        outside = np.maximum(np.maximum(self.low - states, states - self.high), 0)
        return outside / np.maximum(self.high - self.low, 1e-3 * np.abs(self.high) + 1e-6)


def fit_windows(samples: Samples, success: np.ndarray, rng: np.random.Generator) -> tuple[list[Window], np.ndarray]:
    """Regress success on the sampled states.

    Args:
        samples: At least one, with every open start.
        success: ``(episodes,)`` booleans, by the episodes' numbers.
        rng: Chooses rows and centres.

    Returns:
        The windows in order of their steps; and for each episode, the prediction at its start by a fit that did not
        see it, or NaN where there is none.
    """
    later_steps = samples.steps[samples.steps > 0]
    quantiles = np.quantile(later_steps, np.arange(_WINDOWS) / _WINDOWS, method="lower") if len(later_steps) else []
    firsts = np.unique([0, *quantiles])
    places = firsts.searchsorted(samples.steps, side="right") - 1
    returns = np.tile(success.astype(float), (FOLDS, 1))
    windows = []
    for place in reversed(range(len(firsts))):
        inside = samples.take(places == place)
        visited = _visited(inside)
        if place:  # at the start, the state fixes the memory
            inside = inside._replace(states=regressors(inside.states, inside.memory))
        seen = inside.take(rng.permutation(len(inside.steps))[: _MOST_ROWS if place else _MOST_STARTS])
        window, values = _fit_window(seen, success[seen.episodes].astype(float), returns[:, seen.episodes], rng)
        window = replace(window, low=inside.states.min(axis=0), high=inside.states.max(axis=0))
        windows.append(replace(window, first_step=int(firsts[place]), visited=visited))
        # Half of a return is the estimate in the window after, and half that window's own return.
        counts = np.bincount(seen.episodes, minlength=len(success))
        sums = np.array([np.bincount(seen.episodes, each, len(success)) for each in values])
        estimates = sums / np.maximum(counts, 1)
        returns = np.where(counts > 0, (returns + estimates) / 2, returns)
    return windows[::-1], np.where(counts > 0, _own(estimates, np.arange(len(success)) % FOLDS), np.nan)


def regressors(states: np.ndarray, memory: np.ndarray) -> np.ndarray:
    """``(n, d + w)`` finite product states."""
    return product(states, np.nan_to_num(memory, posinf=0, neginf=0), memory.shape[1])


def _visited(samples: Samples) -> np.ndarray | None:
    if not samples.memory.shape[1]:
        return None
    rows = np.column_stack([samples.steps, samples.states, samples.memory])
    return thinned(rows, max(_VISITED_NUMBERS // rows.shape[1], _FEWEST_VISITED))


def _own(by_fold: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """From ``(FOLDS, n, ...)``, each row's entry under its own fold: the one that did not see it."""
    return by_fold[folds, np.arange(len(folds))]


def _fit_window(
    seen: Samples, outcomes: np.ndarray, returns: np.ndarray, rng: np.random.Generator
) -> tuple[Window, np.ndarray]:
    """Fit one window.

    Args:
        seen: Its ``n`` samples.
        outcomes: ``(n,)`` 1 for a success, else 0.
        returns: ``(FOLDS, n)`` λ-returns, each row from fits without that fold.
        rng: Chooses centres.

    Returns:
        The window, and ``(FOLDS, n)`` estimates, each row from fits without that fold.
    """
    episodes = len(np.unique(seen.episodes))
    rows_each = len(outcomes) / episodes
    folds = seen.episodes % FOLDS
    rate = float(outcomes.mean())
    variance = min((1 + 2 * min(seen.states.shape[1], _MOST_COLUMNS)) / episodes, 1.0)
    constant = Window(0, int(seen.steps.max()), rate, (), 1.0, seen.states[0], seen.states[0], variance)
    rates = np.array([outcomes[folds != fold].mean() if (folds != fold).any() else 0.5 for fold in range(FOLDS)])
    values = np.repeat(rates[:, None], len(outcomes), axis=1)
    if episodes < _FEWEST_EPISODES or rate in (0.0, 1.0) or len(np.unique(folds)) < 2:
        return constant, values

    inputs = np.column_stack([seen.states, seen.steps])
    targets = np.column_stack([outcomes, _own(returns, folds)])
    columns = _columns_to_read(inputs, targets[:, 1])
    if not len(columns):
        return constant, values
    # A metric that was learned on one half of the episodes is judged on the other half alone.
    halves = [folds % 2 == half for half in range(2)]
    metrics = [_learn_metric(inputs[half], columns, targets[half, 1:], rows_each, rng) for half in halves]
    plain, *learned = (
        Ridge(basis(inputs, columns, metric, _WIDTH, _CENTRES, rng), inputs, folds) for metric in (None, *metrics)
    )
    ridge = _RIDGE * rows_each
    gains = np.zeros((FOLDS, len(outcomes), 4))  # two kernels, each with two targets
    for fold in np.unique(folds):
        its_targets = np.column_stack([outcomes, returns[fold]])
        fits = (plain, learned[1 - fold % 2])
        gains[fold] = np.hstack([fit.without(fold, its_targets, ridge) for fit in fits])
    held_out = _own(gains, folds)
    for fold in np.unique(folds):
        others = folds != fold
        weights, stretch = _stack(held_out[others], outcomes[others], rates[folds[others]], rows_each)
        values[fold] = _stretched(rates[fold] + gains[fold] @ weights, stretch)

    weights, stretch = _stack(held_out, outcomes, rates[folds], rows_each)
    plain_weights, learned_weights = weights.reshape(2, 2)
    terms = []
    for fit, shares in zip([plain, *learned], [plain_weights, learned_weights / 2, learned_weights / 2], strict=True):
        if shares.any():
            combined = fit.weights(targets, ridge) @ shares
            terms.append(replace(fit.function, weights=combined[:, None].astype(np.float32)))
    return replace(constant, terms=tuple(terms), stretch=stretch), values


def _learn_metric(
    inputs: np.ndarray, columns: np.ndarray, returns: np.ndarray, rows_each: float, rng: np.random.Generator
) -> np.ndarray | None:
    """``(k, k)``: the mean outer product of a fit's gradient, which stretches the directions that matter.

    See Radhakrishnan, Beaglehole, Pandit and Belkin (2024), recursive feature machines.
    """
    spread = inputs[:, columns].std(axis=0, dtype=float) if len(inputs) else np.zeros(1)
    if not (spread > 0).all() or np.ptp(returns) == 0:
        return None
    metric = None
    for _ in range(_METRIC_ROUNDS):
        function = fitted(
            basis(inputs, columns, metric, _WIDTH, _METRIC_CENTRES, rng), inputs, returns, _METRIC_RIDGE * rows_each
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


def _stack(gains: np.ndarray, outcomes: np.ndarray, rates: np.ndarray, rows_each: float) -> tuple[np.ndarray, float]:
    """Weights ``(fits,)`` of 0 or more for the fits' gains over the constant, and the stretch that suits their sum."""
    prior = np.sqrt(_CAUTION * rows_each * outcomes.var()) * np.ones((1, gains.shape[1]))
    weights = nnls(np.vstack([gains, prior]), np.append(outcomes - rates, 0), maxiter=1000)[0]
    weights[weights < _LEAST_WEIGHT] = 0
    values = rates + gains @ weights
    errors = [((_stretched(values, stretch) - outcomes) ** 2).sum() for stretch in _STRETCHES]
    errors[0] -= _CAUTION * rows_each * outcomes.var()
    return weights, _STRETCHES[int(np.argmin(errors))]


def _stretched(values: np.ndarray, stretch: float) -> np.ndarray:
    return np.clip(0.5 + stretch * (values - 0.5), 0, 1)
