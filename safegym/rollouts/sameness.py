"""Notices a run whose episodes are all the same episode."""

from __future__ import annotations

import hashlib

import numpy as np

from safegym.rollouts.loop import Moment


class Sameness:
    """Follows the waves of one block. It stops looking at the first difference, which is mostly at x_0.

    Attributes:
        signature: A hash of the one episode that all were, or ``None`` if two differ.
    """

    def __init__(self) -> None:
        self.signature: str | None = ""
        self._hash = hashlib.sha256()

    def add(self, moment: Moment) -> None:
        if self.signature is None:
            return
        for values in (moment.frame.states, moment.actions, moment.frame.reward, moment.outcome):
            if values is None:
                continue
            if len(values) > 1 and not np.array_equal(values[1:], values[:-1], equal_nan=True):
                self.signature = None
                return
            self._hash.update(values[:1].tobytes())

    def end_wave(self) -> None:
        self.signature = common_signature(self.signature, self._hash.hexdigest())
        self._hash = hashlib.sha256()


def common_signature(so_far: str | None, signature: str | None) -> str | None:
    """That of two sets of episodes together. Empty text stands for no episode."""
    return signature if so_far in ("", signature) else None
