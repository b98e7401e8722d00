"""Replays an episode of the run in one environment alone, with the same seed and actions. It must be identical."""

from __future__ import annotations

from contextlib import ExitStack, closing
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
from safegym.rollouts.sources.env_parameters import EnvValues

MAX_STEPS = 1000
"""The longest prefix of an episode that is recorded."""
_NEW_INSTANCES = 8
"""Tried when two copies play an episode differently, to see whether new ones differ too."""


class _EnvCall(NamedTuple):
    """A reset or a step. The rows and actions of a reset are empty."""

    generator_states: list[Any]
    rows: np.ndarray
    actions: np.ndarray
    observed: Observed


@dataclass
class RecordingBatch:
    """Stands in for a batch during one wave, and records its first ``watched`` rows.

    Plain envs are stepped in the order of their rows. So the first row finds the global generators as they are before
    each call, and its episode can be played again even if it draws from them.
    """

    batch: Batch
    watched: int
    info_paths: InfoPaths
    calls: list[_EnvCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.action_layout = self.batch.action_layout
        self._generators = global_generators()

    @property
    def steps(self) -> int:
        return len(self.calls) - 1

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        return self.reset_with(None, seeds, starts)

    def reset_with(self, values: EnvValues | None, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        self.values = None if values is None else values.first(self.watched)
        self.seeds = seeds[: self.watched]
        self.starts = None if starts is None else starts[: self.watched]
        states = get_states(self._generators)
        frame = _reset(self.batch, values, seeds, starts)
        self.env = self.batch.playing(0) if isinstance(self.batch, CopiesBatch) else None
        self.calls.append(
            _EnvCall(states, np.empty(0), np.empty(0), Observed.of(frame, len(self.seeds), self.info_paths))
        )
        return frame

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        if rows[0] >= self.watched or step > MAX_STEPS:
            return self.batch.step(rows, actions, step)
        count = int(rows.searchsorted(self.watched))
        states = get_states(self._generators)
        frame = self.batch.step(rows, actions, step)
        observed = Observed.of(frame, count, self.info_paths)
        self.calls.append(_EnvCall(states, rows[:count].copy(), actions[:count].copy(), observed))
        return frame

    def masks(self, rows: np.ndarray) -> np.ndarray:
        return self.batch.masks(rows)

    def first_difference(self, batch: Batch, max_steps: int) -> Observed | None:
        """What ``batch`` returns at the first call that differs from the record, or ``None`` if none does."""
        with rewound(self._generators), ExitStack() as on_exit:
            on_exit.callback(batch.restore)
            for step, call in enumerate(self.calls[: max_steps + 1]):
                set_states(self._generators, call.generator_states)
                try:
                    with ENV_FAULTS:
                        if step == 0:
                            frame = _reset(batch, self.values, self.seeds, self.starts)
                        else:
                            frame = batch.step(call.rows, call.actions, step)
                except EnvError:
                    return Observed(np.empty(0), step)
                observed = Observed.of(frame, len(frame), self.info_paths)
                if not observed.matches(call.observed):
                    return observed
        return None


def _reset(batch: Batch, values: EnvValues | None, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
    return batch.reset(seeds, starts) if values is None else batch.reset_with(values, seeds, starts)


def replay(recording: RecordingBatch, batch: Batch, max_steps: int, turn: int) -> Restart | None:
    """Replay a recorded episode in one environment alone, and diagnose any difference.

    Args:
        recording: The recording of a wave that has ended.
        batch: The plain environments: those that played it, or those that a native vector env stands in for.
        max_steps: The number of steps to replay.
        turn: Selects which other copy replays it. If it is negative, the original environment does.

    Returns:
        The restart that avoids the cause of a difference, or ``None`` if there is no difference.
    """
    singles = batch.singles()
    original = next((single for single in singles if single.members()[0] is recording.env), singles[0])
    others = [single for single in singles if single is not original]
    interchangeable = isinstance(batch, CopiesBatch) and batch.origin != "given" and turn >= 0
    chosen = others[turn % len(others)] if others and interchangeable else original
    difference = recording.first_difference(chosen, max_steps)
    if difference is None:
        return None
    if recording.batch is not batch:
        return findings.native_differs()
    # If the replay does not even agree with itself, the seed does not fix the episode.
    second_difference = recording.first_difference(chosen, max_steps)
    if second_difference is None or not second_difference.matches(difference) or len(singles) == 1:
        return findings.hidden_randomness()
    # If the environment that played the episode cannot repeat it alone, its neighbours had affected it.
    if chosen is original or recording.first_difference(original, max_steps) is not None:
        return findings.shared_state()
    assert isinstance(batch, CopiesBatch)
    if batch.origin != "constructed":
        return findings.unfaithful_copies()
    # Either the two were built differently, or one's earlier episodes have left something in it.
    results = []
    for _ in range(_NEW_INSTANCES):
        with closing(batch.new_single()) as single:
            results.append(recording.first_difference(single, max_steps) or Observed(np.empty(0), 0))
        if not results[-1].matches(results[0]):
            return findings.random_instances()
    return findings.hidden_randomness()
