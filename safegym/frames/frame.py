"""One moment of a batch of episodes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from safegym.frames.info import Info
from safegym.frames.layout import Layout


@dataclass(slots=True)
class Frame:
    """States x_k of n episodes, with what the step that led to them returned.

    At x_0, and wherever only states are known, the values that only steps have are ``None``.
    """

    states: np.ndarray
    """``(n, layout.size)``."""
    layout: Layout
    step: int = 0
    reward: np.ndarray | None = None
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    info: Info | None = None
    action: np.ndarray | None = None
    """``(n, m)``: the actions that led to these states."""
    masks: np.ndarray | None = None
    """``(n, m)`` booleans: the actions that the env allows, for a policy that asks."""

    def __len__(self) -> int:
        return len(self.states)

    @property
    def stepped(self) -> bool:
        """Whether it holds a step's results."""
        return self.reward is not None or self.terminated is not None

    def take(self, rows: np.ndarray) -> Frame:
        """The frame of the rows with these indices."""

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
        )


def state_text(state: ArrayLike) -> str:
    return np.array2string(np.array(state), separator=", ", threshold=10, formatter={"float_kind": "{:.4g}".format})


def thinned(rows: np.ndarray, most: int) -> np.ndarray:
    """Evenly spaced rows, with the first and the last."""
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]
