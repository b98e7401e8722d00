"""The learned step's answers as a part of a map: from its safety function, or from a copy that a file can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safegym.embedding.episodes.regression import KernelFunction, basis, fitted
from safegym.embedding.safety import Safety
from safegym.frames import Frame
from safegym.specs import Outcome

LearnedStep = Callable[[np.ndarray, np.ndarray, int], np.ndarray | None]
"""From ``(n, d)`` states, their memory and a step to the ``(4, n)`` ``Answer``; ``None`` at a step it lacks."""
_ANCHORS = 2400
_CENTRES = 600
_WIDTH = 2.0
_RIDGE = 1e-4
"""The answers have no noise, so they are all but interpolated."""
_MARGIN = 0.2
"""The copy reaches this share of the anchors' range past them."""


@dataclass(frozen=True)
class Live:
    safety: Safety

    def __call__(self, states: np.ndarray, memory: np.ndarray, step: int) -> np.ndarray:
        return np.array(self.safety.answer(states, step, memory=memory if step else None))


@dataclass(frozen=True)
class Distilled:
    """A kernel fit to a safety function, which needs no model and no policy.

    Attributes:
        functions: One for each of the first steps, with four outputs. For a spec with memory, only step 0 has one.
        low: ``(d,)`` the corner below which all is unknown; ``high`` the one above.
    """

    functions: tuple[KernelFunction, ...]
    low: np.ndarray
    high: np.ndarray

    def __call__(self, states: np.ndarray, memory: np.ndarray, step: int) -> np.ndarray | None:
        if step >= len(self.functions):
            return None
        is_inside = ((states >= self.low) & (states <= self.high)).all(axis=1)
        answers = np.where(is_inside, self.functions[step](states).T.clip(0, 1), [[0.0], [0.0], [1.0], [1.0]])
        answers[3] = np.minimum(answers[3], 1 - answers[0])
        return answers


def distil(
    safety: Safety, starts: np.ndarray, visited: np.ndarray, steps: int, rng: np.random.Generator
) -> Distilled | None:
    """A copy of a safety function around ``(n, d)`` states, for its first ``steps``; ``None`` if none differ."""
    layout = safety.layout
    pools = [np.unique(states, axis=0) for states in (starts, visited)]
    anchors = np.vstack([pool[rng.permutation(len(pool))[: _ANCHORS // 3]] for pool in pools]).astype(float)
    low = anchors.min(axis=0)
    high = anchors.max(axis=0)
    margin = np.where(layout.whole, 0, _MARGIN * (high - low)) + 1e-6 * np.abs(high)
    spread = rng.uniform(low - margin, high + margin + layout.whole, (_ANCHORS // 3, layout.size))
    anchors = np.unique(np.vstack([anchors, np.where(layout.whole, np.floor(spread).clip(low, high), spread)]), axis=0)
    functions = []
    for step in range(steps):
        # Only open states are fitted, since the function jumps where the question is settled.
        is_open = safety.spec.judge(Frame(anchors.astype(layout.dtype), layout, step)) == Outcome.OPEN
        inputs = anchors[is_open]
        columns = np.flatnonzero(np.ptp(inputs, axis=0) > 0) if len(inputs) else ()
        if not len(columns):
            break
        centres = _CENTRES if step == 0 else _CENTRES // 4
        function = basis(inputs, np.asarray(columns), None, _WIDTH, centres, rng)
        answers = np.array(safety.answer(inputs.astype(layout.dtype), step))
        functions.append(fitted(function, inputs, answers.T, _RIDGE))
    return Distilled(tuple(functions), low - margin, high + margin) if functions else None
