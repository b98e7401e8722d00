"""Tests nested start regions against the threshold, with the risk that the verdict leaves over."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import bdtrc, expit, logit, ndtri

from safegym.certification.running.plan import Plan, Stop
from safegym.stats.betting import log_wealth
from safegym.stats.binomial import clopper_pearson_lower

TRUST = 300
"""The calibrated scores count as this many episodes, when the chance of passing a test is foreseen."""
ENTRY_SHARES = np.array([0.1, 0.9])
"""The parts of the risk that the two entry cuts bring."""


def risk_left(plan: Plan, successes: int, trials: int, stop: Stop) -> float:
    """The risk at which parts of the starts may be tested, given that a certified verdict claims them all.

    Let a(p) be the chance of that verdict at a true success p. Below the threshold t it is an error, and a(t) falls
    short of the risk by a slack. A tenth of the slack buys an upper bound U on p, and what a(min(U, t)) then leaves
    is free (the Berger-Boos device): nearly all the risk where p is clearly below t, and the slack where not.
    """
    assert plan.threshold is not None
    if stop != "planned":
        # Ville's inequality, for a wealth that cannot fall below that of a run with no success.
        floor = float(np.exp(log_wealth([1, 0], [0, plan.total], plan.threshold)))
        return plan.risk - plan.risk * (1 - floor) / (1 - plan.risk * floor)
    low, needed = 0, trials + 1  # the fewest successes that certify
    while needed - low > 1:
        middle = (low + needed) // 2
        certifies = clopper_pearson_lower(middle, trials, plan.risk) >= plan.threshold
        low, needed = (low, middle) if certifies else (middle, needed)
    spent = max(plan.risk - bdtrc(needed - 1, trials, plan.threshold), 0) / 10
    upper = replace(plan, confidence=1 - spent).bounds(successes, 0, trials, stop)[1]
    return float(plan.risk - spent - bdtrc(needed - 1, trials, min(upper, plan.threshold)))


def entry_cuts(scores: np.ndarray, won: np.ndarray, testing: int, threshold: float, confidence: float) -> np.ndarray:
    """The two cuts at which the sequence of tests begins, from the ``(n,)`` proposing episodes alone.

    A small region has too few of the ``testing`` episodes to pass, and a large one too little success. The sequence
    begins at the one that is likeliest to pass, and at a smaller one in case that does not.
    """
    order = np.argsort(-scores)
    scores, won, counts = scores[order], won[order], 1 + np.arange(len(scores))
    chances = _calibrated(scores, won, min(1e-3, (1 - threshold) / 20))
    success = (np.cumsum(chances) / counts + np.cumsum(won - chances) / (counts + TRUST)).clip(1e-9, 1 - 1e-9)
    trials = counts * testing / len(scores)
    spare = (success - threshold) * trials - 0.5 - ndtri(confidence) * np.sqrt(trials * threshold * (1 - threshold))
    margins = spare / np.sqrt(trials * success * (1 - success) * (1 + trials / (counts + TRUST)))
    best = int(np.where(np.append(np.diff(scores) < 0, True), margins, -np.inf).argmax())  # no cut splits a tie
    return scores[[best * 2 // 5, best]]


def _calibrated(scores: np.ndarray, won: np.ndarray, edge: float) -> np.ndarray:
    """Logistic regression of the outcomes on the scores' logits, shrunk towards leaving the scores as they are."""
    logits = logit(scores.clip(edge, 1 - edge))
    features, shift = np.column_stack([np.ones(len(logits)), logits - logits.mean()]), np.zeros(2)
    curvature = features.T @ features / 4 + np.eye(2)  # a bound on the Hessian, so that no step overshoots
    for _ in range(50):
        shift += np.linalg.solve(curvature, features.T @ (won - expit(logits + features @ shift)) - shift)
    return expit(logits + features @ shift)


def lowest_cut(
    scores: np.ndarray, won: np.ndarray, entries: np.ndarray, threshold: float, risk: float, *, anytime: bool
) -> float | None:
    """The lowest cut such that the ``(n,)`` testing episodes certify the region {score >= cut}, if there is one.

    Every cut is tested in turn, from the highest, by Wiens's fallback procedure: a test gets the risk that
    enters at its cut, plus all that the test before it had if that passed. What enters can be lost only on the first
    false claim at or after it, so some false claim passes with probability at most ``risk``.
    """
    cuts = np.unique(np.append(scores, entries))[::-1]  # between two of these, the counts stay the same
    trials, successes = (len(part) - np.searchsorted(np.sort(part), cuts) for part in (scores, scores[won]))
    if anytime:
        p_values = np.exp(-log_wealth([1, 0], np.column_stack([successes, trials - successes]), threshold).clip(0))
    else:
        p_values = bdtrc(successes - 1, trials, threshold)
    entering = np.bincount(np.searchsorted(-cuts, -entries), risk * ENTRY_SHARES, len(cuts))
    last, level = None, 0.0
    for place, (p_value, more) in enumerate(zip(p_values.tolist(), entering.tolist(), strict=True)):
        last, level = (place, level + more) if p_value < level + more else (last, 0.0)
    # Halfway to the next score, so that rounding moves no start across the cut.
    return None if last is None else float(np.append(cuts, 0)[last : last + 2].mean())
