"""The one-step model's answers, as one part of an ``EpisodeMap``: direct, or from a copy that a file can hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safegym.embedding.episodes.regression import KernelFunction, fit_kernel, kernel_basis
from safegym.embedding.safety import Safety
from safegym.frames import Frame
from safegym.specs import Outcome

LearnedStep = Callable[[np.ndarray, np.ndarray, int], np.ndarray | None]
"""Maps ``(n, d)`` states, their ``(n, w)`` memory and a step to the ``(4, n)`` rows of an ``Answer``, or to ``None`` at
a step that it does not cover.
"""
_ANCHORS = 2400
"""The most states to which a copy is fitted. A third each are starts, visited states and uniform draws."""
_CENTRES = 600
"""Kernel centres at step 0. Later steps get a quarter as many, to keep the file small."""
_WIDTH = 2.0
"""The kernel's width, in root-mean-square distances from the mean."""
_RIDGE = 1e-4
"""The answers have no noise, so they are all but interpolated."""
_MARGIN = 0.2
"""The copy reaches this share of the anchors' range past them."""
ALL_UNKNOWN = np.array([[0.0], [0.0], [1.0], [1.0]])
"""The value, low end, high end and unknown share at a state of which nothing is known."""


@dataclass(frozen=True)
class FromSafety:
    """A ``LearnedStep`` that asks a safety function directly. It needs the model and the policy, so it cannot be
    stored.
    """

    safety: Safety

    def __call__(self, states: np.ndarray, memory: np.ndarray, step: int) -> np.ndarray:
        return np.array(self.safety.answer(states, step, memory=memory if step else None))


@dataclass(frozen=True)
class Distilled:
    """A kernel fit to a safety function, which needs no model and no policy.

    Attributes:
        functions: One for each of the first steps, with four outputs. For a spec with memory, only step 0 has one.
        low: ``(d,)`` lower corner of the box outside which all is unknown.
        high: ``(d,)`` upper corner.
    """

    functions: tuple[KernelFunction, ...]
    low: np.ndarray
    high: np.ndarray

    def __call__(self, states: np.ndarray, memory: np.ndarray, step: int) -> np.ndarray | None:
        if step >= len(self.functions):
            return None
        is_inside = ((states >= self.low) & (states <= self.high)).all(axis=1)
        answers = np.where(is_inside, self.functions[step](states).T.clip(0, 1), ALL_UNKNOWN)
        value, _, _, unknown = answers
        answers[3] = np.minimum(unknown, 1 - value)
        return answers


def distil(
    safety: Safety, starts: np.ndarray, visited: np.ndarray, steps: int, rng: np.random.Generator
) -> Distilled | None:
    """Copy a safety function into kernel regressions, which need no model and no policy.

    Args:
        safety: The function to copy.
        starts: ``(n, d)`` start states, around which the copy must be accurate.
        visited: ``(p, d)`` later states, likewise.
        steps: The number of steps to copy, from step 0.
        rng: Chooses the training states and the kernel centres.

    Returns:
        The copy, or ``None`` if there are no two distinct open states to fit.
    """
    layout = safety.layout
    pools = [np.unique(states, axis=0) for states in (starts, visited)]
    anchors = np.vstack([pool[rng.permutation(len(pool))[: _ANCHORS // 3]] for pool in pools]).astype(float)
    low = anchors.min(axis=0)
    high = anchors.max(axis=0)
    margin = np.where(layout.whole, 0, _MARGIN * (high - low)) + 1e-6 * np.abs(high)
    uniform = rng.uniform(low - margin, high + margin + layout.whole, (_ANCHORS // 3, layout.size))
    uniform = np.where(layout.whole, np.floor(uniform).clip(low, high), uniform)
    anchors = np.unique(np.vstack([anchors, uniform]), axis=0)
    functions = []
    for step in range(steps):
        # Only open states are fitted, since the function jumps where the spec is decided.
        is_open = safety.spec.judge(Frame(anchors.astype(layout.dtype), layout, step)) == Outcome.OPEN
        inputs = anchors[is_open]
        columns = np.flatnonzero(np.ptp(inputs, axis=0) > 0) if len(inputs) else ()
        if not len(columns):
            break
        centres = _CENTRES if step == 0 else _CENTRES // 4
        function = kernel_basis(inputs, np.asarray(columns), None, _WIDTH, centres, rng)
        answers = np.array(safety.answer(inputs.astype(layout.dtype), step))
        functions.append(fit_kernel(function, inputs, answers.T, _RIDGE))
    return Distilled(tuple(functions), low - margin, high + margin) if functions else None
