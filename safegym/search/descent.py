"""The search of ``find_failures``. It needs no distribution, so it is greedy."""

from __future__ import annotations

import numpy as np

from safegym.rollouts import Episodes
from safegym.search.sampler import FAILED, Population, Sampler
from safegym.search.surrogate import Surrogate, can_model, state_score_for
from safegym.search.tape import ONCE, Tape

_SINGLE_EPISODES = 64
"""The first episodes run one at a time, so that each is proposed from all the earlier ones."""
_FRESH_EVERY = 5
"""One in this many of those is a new, pushed episode, which gives the model data from elsewhere."""
_MODEL_PUSHES = (4.5, 6.0)
"""The range of the model's push. A fixed shift of 4.5 is as likely as 3e-6, and one of 6 as 1e-9."""
_RANK_PER_TRY = 1.5
"""An episode falls by this many ranks each time the model sets out from it, so that a dead end is left."""
_PUSHES = (4.5, 4.5, 0.0, 2.0)
"""The lengths of the random shifts that new episodes get in turn."""
_FREE_EPISODES = 12
"""After this many, every steered episode that finds nothing is matched by a plain one."""
_FIRST_RESTART = 20
"""Each new descent begins from twice as many episodes as the one before."""
_CHAINS_PER_EPISODE = 1 / 6
_PATIENCE = 25
_LEAST_PROGRESS = 0.1
"""A descent ends after ``_PATIENCE`` rounds in which its best score has not fallen by this share."""
_STEP_SIZES = (0.03, 1.0)
"""One or two chains cannot tune a step size. They keep one that worked, and otherwise draw its logarithm."""
_LEAST_STEP_FROM_FAILURE = 0.003
_SPLIT_EVERY = 4


class Descent:
    """One search.

    Args:
        sampler: Plays the episodes, and keeps the failures.
        trial: The tape of a trial episode, which shows the sources of randomness.
    """

    def __init__(self, sampler: Sampler, trial: Tape) -> None:
        self._sampler = sampler
        self._trial = trial
        self._plain_episodes = 0

    def run(self) -> None:
        """Play until there are enough failures, or the budget is spent."""
        population = self._led_by_a_model()
        size = _FIRST_RESTART
        while self._wanted():
            scores = population.scores
            if scores.min() < scores.max() or scores[0] == FAILED:  # else nothing leads
                self._descend(population)
            if self._wanted():
                population = self._pushed_population(size)
            size *= 2

    def _wanted(self) -> int:
        """How many episodes may still be played: none, once there are enough failures."""
        sampler = self._sampler
        return sampler.left if len(sampler.failures) < sampler.kept_failures else 0

    def _led_by_a_model(self) -> Population:
        """The first episodes, up to a failure. Most are a ``Surrogate``'s proposals, if the states allow one."""
        sampler = self._sampler
        results: list[Episodes] = []
        tries = np.zeros(_SINGLE_EPISODES)
        pushed = 0
        while len(results) < _SINGLE_EPISODES and sampler.left and not sampler.failures:
            traces = [result.outputs for result in results]
            if self._plain_due():
                tape = Tape(1)
                self._plain_episodes += 1
            elif (len(results) - self._plain_episodes) % _FRESH_EVERY and can_model(sampler.job, traces):
                scores = sampler.provisional_scores(results)
                base = int(np.argmin(scores.argsort().argsort() + _RANK_PER_TRY * tries[: len(scores)]))
                tries[base] += 1
                score = state_score_for(sampler.job, traces, scores, sampler.rng)
                tape = Surrogate(traces, base, sampler.rng).proposal(score, sampler.rng.uniform(*_MODEL_PUSHES))
            else:
                tape = _pushed(self._trial, _PUSHES[pushed % len(_PUSHES)], sampler.rng)
                pushed += 1
            results += sampler.results_of(tape)
        return sampler.scored(results)

    def _pushed_population(self, size: int) -> Population:
        """About ``size`` pushed episodes with the plain ones that are due, and no more once one has failed."""
        sampler = self._sampler
        known_failures = len(sampler.failures)
        parts = []
        for first in range(0, size, size // 4):
            count = min(size // 4, sampler.left)
            tapes = [_pushed(self._trial, _PUSHES[(first + k) % len(_PUSHES)], sampler.rng) for k in range(count)]
            parts += [sampler.play(Tape.join(tapes, sampler.rng)), *self._plain_ones_due()]
            if not sampler.left or len(sampler.failures) > known_failures:
                break
        return Population.join(parts, sampler.rng)

    def _plain_due(self) -> int:
        """Half of the episodes are plain, so that a misleading guide at most doubles the wait for a failure."""
        sampler = self._sampler
        due = sampler.episodes - _FREE_EPISODES - len(sampler.failures) - 2 * self._plain_episodes
        return int(np.clip(due, 0, self._wanted()))

    def _plain_ones_due(self) -> list[Population]:
        """Play the plain episodes that are due, if any are."""
        count = self._plain_due()
        if not count:
            return []
        self._plain_episodes += count
        return [self._sampler.play(Tape(count))]

    def _descend(self, population: Population) -> None:
        """Move chains from the best episodes. The level is the worst of their scores, and falls as they improve."""
        sampler = self._sampler
        best = _best_of(population, max(int(_CHAINS_PER_EPISODE * len(population)), 1))
        step_size = 0.5
        record = min(best.scores[0], np.finfo(float).max)
        stale = 0
        round_number = 0
        has_split_worked = False
        while self._wanted() and stale < _PATIENCE:
            has_failed = best.scores[0] == FAILED
            if has_failed:
                best = best.take(np.flatnonzero(best.scores == FAILED))
            best = _best_of(best, sampler.left)
            round_number += 1
            known_failures = len(sampler.failures)
            may_split = best.running.size > 0 and (has_split_worked or round_number % _SPLIT_EVERY == 0)
            sampler.step_size = step_size
            moved = sampler.moved(best, float(best.scores[-1]), may_split=may_split)
            has_found = len(sampler.failures) > known_failures
            has_split_worked = may_split and has_found
            if not may_split and not has_found and has_failed:
                step_size = step_size / 2 if step_size > _LEAST_STEP_FROM_FAILURE else _STEP_SIZES[1]
            elif not may_split and not has_found and moved.scores.min() >= best.scores[0]:
                step_size = float(np.exp(sampler.rng.uniform(*np.log(_STEP_SIZES))))
            if has_failed or moved.scores.min() < record - _LEAST_PROGRESS * abs(record):
                record = moved.scores.min()
                stale = 0
            stale += 1
            best = _best_of(Population.join([moved, best, *self._plain_ones_due()], sampler.rng), len(best))


def _best_of(population: Population, count: int) -> Population:
    return population.take(np.argsort(population.scores, kind="stable")[:count])


def _pushed(trial: Tape, push: float, rng: np.random.Generator) -> Tape:
    """A new tape of the trial's shape, shifted in one random direction of the start and in one of the noise.

    Failure by noise mostly takes a run of steps that push the same way, so the shift of the noise is constant over a
    random window. A search needs no sample, and plain episodes would waste its first steps.
    """
    tape = trial.perturbed(1.0, rng)
    for is_once in (True, False):
        parts = [values[0] for name, values in tape.sources.items() if (name in ONCE) == is_once and values.size]
        shifts = []
        for values in parts:
            first, last = np.sort(rng.integers(len(values), size=2))
            window = (np.arange(len(values)) >= first // 2) & (np.arange(len(values)) <= last)
            shifts.append(window[:, None] * rng.standard_normal(values.shape[1]))
        length = np.sqrt(sum((shift**2).sum() for shift in shifts))
        for values, shift in zip(parts, shifts, strict=True):
            values += push * shift / length
    return tape
