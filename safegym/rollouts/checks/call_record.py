"""Records an agent's first calls, to repeat them later. If a fresh copy acts differently, it has hidden state."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from safegym.frames import Frame
from safegym.policies.batching import Call

MAX_CALLS = 200
MAX_NUMBERS = 2**23
"""Of one episode, the most calls that are kept, and the most numbers in their states."""


class CallRecord:
    """The calls of the first episode under each schedule.

    Those of an earlier schedule stay, since hidden state may show only once, in the first calls that an agent gets.
    """

    def __init__(self) -> None:
        self._calls: list[tuple[Call, np.ndarray]] = []
        self.begin_episode()

    def __iter__(self) -> Iterator[tuple[Call, np.ndarray]]:
        return iter(self._calls)

    def __len__(self) -> int:
        return len(self._calls)

    def begin_episode(self) -> None:
        """Record the next episode too."""
        self._episode_calls = 0
        self._numbers = 0
        self._is_recording = True

    def wants(self, frame: Frame) -> bool:
        """Whether to record the call on this frame. It counts the call, so ask once for each.

        Recording stops when the next episode begins, or at the limits on calls and numbers.
        """
        next_episode = frame.step == 0 and self._episode_calls > 0
        self._is_recording &= not next_episode and self._episode_calls < MAX_CALLS and self._numbers < MAX_NUMBERS
        if self._is_recording:
            self._episode_calls += 1
            self._numbers += frame.states.size
        return self._is_recording

    def stop(self) -> None:
        """Record no more calls until ``begin_episode``."""
        self._is_recording = False

    def add(self, call: Call, actions: np.ndarray) -> None:
        self._calls.append((call, actions.copy()))

    def clear(self) -> None:
        self._calls.clear()

    def largest_action(self) -> float:
        """The largest magnitude among the recorded actions, which sets the scale of the tolerance."""
        return max(float(np.abs(actions).max()) for _, actions in self._calls)
