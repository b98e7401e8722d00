"""The map for a log whose own episodes follow the policy that is asked about.

A model can fit every single step well and still drift over hundreds, as when the state hides a timer or a terrain.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from safegym.embedding.episodes.learned_step import Live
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
_STANDARD_ERRORS = 3.0
"""A learned step is often nearer the truth than the rate of a few episodes, so it takes this many to overrule it."""
_MOST_STRAYED = 0.05
_MOST_CUT_SHORT = 0.02
_AS_GOOD = 0.8
_LITTLE_UNKNOWN = 0.02
"""A learned step with that weight and no more unknown than this is left as it is."""


def with_episodes(learned: Safety, log: Transitions, act: Act, seed: int) -> Safety:
    """The learned step's safety function, mixed with a regression on the log's episodes where those do better.

    Args:
        learned: The learned step's answer.
        log: What it was fitted to.
        act: The policy's ``(n, m)`` actions.
        seed: The model's.
    """
    with seeded_globals(sequence := stream(seed, "logged episodes")):
        rng = np.random.default_rng(sequence)
        found = _own_episodes(log, learned.spec, act, rng)
        if found is None:
            return learned
        samples, outcomes = found
        regression, _ = weigh(samples, outcomes, Live(learned), np.empty(0), _STANDARD_ERRORS, rng)
        starts = samples.states[samples.steps == 0][:1000]
        if regression.weight >= _AS_GOOD and learned.unknown(starts).mean() <= _LITTLE_UNKNOWN:
            return learned
    return EpisodeMap(learned.spec, log.layout, regression, log)


def _own_episodes(
    log: Transitions, spec: Specification, act: Act, rng: np.random.Generator
) -> tuple[Samples, np.ndarray] | None:
    """Samples and outcomes of the logged episodes. There are none unless nearly all ran this policy to a verdict."""
    if log.episode is not None and len(np.unique(log.episode)) > len(log) / 4:
        return None  # single steps, not episodes
    try:
        episodes = log.episodes()
    except DataError:  # shuffled rows are a fine log for all else
        return None
    if not _FEWEST_EPISODES <= len(episodes) <= len(log) / 4:
        return None
    batch = LoggedBatch(log, episodes)
    strayed = np.zeros(len(episodes), bool)
    outcomes = np.zeros(len(episodes), np.int8)
    parts = []
    for moment in run_episodes(batch, NoActionPolicy(), spec.monitor(), np.zeros(len(episodes)), None, rng):
        if part := sample(moment, 0, spec.horizon):
            parts.append(part)
        outcomes[moment.rows] = moment.outcome
        if moment.before is None:
            continue
        if log.actions is not None:
            logged = log.actions[batch.leaving(moment.rows, moment.before.step)]
            strayed[moment.rows] |= ~np.isclose(act(moment.before, rng), logged, 1e-3, 1e-5).all(axis=1)
        if strayed.mean() > _MOST_STRAYED:
            return None
        ran_out = (moment.outcome == Outcome.UNDECIDED) & ~np.asarray(moment.frame.terminated)
        outcomes[moment.rows[ran_out]] = Outcome.OPEN
    is_decided = outcomes != Outcome.OPEN
    if not parts or (~is_decided).sum() > 1 + _MOST_CUT_SHORT * len(episodes):
        return None
    samples = Samples.join(parts)
    samples = samples.take(is_decided[samples.episodes])
    return (samples, outcomes) if np.count_nonzero(samples.steps == 0) >= _FEWEST_EPISODES else None
