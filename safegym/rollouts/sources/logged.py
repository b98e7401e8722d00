"""The episodes of a log, played back through the episode loop."""

from __future__ import annotations

import numpy as np

from safegym.frames import Frame, Layout
from safegym.policies import Memory, Policy
from safegym.rollouts.sources.batches import Batch
from safegym.transitions import Transitions


class LoggedBatch(Batch):
    """Row i plays ``episodes[i]``, the rows of one logged episode. It is truncated where they run out."""

    def __init__(self, log: Transitions, episodes: list[np.ndarray]) -> None:
        self.log, self.width = log, len(episodes)
        self.layout, self.action_layout = log.layout, Layout.plain(0)
        self._rows, self._lengths = np.concatenate(episodes), np.array([len(episode) for episode in episodes])
        self._firsts = self._lengths.cumsum() - self._lengths

    def leaving(self, rows: np.ndarray | slice, step: int) -> np.ndarray:
        """The log's rows that leave x_step in these episodes."""
        return self._rows[self._firsts[rows] + step]

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        return Frame(self.log.states[self.leaving(slice(None), 0)], self.layout)

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        frame = self.log.arrivals(self.leaving(rows, step - 1), step)
        frame.truncated = self._lengths[rows] == step
        return frame


class Bystander(Policy):
    """The policy of such a batch, whose steps are already taken: its actions have no columns."""

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        return np.empty((len(frame), 0))
