"""The score of an episode, which is lower the nearer it came to failing. It affects only speed and error."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames import Frame
from safegym.rollouts import Setup
from safegym.search.distance import probed_distance
from safegym.search.taped_job import StepScore

Guide = Literal["margin", "distance", "score", "safety function", "extremes"]
GUIDE_TEXTS = {
    "margin": "the spec's margin",
    "distance": "the distance from the unsafe set",
    "score": "the given score",
    "safety function": "the exact safety function",
    "extremes": "how extreme the states are, since the spec has no margin",
}
_LEAST_RISK = 1e-300


@dataclass(frozen=True)
class _UserScore:
    function: Callable[..., Any]
    takes_step: bool

    def __call__(self, frame: Frame) -> np.ndarray:
        states = frame.layout.for_user(frame.states.copy())
        try:
            scores = self.function(states, step=frame.step) if self.takes_step else self.function(states)
            return np.asarray(scores, float).reshape(len(frame))
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"The score failed at step {frame.step} with {error!r}. It must map a batch of states (n, d) to n "
                "numbers, which are lower nearer to failure."
            ) from error


@dataclass(frozen=True)
class _ExactScore:
    """−log of the ``(steps + 1, S)`` probabilities of failure, which is the ideal score for splitting."""

    risks: np.ndarray

    def __call__(self, frame: Frame) -> np.ndarray:
        risks = self.risks[min(frame.step, len(self.risks) - 1), frame.states[:, 0].astype(int)]
        return -np.log(np.maximum(risks, _LEAST_RISK))


def step_score_for(setup: Setup, score: Any) -> tuple[StepScore | None, Guide | None]:
    """The user's score, a finite env's safety function or a probed distance, with its name; or ``None``."""
    if score is not None:
        if not callable(score):
            raise ArgumentError(f"score is {score!r:.60}. Give a function from states (n, d) to n numbers.")
        return _UserScore(score, "step" in inspect.signature(score).parameters), "score"
    job = setup.job
    layout = job.batch.layout
    if layout.size > 1 or not layout.discrete.all() or job.schedule.agent_calls == "episode":
        distance = job.retrying(partial(probed_distance, job))
        return distance, None if distance is None else "distance"
    from safegym.tabular.episodes import risks_by_step

    assert job.spec is not None
    risks = risks_by_step(setup.source.env, setup.policy, job.spec)
    return (None, None) if risks is None else (_ExactScore(risks), "safety function")


class Extremeness:
    """For a spec with no margin: minus the most by which any column's peak or trough exceeds what is usual for it.

    Args:
        extremes: ``(n, 2 d)`` of plain episodes, which say what is usual.
    """

    def __init__(self, extremes: np.ndarray) -> None:
        finite = np.where(np.isfinite(extremes), extremes, 0)
        self.mean = finite.mean(axis=0)
        # A column that never varied, such as a contact flag, gets the scale 1.
        self.deviation = np.where(finite.std(axis=0) > 0, finite.std(axis=0), 1)

    def __call__(self, extremes: np.ndarray) -> np.ndarray:
        """``(n,)`` in standard deviations."""
        return -np.nan_to_num((extremes - self.mean) / self.deviation, nan=0).max(axis=1)
