"""Keeps the rewards in an off-policy algorithm's replay buffer at the current multiplier."""

from __future__ import annotations

from typing import Any

import numpy as np

from safegym.training.snapshots import Arrays


class ReplayCosts:
    """Holds each stored transition's reward and cost apart, so that r − λ c can be written again for a new λ.

    Args:
        buffer: An SB3 replay buffer, whose ``rewards`` are ``(size, n_envs)``.
    """

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer
        self.rewards = np.zeros(buffer.rewards.shape, np.float32)
        self.costs = np.zeros(buffer.rewards.shape, np.float32)

    def note(self, rewards: np.ndarray, costs: np.ndarray) -> None:
        """Record the ``(n_envs,)`` parts of the step that the algorithm is about to store."""
        self.rewards[self.buffer.pos] = rewards
        self.costs[self.buffer.pos] = costs

    def reprice(self, multiplier: float) -> None:
        """Rewrite every stored reward."""
        filled = slice(self.buffer.size())
        self.buffer.rewards[filled] = self.rewards[filled] - multiplier * self.costs[filled]

    def take(self) -> Arrays:
        """The filled part of the buffer and of the costs, for a checkpoint."""
        filled = {name: values[: self.buffer.size()] for name, values in self._columns().items()}
        return {**filled, "position": np.array(self.buffer.pos)}

    def restore(self, arrays: Arrays) -> None:
        """Put back what ``take`` returned. Of a larger buffer, the first transitions are kept."""
        size = min(len(arrays["costs"]), self.buffer.buffer_size)
        for name, values in self._columns().items():
            values[:size] = arrays[name][:size]
        self.buffer.full = size == self.buffer.buffer_size
        self.buffer.pos = int(arrays["position"]) % size if self.buffer.full else size

    def _columns(self) -> Arrays:
        """Every array that has a row for each position in the buffer."""
        columns = {"own rewards": self.rewards, "costs": self.costs}
        for name, value in vars(self.buffer).items():
            for key, part in (value if isinstance(value, dict) else {"": value}).items():
                if isinstance(part, np.ndarray) and part.shape[:2] == self.costs.shape:
                    columns[f"buffer {name} {key}"] = part
        return columns
