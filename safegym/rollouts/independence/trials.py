"""Checks, before a run, that the episodes of a batch will be independent.

An env with a generator of its own replays one episode in every copy, and so would pass for many. A policy that
flips one coin for a whole batch ties its episodes together. Both are found here, and run one episode at a time.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from safegym.frames import Frame
from safegym.policies import FunctionPolicy, Memory, Policy
from safegym.policies.code import digest
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.independence import generators
from safegym.rollouts.job import Job
from safegym.rollouts.loop import POLICY_FAULTS, Moment, run_episodes
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import CopiesBatch
from safegym.rollouts.sources.vectors import NativeBatch

_MAX_STEPS = 200
"""Of each trial episode. Short episodes are tried again until they add up to as many."""
_MAX_TRIALS, _MAX_LONG_TRIALS = 40, 1000
_LONG_LOOK = 0.5
"""Seconds."""


def secure(job: Job, *, vetted: bool) -> list[str]:
    """Narrow the job to what gives independent episodes, and say what was changed."""
    notes = []
    if not vetted and not _follows_its_seed(job):
        job.batch.narrow()
        job.repeatable = False
        notes.append(
            "The environment holds chance or state that reset(seed=...) does not fix, so one copy ran the episodes "
            "in sequence. The bounds take those to be independent, and the seed cannot repeat them. "
            "Draw from self.np_random to mend both."
        )
    elif not vetted and isinstance(job.batch, CopiesBatch) and job.batch.width > 1 and not _copies_are_apart(job):
        job.batch.narrow()
        notes.append("Copies of the environment share state, so one copy ran the episodes in sequence.")
    random, free = Exploring(None, 1.0, job.batch.action_layout), replace(job, spec=None, starts=None, limit=25)
    job.policy.check_steps((moment.before, moment.frame) for k in range(8) for moment in _trial(free, random, k))
    foreign = not _is_ours(job.policy)
    job.watched = generators.private_generators([job.policy if foreign else None, job.starts and job.starts.sampler])
    if foreign:
        shares_a_coin, remembers = _try_policy(job)
        job.repeatable &= not remembers
        if shares_a_coin:
            job.batch.width = 1
    return notes


def _is_ours(policy: Policy) -> bool:
    """Whether it is known to take all its chance from the generator that it is handed."""
    return type(policy).__module__.startswith("safegym.") and not isinstance(policy, FunctionPolicy)


@dataclass
class _Script(Policy):
    """Repeats the actions of a trial in every row."""

    moments: list[Moment]

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        return np.repeat(np.asarray(self.moments[frame.step + 1].actions), len(frame), axis=0)


def _trial(job: Job, policy: Policy, number: int, rows: int = 1) -> Iterator[Moment]:
    """The same episode in each row, under freshly seeded globals."""
    sequence = stream(job.seed, "trial", number)
    rng = np.random.default_rng(sequence)
    if number == 0:
        with seeded_globals(sequence):
            job.batch.reserve(rows)
    with seeded_globals(sequence):
        seeds = np.repeat(rng.integers(2**31), rows)
        start = None if job.starts is None else np.repeat(job.starts.draw(1, rng), rows, axis=0)
        yield from run_episodes(job.batch, policy, job.judge(), seeds, start, rng)


def _repeats(job: Job, script: list[Moment], number: int, rows: int = 1) -> bool:
    """Whether the script's actions, from its start, give its moments again."""
    for first, again in zip(script, _trial(job, _Script(script), number, rows), strict=False):
        pairs = [(first.outcome, again.outcome), (first.frame.states, again.frame.states)]
        pairs += [] if first.before is None else [(np.asarray(first.frame.reward), np.asarray(again.frame.reward))]
        if not all(np.array_equal(np.repeat(a, rows, axis=0), b, equal_nan=True) for a, b in pairs):
            return False
    return True


def _script(job: Job, number: int) -> tuple[Job, list[Moment]]:
    """A trial episode whose actions can be replayed, and the job with that trial's start held fixed."""
    if job.starts is not None:
        sequence = stream(job.seed, "trial start", number)
        with seeded_globals(sequence):
            start = job.starts.draw(1, np.random.default_rng(sequence))
        job = replace(job, starts=replace(job.starts, states=start, box=None, sampler=None))
    return job, list(islice(_trial(job, _Quiet(job.policy), number), _MAX_STEPS))


def _follows_its_seed(job: Job) -> bool:
    """Whether one seed, twice, gives the same episode, and resets every generator that outlives a reset."""
    members = job.batch.members()[:1]

    def held(in_spaces: bool) -> dict[Any, bytes]:
        found = generators.private_generators(members, in_spaces=in_spaces)
        return {generator: generators.snapshot(generator) for generator in found}

    steps, ends = 0, list[Any]()
    forgets = isinstance(job.batch, CopiesBatch | NativeBatch)  # other vector envs may keep theirs out of sight
    for number in range(2):
        fixed, script = _script(job, number)
        before, contents = held(in_spaces=True), digest(members)
        if not _repeats(fixed, script, number):
            return False
        if any(before.get(generator, state) != state for generator, state in held(in_spaces=True).items()):
            return False
        forgets &= contents is not None and contents == digest(members)
        steps, ends = steps + len(script), [*ends, held(in_spaces=False).items()]
    # A generator that two seeds leave alike is private, even if only a rare state draws from it.
    # Those of spaces are exempt: users seed them to sample actions.
    if ends[0] & ends[1]:
        return False
    # What an env carries between episodes is mostly a harmless count. It may be a table of noise, so look longer.
    deadline = time.monotonic() + _LONG_LOOK
    for number in range(2, _MAX_LONG_TRIALS):
        if (steps >= _MAX_STEPS or number >= _MAX_TRIALS) and (forgets or time.monotonic() > deadline):
            break
        fixed, script = _script(job, number)
        if not _repeats(fixed, script, number):
            return False
        steps += len(script)
    return True


def _copies_are_apart(job: Job) -> bool:
    """Whether two copies, side by side, each repeat the episode of the first one alone."""
    fixed, script = _script(job, 0)
    if _repeats(fixed, script, 0, rows=2):
        return True
    first, second = job.batch.members()[:2]
    # Copies that take turns at a global generator differ from a lone one, and are independent all the same.
    return first.unwrapped is not second.unwrapped and _draws_globally(fixed, script)


def _draws_globally(job: Job, script: list[Moment]) -> bool:
    with seeded_globals(stream(job.seed, "trial", 0)):
        fresh = [generators.snapshot(generator) for generator in generators.global_generators()]
    for moment in _trial(job, _Script(script), 0):
        if moment.frame.step == len(script) - 1:
            return fresh != [generators.snapshot(generator) for generator in generators.global_generators()]
    return False


@dataclass
class _Quiet(Policy):
    """A policy that leaves the global generators alone, so that its script replays without it."""

    policy: Policy

    def __post_init__(self) -> None:
        self.needs_masks = self.policy.needs_masks

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        if _is_ours(self.policy):
            return self.policy.act(frame, rng, memory)
        with seeded_globals(np.random.SeedSequence(rng.integers(2**63))):
            return self.policy.act(frame, rng, memory)


def _try_policy(job: Job) -> tuple[bool, bool]:
    """Whether a policy draws as much chance for many states as for one, and whether it remembers its calls."""
    start = _script(replace(job, spec=None, limit=0), 0)[1][0].frame
    if not np.isfinite(start.states).all() or job.policy.needs_masks:
        return False, False
    sources = [*job.watched, *generators.global_generators()]
    saved = [generators.get_state(source) for source in sources]

    def call(count: int) -> tuple[np.ndarray, list[bytes]]:
        try:
            frame = start.take(np.zeros(count, int))
            with POLICY_FAULTS:
                actions = job.policy.actions(frame, job.batch.action_layout, np.random.default_rng(0), {})
            return actions, [generators.snapshot(source) for source in sources]
        finally:
            for source, state in zip(sources, saved, strict=True):
                generators.set_state(source, state)

    before = [generators.snapshot(source) for source in sources]
    # No count equals the size of a state: there, a function written for one state could pass for a batch's.
    many = 64 + (start.layout.size == 64)
    (_, after_one), (actions, after_many), (again, _) = call(1), call(many), call(many)
    shares_a_coin = any(old != one == all_ for old, one, all_ in zip(before, after_one, after_many, strict=True))
    return shares_a_coin, not np.array_equal(actions, again)
