"""One reset and one step under a fixed seed, which any copy of an environment should answer alike."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from safegym.frames import Frame
from safegym.introspection.fingerprint import Fingerprint
from safegym.introspection.generators import global_generators, positions
from safegym.rollouts.checks.observed import InfoPaths, Observed
from safegym.rollouts.loop import ENV_FAULTS
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.rollouts.sources.batches import Batch

FIRST_ROW = np.zeros(1, int)


class Answer(NamedTuple):
    """What an environment showed and held after a reset or a step.

    Attributes:
        frame: What it returned.
        observed: The same, for comparing.
        held: Its attributes.
        globals_moved: For each global generator that it drew from or seeded, the generator's new position.
    """

    frame: Frame
    observed: Observed
    held: Fingerprint
    globals_moved: dict[int, Hashable]


@dataclass(frozen=True)
class Probe:
    """No bound uses its episode.

    Attributes:
        seed: That of the run.
        info_paths: The keys of ``info`` that the spec reads.
        start: ``(1, d)``, or ``None`` for the environment's own.
        action: ``(1, m)``, or ``None`` to take no step.
        variant: Another number gives other random numbers.
    """

    seed: int
    info_paths: InfoPaths = field(default_factory=list)
    start: np.ndarray | None = None
    action: np.ndarray | None = None
    variant: int = 0

    def other_seed(self) -> Probe:
        return replace(self, variant=self.variant + 1)

    def reset(self, batch: Batch) -> Answer:
        with self._seeded(0) as before:
            seeds = np.random.default_rng(stream(self.seed, "probe seed", self.variant)).integers(2**31, size=1)
            return self._answer(batch, batch.reset(seeds, self.start), before)

    def step(self, batch: Batch, after_reset: Answer) -> Answer:
        """The step that follows ``reset``. Without an action, the answer is that of the reset."""
        if self.action is None:
            return after_reset
        with self._seeded(1) as before:
            return self._answer(batch, batch.step(FIRST_ROW, self.action, 1), before)

    @contextmanager
    def _seeded(self, step: int) -> Iterator[list[Hashable]]:
        with seeded_globals(stream(self.seed, "probe", self.variant, step)), ENV_FAULTS:
            yield positions(global_generators())

    def _answer(self, batch: Batch, frame: Frame, before: list[Hashable]) -> Answer:
        after = positions(global_generators()[: len(before)])
        moved = {index: position for index, position in enumerate(after) if position != before[index]}
        return Answer(frame, Observed.of(frame, 1, self.info_paths), batch.fingerprint(), moved)
