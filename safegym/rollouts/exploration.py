"""Random actions, alone or mixed into a policy."""

from __future__ import annotations

import numpy as np

from safegym.frames import Frame, Layout
from safegym.frames.ranges import Range
from safegym.policies import Memory, Policy
from safegym.policies.policy import cast_to_space
from safegym.rollouts.loop import Acting


class Exploring(Policy):
    """ε-greedy exploration around a policy, or a purely random policy.

    A random action is uniform in a bounded column, standard normal in an unbounded one, and exponential from the bound
    in a column with only one.

    Args:
        policy: The policy to explore around, or ``None`` to always act at random.
        epsilon: The probability of replacing the policy's action by a random one.
        action_layout: The layout of the action space, which must know that space.
    """

    stochastic = True

    def __init__(self, policy: Acting | None, epsilon: float, action_layout: Layout) -> None:
        self.policy = policy
        self.epsilon = epsilon
        self.action_layout = action_layout
        self.needs_masks = policy is not None and policy.needs_masks
        bounds = Range.of(action_layout)
        self.low = bounds.low
        self.high = bounds.high + bounds.whole  # exclusive for integer columns, whose draws are rounded down
        self.whole = bounds.whole

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        random = (
            self.sample_actions(len(frame), rng)
            if frame.masks is None
            else self._sample_allowed_actions(frame.masks, rng)
        )
        if self.policy is None:
            return random
        chosen = self.policy.actions(frame, self.action_layout, rng, memory)
        return np.where(rng.random((len(frame), 1)) < self.epsilon, random, chosen)

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        """In the type of the space, as ``action_space.sample()`` gives them."""
        return cast_to_space(super().actions(frame, layout, rng, memory), layout)

    def sample_actions(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """``(count, m)`` random actions, as floats."""
        shape = (count, len(self.low))
        has_low = np.isfinite(self.low)
        has_high = np.isfinite(self.high)
        bounded = has_low & has_high
        values = rng.uniform(np.where(bounded, self.low, 0), np.where(bounded, self.high, 1), shape)
        if not bounded.all():
            tail = rng.exponential(size=shape)
            without_low = np.where(has_high, self.high - tail, rng.normal(size=shape))
            unbounded = np.where(has_low, self.low + tail, without_low)
            values = np.where(bounded, values, unbounded)
        return np.where(self.whole, np.floor(values), values)

    def _sample_allowed_actions(self, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """``(n, m)`` actions, uniform among the values that ``masks`` allows in each column."""
        # The masks of all columns lie side by side. The allowed value with the highest random score is chosen.
        boundaries = np.cumsum(self.high - self.low).astype(int)[:-1]
        scores = np.split(masks * rng.random(masks.shape), boundaries, axis=1)
        return self.low + np.column_stack([part.argmax(axis=1) for part in scores])
