"""Tests nested start regions against the threshold, with the part of alpha that the verdict leaves over.

``docs/methods/decisions.md`` has the proofs.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import bdtrc, expit, logit, ndtri

from safegym.certification.running.plan import Plan, Stop
from safegym.stats.betting import log_wealth
from safegym.stats.binomial import clopper_pearson_lower

PRIOR_EPISODES = 300
"""When the power of a test is predicted, the calibrated scores weigh as much as this many episodes."""
_BORROWED_PER_EPISODE = 3
"""A map learns from neighbouring starts, so it knows a small region only as well as a few times its episodes do."""
ENTRY_SHARES = np.array([0.1, 0.9])
"""The shares of alpha that enter at the fallback cut and at the main cut."""
_SLACK_PARTS = 10
"""One part in this many of the verdict's slack pays for the upper bound in ``alpha_left``."""
_CALIBRATION_STEPS = 50


def alpha_left(plan: Plan, successes: int, trials: int, stop: Stop) -> float:
    """The alpha at which regions of starts may be tested, given that a certified verdict claims all the starts.

    Let a(p) be the probability of that verdict at a true success rate p. Below the threshold t it is an error, and a(t)
    falls short of alpha by a slack s. With U an upper bound on p at level s / 10, the regions get

        alpha - s / 10 - a(min(U, t)).

    This is the Berger-Boos device. It leaves nearly all of alpha where p is clearly below t, and the slack where not.

    Args:
        plan: The run's threshold, confidence and length.
        successes: The episodes that succeeded.
        trials: All the episodes.
        stop: Why the run ended. After any stop but ``"planned"``, only the slack is left.

    Returns:
        A level between 0 and ``plan.alpha``.
    """
    assert plan.threshold is not None
    if stop != "planned":
        # Ville's inequality, for a wealth that cannot fall below that of a run with no success.
        floor = float(np.exp(log_wealth([1, 0], [0, plan.total], plan.threshold)))
        return plan.alpha - plan.alpha * (1 - floor) / (1 - plan.alpha * floor)
    needed = _successes_to_certify(trials, plan.threshold, plan.alpha)
    # bdtrc(k - 1, n, p) is P(Binomial(n, p) >= k), and so a(p) for k = needed.
    slack = max(plan.alpha - bdtrc(needed - 1, trials, plan.threshold), 0)
    spent = slack / _SLACK_PARTS
    upper = replace(plan, confidence=1 - spent).bounds(successes, 0, trials, stop)[1]
    return float(plan.alpha - spent - bdtrc(needed - 1, trials, min(upper, plan.threshold)))


def _successes_to_certify(trials: int, threshold: float, alpha: float) -> int:
    """The fewest successes whose lower bound reaches the threshold, by bisection; ``trials + 1`` if none does."""
    too_few = 0
    enough = trials + 1
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if clopper_pearson_lower(middle, trials, alpha) >= threshold:
            enough = middle
        else:
            too_few = middle
    return enough


def entry_cuts(
    scores: np.ndarray, succeeded: np.ndarray, testing: int, threshold: float, confidence: float
) -> np.ndarray:
    """Choose where the sequence of tests begins, from the proposing episodes alone.

    A small region has too few episodes to pass, and a large one too little success. The sequence begins at the region
    {score >= cut} that is likeliest to pass, and at a smaller one in case that does not. The choice affects only the
    envelope's size, never its validity.

    Args:
        scores: ``(n,)`` the estimated probability of success at each proposing episode's start.
        succeeded: ``(n,)`` booleans.
        testing: The number of episodes that will test the regions.
        threshold: The success rate to certify.
        confidence: That of the tests.

    Returns:
        ``(2,)`` the fallback cut, whose region is two fifths the size of the main one, and then the main cut.
    """
    order = np.argsort(-scores)
    scores = scores[order]
    succeeded = succeeded[order]
    counts = 1 + np.arange(len(scores))  # entry k of each array below is for the region of the k + 1 highest scores

    # The predicted success rate: the calibrated scores' mean, corrected by the residuals as far as their number allows.
    edge = min(1e-3, (1 - threshold) / 20)  # well inside the failure rate that the threshold permits
    probabilities = _calibrated(scores, succeeded, edge)
    correction = np.cumsum(succeeded - probabilities) / (counts + PRIOR_EPISODES)
    rate = np.cumsum(probabilities) / counts + correction

    # How far the predicted rate lies above one that passes the test, in standard deviations. The variance of a rate
    # itself vanishes near 1, where a region of a few episodes with overconfident scores would look sure to pass.
    trials = counts * testing / len(scores)
    continuity = 0.5 / trials
    surplus = np.sqrt(trials) * (_arcsine(rate - continuity) - _arcsine(threshold)) - ndtri(confidence)
    borrowed = np.minimum(PRIOR_EPISODES, _BORROWED_PER_EPISODE * counts)
    prediction_variance = trials / (counts + borrowed)
    z_scores = surplus / np.sqrt(1 + prediction_variance)

    ends_a_tie = np.append(np.diff(scores) < 0, True)  # no cut can separate equal scores
    best = int(np.where(ends_a_tie, z_scores, -np.inf).argmax())
    return scores[[best * 2 // 5, best]]


def _arcsine(rate: np.ndarray | float) -> np.ndarray:
    """2 arcsin √rate. On this scale, the rate of n episodes has a variance of about 1 / n, whatever its mean."""
    return 2 * np.arcsin(np.sqrt(np.clip(rate, 0, 1)))


def _calibrated(scores: np.ndarray, succeeded: np.ndarray, edge: float) -> np.ndarray:
    """Platt scaling: logistic regression of the outcomes on the scores' logits.

    A unit ridge penalty shrinks it towards leaving the scores as they are. They are first clipped to [edge, 1 - edge].
    """
    logits = logit(scores.clip(edge, 1 - edge))
    features = np.column_stack([np.ones(len(logits)), logits - logits.mean()])
    shift = np.zeros(2)
    curvature = features.T @ features / 4 + np.eye(2)  # a bound on the Hessian, so that no step overshoots
    for _ in range(_CALIBRATION_STEPS):
        gradient = features.T @ (succeeded - expit(logits + features @ shift)) - shift
        shift += np.linalg.solve(curvature, gradient)
    return expit(logits + features @ shift)


def lowest_cut(
    scores: np.ndarray, succeeded: np.ndarray, entries: np.ndarray, threshold: float, alpha: float, *, anytime: bool
) -> float | None:
    """Find the largest region {score >= cut} whose success rate the testing episodes certify.

    Every cut is tested in turn, from the highest, by Wiens's fallback procedure: a test gets the alpha that enters at
    its cut, plus all that the test before it had if that passed. What enters can be lost only on the first false claim
    at or after it, so some false claim passes with probability at most ``alpha``.

    Args:
        scores: ``(n,)`` the score of each testing episode's start.
        succeeded: ``(n,)`` booleans.
        entries: ``(2,)`` from ``entry_cuts``. They must not depend on the testing episodes.
        threshold: The success rate to certify.
        alpha: The probability that any false claim passes.
        anytime: Use the betting test, as a run whose length depends on its outcomes must; else the binomial test.

    Returns:
        The cut, or ``None`` if no region passes.
    """
    cuts = np.unique(np.append(scores, entries))[::-1]  # between two of these, the counts stay the same
    trials = _count_at_least(scores, cuts)
    successes = _count_at_least(scores[succeeded], cuts)
    if anytime:
        counts = np.column_stack([successes, trials - successes])
        p_values = np.exp(-log_wealth([1, 0], counts, threshold).clip(0))
    else:
        p_values = bdtrc(successes - 1, trials, threshold)
    entering = np.bincount(np.searchsorted(-cuts, -entries), alpha * ENTRY_SHARES, len(cuts))

    last_passed = None
    level = 0.0
    for index, (p_value, entering_alpha) in enumerate(zip(p_values.tolist(), entering.tolist(), strict=True)):
        level += entering_alpha
        if p_value < level:
            last_passed = index
        else:
            level = 0.0
    if last_passed is None:
        return None
    # Halfway to the next score, so that rounding moves no start across the cut.
    return float(np.append(cuts, 0)[last_passed : last_passed + 2].mean())


def _count_at_least(scores: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """``(k,)`` how many of the scores are at or above each cut."""
    return len(scores) - np.searchsorted(np.sort(scores), cuts)
