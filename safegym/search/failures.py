"""Looks for failing episodes by choosing their starts. Such episodes are no sample, so they never enter a bound."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from safegym.arguments import whole_number
from safegym.errors import ArgumentError, SafeGymError
from safegym.frames import thinned
from safegym.rollouts import Block, Failure, Job, prepare
from safegym.rollouts.progress import Progress
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.setters import Setter
from safegym.rollouts.sources.vectors import NativeBatch
from safegym.rollouts.starts import Starts
from safegym.search.start_selection import Prospects, estimated_risk
from safegym.specs import Outcome, Specification
from safegym.transitions import Transitions

POOL = 50_000
POOL_NUMBERS = 2**19
"""The most starts to choose from, and the most numbers in them."""
BLOCK = 4
LOGGED_STEPS = 8000
"""Between one fit of the embedding and the next."""
LOGGED_NUMBERS = 2**21


@dataclass(frozen=True, repr=False)
class Search:
    """The failures found, in order. Their number says nothing about the probability of failure."""

    failures: tuple[Failure, ...]
    episodes: int
    """All that were run, those that fitted the embedding included."""
    seed: int
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.failures)

    def __iter__(self) -> Iterator[Failure]:
        return iter(self.failures)

    def __getitem__(self, index: int) -> Failure:
        return self.failures[index]

    def __repr__(self) -> str:
        found = f"{len(self):,} failure{'s' * (len(self) != 1)}" if self.failures else "no failure"
        head = f"SEARCH: {found} in {self.episodes:,} episodes. Their starts were chosen, so this bounds nothing."
        return "\n  ".join([head, *map(repr, self.failures[:10]), *self.notes])


def find_failures(
    agent: Any,
    env: Any = None,
    spec: Specification | None = None,
    *,
    count: int = 5,
    max_episodes: int = 1000,
    starts: Any = None,
    set_state: Setter | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
    **options: Any,
) -> Search:
    """Run episodes from the starts that look riskiest, until ``count`` have failed or ``max_episodes`` have run.

    Every start is a draw from the env's own start distribution, or from ``starts``, and the env's state must be
    settable. An embedding ranks the draws; it is fitted anew each time the number of episodes has doubled.
    The other arguments are those of ``certify``.
    """
    count, max_episodes = whole_number("count", count), whole_number("max_episodes", max_episodes)
    setter = None if starts is None else set_state
    setup = prepare(agent, env, spec, seed=seed, purpose="search", starts=starts, set_state=setter, **options)
    job = setup.job
    with closing(job), closing(Progress(progress)) as line:
        pool, observed = job.retrying(partial(_pool, job, as_observed=setter is None))
        if starts is None and (set_state is not None or isinstance(job.batch, NativeBatch)):
            # A third party's native vector env cannot be put in a state; its plain one may.
            job = prepare(
                agent, env, spec, seed=job.seed, purpose="search", starts=pool, set_state=set_state, **options
            ).job
        with closing(job):
            if starts is None:
                job.retrying(partial(_confirm, job, thinned(pool, 8)))
            found = job.retrying(partial(_search, job, pool, observed, count, max_episodes, line))
    return replace(found, notes=(*job.supervisor.notes, *found.notes))


def _pool(job: Job, *, as_observed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Distinct draws from the start distribution, as they are set and as they are observed. No step is taken."""
    size = int(np.clip(POOL_NUMBERS // job.batch.layout.size, 256, POOL))
    if job.starts is None:
        observed = np.unique(_reset(job, size), axis=0)
        observed = observed[np.isfinite(observed).all(axis=1)]
        if not len(observed):
            raise ArgumentError("The environment's reset gives no finite state. Mend its reset, or give starts=.")
        return observed, observed
    with seeded_globals(sequence := stream(job.seed, "search pool")):
        pool = (
            job.starts.draw(size, np.random.default_rng(sequence)) if job.starts.states is None else job.starts.states
        )
    pool = np.unique(pool, axis=0)
    if as_observed and pool.shape[1] == job.batch.layout.size:
        return pool, pool
    return pool, _reset(_starting_at(job, pool), len(pool))


def _confirm(job: Job, observations: np.ndarray) -> None:
    """The env's own starts are known as observations. Under a wrapper that changes those, they are no states."""
    if not np.allclose(_reset(_starting_at(job, observations), len(observations)), observations, 1e-4, 1e-6):
        raise ArgumentError(
            "Setting the environment to one of its first observations gives another, so a wrapper changes them. "
            "Give starts=, as states of the unwrapped environment."
        )


def _reset(job: Job, count: int) -> np.ndarray:
    with replace(job, purpose="search pool").waves(Block(0, 0, count), checked=False) as waves:
        return np.concatenate([next(moments).frame.states for _, moments in waves])


def _starting_at(job: Job, states: np.ndarray) -> Job:
    """The job whose block of ``len(states)`` episodes starts at these states, in order."""
    return replace(job, starts=Starts(job.batch.layout, sampler=lambda count, rng: states))


def _search(job: Job, pool: np.ndarray, observed: np.ndarray, count: int, most: int, line: Progress) -> Search:
    prospects, room = Prospects(observed), min(LOGGED_STEPS, LOGGED_NUMBERS // job.batch.layout.size)
    failures: list[Failure] = []
    logs: list[Transitions] = []
    notes: list[str] = []
    episodes = number = logged = 0
    due = 2 * BLOCK
    while len(failures) < count and episodes < most:
        if episodes >= due and logs:
            try:
                prospects.risk, notes = estimated_risk(job, Transitions.join(logs), observed), []
            except SafeGymError as error:  # the outcomes so far still guide it
                notes = [f"The embedding could not guide the search. {error}"]
            due, logged = 2 * episodes, 0
        rows = prospects.choose(min(max(BLOCK, episodes // 8), most - episodes))
        block = Block(number, episodes, len(rows), max(room - logged, 0), count - len(failures))
        result = _starting_at(job, pool[rows]).run(block)
        prospects.failed(rows[result.outcome == Outcome.FAILURE])
        failures, logs = failures + result.failures, logs + result.logs
        episodes, number, logged = episodes + len(rows), number + 1, logged + sum(map(len, result.logs))
        line.update(f"{len(failures)} failures in {episodes:,} episodes".__str__)
    return Search(tuple(failures), episodes, job.seed, tuple(notes))
