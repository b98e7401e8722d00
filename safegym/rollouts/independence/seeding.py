"""Whether an environment's seed alone fixes its episode."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from safegym.policies import generators
from safegym.policies.holdings import Contents
from safegym.rollouts.independence.trials import MAX_STEPS, Trial
from safegym.rollouts.job import Job

MAX_TRIALS, MAX_LONG_TRIALS = 40, 1000
"""Short episodes are tried until they add up to a long one."""
LONG_LOOK = 0.5
"""Seconds, for environments that live in other processes, where only their behaviour can be seen."""


class Seeding(NamedTuple):
    follows: bool
    """One seed, twice, gave the same episode, and reset every generator that outlives a reset."""
    carried: list[str]
    """What it takes from one episode to the next and reads. A count or a table may decide episodes too rare to try."""


def try_seeding(job: Job) -> Seeding:
    members = job.batch.members()[:1]

    def held(in_spaces: bool) -> dict[Any, Any]:
        found = generators.private_generators(members, in_spaces=in_spaces)
        return {generator: generators.snapshot(generator) for generator in found}

    steps, ends, carried = 0, list[Any](), list[str]()
    for number in range(2):
        trial = Trial.play(job, number)
        before, contents = held(in_spaces=True), Contents.of(members)
        if not trial.repeats():
            return Seeding(False, [])
        if any(before.get(generator, state) != state for generator, state in held(in_spaces=True).items()):
            return Seeding(False, [])
        carried = Contents.of(members).differences(contents)  # the first episode may still set things up
        steps, ends = steps + len(trial.moments), [*ends, held(in_spaces=False).items()]
    # A generator that two seeds leave alike is private, even if only a rare state draws from it.
    # Those of spaces are exempt: users seed them to sample actions.
    if ends[0] & ends[1]:
        return Seeding(False, [])
    deadline = time.monotonic() + LONG_LOOK * job.batch.remote
    for number in range(2, MAX_LONG_TRIALS):
        if (steps >= MAX_STEPS or number >= MAX_TRIALS) and time.monotonic() >= deadline:
            break
        trial = Trial.play(job, number)
        if not trial.repeats():
            return Seeding(False, [])
        steps += len(trial.moments)
    return Seeding(True, carried)
