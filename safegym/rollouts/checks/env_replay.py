"""Plays an episode of the run again, alone, with the same seed and actions. It must go the same way."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from safegym.errors import EnvError
from safegym.frames import Frame
from safegym.introspection.generators import get_states, global_generators, rewound, set_states
from safegym.rollouts.checks import findings
from safegym.rollouts.checks.observed import InfoPaths, Observed
from safegym.rollouts.loop import ENV_FAULTS
from safegym.rollouts.schedule import Restart
from safegym.rollouts.sources.batches import Batch
from safegym.rollouts.sources.copies import CopiesBatch

MAX_STEPS = 1000
_NEW_INSTANCES = 8
"""Tried when two copies play an episode differently, to see whether new ones differ too."""


class _Call(NamedTuple):
    """A reset or a step. The rows and actions of a reset are empty."""

    generator_states: list[Any]
    rows: np.ndarray
    actions: np.ndarray
    observed: Observed


@dataclass
class Recording:
    """Stands in for a batch during one wave, and records its first ``watched`` rows.

    Plain envs are stepped in the order of their rows. So the first row finds the global generators as they are before
    each call, and its episode can be played again even if it draws from them.
    """

    batch: Batch
    watched: int
    info_paths: InfoPaths
    calls: list[_Call] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.action_layout = self.batch.action_layout
        self._generators = global_generators()

    @property
    def steps(self) -> int:
        return len(self.calls) - 1

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        self.seeds = seeds[: self.watched]
        self.starts = None if starts is None else starts[: self.watched]
        states = get_states(self._generators)
        frame = self.batch.reset(seeds, starts)
        self.env = self.batch.playing(0) if isinstance(self.batch, CopiesBatch) else None
        self.calls.append(_Call(states, np.empty(0), np.empty(0), Observed.of(frame, len(self.seeds), self.info_paths)))
        return frame

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        if rows[0] >= self.watched or step > MAX_STEPS:
            return self.batch.step(rows, actions, step)
        count = int(rows.searchsorted(self.watched))
        states = get_states(self._generators)
        frame = self.batch.step(rows, actions, step)
        observed = Observed.of(frame, count, self.info_paths)
        self.calls.append(_Call(states, rows[:count].copy(), actions[:count].copy(), observed))
        return frame

    def masks(self, rows: np.ndarray) -> np.ndarray:
        return self.batch.masks(rows)

    def play_again(self, batch: Batch, most_steps: int) -> Observed | None:
        """What ``batch`` returns at the first call that differs from the record, or ``None`` if none does."""
        with rewound(self._generators):
            for step, call in enumerate(self.calls[: most_steps + 1]):
                set_states(self._generators, call.generator_states)
                try:
                    with ENV_FAULTS:
                        frame = (
                            batch.step(call.rows, call.actions, step) if step else batch.reset(self.seeds, self.starts)
                        )
                except EnvError:
                    return Observed(np.empty(0), step)
                observed = Observed.of(frame, len(frame), self.info_paths)
                if not observed.matches(call.observed):
                    return observed
        return None


def replay(recording: Recording, batch: Batch, most_steps: int, turn: int) -> Restart | None:
    """Play the recording again in one environment alone.

    Args:
        recording: Of a wave that has ended.
        batch: The plain environments: those that played it, or those that a native vector env stands in for.
        most_steps: Where to stop.
        turn: Chooses the copy that plays it.

    Returns:
        The cause of a difference, or ``None`` if there is none.
    """
    singles = batch.singles()
    own = next((single for single in singles if single.members()[0] is recording.env), singles[0])
    others = [single for single in singles if single is not own]
    interchangeable = isinstance(batch, CopiesBatch) and batch.origin != "given" and turn >= 0
    chosen = others[turn % len(others)] if others and interchangeable else own
    difference = recording.play_again(chosen, most_steps)
    if difference is None:
        return None
    if recording.batch is not batch:
        return findings.native_differs()
    again = recording.play_again(chosen, most_steps)
    if again is None or not again.matches(difference) or len(singles) == 1:
        return findings.hidden_randomness()
    if chosen is own or recording.play_again(own, most_steps) is not None:
        return findings.shared_state()
    assert isinstance(batch, CopiesBatch)
    if batch.origin != "constructed":
        return findings.unfaithful_copies()
    # Either the two were built differently, or one's earlier episodes have left something in it.
    results = []
    for _ in range(_NEW_INSTANCES):
        with closing(batch.new_single()) as single:
            results.append(recording.play_again(single, most_steps) or Observed(np.empty(0), 0))
        if not results[-1].matches(results[0]):
            return findings.random_instances()
    return findings.hidden_randomness()
