"""Refuses an environment or an agent whose randomness a tape cannot fix."""

from __future__ import annotations

import numpy as np

from safegym.errors import EnvError
from safegym.rollouts import Block
from safegym.rollouts.checks.observed import Observed
from safegym.rollouts.loop import TimeStep
from safegym.rollouts.sources.batches import SystemBatch
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.sources.vectors import CartPoleBatch
from safegym.search.generator import TapeGenerator
from safegym.search.tape import Tape
from safegym.search.taped_job import OWN_GENERATOR, TapedJob

TRIAL_EPISODES = 2
_TRIAL_BLOCK = 2**31
"""The trials take the streams of this block and the next, which no run reaches."""


def require_own_generator(job: TapedJob, name: str) -> Tape:
    """Play one tape twice. Both episodes must be the same, and the env must hold no generator but the tape's.

    Args:
        job: The episodes.
        name: What to call the environment.

    Returns:
        That tape, which shows the sources of randomness.

    Raises:
        EnvError: If not.
    """
    if not isinstance(job.batch, SystemBatch | CopiesBatch | CartPoleBatch):
        raise EnvError(f"{name} is a vector env, whose generators cannot be reached. Give an id or a plain env.")
    tape = Tape(1)
    plays = []
    for number in range(TRIAL_EPISODES):
        observed: list[Observed] = []

        def watch(offset: int, timestep: TimeStep, observed: list[Observed] = observed) -> None:
            observed.append(Observed.of(timestep.frame, 1, []))
            if timestep.outcome.any() and isinstance(job.batch, CopiesBatch):
                _require_no_other_generator(job.batch, name)

        tape = job.run(Block(_TRIAL_BLOCK + number, 0, 1, inputs=tape), watch).outputs.tape
        plays.append(observed)
    is_same = len(plays[0]) == len(plays[1]) and np.all(list(map(Observed.matches, *plays)))
    if not is_same or not job.schedule.repeatable:
        raise EnvError(
            f"{name} or the agent has randomness or state that self.np_random does not fix. "
            f"{' '.join([*job.supervisor.notes, OWN_GENERATOR])}"
        )
    return tape


def _require_no_other_generator(batch: CopiesBatch, name: str) -> None:
    fingerprint = batch.singles()[batch.members().index(batch.playing(0))].fingerprint()
    taped = {id(item) for item in fingerprint.held if isinstance(item, TapeGenerator)}
    for key, generator in fingerprint.generators.items():
        if key not in taped and not generator.incidental:
            raise EnvError(f"{name} has a generator of its own, `{generator.name}`. {OWN_GENERATOR}")
