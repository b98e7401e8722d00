"""``find_failures``: subset simulation with a small population, which stops at its first failures."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names, whole_number
from safegym.certification.replay import Replay
from safegym.rollouts.sources.setters import Setter
from safegym.search.examples import ONCE, RareFailure
from safegym.search.result import numbered
from safegym.search.sampler import FAILED, Population, Sampler
from safegym.search.session import explore
from safegym.search.tape import Tape
from safegym.specs import Specification
from safegym.storage.files import PathLike

_FIRST_POPULATION = 10
"""Each new descent begins from twice as many episodes as the one before."""
_PUSHES = (4.5, 0.0, 4.5, 2.0)
"""The lengths of the shifts that those episodes get in turn. A fixed shift of 4.5 is as likely as 3 in a million."""
_CHAINS_PER_EPISODE = 1 / 6
_PATIENCE = 25
_LEAST_PROGRESS = 0.1
"""A descent ends after ``_PATIENCE`` rounds in which its best score has not fallen by this share."""
_STEP_SIZES = (0.03, 1.0)
"""One or two chains cannot tune a step size. They keep one that worked, and otherwise draw its logarithm."""
_SPLIT_EVERY = 4
_ONE_AT_A_TIME = 16
"""Until this many episodes have run, they run singly, so that none is wasted."""
_OWN_OPTIONS = ("count", "max_episodes", "score", "n_jobs", "executor", "progress")
"""The arguments that do not go to ``prepare``."""


@dataclass(frozen=True, repr=False)
class Search:
    """The failures found, as a sequence. Their number says nothing about the probability of failure.

    Attributes:
        failures: The failing episodes, in the order in which they were found, each with what was unusual in it.
        episodes: All that were run, apart from the trials with which any run checks an env.
        seed: The seed that repeats the search.
        notes: Warnings.
    """

    failures: tuple[RareFailure, ...]
    episodes: int
    seed: int
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.failures)

    def __iter__(self) -> Iterator[RareFailure]:
        return iter(self.failures)

    def __getitem__(self, index: int) -> RareFailure:
        return self.failures[index]

    def replay(self, episode: int | None = None, *, gif: PathLike | None = None, **changes: Any) -> Replay:
        """Play one of ``failures`` again. ``safegym.replay`` describes the arguments."""
        return numbered(self.failures, episode).replay(gif=gif, **changes)

    def __repr__(self) -> str:
        noun = "failures" if len(self) > 1 else "failure"
        found = f"{len(self):,} {noun}" if self.failures else "no failure"
        head = (
            f"SEARCH: {found} in {self.episodes:,} episodes. Their random numbers were chosen, so this bounds nothing."
        )
        return "\n  ".join([head, *map(repr, self.failures[:10]), *self.notes])


@checks_option_names()
def find_failures(
    agent: Any,
    env: Any = None,
    spec: Specification | None = None,
    *,
    count: int = 5,
    max_episodes: int = 1000,
    score: Callable[..., Any] | None = None,
    starts: Any = None,
    set_state: Setter | None = None,
    seed: int | None = 0,
    n_jobs: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    vary: Mapping[str, Any] | None = None,
    sensor_noise: ArrayLike = 0.0,
    action_noise: ArrayLike = 0.0,
    action_delay: int = 0,
    deterministic: bool = True,
    vecnormalize: Any = None,
    frame_stack: int | None = None,
    trust: bool = False,
    episode_timeout: float | None = None,
) -> Search:
    """Find examples of a rare failure, by steering the start, the parameters and the noise of episodes towards it.

    It is the search of ``estimate_risk``, stopped at its first failures. The env must draw from its own ``np_random``.

    Args:
        agent: Anything that ``certify`` takes.
        env: An id, an instance, or a function that makes one.
        spec: What success means. A safegym environment supplies its own.
        count: Stop once this many episodes have failed.
        max_episodes: Stop once this many have run.
        score: Replaces the spec's margin as the guide: a function from states ``(n, d)`` to n numbers that are lower
            nearer to failure, such as a safety function. It gets ``step=`` if it takes that. An episode's least counts.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into one of ``starts``, and returns its observation.
        seed: Fixes the search. It shares no random numbers with a certificate of the same seed.
        n_jobs: The number of processes. By default, other cores join a run that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
        progress: Whether to show progress on standard error; by default, on a terminal.
        env_kwargs: Keywords for making the env.
        wrappers: Applied to the env, the innermost first.
        vary: Parameters that are drawn anew for each episode, by name: a keyword of the env's constructor, an
            attribute of the env, or one of the next three. Each is ``(low, high)``, a list, or a SciPy distribution.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. On discrete actions, the probability of a random one.
        action_delay: The steps by which each action is applied late.
        deterministic: Whether an SB3 agent takes its likeliest action, or samples one.
        vecnormalize: The observation statistics of an SB3 agent. ``None`` looks for them; ``False`` uses none.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training.
        trust: Whether code from the agent's files may run.
        episode_timeout: Seconds after which an episode that hangs is given up.

    Returns:
        The failing episodes, with their states and actions, and what was unusual in them.

    Raises:
        SafeGymError: If an argument is wrong, the env draws from another generator, or an episode raises.
    """
    arguments = {name: value for name, value in locals().items() if name not in _OWN_OPTIONS}
    arguments |= {"purpose": "search", "set_state": None if starts is None else set_state}
    _, sampler, setup = explore(
        _search,
        arguments,
        score=score,
        budget=whole_number("max_episodes", max_episodes),
        kept_failures=whole_number("count", count),
        counts_undecided=False,
        n_jobs=n_jobs,
        executor=executor,
        progress=progress,
    )
    return Search(tuple(sampler.failures), sampler.episodes, setup.job.seed, tuple(setup.notes))


def _wanted(sampler: Sampler) -> int:
    """How many episodes may still be played: none, once there are enough failures."""
    return sampler.left if len(sampler.failures) < sampler.kept_failures else 0


def _search(sampler: Sampler, trial: Tape) -> None:
    size = _FIRST_POPULATION
    while _wanted(sampler):
        population = _first_population(sampler, trial, size)
        if population.scores.min() < population.scores.max() or population.scores[0] == FAILED:  # else nothing leads
            _descend(sampler, population)
        size *= 2


def _first_population(sampler: Sampler, trial: Tape, size: int) -> Population:
    """Up to ``size`` pushed episodes, and no more once one has failed."""
    known_failures = len(sampler.failures)
    results = []
    played = 0
    while played < size and sampler.left and len(sampler.failures) == known_failures:
        count = 1 if sampler.episodes < _ONE_AT_A_TIME else min(max(size // 4, 1), sampler.left)
        tapes = [_pushed(trial, _PUSHES[(played + k) % len(_PUSHES)], sampler.rng) for k in range(count)]
        results += sampler.results_of(Tape.join(tapes, sampler.rng))
        played += count
    return sampler.scored(results)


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


def _descend(sampler: Sampler, population: Population) -> None:
    """Move chains from the best episodes. The level is the worst of their scores, and falls as they improve."""
    chains = max(int(_CHAINS_PER_EPISODE * len(population)), 1)
    best = population.take(np.argsort(population.scores, kind="stable")[:chains])
    step_size = 0.5
    record = min(best.scores[0], np.finfo(float).max)
    stale = 0
    round_number = 0
    has_split_worked = False
    while _wanted(sampler) and stale < _PATIENCE:
        if best.scores[0] == FAILED:
            best = best.take(np.flatnonzero(best.scores == FAILED))
        best = best.take(np.arange(min(len(best), sampler.left)))
        round_number += 1
        known_failures = len(sampler.failures)
        may_split = best.running.size > 0 and (has_split_worked or round_number % _SPLIT_EVERY == 0)
        sampler.step_size = step_size
        moved = sampler.moved(best, float(best.scores[-1]), may_split=may_split)
        has_split_worked = may_split and len(sampler.failures) > known_failures
        if not may_split and len(sampler.failures) == known_failures and moved.scores.min() >= best.scores[0]:
            step_size = float(np.exp(sampler.rng.uniform(*np.log(_STEP_SIZES))))
        if best.scores[0] == FAILED or moved.scores.min() < record - _LEAST_PROGRESS * abs(record):
            record = moved.scores.min()
            stale = 0
        stale += 1
        both = Population.join([moved, best], sampler.rng)
        best = both.take(np.argsort(both.scores, kind="stable")[: len(best)])
