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
_GOLDEN = 0.6180339887
_SILVER = 0.4142135624
"""Multiples of these are evenly spread over the unit interval."""


class Samples(NamedTuple):
    """States at which an episode was still open.

    Attributes:
        episodes: ``(n,)`` the number of each one's episode.
        steps: ``(n,)``.
        states: ``(n, d)``.
    """

    episodes: np.ndarray
    steps: np.ndarray
    states: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Samples]) -> Samples:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: np.ndarray) -> Samples:
        return Samples(self.episodes[rows], self.steps[rows], self.states[rows])


def is_sampled(episodes: np.ndarray, steps: np.ndarray | int, horizon: int) -> np.ndarray:
    """``(n,)`` booleans. Each episode has about 60 samples, and its start is one.

    Episodes are sampled at different steps. A gait that is locked to the clock visits other states at each step, so a
    fit to some steps would know nothing of the others.
    """
    gap = np.clip(_GROWTH * steps, 1, max(horizon / _STRIDES, 1)) * np.maximum(episodes / _WHOLE_EPISODES, 1)
    return np.equal(steps, 0) | ((episodes * _GOLDEN + steps * _SILVER) % 1 * gap < 1)


def sample(moment: Moment, first_episode: int, horizon: int) -> Samples | None:
    """The samples of one moment of a wave that begins with ``first_episode``, or ``None`` if it has none."""
    step = moment.frame.step
    episodes = first_episode + moment.rows
    kept = np.flatnonzero((moment.outcome == 0) & is_sampled(episodes, step, horizon))
    if not len(kept):
        return None
    return Samples(episodes[kept], np.full(len(kept), step), moment.frame.states[kept].astype(np.float32))
