"""A learned step in the user's units, and whether the log covers it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from safegym.embedding.learning.columns import Columns, nearest
from safegym.embedding.learning.kernels import Kernel
from safegym.embedding.learning.members import among
from safegym.embedding.learning.motion import Motion, fit_motion
from safegym.embedding.learning.support import Support

FEW_LEVELS = 8
"""A category with more values is likelier a count, whose changes follow a trend."""
MAX_REGIMES = 4
REGIME_ROWS = 50
"""For each input. With fewer, a regime is better off sharing what the others show."""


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
    regimes: np.ndarray
    """Codes of the states' categories that have a motion of their own. A last motion serves all others."""
    motions: tuple[Motion, ...]
    scales: np.ndarray
    """``(motions, d)`` units of each motion's changes."""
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
        states, actions = columns
        before, taken, after = steps
        inputs = np.vstack([states.encode(before), actions.encode(taken)])
        each = _codes(states, before)
        codes, counts = np.unique(each, return_counts=True)
        common = np.argsort(-counts)[: min((counts >= REGIME_ROWS * (len(inputs) + 1)).sum(), MAX_REGIMES)]
        left = counts.sum() - counts[common].sum()
        regimes = np.sort(codes[common if left >= REGIME_ROWS * (len(inputs) + 1) else common[:-1]])
        places, motions, scales = _places(regimes, each), [], []
        copied = states.categories[[len(levels) <= FEW_LEVELS for levels in states.levels]]
        for place in range(len(regimes) + 1):
            rows = np.flatnonzero(places == place)
            changes = states.changes(before.take(rows, axis=1), after.take(rows, axis=1))
            scales.append(np.maximum(changes.std(axis=1), 1e-3 * np.abs(changes).max(axis=1)))
            changes = (changes / np.where(scales[-1] > 0, scales[-1], 1)[:, None]).astype(np.float32)
            motions.append(fit_motion(inputs.take(rows, axis=1), changes, groups[rows], copied, kernel, rng))
        stops = np.array([states.low, states.high])
        ties = np.array([((after == end[:, None]) & (before != after)).sum(axis=1) for end in stops])
        ties[:, [*states.grids, *states.angles]] = 0
        stops = np.where((ties >= 3) & ~states.whole, stops, [[-np.inf], [np.inf]])
        return cls(states, actions, Support.of(inputs, actions, rng), regimes, tuple(motions), np.array(scales), stops)

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        covered = self.states.covers(states) & self.actions.covers(actions)
        if not covered.all():  # what lies far outside could overflow
            states = np.where(covered, states, self.states.low[:, None].astype(states.dtype))
            actions = np.where(covered, actions, self.actions.low[:, None])
        inputs = np.vstack([self.states.encode(states), self.actions.encode(actions)])
        after, known = self._changes(states, inputs, uniforms, members)
        after += states[:, :, None]
        after = after.reshape(len(states), -1)
        for column in np.flatnonzero(np.isfinite(self.stops).any(axis=0)):
            np.clip(after[column], *self.stops[:, column], out=after[column])
        self.states.snap(after)
        return after, covered & known & self.support(inputs)

    def _changes(
        self, states: np.ndarray, inputs: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """What each row's motion gives, in the user's units."""
        scales = self.scales[:, :, None, None].astype(states.dtype)
        if not len(self.regimes):
            changes, known = self.motions[0](inputs, uniforms, members)
            return changes * scales[0], known
        changes, known = np.empty((len(states), *uniforms.shape), states.dtype), np.empty(len(uniforms), bool)
        places = _places(self.regimes, _codes(self.states, states))
        for place, motion in enumerate(self.motions):
            if len(rows := np.flatnonzero(places == place)):
                drawn, known[rows] = motion(inputs.take(rows, axis=1), uniforms[rows], among(members, rows))
                changes[:, rows] = drawn * scales[place]
        return changes, known

    def __str__(self) -> str:
        return "; ".join(map(str, self.motions))


def _codes(columns: Columns, states: np.ndarray) -> np.ndarray:
    """``(n,)``: one number for each combination of the categories, such as which legs touch the ground."""
    codes = np.zeros(states.shape[1], np.int64)
    for column, levels in zip(columns.categories[:12], columns.levels, strict=False):
        codes = codes * len(levels) + nearest(levels, states[column])
    return codes


def _places(regimes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    places = regimes.searchsorted(codes)
    return np.where(np.append(regimes, -1)[places] == codes, places, len(regimes))
