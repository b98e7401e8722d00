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
from safegym.frames import Frame
from safegym.rollouts.seeds import seeded_globals, stream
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
    lengths, rows = np.array([len(episode) for episode in episodes]), np.concatenate(episodes)
    firsts = lengths.cumsum() - lengths
    starts = log.states[rows[firsts]]
    outcomes = process.spec.judge(Frame(starts, log.layout))
    asked = outcomes == Outcome.OPEN
    going, strayed = np.flatnonzero(asked), np.zeros(len(starts), bool)
    frame = Frame(starts[going], log.layout)
    with seeded_globals(sequence := stream(walker.seed, "audit")):
        rng = np.random.default_rng(sequence)
        while len(going) and strayed.mean() <= 0.05:
            now = rows[firsts[going] + frame.step]
            if log.actions is not None:
                strayed[going] |= ~np.isclose(walker.act(frame, rng), log.actions[now], 1e-3, 1e-5).all(axis=1)
            after = log.arrivals(now, frame.step + 1)
            after.truncated = None
            outcomes[going] = process.monitor.judge(after, frame)
            kept = np.flatnonzero((outcomes[going] == Outcome.OPEN) & (lengths[going] > after.step))
            going, frame = going[kept], after.take(kept)
    decided = asked & (outcomes != Outcome.OPEN)
    if strayed.mean() > 0.05 or asked.sum() - decided.sum() > 1 + 0.02 * asked.sum():
        return nothing
    return starts[decided], outcomes[decided] == Outcome.SUCCESS
