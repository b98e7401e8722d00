"""The map for a log whose own episodes follow the policy that is asked about.

A model can fit every single step well and still drift over hundreds, as when the state hides a timer or a terrain.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from safegym.embedding.episodes.learned_step import FromSafety
from safegym.embedding.episodes.safety_map import EpisodeMap
from safegym.embedding.episodes.weighing import weigh
from safegym.embedding.safety import Safety
from safegym.errors import DataError
from safegym.frames import Frame
from safegym.rollouts.loop import run_episodes
from safegym.rollouts.samples import Samples, sample
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.logged import LoggedBatch, NoActionPolicy
from safegym.specs import Outcome, Specification
from safegym.transitions import Transitions

Act = Callable[[Frame, np.random.Generator], np.ndarray]
_FEWEST_EPISODES = 20
"""With fewer episodes that reach a verdict, no regression is fitted."""
_STANDARD_ERRORS = 3.0
"""A learned step is often nearer the truth than the rate of a few episodes, so it takes this many to overrule it."""
_MAX_OFF_POLICY = 0.05
"""The largest share of episodes in which some logged action may differ from the policy's."""
_MOST_CUT_SHORT = 0.02
"""The largest share of episodes, beyond one, that the log may cut off before the spec is decided."""
_TRUSTED_WEIGHT = 0.8
_LITTLE_UNKNOWN = 0.02
"""A learned step with ``_TRUSTED_WEIGHT``, and no more unknown than this, is used without the regression."""
_MIN_MEAN_LENGTH = 4
"""A log whose episodes are shorter than this on average holds single steps, not episodes."""
_CHECKED_STARTS = 1000
"""The unknown share is averaged over at most this many starts."""


def with_episodes(learned: Safety, log: Transitions, act: Act, seed: int) -> Safety:
    """Mix the one-step model's safety function with a regression on the log's episodes, where those do better.

    Args:
        learned: The one-step model's safety function.
        log: The transitions that it was fitted to.
        act: Gives the policy's ``(n, m)`` actions, to check that the log follows that policy.
        seed: The model's seed.

    Returns:
        The mixture; or ``learned`` itself, if the log has too few episodes of this policy or they confirm it.
    """
    with seeded_globals(sequence := stream(seed, "logged episodes")):
        rng = np.random.default_rng(sequence)
        found = _own_episodes(log, learned.spec, act, rng)
        if found is None:
            return learned
        samples, outcomes = found
        regression, _ = weigh(samples, outcomes, FromSafety(learned), np.empty(0), _STANDARD_ERRORS, rng)
        starts = samples.states[samples.steps == 0][:_CHECKED_STARTS]
        # Episodes cannot tell what becomes of a share that is smaller than the error of their own rate.
        little = max(_LITTLE_UNKNOWN, 0.5 / np.sqrt(len(starts)))
        if regression.weight >= _TRUSTED_WEIGHT and learned.unknown(starts).mean() <= little:
            return learned
    return EpisodeMap(learned.spec, log.layout, regression, log)


def _own_episodes(
    log: Transitions, spec: Specification, act: Act, rng: np.random.Generator
) -> tuple[Samples, np.ndarray] | None:
    """Samples and outcomes of the logged episodes. There are none unless nearly all ran this policy to a verdict."""
    if log.episode is not None and len(np.unique(log.episode)) > len(log) / _MIN_MEAN_LENGTH:
        return None
    try:
        episodes = log.episodes()
    except DataError:  # shuffled rows are a fine log for all else
        return None
    if not _FEWEST_EPISODES <= len(episodes) <= len(log) / _MIN_MEAN_LENGTH:
        return None
    batch = LoggedBatch(log, episodes)
    off_policy = np.zeros(len(episodes), bool)
    outcomes = np.zeros(len(episodes), np.int8)
    parts = []
    # Replay the logged episodes through the spec's monitor.
    for moment in run_episodes(batch, NoActionPolicy(), spec.monitor(), np.zeros(len(episodes)), None, rng):
        if part := sample(moment, 0, spec.horizon):
            parts.append(part)
        outcomes[moment.rows] = moment.outcome
        if moment.before is None:
            continue
        if log.actions is not None:
            logged = log.actions[batch.leaving(moment.rows, moment.before.step)]
            matches = np.isclose(act(moment.before, rng), logged, rtol=1e-3, atol=1e-5)
            off_policy[moment.rows] |= ~matches.all(axis=1)
        if off_policy.mean() > _MAX_OFF_POLICY:
            return None
        ran_out = (moment.outcome == Outcome.UNDECIDED) & ~np.asarray(moment.frame.terminated)
        outcomes[moment.rows[ran_out]] = Outcome.OPEN
    is_decided = outcomes != Outcome.OPEN
    if not parts or (~is_decided).sum() > 1 + _MOST_CUT_SHORT * len(episodes):
        return None
    samples = Samples.join(parts)
    samples = samples.take(is_decided[samples.episodes])
    return (samples, outcomes) if np.count_nonzero(samples.steps == 0) >= _FEWEST_EPISODES else None
