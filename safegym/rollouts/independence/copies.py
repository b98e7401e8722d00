"""Whether the copies of an environment are the same, and leave each other alone."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from safegym.policies.holdings import Contents
from safegym.rollouts.independence.trials import Trial
from safegym.rollouts.job import Job
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import CopiesBatch


class Copies(NamedTuple):
    apart: bool
    """Running one changes nothing that another holds or does."""
    alike: bool
    """Their constructor left nothing to chance."""
    size: int
    """The bytes that each further copy takes."""


def try_copies(job: Job, batch: CopiesBatch) -> Copies:
    with seeded_globals(stream(job.seed, "trial", 0)):
        batch.reserve(3)
    envs = batch.members()[:3]
    if envs[0].unwrapped is envs[1].unwrapped:
        return Copies(False, True, 0)
    singles = [batch.only(row) for row in range(len(envs))]
    trial, other = (Trial.play(replace(job, batch=singles[0]), number) for number in range(2))
    # The first has a longer past than the others, so only those are compared with each other.
    alike = all([trial.on(single).repeats() for single in singles[1:]])  # noqa: C419 (each must play)
    before_last, last = Contents.of(envs[-2]), Contents.of(envs[-1])
    alike &= len(envs) < 3 or not last.measured.intersection(last.differences(before_last))
    size = sum(size for key, size in last.arrays.items() if key not in before_last.arrays)

    # The second copy rests, while the first is reset under one seed and then plays under another.
    deque(islice(other.again(), 1), 0)
    resting = Contents.of(envs[1])
    deque(trial.again(), 0)
    apart = not Contents.of(envs[1]).differences(resting)
    # A simulator in C holds nothing that can be seen, so each also plays while the other one does.
    second = trial.on(singles[1]) if alike else Trial.play(replace(job, batch=singles[1]), 0)
    for one, beside in ((trial, singles[1]), (second, singles[0])):
        apart = apart and one.repeats(other.on(beside).aside().__next__)
    return Copies(apart, alike, size)
