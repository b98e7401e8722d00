"""Subset simulation (Au and Beck, 2001): P(failure) as a product of conditional probabilities of about a tenth each.

Level l + 1 is the tenth of level l's episodes with the least scores. Markov chains from those make the next
population, whose distribution is that of an episode given that it reaches the level. Independent repetitions share
only the levels and the step size, and never exchange episodes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from safegym.search.sampler import FAILED, Population, Sampler
from safegym.search.tape import Tape

REPETITIONS = 10
CHAIN_LENGTH = 10
"""The episodes of one chain, with the one from which it starts. A level keeps one episode in this many."""
_PLAIN_SHARE = 0.1
"""Of the budget, for the first, plain episodes."""
_ENOUGH_PLAIN_FAILURES = 400
"""If the whole budget of plain episodes would hold this many failures, it is spent on those."""
_RAREST = 1e-10
"""The budget is spread so that it lasts down to this probability, unless the scores show that it need not."""
_FEWEST_SURVIVORS = REPETITIONS
_MOST_NUMBERS = 2**26
"""In the tapes of one population."""
_INTERVAL_LEVEL = 0.98
"""The nominal level of the t interval. The repetitions are skewed, so its measured coverage is nearer 95%."""


class Level(NamedTuple):
    """The estimated probability that an episode's score is at most ``score``."""

    score: float
    probability: float


class Found(NamedTuple):
    """The result of ``simulate``.

    Attributes:
        estimates: ``(REPETITIONS,)`` of the probability of failure; ``None`` if no failure was reached.
        least_variance: The squared relative error that their mean would have if no episodes were correlated.
        levels: From the first to the last.
        plain_episodes: The number of independent, plain episodes.
        plain_failures: Those of them that failed.
        stalled: Whether the scores stopped falling before the budget ran out.
    """

    estimates: np.ndarray | None
    least_variance: float
    levels: list[Level]
    plain_episodes: int
    plain_failures: int
    stalled: bool = False

    def interval(self) -> tuple[float, float]:
        """A t interval for the mean of the repetitions, on the log scale."""
        assert self.estimates is not None
        mean = self.estimates.mean()
        variance = max(self.estimates.var(ddof=1) / len(self.estimates) / mean**2, self.least_variance)
        factor = np.exp(special.stdtrit(len(self.estimates) - 1, (1 + _INTERVAL_LEVEL) / 2) * np.sqrt(variance))
        return float(mean / factor), float(min(mean * factor, 1))


def simulate(sampler: Sampler, numbers_per_episode: int) -> Found:
    """Spend the sampler's budget on an estimate.

    Args:
        sampler: Plays the episodes.
        numbers_per_episode: About how long a tape is, which limits a population.
    """
    most = max(_MOST_NUMBERS // max(numbers_per_episode, 1), REPETITIONS * CHAIN_LENGTH)
    plain = min(int(_PLAIN_SHARE * sampler.budget), most) // REPETITIONS * REPETITIONS
    population = sampler.play(Tape(plain), np.arange(plain) % REPETITIONS)
    failures = int((population.scores == FAILED).sum())
    if failures * sampler.budget >= _ENOUGH_PLAIN_FAILURES * plain or not numbers_per_episode:
        return _plain_only(sampler, population, most)

    probabilities = np.ones(REPETITIONS)
    levels = [Level(float(np.median(population.scores)), 0.5)]
    variance = 0.0
    while (level := _next_level(population.scores)) is not None and level != FAILED:
        survivors = population.take(np.flatnonzero(population.scores <= level))
        after = probabilities * _shares(population, population.scores <= level)
        chains = _chain_count(sampler, [*levels, Level(level, float(after.mean()))], most)
        if chains < REPETITIONS:
            break
        probabilities = after
        levels.append(Level(level, float(after.mean())))
        variance += 1 / len(survivors) - 1 / len(population)
        population = _grown(sampler, survivors, level, chains)

    has_failed = population.scores == FAILED
    if len(levels) > 1 and has_failed.any():
        population = _with_the_rest(sampler, population, levels[-1].score, most)
        has_failed = population.scores == FAILED
    estimates = probabilities * _shares(population, has_failed)
    if np.count_nonzero(estimates) < 2:  # one repetition's luck is no estimate
        stalled = sampler.left >= REPETITIONS * CHAIN_LENGTH and level is None
        return _plain_only(sampler, None, most, plain, failures)._replace(levels=levels, stalled=stalled)
    variance += 1 / has_failed.sum() - 1 / len(population)
    return Found(estimates, variance, levels, plain, failures)


def _plain_only(
    sampler: Sampler, population: Population | None, most: int, episodes: int = 0, failures: int = 0
) -> Found:
    """Spend what is left on plain episodes, where failures are common or the levels lead to none."""
    if population is not None:
        episodes = len(population)
        failures = int((population.scores == FAILED).sum())
    while sampler.left:
        scores = sampler.play(Tape(min(sampler.left, most))).scores
        episodes += len(scores)
        failures += int((scores == FAILED).sum())
    return Found(None, 0.0, [], episodes, failures)


def _shares(population: Population, is_counted: np.ndarray) -> np.ndarray:
    """``(REPETITIONS,)`` the share of each repetition's episodes that are counted; 0 for one that has died out."""
    sizes = np.bincount(population.repetition, minlength=REPETITIONS)
    return np.bincount(population.repetition, is_counted, REPETITIONS) / np.maximum(sizes, 1)


def _next_level(scores: np.ndarray) -> float | None:
    """The score that keeps a share nearest to a tenth, by ratio. ``None`` if ties leave none that makes progress."""
    values, counts = np.unique(scores, return_counts=True)
    kept = counts.cumsum()
    is_usable = (kept >= _FEWEST_SURVIVORS) & (kept < len(scores))
    if values[0] == FAILED and counts[0] * 2 * CHAIN_LENGTH >= len(scores):
        return FAILED
    if not is_usable.any():
        return None
    distances = np.abs(np.log(kept * CHAIN_LENGTH / len(scores)))
    return float(values[np.where(is_usable, distances, np.inf).argmin()])


def _chain_count(sampler: Sampler, levels: list[Level], most: int) -> int:
    """The chains of the next level: an equal share of the budget for each level that is expected to remain.

    For a score that is 0 at failure, that number comes from a line through the last levels' normal quantiles.
    """
    last = levels[-1]
    earlier = levels[max(len(levels) - 3, 0)]
    expected = _RAREST
    if sampler.guide != "extremes" and 0 < last.score < earlier.score < np.inf:
        quantiles = special.ndtri([earlier.probability, last.probability])
        slope = (quantiles[1] - quantiles[0]) / (earlier.score - last.score)
        expected = max(special.ndtr(quantiles[1] + slope * last.score), _RAREST)
    remaining = max(np.log(last.probability / expected) / np.log(CHAIN_LENGTH), 1) + 0.5
    return int(min(sampler.left / max(remaining, 2) / (CHAIN_LENGTH - 1), most / CHAIN_LENGTH))


def _grown(sampler: Sampler, survivors: Population, level: float, chains: int) -> Population:
    """A new population at the level, from about ``chains`` chains, which the living repetitions share equally."""
    living = np.unique(survivors.repetition)
    each = chains // len(living)
    starts = []
    for repetition in living:
        own = sampler.rng.permutation(np.flatnonzero(survivors.repetition == repetition))
        starts.append(np.resize(own, each))  # each survivor as nearly equally often as can be
    states = [survivors.take(np.concatenate(starts))]
    for round_number in range(CHAIN_LENGTH - 1):
        states.append(sampler.moved(states[-1], level, may_split=round_number % 2 == 0))
    return Population.join(states, sampler.rng)


def _with_the_rest(sampler: Sampler, population: Population, level: float, most: int) -> Population:
    """The last population, with its chains run on for as long as the budget lasts."""
    chains = len(population) // CHAIN_LENGTH
    states = [population, population.take(np.arange(len(population) - chains, len(population)))]
    while sampler.left >= chains and len(population) + chains * len(states) < 2 * most:
        states.append(sampler.moved(states[-1], level, may_split=len(states) % 2 == 0))
    return Population.join([population, *states[2:]], sampler.rng)
