"""A few states from every episode, from which the safety function is regressed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safegym.rollouts.loop import TimeStep

_SAMPLES_PER_HORIZON = 50
"""Late in an episode, the mean gap between samples is the horizon divided by this."""
_GAP_PER_STEP = 0.2
"""Early on, the gap is this fraction of the step number, since episodes may end long before the horizon."""
_FULLY_SAMPLED_EPISODES = 1000
"""A later episode e keeps its start, and a fraction 1000 / e of its other samples."""
_FULLY_SAMPLED_MEMORY_WIDTH = 64
"""A wider monitor memory gets proportionally fewer samples, so that they take no more space."""
_GOLDEN = 0.6180339887
_SILVER = 0.4142135624
"""The fractional parts of the golden and silver ratios. Their multiples modulo 1 cover the unit interval evenly."""


class Samples(NamedTuple):
    """States at which an episode was not yet decided.

    Attributes:
        episodes: ``(n,)`` the number of each state's episode.
        steps: ``(n,)`` the step at which it was visited.
        states: ``(n, d)`` the states.
        memory: ``(n, w)`` the monitor's memory after it has read the state.
    """

    episodes: np.ndarray
    steps: np.ndarray
    states: np.ndarray
    memory: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Samples]) -> Samples:
        """Concatenate samples. A monitor's memory may widen during an episode, so narrower ones get zero columns."""
        width = max(part.memory.shape[1] for part in parts)
        return cls(*map(np.concatenate, zip(*(part._widened(width) for part in parts), strict=True)))

    def _widened(self, width: int) -> Samples:
        lacking = width - self.memory.shape[1]
        return self._replace(memory=np.pad(self.memory, [(0, 0), (0, lacking)])) if lacking else self

    def take(self, rows: np.ndarray) -> Samples:
        return Samples(self.episodes[rows], self.steps[rows], self.states[rows], self.memory[rows])


def is_sampled(episodes: np.ndarray, steps: np.ndarray | int, horizon: int, memory_width: int = 0) -> np.ndarray:
    """Decide which steps of which episodes are kept, without drawing random numbers.

    A long episode has about 60 samples, including its start. Different episodes are sampled at different steps: a gait
    that is locked to the clock visits different states at each step, so a fit to some steps would know nothing of the
    others.

    Args:
        episodes: ``(n,)`` episode numbers.
        steps: ``(n,)`` step numbers, or one for all.
        horizon: The spec's horizon.
        memory_width: The number of columns in the monitor's memory.

    Returns:
        ``(n,)`` booleans.
    """
    gap = np.clip(_GAP_PER_STEP * steps, 1, max(horizon / _SAMPLES_PER_HORIZON, 1))
    gap = gap * np.maximum(episodes / _FULLY_SAMPLED_EPISODES, 1)
    gap = gap * max(memory_width / _FULLY_SAMPLED_MEMORY_WIDTH, 1)
    # A low-discrepancy value in [0, 1) is under 1 / gap once in `gap` steps, on average.
    quasi_uniform = (episodes * _GOLDEN + steps * _SILVER) % 1
    return np.equal(steps, 0) | (quasi_uniform * gap < 1)


def sample(timestep: TimeStep, first_episode: int, horizon: int) -> Samples | None:
    """Select the states to keep from one time step of a wave.

    Args:
        timestep: The time step.
        first_episode: The number in the run of the wave's first episode.
        horizon: The spec's horizon.

    Returns:
        The samples, with ``float32`` states, or ``None`` if none is selected.
    """
    step = timestep.frame.step
    episodes = first_episode + timestep.rows
    memory = timestep.reading.memory
    kept = np.flatnonzero((timestep.outcome == 0) & is_sampled(episodes, step, horizon, memory.shape[1]))
    if not len(kept):
        return None
    return Samples(
        episodes[kept], np.full(len(kept), step), timestep.frame.states[kept].astype(np.float32), memory[kept]
    )
