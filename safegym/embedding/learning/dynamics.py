"""A learned step in the user's units, and whether the log covers it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from safegym.embedding.learning.columns import Columns
from safegym.embedding.learning.kernels import Kernel
from safegym.embedding.learning.motion import Motion, fit_motion
from safegym.embedding.learning.support import Support


class Dynamics(Protocol):
    @property
    def states(self) -> Columns: ...

    @property
    def actions(self) -> Columns: ...

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """``(d, n S)`` next states and ``(n,)`` whether the log covers the step, for ``(n, S)`` numbers in [0, 1)."""


@dataclass(frozen=True, eq=False)
class Smooth:
    """The full model, for up to some dozens of columns."""

    states: Columns
    actions: Columns
    support: Support
    motion: Motion
    scale: np.ndarray
    """``(d,)`` units of the motion's changes."""
    stops: np.ndarray
    """``(2, d)`` ends at which a column is clipped, as by a wall or a speed limit; else infinite."""

    @classmethod
    def fit(
        cls,
        columns: tuple[Columns, Columns],
        steps: tuple[np.ndarray, np.ndarray, np.ndarray],
        groups: np.ndarray,
        kernel: Kernel | None,
        rng: np.random.Generator,
    ) -> Smooth:
        """``steps`` holds states, actions and next states, column-first."""
        (states, actions), (before, taken, after) = columns, steps
        inputs = np.vstack([states.encode(before), actions.encode(taken)])
        changes = np.subtract(after, before, dtype=float)
        scale = np.maximum(changes.std(axis=1), 1e-3 * np.abs(changes).max(axis=1))
        changes = (changes / np.where(scale > 0, scale, 1)[:, None]).astype(np.float32, order="C")
        stops = np.array([states.low, states.high])
        ties = np.array([((after == end[:, None]) & (before != after)).sum(axis=1) for end in stops])
        stops = np.where((ties >= 3) & ~states.whole, stops, [[-np.inf], [np.inf]])
        motion = fit_motion(inputs, changes, groups, kernel, rng)
        return cls(states, actions, Support.of(inputs, actions, rng), motion, scale, stops)

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        covered = self.states.covers(states) & self.actions.covers(actions)
        if not covered.all():  # what lies far outside could overflow
            states = np.where(covered, states, self.states.low[:, None].astype(states.dtype))
            actions = np.where(covered, actions, self.actions.low[:, None])
        inputs = np.vstack([self.states.encode(states), self.actions.encode(actions)])
        after = self.motion(inputs, uniforms, members) * self.scale[:, None, None].astype(states.dtype)
        after += states[:, :, None]
        after = after.reshape(len(states), -1)
        for column in np.flatnonzero(np.isfinite(self.stops).any(axis=0)):
            np.clip(after[column], *self.stops[:, column], out=after[column])
        self.states.snap(after)
        return after, covered & self.support(inputs)

    def __str__(self) -> str:
        return str(self.motion)
