"""A probe is one reset and one step under a fixed seed. Every copy of an environment should give the same result."""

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
from safegym.rollouts.seeds import ENV_SEED_LIMIT, seeded_globals, stream
from safegym.rollouts.sources.batches import Batch

FIRST_ROW = np.zeros(1, int)


class ProbeResult(NamedTuple):
    """What an environment returned and held after the probe's reset or step.

    Attributes:
        frame: What it returned.
        observed: The same, in a form that can be compared.
        fingerprint: Checksums of its attributes.
        globals_moved: The new position of each global generator that it drew from or seeded, by its index.
    """

    frame: Frame
    observed: Observed
    fingerprint: Fingerprint
    globals_moved: dict[int, Hashable]


@dataclass(frozen=True)
class Probe:
    """A reset and a step that can be repeated exactly. No confidence bound uses its episode.

    Attributes:
        seed: The seed of the run.
        info_paths: The keys of ``info`` that the spec reads.
        start: The ``(1, d)`` initial state, or ``None`` for the environment's own.
        action: The ``(1, m)`` action, or ``None`` to take no step.
        variant: Probes with different variants use different random numbers.
    """

    seed: int
    info_paths: InfoPaths = field(default_factory=list)
    start: np.ndarray | None = None
    action: np.ndarray | None = None
    variant: int = 0

    def other_seed(self) -> Probe:
        return replace(self, variant=self.variant + 1)

    def reset(self, batch: Batch) -> ProbeResult:
        with self._seeded(0) as before:
            seeds = np.random.default_rng(stream(self.seed, "probe seed", self.variant)).integers(
                ENV_SEED_LIMIT, size=1
            )
            return self._result(batch, batch.reset(seeds, self.start), before)

    def step(self, batch: Batch, after_reset: ProbeResult) -> ProbeResult:
        """Take the step that follows ``reset``. Without an action, it returns ``after_reset``."""
        if self.action is None:
            return after_reset
        with self._seeded(1) as before:
            return self._result(batch, batch.step(FIRST_ROW, self.action, 1), before)

    @contextmanager
    def _seeded(self, step: int) -> Iterator[list[Hashable]]:
        """Seed the global generators for this step of the probe, and yield their positions."""
        with seeded_globals(stream(self.seed, "probe", self.variant, step)), ENV_FAULTS:
            yield positions(global_generators())

    def _result(self, batch: Batch, frame: Frame, before: list[Hashable]) -> ProbeResult:
        after = positions(global_generators()[: len(before)])
        moved = {index: position for index, position in enumerate(after) if position != before[index]}
        return ProbeResult(frame, Observed.of(frame, 1, self.info_paths), batch.fingerprint(), moved)
