"""The safety function of the policy that ran: its episodes' regression, weighed against the learned step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.embedding.episodes.learned_step import ALL_UNKNOWN, LearnedStep
from safegym.embedding.episodes.windows import Window, regressors
from safegym.embedding.safety import SUCCESS, UNKNOWN, Answer, Safety
from safegym.frames import Layout
from safegym.specs import Specification
from safegym.transitions import Transitions

_NEAR = 0.1
"""The regression is used up to this share of a column's range outside the states that the episodes visited."""
_TOO_FAR = 1.0
"""Past this root-mean-square distance from those states, in ranges, the regression has no answer."""
_LEAST_NOISE = 0.02
"""The least variance assumed for one episode's outcome, so that a run with no failure still gets an interval."""


@dataclass(frozen=True)
class Regression:
    """The fitted parts of an ``EpisodeMap``, as a certificate stores them.

    Attributes:
        windows: The regression on episodes, in order of their steps.
        undecided: The share of those episodes that were undecided.
        learned_step: Also answers at states that no episode visited; ``None`` if there is none that can be trusted.
        weight: The learned step's weight in the mixture, where both answer.
    """

    windows: tuple[Window, ...]
    undecided: float
    learned_step: LearnedStep | None = None
    weight: float = 0.0

    def window_at(self, step: int) -> Window:
        """The window that covers ``step``: the last that begins no later, or else the first."""
        return next((each for each in reversed(self.windows) if each.first_step <= step), self.windows[0])

    def __call__(self, states: np.ndarray, memory: np.ndarray, step: int) -> Answer:
        """The answer at ``(n, d)`` open states with ``(n, w)`` memory, at a step."""
        window = self.window_at(step)
        inputs = regressors(states, memory)[:, : len(window.low)]
        excess = window.excess(inputs)
        value = window(inputs, step)
        least_noise = max(_LEAST_NOISE, window.variance / 4)  # a small sample may hold only one outcome
        # Two standard errors, plus the distance outside the visited states.
        half_width = 2 * np.sqrt((value * (1 - value) + least_noise) * window.variance) + excess.max(axis=1)
        regressed = np.array([value, value - half_width, value + half_width + self.undecided, 0 * value]).clip(0, 1)
        learned = None if self.learned_step is None else self.learned_step(states, memory, step)
        if learned is None:
            is_too_far = np.sqrt((excess**2).mean(axis=1)) > _TOO_FAR
            return Answer(*np.where(is_too_far, ALL_UNKNOWN, regressed))
        near = self.weight * _fill_unknown(learned, regressed) + (1 - self.weight) * regressed
        return Answer(*np.where(excess.max(axis=1) <= _NEAR, near, learned))


def _fill_unknown(learned: np.ndarray, regressed: np.ndarray) -> np.ndarray:
    """The learned step's ``(4, n)`` answer, with its unknown share valued by the regression's ``(4, n)`` answer."""
    value, low, high, unknown = learned
    regressed_value, regressed_low, regressed_high, _ = regressed
    value = value + unknown * regressed_value
    low = low + unknown * regressed_low
    high = high - unknown * (1 - regressed_high)
    return np.array([value, low, high, 0 * unknown])


class EpisodeMap(Safety):
    """A safety function regressed on a policy's own episodes.

    It needs no Markov state, no model of contacts and no call of the policy.

    Args:
        spec: What success means.
        layout: The layout of the states.
        regression: The fitted windows, with any learned step that is mixed in.
        log: Some of the episodes, for plots; ``None`` in a stored map.
        source: The learned step's own safety function, where that has most of the weight. It answers ``by_horizon``.
    """

    def __init__(
        self,
        spec: Specification,
        layout: Layout,
        regression: Regression,
        log: Transitions | None = None,
        source: Safety | None = None,
    ) -> None:
        self.spec = spec
        self.layout = layout
        self.regression = regression
        self.log = log  # type: ignore[assignment]
        self._source = source
        self.memory_width = max(len(regression.windows[-1].low) - layout.size, spec.monitor().width)

    def by_horizon(self, states: Any) -> np.ndarray | None:
        return None if self._source is None else self._source.by_horizon(states)

    def _answer(self, states: np.ndarray, step: int) -> np.ndarray:
        size = self.layout.size
        value, low, high, unknown = self.regression(states[:, :size], states[:, size:], step)
        return np.array([value, np.minimum(low, value), np.maximum(high, value), unknown])

    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        shares = np.zeros((3, len(states)))
        shares[[SUCCESS, UNKNOWN]] = self._answer(states, step)[[0, 3]]
        return shares

    def _interval(self, states: np.ndarray, step: int) -> np.ndarray:
        return self._answer(states, step)[1:3]

    def _visited(self, step: int) -> np.ndarray:
        """The half of the window's examples that are nearest in time."""
        visited = self.regression.window_at(step).visited
        if visited is None:  # a stored map of a running sum may have been fitted to states alone
            return np.zeros((1, self.layout.size + self.memory_width))
        gaps = np.abs(visited[:, 0] - step)
        return visited[gaps <= np.median(gaps), 1:]
