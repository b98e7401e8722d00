"""A few states from every episode, from which the safety function is regressed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safegym.rollouts.loop import Moment

_STRIDES = 50
"""Late in an episode, one step in horizon / 50 is sampled."""
_GROWTH = 0.2
"""Early on, the gap between samples is this share of the step, since episodes may end long before the horizon."""
_WHOLE_EPISODES = 1000
"""Of episode e past this many, the start is kept, and a share 1000 / e of the other samples."""
_WHOLE_MEMORY = 64
"""A wider memory has fewer samples, so that they take no more room."""
_GOLDEN = 0.6180339887
_SILVER = 0.4142135624
"""Multiples of these are evenly spread over the unit interval."""


class Samples(NamedTuple):
    """States at which an episode was still open.

    Attributes:
        episodes: ``(n,)`` the number of each one's episode.
        steps: ``(n,)``.
        states: ``(n, d)``.
        memory: ``(n, w)``, the monitor's once it has read the state.
    """

    episodes: np.ndarray
    steps: np.ndarray
    states: np.ndarray
    memory: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Samples]) -> Samples:
        """The columns that a monitor adds during an episode are 0 in the samples from before."""
        width = max(part.memory.shape[1] for part in parts)
        return cls(*map(np.concatenate, zip(*(part._widened(width) for part in parts), strict=True)))

    def _widened(self, width: int) -> Samples:
        lacking = width - self.memory.shape[1]
        return self._replace(memory=np.pad(self.memory, [(0, 0), (0, lacking)])) if lacking else self

    def take(self, rows: np.ndarray) -> Samples:
        return Samples(self.episodes[rows], self.steps[rows], self.states[rows], self.memory[rows])


def is_sampled(episodes: np.ndarray, steps: np.ndarray | int, horizon: int, memory_width: int = 0) -> np.ndarray:
    """``(n,)`` booleans. Each episode has about 60 samples, and its start is one.

    Episodes are sampled at different steps. A gait that is locked to the clock visits other states at each step, so a
    fit to some steps would know nothing of the others.
    """
    gap = np.clip(_GROWTH * steps, 1, max(horizon / _STRIDES, 1)) * np.maximum(episodes / _WHOLE_EPISODES, 1)
    gap = gap * max(memory_width / _WHOLE_MEMORY, 1)
    return np.equal(steps, 0) | ((episodes * _GOLDEN + steps * _SILVER) % 1 * gap < 1)


def sample(moment: Moment, first_episode: int, horizon: int) -> Samples | None:
    """The samples of one moment of a wave that begins with ``first_episode``, or ``None`` if it has none."""
    step = moment.frame.step
    episodes = first_episode + moment.rows
    memory = moment.reading.memory
    kept = np.flatnonzero((moment.outcome == 0) & is_sampled(episodes, step, horizon, memory.shape[1]))
    if not len(kept):
        return None
    return Samples(episodes[kept], np.full(len(kept), step), moment.frame.states[kept].astype(np.float32), memory[kept])
