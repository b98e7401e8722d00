"""Fits a map, and weighs the learned step against the regression by their scores on held-out episodes."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from safegym.embedding.episodes.learned_step import LearnedStep
from safegym.embedding.episodes.safety_map import Regression
from safegym.embedding.episodes.windows import fit_windows
from safegym.rollouts.samples import Samples
from safegym.specs import Outcome

_WEIGHT_MARGIN = 2.0
"""Standard errors by which the learned step's weight is raised. It learned from every step, and a score sees only
outcomes.
"""
_LEAST_WEIGHT = 0.25
"""A learned step with a lower weight, or whose mean is off by over ``_MOST_BIAS``, is not used at all."""
_MOST_BIAS = 0.1
_MOST_EPISODES = 4000
"""The most starts that are scored."""


class Weighed(NamedTuple):
    """The result of ``weigh``.

    Attributes:
        regression: The fitted parts of the map.
        held_out: ``(episodes,)`` predictions at each episode's start, by a map that did not see that episode; else NaN.
    """

    regression: Regression
    held_out: np.ndarray


def weigh(
    samples: Samples,
    outcomes: np.ndarray,
    learned_step: LearnedStep | None,
    learned_from: np.ndarray,
    standard_errors: float,
    rng: np.random.Generator,
    *,
    smooth: bool = False,
) -> Weighed:
    """Regress success on the episodes' states, and mix in the learned step.

    The mixture is V = V_regression + a (V_learned − V_regression). The weight a is the largest within two standard
    errors of the one that minimises the Brier score at held-out starts.

    Args:
        samples: At least one sampled state. They include every open start.
        outcomes: ``(episodes,)`` ``Outcome`` values, by the episodes' numbers.
        learned_step: The one-step model's answers, or ``None`` for the regression alone.
        learned_from: The numbers of the episodes that it was fitted to, which cannot score it.
        standard_errors: The most by which it may move the map's mean from the observed rate of success.
        rng: Chooses rows and centres.
        smooth: As for ``fit_windows``.

    Returns:
        The mixture, and its held-out predictions.
    """
    success = outcomes == Outcome.SUCCESS
    windows, held_out = fit_windows(samples, success, rng, smooth=smooth)
    regression = Regression(tuple(windows), float((outcomes == Outcome.UNDECIDED).mean()))
    starts = samples.take(np.flatnonzero(samples.steps == 0)[:_MOST_EPISODES])
    if learned_step is None or (answers := learned_step(starts.states, starts.memory, 0)) is None:
        return Weighed(regression, held_out)

    truth = success[starts.episodes]
    regressed = held_out[starts.episodes]
    value, _, _, unknown = answers
    differences = value + unknown * regressed - regressed  # the regression values the learned step's unknown share
    can_score = ~np.isin(starts.episodes, learned_from)
    smoothed_rate = (truth.sum() + 1) / (len(truth) + 2)  # Laplace's rule, so that it is never 0 or 1
    weight = _unrefuted_weight(differences[can_score], (truth - regressed)[can_score])
    allowed = standard_errors * np.sqrt(smoothed_rate * (1 - smoothed_rate) / len(truth))
    bias = abs(np.mean(value + unknown * truth.mean()) - truth.mean())
    if weight < _LEAST_WEIGHT or bias > allowed + _MOST_BIAS:
        return Weighed(regression, held_out)

    weight = float(min(weight, 1.0, allowed / max(bias, 1e-12)))
    mixed = np.full(len(outcomes), np.nan)
    mixed[starts.episodes[can_score]] = (regressed + weight * differences)[can_score]
    return Weighed(replace(regression, learned_step=learned_step, weight=weight), mixed)


def _unrefuted_weight(differences: np.ndarray, residuals: np.ndarray) -> float:
    """The least-squares slope of ``(n,)`` residuals on ``(n,)`` differences, raised by ``_WEIGHT_MARGIN``.

    The standard error allows for unequal variances (White, 1980).
    """
    size = differences @ differences
    if size == 0:
        return 1.0
    best = differences @ residuals / size
    standard_error = np.linalg.norm(differences * (residuals - min(best, 1) * differences)) / size
    return float(best + _WEIGHT_MARGIN * standard_error)
