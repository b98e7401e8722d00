"""Narrows a job, before its run, to what gives independent episodes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from safegym.policies import generators
from safegym.policies.guard import Guard
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.independence.copies import try_copies
from safegym.rollouts.independence.seeding import try_seeding
from safegym.rollouts.independence.trials import Trial, episode
from safegym.rollouts.job import Job
from safegym.rollouts.loop import POLICY_FAULTS
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import CopiesBatch

COPIES_BYTES = 2**29
"""What the copies of an environment may take together."""
_IN_SEQUENCE = "so one copy ran the episodes in sequence."
_TAKEN = "The bounds take those to be independent"


def secure(job: Job, *, vetted: bool) -> list[str]:
    """Returns notes on what was changed. ``vetted`` says that the environment is known to need nothing."""
    job.watched = generators.private_generators([job.policy.foreign and job.policy, job.starts and job.starts.sampler])
    shares_a_coin = job.policy.foreign and _shares_a_coin(job)
    notes = [] if vetted else _secure_env(job)
    random, free = Exploring(None, 1.0, job.batch.action_layout), replace(job, spec=None, starts=None, limit=25)
    job.policy.check_steps((moment.before, moment.frame) for k in range(8) for moment in episode(free, random, k))
    if shares_a_coin:
        job.batch.width = 1
    if job.policy.sequential:
        job.batch.most_rows = 1
    return notes


def _secure_env(job: Job) -> list[str]:
    batch, seeding = job.batch, try_seeding(job)
    if not seeding.follows:
        batch.narrow()
        job.repeatable = False
        return [
            f"The environment holds chance or state that reset(seed=...) does not fix, {_IN_SEQUENCE} {_TAKEN}, "
            "and the seed cannot repeat them. Draw from self.np_random to mend both."
        ]
    if seeding.carried:
        batch.most_rows, batch.portable, job.carries = 1, False, True
        name = seeding.carried[0] or "a default argument"
        return [f"The environment carries `{name}` from one episode to the next, {_IN_SEQUENCE} {_TAKEN}."]
    if not isinstance(batch, CopiesBatch) or batch.width == 1:
        return []
    copies = try_copies(job, batch)
    if not copies.apart or not (copies.alike or batch.constructs):
        batch.narrow()
        return [f"Copies of the environment {'differ' if copies.apart else 'share state'}, {_IN_SEQUENCE}"]
    batch.most_rows = max(COPIES_BYTES // max(copies.size, 1), 1)
    if copies.alike:
        return []
    batch.renews, job.repeatable = True, False
    return [
        "Each instance of the environment is drawn anew, so each episode ran in a new one, and the seed cannot repeat "
        "them. To ask about one instance, pass that."
    ]


def _shares_a_coin(job: Job) -> bool:
    """Whether the user's code draws once for a whole batch, at a start. A function's guard goes on watching it."""
    start = Trial.play(replace(job, spec=None, limit=0), 0).moments[0].frame
    if not np.isfinite(start.states).all() or job.policy.needs_masks or job.policy.sequential:
        return False
    # No count equals the size of a state: there, a function written for one state could pass for a batch's.
    frame, layout = start.take(np.zeros(64 + (start.layout.size == 64), int)), job.batch.action_layout

    def call(rows: np.ndarray) -> np.ndarray:
        with POLICY_FAULTS:
            return job.policy.actions(frame.take(rows), layout, np.random.default_rng(0), {})

    with seeded_globals(stream(job.seed, "trial coin")), generators.rewound(job.watched):
        call(np.arange(len(frame)))
        if job.policy.guard is not None:
            return bool(job.policy.guard.shares_a_coin)
        return Guard(job.policy).draws_once(call, np.arange(len(frame)))
