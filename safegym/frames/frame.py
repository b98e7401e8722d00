"""One time step of a batch of episodes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from safegym.frames.info import Info
from safegym.frames.layout import Layout


@dataclass(slots=True)
class Frame:
    """The states x_k of n episodes, with the results of the step that led to them.

    At x_0, and wherever only states are known, the results of the step are ``None``.

    Attributes:
        states: ``(n, layout.size)`` flattened observations.
        layout: Maps the columns of ``states`` back to the observation space.
        step: k, the number of steps since the reset.
        reward: ``(n,)`` rewards.
        terminated: ``(n,)`` booleans, as in Gymnasium.
        truncated: ``(n,)`` booleans, as in Gymnasium.
        info: The ``info`` of the step, or of the reset at x_0.
        action: ``(n, m)`` actions that led to these states.
        masks: Booleans with n rows: the actions that the env allows in these states, if the policy needs them.
        readings: ``(n, layout.size)`` what noisy sensors show the agent in place of ``states``.
    """

    states: np.ndarray
    layout: Layout
    step: int = 0
    reward: np.ndarray | None = None
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    info: Info | None = None
    action: np.ndarray | None = None
    masks: np.ndarray | None = None
    readings: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.states)

    @property
    def stepped(self) -> bool:
        """Whether it holds a step's results."""
        return self.reward is not None or self.terminated is not None

    def as_seen(self) -> Frame:
        """The frame as the agent gets it, with its ``readings`` for states."""
        return self if self.readings is None else replace(self, states=self.readings, readings=None)

    def take(self, rows: np.ndarray) -> Frame:
        """A new frame with only the episodes at the ``(k,)`` integer indices ``rows``, in that order."""

        def part(values: np.ndarray | None) -> np.ndarray | None:
            return None if values is None else values[rows]

        return Frame(
            self.states[rows],
            self.layout,
            self.step,
            part(self.reward),
            part(self.terminated),
            part(self.truncated),
            None if self.info is None else self.info.take(rows),
            part(self.action),
            part(self.masks),
            part(self.readings),
        )


def state_text(state: ArrayLike) -> str:
    """Format a ``(d,)`` state for a message, with four significant digits. The middle of a long one is elided."""
    return np.array2string(np.array(state), separator=", ", threshold=10, formatter={"float_kind": "{:.4g}".format})


def thinned(rows: np.ndarray, most: int) -> np.ndarray:
    """Subsample an array evenly along its first axis.

    Args:
        rows: ``(n, ...)``.
        most: The largest number of rows to keep.

    Returns:
        ``rows`` itself if ``n <= most``. Otherwise ``most`` evenly spaced rows, from the first to the last.
    """
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]
