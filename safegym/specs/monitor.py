"""What every engine needs of a spec: a monitor that follows a batch of episodes one step at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from safegym.frames import Frame


class Outcome(IntEnum):
    """The verdict on one episode so far. Arrays of outcomes hold these values as ``int8``."""

    OPEN = 0
    """The episode must go on."""
    SUCCESS = 1
    FAILURE = 2
    UNDECIDED = 3
    """It ended early with the question open: a failure in a lower bound, a success in an upper bound."""


@dataclass(slots=True)
class Reading:
    """What a monitor makes of one frame of n episodes.

    Attributes:
        outcome: ``(n,)`` ``Outcome`` values.
        memory: ``(n, w)`` floats, to pass to ``advance`` with the next frame. Only open rows mean anything.
        frame: The frame, with the values of ``total`` and ``prev`` that conditions read.
    """

    outcome: np.ndarray
    memory: np.ndarray
    frame: Frame

    def take(self, rows: np.ndarray) -> Reading:
        """The reading of the rows with these indices."""
        return Reading(self.outcome[rows], self.memory[rows], self.frame.take(rows))


class Monitor(ABC):
    """Judges episodes as they run. It holds nothing of any episode: that is all in the memory that it returns.

    A row of memory belongs to one episode, so an engine may take, repeat, reorder and compare rows. Two episodes with
    equal rows at the same step get the same outcome from every continuation.

    Attributes:
        width: The number of columns of memory; 0 for a ``ReachAvoid`` with no ``total``. It grows when ``prev`` first
            meets a value, whose size is not known before.
    """

    width: int = 0

    def blank(self, count: int) -> np.ndarray:
        """``(count, width)``: the memory before x_0."""
        return np.zeros((count, self.width))

    def start(self, frame: Frame) -> Reading:
        """Begin an episode at each state.

        Args:
            frame: The n start states, at step 0.

        Returns:
            The reading of x_0, at which an episode may already succeed or fail.
        """
        return self.advance(self.blank(len(frame)), frame)

    @abstractmethod
    def advance(self, memory: np.ndarray, frame: Frame) -> Reading:
        """Take open episodes one step on. Neither argument is changed.

        Args:
            memory: ``(n, w)``, from the reading of the step before.
            frame: Where the n episodes arrived, with the action that led there.

        Returns:
            The n outcomes, and the memory for the next step.

        Raises:
            SpecError: If the frame lacks a value that the spec reads.
        """

    def inputs(self, frame: Frame) -> np.ndarray:
        """Extract what the monitor takes from a frame, so that a solver can merge frames that it cannot tell apart.

        Args:
            frame: n rows of a step after step 0.

        Returns:
            ``(k, n)`` floats. Rows of the frame with equal columns here have the same effect on any memory.
        """
        reading = self.advance(self.blank(len(frame)), frame)
        outcome_indicators = reading.outcome == np.unique(reading.outcome)[1:, None]  # one-hot, less the first
        return np.vstack([outcome_indicators, reading.memory.T], dtype=float)

    def totals(self, memory: np.ndarray) -> dict[str, np.ndarray]:
        """Read the running sums out of an ``(n, w)`` memory.

        Returns:
            The ``(n,)`` values of each ``total(...)``, by the text of its term. An inner sum comes before the one
            around it.
        """
        return {}
