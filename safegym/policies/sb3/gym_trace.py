"""Whether a saved agent was trained under Gymnasium's ``NormalizeObservation``, of which a zip has no record.

Since Gymnasium 1.0 the wrapper declares an unbounded float32 space, and the zip keeps that space. It also keeps the
last observation of training, which is then a z-score.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.policies.sb3.gym_statistics import REMEDY
from safegym.policies.sb3.inputs import InputStep, Normalize, Stack
from safegym.policies.sb3.trace import SLACK, ObservedSteps, StepPair, extent

_Z_SCORE = 5
"""A normalised observation is rarely further from 0 than this."""
_NOISE_MARGIN = 0.5
"""Noise that was added in training may cross a bound, though not by this fraction of the space's width."""


@dataclass(frozen=True)
class GymTrace:
    """What a model keeps that can show a ``NormalizeObservation``, for an agent whose training env is not at hand."""

    space: spaces.Box
    """What the network takes."""
    last: np.ndarray | None
    """``(n_envs, d)`` the last observations of training, without the earlier frames of a stack."""
    trained: bool = True
    marks_space: bool = True
    """False if it was saved with Gym or Gymnasium 0.x, whose wrapper left the space as it was."""
    episode_length: float = np.inf
    """The longest that the training log holds."""
    users_env: bool = False
    """Whether the env to run in is known to be none of Gymnasium's own. Another version of such an env may declare
    another space, so there the last observation decides."""

    @classmethod
    def of(
        cls,
        attribute: Callable[[str], Any],
        space: spaces.Space[Any],
        steps: tuple[InputStep, ...],
        *,
        marks_space: bool,
    ) -> GymTrace | None:
        """The evidence in a model, or ``None`` if its space is none that the wrapper gives.

        Args:
            attribute: Reads the model's attributes, and gives ``None`` for those that it lacks.
            space: What the network takes.
            steps: Its ``VecNormalize`` and ``VecFrameStack``.
            marks_space: As the field.
        """
        if not isinstance(space, spaces.Box) or space.dtype.kind != "f":
            return None
        normalized = any(isinstance(step, Normalize) for step in steps)
        last = attribute("_last_original_obs" if normalized else "_last_obs")
        if not isinstance(last, np.ndarray):
            last = None
        elif steps and isinstance(steps[0], Stack):
            last = np.split(last, steps[0].count, steps[0].axes[None])[-1]
        episodes = attribute("ep_info_buffer")
        episodes = episodes if isinstance(episodes, Iterable) else ()
        lengths = [episode["l"] for episode in episodes if isinstance(episode, dict) and "l" in episode]
        return cls(
            space,
            None if last is None else last.reshape(len(last), -1).astype(float),
            attribute("num_timesteps") != 0,
            marks_space,
            float(max(lengths, default=np.inf)),
        )

    def check_space(self, agent: object, given: spaces.Space[Any] | None) -> None:
        """Refuse the agent if ``given``, the space of an env without the wrapper, shows that it needs one."""
        if not isinstance(given, spaces.Box):
            return
        if self._redeclared(given):
            unproven = self.trained and self.last is None
            if not self.users_env or unproven or self._outside(given, margin=0):
                other = "has bounds" if given.dtype == np.float32 else f"is {given.dtype}"
                raise _refusal(agent, f"it has the wrapper's unbounded float32 space, and the env's space {other}")
        elif not self.users_env and self._outside(given, _NOISE_MARGIN) and self._outside(self.space, _NOISE_MARGIN):
            raise _refusal(agent, "its last observation in training lies far outside the env's bounds")

    def check_steps(self, agent: object, steps: Iterable[StepPair]) -> None:
        """Refuse the agent if its last observation looks like a z-score, and unlike any state in ``steps``."""
        if self.last is None or not self._may_be_z_scores(self.last):
            return
        if not is_unbounded_float32(self.space):
            return
        seen = None
        for seen in ObservedSteps.growing(steps):
            if seen.layout.size != self.last.shape[1]:
                return
            given = seen.layout.space
            redeclared = isinstance(given, spaces.Box) and self._redeclared(given)
            explained = _resembles(self.last, seen) if redeclared else self._within_reach(self.last, seen)
            if explained:
                return
        if seen is not None and seen.enough:
            raise _refusal(agent, "its last observation in training is near 0, and unlike any that the env gave")

    def _redeclared(self, given: spaces.Box) -> bool:
        """Whether the agent has the wrapper's space, and the env has another."""
        return self.marks_space and is_unbounded_float32(self.space) and not is_unbounded_float32(given)

    def _outside(self, box: spaces.Box, margin: float) -> bool:
        """Whether a last observation is beyond the bounds by more than ``margin`` times their distance."""
        if self.last is None or self.last.shape[1] != box.low.size:
            return False
        low = box.low.ravel().astype(float)
        high = box.high.ravel().astype(float)
        slack = margin * (high - low) if margin else 0.0
        return bool(((self.last < low - slack) | (self.last > high + slack)).any())

    def _within_reach(self, last: np.ndarray, seen: ObservedSteps) -> bool:
        """Whether an episode of the largest steps seen could lead from the states seen to ``last``."""
        if np.isinf(self.episode_length):
            return True
        gap = np.maximum(seen.states.min(axis=0) - last, last - seen.states.max(axis=0))
        travel = SLACK * (seen.largest_step * self.episode_length + np.ptp(seen.states, axis=0))
        # A column that has not moved yet tells nothing, unless it lies near the last observation already.
        undecided = (seen.largest_step == 0) & seen.enough
        return bool(((gap <= np.maximum(travel, _Z_SCORE)) | undecided).all(axis=1).any())

    @staticmethod
    def _may_be_z_scores(last: np.ndarray) -> bool:
        whole = (last == np.round(last)) & (last != 0)  # a count or a flag; a constant column normalises to 0
        return bool(np.abs(last).max() <= _Z_SCORE and not whole.any())


def is_unbounded_float32(space: spaces.Space[Any]) -> bool:
    """Whether it is the wrapper's space, with or without a time feature that a later wrapper appended."""
    if not isinstance(space, spaces.Box) or space.dtype != np.float32:
        return False
    unbounded = (np.isneginf(space.low) & np.isposinf(space.high)).ravel()
    timed = len(space.shape) == 1 and unbounded.size > 1 and space.low[-1] == 0
    return bool(unbounded[:-1].all() if timed else unbounded.all())


def _resembles(last: np.ndarray, seen: ObservedSteps) -> bool:
    """Whether ``last``, which is near 0, lies among the states seen, and those are near 0 too."""
    varied = np.ptp(seen.states, axis=0) > 0
    if not varied.any():
        return False
    near = extent(last[:, varied], seen.states[:, varied]) <= SLACK
    return bool(seen.enough and near.any() and np.median(np.abs(seen.states), axis=0).max() <= _Z_SCORE)


def _refusal(agent: object, evidence: str) -> PolicyError:
    return PolicyError(
        f"{agent} seems to have been trained under Gymnasium's NormalizeObservation: {evidence}. On raw observations "
        f"it would be another agent. {REMEDY} Or certify in the env that holds the trained wrapper. If training had no "
        "such wrapper, pass vecnormalize=False (--no-vecnormalize), or the agent's VecNormalize file if it has one."
    )
