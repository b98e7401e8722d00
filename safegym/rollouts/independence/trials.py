"""Trial episodes, which no bound uses: played once, and then again with the same seed and actions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from safegym.frames import Frame, Layout
from safegym.policies import Memory, Policy
from safegym.policies.generators import global_generators, rewound
from safegym.rollouts.job import Job
from safegym.rollouts.loop import Moment, run_episodes
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import Batch

MAX_STEPS = 200


def episode(job: Job, policy: Policy, number: int) -> Iterator[Moment]:
    """Trial episode ``number``, under freshly seeded globals."""
    sequence = stream(job.seed, "trial", number)
    rng = np.random.default_rng(sequence)
    with seeded_globals(sequence):
        job.batch.reserve(1)
    with seeded_globals(sequence):
        seeds = rng.integers(2**31, size=1)
        start = None if job.starts is None else job.starts.draw(1, rng)
        yield from run_episodes(job.batch, policy, job.judge(), seeds, start, rng)


@dataclass(frozen=True)
class Trial:
    job: Job
    """With the trial's start held fixed."""
    number: int
    moments: list[Moment]

    @classmethod
    def play(cls, job: Job, number: int) -> Trial:
        if job.starts is not None:
            with seeded_globals(sequence := stream(job.seed, "trial start", number)):
                start = job.starts.draw(1, np.random.default_rng(sequence))
            job = replace(job, starts=replace(job.starts, states=start, box=None, sampler=None))
        moments = episode(job, _Quiet(job.policy, job.batch.action_layout), number)
        return cls(job, number, list(islice(moments, MAX_STEPS)))

    def on(self, batch: Batch) -> Trial:
        return replace(self, job=replace(self.job, batch=batch))

    def aside(self) -> Iterator[None]:
        """Each turn resets its env or takes a step of it, and leaves the global generators as they were."""
        job, rng = self.job, np.random.default_rng(stream(self.job.seed, "trial aside"))
        policy, start = _Quiet(job.policy, job.batch.action_layout), None if job.starts is None else job.starts.states
        while True:
            moments = run_episodes(job.batch, policy, job.judge(), rng.integers(2**31, size=1), start, rng)
            going = True
            while going:
                with rewound(global_generators()):
                    going = not next(moments).outcome.any()
                yield

    def again(self, meanwhile: Callable[[], object] = tuple) -> Iterator[Moment]:
        """The moments that its actions give now. ``meanwhile`` is called before each step."""
        return islice(episode(self.job, _Script(self.moments, meanwhile), self.number), len(self.moments))

    def repeats(self, meanwhile: Callable[[], object] = tuple) -> bool:
        for first, again in zip(self.moments, self.again(meanwhile), strict=False):
            pairs = [(first.outcome, again.outcome), (first.frame.states, again.frame.states)]
            pairs += [] if first.before is None else [(np.asarray(first.frame.reward), np.asarray(again.frame.reward))]
            if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
                return False
        return True


@dataclass
class _Script(Policy):
    moments: list[Moment]
    meanwhile: Callable[[], object]

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        self.meanwhile()
        return np.asarray(self.moments[frame.step + 1].actions)


@dataclass
class _Quiet(Policy):
    """A policy that leaves the global generators alone, so that its script replays without it."""

    policy: Policy
    layout: Layout

    def __post_init__(self) -> None:
        self.needs_masks = self.policy.needs_masks

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        if not self.policy.foreign:
            return self.policy.actions(frame, self.layout, rng, memory)
        with seeded_globals(np.random.SeedSequence(rng.integers(2**63))):
            return self.policy.actions(frame, self.layout, rng, memory)
