"""Simulated episodes, which say where to look. No bound rests on them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from safegym.envs.starts import Starts
from safegym.proofs.starts import StartBoxes
from safegym.rollouts import Block, Episodes, Job
from safegym.rollouts.loop import TimeStep
from safegym.specs import Outcome

_EXAMPLE_EPISODES = 16
_EXAMPLES = 128
_STEPS = 100_000
_EPISODES = (32, 2000)
_SUSPECTS = 8


class Pilot(NamedTuple):
    """What the episodes showed.

    Attributes:
        longest: The most steps that one took to be decided.
        suspect: ``(d,)`` the start that seemed worst, if any episode failed.
    """

    longest: int
    suspect: np.ndarray | None


def example_states(job: Job, starts: StartBoxes) -> np.ndarray:
    """``(n, d)`` finite states that episodes visit, starts among them."""
    rng = np.random.default_rng(0)
    seen = []

    def watch(offset: int, timestep: TimeStep) -> None:
        seen.append(timestep.frame.states.copy())

    chosen = replace(job, starts=Starts(job.batch.layout, sampler=starts.sample))
    chosen.retrying(lambda: chosen.run(Block(0, 0, _EXAMPLE_EPISODES), watch))
    visited = np.vstack(seen)
    visited = visited[(np.abs(visited) < 1e15).all(axis=1)]
    later = rng.choice(visited, _EXAMPLES) if len(visited) else visited
    return np.vstack([starts.sample(_EXAMPLES // 4, rng), later])


def run_pilot(job: Job, starts: StartBoxes) -> Pilot:
    """Play episodes from all over the starts, and then more from a few that failed."""
    assert job.spec is not None
    count = int(np.clip(_STEPS // max(job.spec.horizon, 1), *_EPISODES))
    first = _played(job, Starts(job.batch.layout, sampler=starts.sample), 1, count)
    assert first.starts is not None
    suspects = first.starts[first.outcome != Outcome.SUCCESS][:_SUSPECTS]
    if not len(suspects):
        return Pilot(int(first.length.max()), None)
    again = _played(job, Starts(job.batch.layout, states=suspects), 2, count // 2)
    assert again.starts is not None
    is_own = (again.starts[:, None] == suspects).all(axis=2)
    shares = (again.outcome != Outcome.SUCCESS) @ is_own.astype(float) / (is_own.sum(axis=0) + 1)
    return Pilot(int(first.length.max()), starts.rounded(suspects[shares.argmax()]))


def _played(job: Job, starts: Starts, number: int, count: int) -> Episodes:
    chosen = replace(job, starts=starts)
    return chosen.retrying(lambda: chosen.run(Block(number, 0, count, keep_starts=True)))
