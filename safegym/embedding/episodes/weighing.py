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

_BENEFIT_OF_DOUBT = 2.0
"""Standard errors by which the learned step's weight is raised. It saw every step, a score only outcomes."""
_LEAST_TRUST = 0.25
"""A learned step with a lower weight, or whose mean is off by over ``_MOST_BIAS``, is not used at all."""
_MOST_BIAS = 0.1
_MOST_EPISODES = 4000
"""So many starts are scored."""


class Weighed(NamedTuple):
    """A map's numbers, and for each episode the prediction at its start, by a map that did not see it; else NaN."""

    regression: Regression
    held_out: np.ndarray


def weigh(
    samples: Samples,
    outcomes: np.ndarray,
    learned_step: LearnedStep | None,
    learned_from: np.ndarray,
    standard_errors: float,
    rng: np.random.Generator,
) -> Weighed:
    """Regress on the episodes, and mix in the learned step.

    The learned step gets the largest weight that the Brier score at the held-out starts does not refute.

    Args:
        samples: At least one, with every open start.
        outcomes: ``(episodes,)`` ``Outcome`` values, by the episodes' numbers.
        learned_step: Or ``None``.
        learned_from: The numbers of the episodes that it was fitted to, which cannot score it.
        standard_errors: The most by which it may move the map's mean from the observed rate of success.
        rng: Chooses rows and centres.
    """
    success = outcomes == Outcome.SUCCESS
    windows, held_out = fit_windows(samples, success, rng)
    regression = Regression(tuple(windows), float((outcomes == Outcome.UNDECIDED).mean()))
    starts = samples.take(np.flatnonzero(samples.steps == 0)[:_MOST_EPISODES])
    if learned_step is None or (answers := learned_step(starts.states, starts.memory, 0)) is None:
        return Weighed(regression, held_out)

    truth = success[starts.episodes]
    own = held_out[starts.episodes]
    gains = answers[0] + answers[3] * own - own
    scores = ~np.isin(starts.episodes, learned_from)
    smoothed_rate = (truth.sum() + 1) / (len(truth) + 2)
    weight = _unrefuted_weight(gains[scores], (truth - own)[scores])
    allowed = standard_errors * np.sqrt(smoothed_rate * (1 - smoothed_rate) / len(truth))
    bias = abs(np.mean(answers[0] + answers[3] * truth.mean()) - truth.mean())
    if weight < _LEAST_TRUST or bias > allowed + _MOST_BIAS:
        return Weighed(regression, held_out)

    weight = float(min(weight, 1.0, allowed / max(bias, 1e-12)))
    mixed = np.full(len(outcomes), np.nan)
    mixed[starts.episodes[scores]] = (own + weight * gains)[scores]
    return Weighed(replace(regression, learned_step=learned_step, weight=weight), mixed)


def _unrefuted_weight(gains: np.ndarray, residuals: np.ndarray) -> float:
    """The least-squares weight of ``(n,)`` gains for ``(n,)`` residuals, plus its robust errors (White, 1980)."""
    size = gains @ gains
    if size == 0:
        return 1.0
    best = gains @ residuals / size
    standard_error = np.linalg.norm(gains * (residuals - min(best, 1) * gains)) / size
    return float(best + _BENEFIT_OF_DOUBT * standard_error)
