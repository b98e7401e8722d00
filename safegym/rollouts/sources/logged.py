"""The episodes of a log, played back through the episode loop."""

from __future__ import annotations

import numpy as np

from safegym.frames import Frame, Layout
from safegym.policies import Memory, Policy
from safegym.rollouts.sources.batches import Batch
from safegym.transitions import Transitions


class LoggedBatch(Batch):
    """Plays logged episodes as if they came from an environment. Each is truncated where its transitions run out.

    Args:
        log: The transitions.
        episodes: For each episode, the indices of its transitions in ``log``, in order of time.
    """

    def __init__(self, log: Transitions, episodes: list[np.ndarray]) -> None:
        self.log = log
        self.width = len(episodes)
        self.layout = log.layout
        self.action_layout = Layout.plain(0)
        self._rows = np.concatenate(episodes)
        self._lengths = np.array([len(episode) for episode in episodes])
        self._firsts = self._lengths.cumsum() - self._lengths

    def leaving(self, rows: np.ndarray | slice, step: int) -> np.ndarray:
        """The indices in the log of the transitions from x_step to x_{step+1}, for the episodes ``rows``."""
        return self._rows[self._firsts[rows] + step]

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        return Frame(self.log.states[self.leaving(slice(None), 0)], self.layout)

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        frame = self.log.arrivals(self.leaving(rows, step - 1), step)
        frame.truncated = self._lengths[rows] == step
        return frame


class NoActionPolicy(Policy):
    """The policy for a ``LoggedBatch``, whose actions are already in the log. It returns ``(n, 0)`` arrays."""

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        return np.empty((len(frame), 0))
