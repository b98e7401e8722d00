"""The monitor for episodes that have no spec, such as those of ``collect``."""

from __future__ import annotations

import numpy as np

from safegym.frames import Frame
from safegym.specs import Monitor, Reading


class EpisodeEnd(Monitor):
    """Ends an episode when the environment does, when its state is not finite, or after ``limit`` steps."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def advance(self, memory: np.ndarray, frame: Frame) -> Reading:
        ended = ~np.isfinite(frame.states).all(axis=1) | (frame.step >= self.limit)
        if frame.terminated is not None and frame.truncated is not None:
            ended |= frame.terminated | frame.truncated
        return Reading(ended, memory, frame)
