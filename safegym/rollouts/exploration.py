"""Random actions, alone or mixed into a policy."""

from __future__ import annotations

import numpy as np

from safegym.frames import Frame, Layout
from safegym.frames.ranges import Range
from safegym.policies import Memory, Policy
from safegym.policies.policy import cast_to_space
from safegym.rollouts.loop import Acting


class Exploring(Policy):
    """Takes a random action with probability ``share``, and always if there is no policy.

    Actions are uniform where bounded. Where not, they are normal, or exponential from their one bound.
    """

    stochastic = True

    def __init__(self, policy: Acting | None, share: float, action_layout: Layout) -> None:
        self.policy, self.share, self.action_layout = policy, share, action_layout
        self.needs_masks = policy is not None and policy.needs_masks
        span = Range.of(action_layout)
        self.low, self.high, self.whole = span.low, span.high + span.whole, span.whole

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        random = self._random(len(frame), rng) if frame.masks is None else self._allowed(frame.masks, rng)
        if self.policy is None:
            return random
        chosen = self.policy.actions(frame, self.action_layout, rng, memory)
        return np.where(rng.random((len(frame), 1)) < self.share, random, chosen)

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        """In the type of the space, as ``action_space.sample()`` gives them."""
        return cast_to_space(super().actions(frame, layout, rng, memory), layout)

    def _random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        shape, has_low, has_high = (count, len(self.low)), np.isfinite(self.low), np.isfinite(self.high)
        both = has_low & has_high
        values = rng.uniform(np.where(both, self.low, 0), np.where(both, self.high, 1), shape)
        if not both.all():
            tail = rng.exponential(size=shape)
            free = np.where(has_low, self.low + tail, np.where(has_high, self.high - tail, rng.normal(size=shape)))
            values = np.where(both, values, free)
        return np.where(self.whole, np.floor(values), values)

    def _allowed(self, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Uniform among the allowed values of each column."""
        scores = np.split(masks * rng.random(masks.shape), np.cumsum(self.high - self.low).astype(int)[:-1], axis=1)
        return self.low + np.column_stack([part.argmax(axis=1) for part in scores])
