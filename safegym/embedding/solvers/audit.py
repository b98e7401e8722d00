"""Checking a long-horizon estimate against the log's own episodes, where they follow the policy that is asked about.

A model can fit every single step well and still drift over hundreds, as when the state hides a timer or a terrain.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from safegym.embedding.safety import SUCCESS
from safegym.embedding.solvers.network import sigmoid
from safegym.embedding.solvers.paths import Walker
from safegym.errors import DataError
from safegym.rollouts.loop import run_episodes
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.logged import Bystander, LoggedBatch
from safegym.specs import Outcome

FEWEST_EPISODES = 20
SIGNIFICANT = 3.0
"""In standard errors."""


def shifted(values: np.ndarray, shift: float | np.ndarray) -> np.ndarray:
    """Probabilities whose log odds are larger by ``shift``."""
    values = values.clip(1e-4, 1 - 1e-4)
    return sigmoid(np.log(values / (1 - values)) + shift)


def audit(walker: Walker, estimate: Callable[[np.ndarray], np.ndarray]) -> float:
    """The shift that makes the estimate's mean over the logged starts what happened; 0 unless the log refutes it.

    ``estimate`` gives ``(3, n)`` shares at step 0.
    """
    starts, won = _logged_outcomes(walker)
    if len(won) < FEWEST_EPISODES:
        return 0.0
    shares, seen = estimate(starts), won.mean()
    expected = np.clip(seen, shares[SUCCESS].mean(), shares.sum(axis=0).mean())
    variance = max(seen * (1 - seen), expected * (1 - expected), 1 / len(won)) / len(won)
    if abs(seen - expected) <= max(SIGNIFICANT * variance**0.5, 0.02):
        return 0.0
    shifts = np.linspace(-12, 12, 481)
    means = shifted(shares[SUCCESS, :2000], shifts[:, None]).mean(axis=1)
    return float(np.interp(shares[SUCCESS].mean() + seen - expected, means, shifts))


def _logged_outcomes(walker: Walker) -> tuple[np.ndarray, np.ndarray]:
    """Starts and successes of the logged episodes. There are none unless nearly all ran this policy to a verdict."""
    process, log = walker.process, walker.process.log
    nothing = log.states[:0], np.zeros(0, bool)
    if len(process.first_states) > len(log) / 4:
        return nothing
    try:
        episodes = log.episodes()
    except DataError:  # shuffled rows are a fine log for all else
        return nothing
    if not episodes:
        return nothing
    batch, strayed = LoggedBatch(log, episodes), np.zeros(len(episodes), bool)
    outcomes = np.zeros(len(episodes), np.int8)
    with seeded_globals(sequence := stream(walker.seed, "audit")):
        rng = np.random.default_rng(sequence)
        for moment in run_episodes(batch, Bystander(), process.monitor.judge, np.zeros(len(episodes)), None, rng):
            frame = moment.frame
            if moment.before is None:
                starts, asked = frame.states, moment.outcome == Outcome.OPEN
                continue
            if log.actions is not None:
                logged = log.actions[batch.leaving(moment.rows, moment.before.step)]
                strayed[moment.rows] |= ~np.isclose(walker.act(moment.before, rng), logged, 1e-3, 1e-5).all(axis=1)
            if strayed.mean() > 0.05:
                return nothing
            ran_out = (moment.outcome == Outcome.UNDECIDED) & ~np.asarray(frame.terminated)
            outcomes[moment.rows] = np.where(ran_out, Outcome.OPEN, moment.outcome)
    decided = outcomes != Outcome.OPEN
    if asked.sum() - decided.sum() > 1 + 0.02 * asked.sum():
        return nothing
    return starts[decided], outcomes[decided] == Outcome.SUCCESS
