"""The environments of training. Each plays one episode after another, under the run's starts and conditions."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames import Frame, InfoColumns, InfoRows
from safegym.rollouts import Job, Setup
from safegym.rollouts.loop import ENV_FAULTS, Stepping
from safegym.rollouts.operating.conditions import Draws
from safegym.rollouts.operating.disturbances import disturb
from safegym.rollouts.seeds import ENV_SEED_LIMIT
from safegym.rollouts.sources.batches import Batch, SystemBatch
from safegym.rollouts.sources.copies import CopiesBatch
from safegym.rollouts.sources.env_parameters import Varied

_ONLY_ROW = np.zeros(1, int)


class Slot:
    """One environment, which is stepped from outside.

    Args:
        batch: A batch that is used for one episode at a time.
        job: It has the starts and the operating conditions.
        rng: The source of its seeds, starts, parameters and noise.

    Attributes:
        frame: The latest step, as one row.
    """

    def __init__(self, batch: Batch, job: Job, rng: np.random.Generator) -> None:
        self.batch = batch
        self._job = job
        self._rng = rng

    def reset(self) -> None:
        """Begin an episode."""
        job = self._job
        rng = self._rng
        self.batch.restore()
        values = Draws(job.conditions.vary, 1 - rng.uniform(2.0**-53, 1, (1, len(job.conditions.vary)))).values()
        env_values = job.env_parameters.split(values)
        starts = None if job.starts is None else job.starts.draw(1, rng)
        stepping: Stepping = Varied(self.batch, env_values) if job.env_parameters else self.batch
        self._stepping = disturb(stepping, job.batch.layout, job.conditions, values, rng, rng)
        with ENV_FAULTS:
            if job.schedule.new_instances and isinstance(self.batch, CopiesBatch):
                self.batch.renew(1, np.random.SeedSequence(rng.integers(ENV_SEED_LIMIT)), env_values.keywords)
            self.frame = self._stepping.reset(rng.integers(ENV_SEED_LIMIT, size=1), starts)

    def step(self, action: np.ndarray) -> None:
        """Apply a ``(1, m)`` action."""
        with ENV_FAULTS:
            self.frame = self._stepping.step(_ONLY_ROW, action, self.frame.step + 1)
        self.frame.action = action

    def masks(self) -> np.ndarray:
        """The env's ``action_masks()``."""
        return self.batch.masks(_ONLY_ROW)[0]


def training_batches(setup: Setup, count: int) -> tuple[list[Batch], bool]:
    """Batches for up to ``count`` slots.

    Returns:
        The batches, and whether their environments are those in which the agent is also evaluated. That is so where
        the env cannot be copied.

    Raises:
        ArgumentError: If the env is a vector env whose sub-envs cannot be reached.
    """
    plain = setup.source.plain
    if isinstance(plain, SystemBatch):
        return [copy.copy(plain) for _ in range(count)], False
    if not isinstance(plain, CopiesBatch):
        raise ArgumentError("train makes its own vector env. Give an id, or a function that makes one plain env.")
    if plain.make is None or (setup.job.schedule.in_sequence and not setup.job.schedule.new_instances):
        plain.reserve(1)
        return plain.singles(), True
    return [plain.detached() for _ in range(1 if setup.job.schedule.in_sequence else count)], False


def joined(frames: list[Frame]) -> Frame:
    """Frames of one row each, as one frame. Either all or none must hold the results of a step."""
    first = frames[0]
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(frame, name) for frame in frames])
        for name in ("states", "reward", "terminated", "truncated", "action", "readings")
        if getattr(first, name) is not None
    }
    return Frame(layout=first.layout, info=InfoRows([info_of(frame) for frame in frames]), **columns)


def info_of(frame: Frame) -> dict[str, Any]:
    """The ``info`` of a frame of one row, as a plain env gives it."""
    if isinstance(frame.info, InfoColumns):
        return {key: values[0] for key, values in frame.info.columns.items()}
    assert isinstance(frame.info, InfoRows)
    return dict(frame.info.dicts[0])
