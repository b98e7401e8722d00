"""Detects a run whose episodes are all identical, as with a deterministic agent in a deterministic environment."""

from __future__ import annotations

import hashlib

import numpy as np

from safegym.rollouts.loop import TimeStep


class IdenticalEpisodes:
    """Compares the episodes of one block. It stops at the first difference, which is usually at x_0.

    Attributes:
        signature: A hash of the episode if all so far were identical, ``None`` if two differ, and ``""`` before the
            first wave has ended.
    """

    def __init__(self) -> None:
        self.signature: str | None = ""
        self._hash = hashlib.sha256()

    def add(self, timestep: TimeStep) -> None:
        if self.signature is None:
            return
        for values in (timestep.frame.states, timestep.actions, timestep.frame.reward, timestep.outcome):
            if values is None:
                continue
            if len(values) > 1 and not np.array_equal(values[1:], values[:-1], equal_nan=True):
                self.signature = None
                return
            self._hash.update(values[:1].tobytes())

    def mark_different(self) -> None:
        """Record that the episodes cannot be called identical, as when one was cut off."""
        self.signature = None

    def end_wave(self) -> None:
        self.signature = common_signature(self.signature, self._hash.hexdigest())
        self._hash = hashlib.sha256()


def common_signature(so_far: str | None, signature: str | None) -> str | None:
    """Combine the signatures of two sets of episodes.

    Args:
        so_far: The signature of the earlier episodes, or ``""`` if there are none.
        signature: The signature of the later ones.

    Returns:
        The shared signature if all the episodes are identical, and otherwise ``None``.
    """
    return signature if so_far in ("", signature) else None
