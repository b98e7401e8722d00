"""A learned step in the user's units, and whether the log covers it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from safegym.embedding.learning.columns import Columns, nearest
from safegym.embedding.learning.kernels import Kernel
from safegym.embedding.learning.local_gain import LocalGain
from safegym.embedding.learning.location_scale import LocationScale
from safegym.embedding.learning.members import among
from safegym.embedding.learning.motion import Motion, energy_scores, fit_motion
from safegym.embedding.learning.support import Support

FEW_LEVELS = 8
"""A category with more values is likelier a count, whose changes follow a trend."""
MAX_REGIMES = 4
REGIME_ROWS = 50
"""For each input. With fewer, a regime is better off sharing what the others show."""
NETWORK_COLUMNS = range(5, 21)
"""With fewer, a kernel and its neighbourhoods do as well. With more, the covariance has too many entries."""
NETWORK_ROWS = 300
"""For each input. On fewer, a network learns the noise by heart."""
NETWORK_HANDICAP = 1.1
"""The network's energy score may be this many times the kernel's. One step hardly shows the direction of the noise."""
CONTEST_ROWS = 4000


class Dynamics(Protocol):
    @property
    def states(self) -> Columns: ...

    @property
    def actions(self) -> Columns: ...

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """``(d, n S)`` next states and ``(n,)`` whether the log covers the step, for ``(n, S)`` numbers in [0, 1)."""


class Draw(NamedTuple):
    """S successors of each of n rows, before any sensor has clipped, rounded or wrapped them."""

    inputs: np.ndarray
    """``(D, n)`` encoded states and actions."""
    after: np.ndarray
    """``(d, n, S)``."""
    donors: np.ndarray
    """``(n, S)`` logged rows whose residuals were drawn."""
    covered: np.ndarray
    """``(n,)`` booleans."""


@dataclass(frozen=True, eq=False)
class Smooth:
    """The full model, for up to some dozens of columns."""

    states: Columns
    actions: Columns
    inputs: np.ndarray
    """``(D, n)`` encoded states and actions of the log."""
    changes: np.ndarray
    """``(d, n)`` its changes of state."""
    groups: np.ndarray
    """``(n,)`` its episodes."""
    kernel: Kernel | None
    support: Support
    stops: np.ndarray
    """``(2, d)`` ends at which a column is clipped, as by a wall or a speed limit; else infinite."""
    regimes: np.ndarray
    """Codes of the states' categories that have a motion of their own. A last motion serves all others."""
    rows: tuple[np.ndarray, ...]
    """The logged rows of each motion."""
    scales: np.ndarray
    """``(motions, d)`` units of each motion's changes."""
    motions: tuple[Motion | LocationScale, ...] = ()
    local_gain: LocalGain | None = None

    @classmethod
    def fit(
        cls,
        columns: tuple[Columns, Columns],
        steps: tuple[np.ndarray, np.ndarray, np.ndarray],
        groups: np.ndarray,
        kernel: Kernel | None,
        rng: np.random.Generator,
    ) -> Smooth:
        """``steps`` holds states, actions and next states, column-first. ``groups`` numbers their episodes."""
        before, taken, after = steps
        states = columns[0].with_sensors(before, after)
        actions = columns[1]
        inputs = np.vstack([states.encode(before), actions.encode(taken)])
        changes = states.changes(before, after)
        codes = _codes(states, before)
        regimes = _common(codes, REGIME_ROWS * (len(inputs) + 1))
        places = _places(regimes, codes)
        rows = tuple(np.flatnonzero(places == place) for place in range(len(regimes) + 1))
        parts = (changes.take(some, axis=1) for some in rows)
        scales = np.array([np.maximum(part.std(axis=1), 1e-3 * np.abs(part).max(axis=1)) for part in parts])
        stops = _stops(states, before, after)
        support = Support.of(inputs, actions, rng)
        blank = cls(states, actions, inputs, changes, groups, kernel, support, stops, regimes, rows, scales)
        return blank.refit(0.0, rng)

    def refit(self, explained: np.ndarray | float, rng: np.random.Generator) -> Smooth:
        """The model of the logged changes less ``explained``, which is ``(d, n)`` or 0."""
        states = self.states
        copied = states.categories[[len(levels) <= FEW_LEVELS for levels in states.levels]]
        unexplained = self.changes - explained
        motions = []
        for rows, scale in zip(self.rows, np.where(self.scales > 0, self.scales, 1), strict=True):
            changes = (unexplained.take(rows, axis=1) / scale[:, None]).astype(np.float32)
            inputs = self.inputs.take(rows, axis=1)
            motions.append(
                fit_motion(inputs, changes, self.groups[rows], copied, states.quanta / scale, self.kernel, rng)
            )
        return replace(self, motions=tuple(motions))

    def with_network(self, is_misfit: bool, rng: np.random.Generator) -> Smooth | None:
        """The model with a ``LocationScale`` step, or ``None`` where that does not suit.

        It suits continuous states and actions where one smooth mean does not fit, as with contacts. Elsewhere the
        kernel is more precise.

        Args:
            is_misfit: Whether the residuals show a pattern. Several modes show a misfit too.
            rng: For the fit, and for the rows on which it is compared with the kernel.
        """
        motion = self.motions[0]
        continuous = not len(self.states.categories) and not len(self.actions.categories)
        if self.kernel is not None or not continuous or len(self.states.numeric) not in NETWORK_COLUMNS:
            return None
        if len(self.groups) < NETWORK_ROWS * len(self.inputs):
            return None
        if not isinstance(motion, Motion) or not (is_misfit or len(motion.means) > 1):
            return None
        changes = (self.changes / np.where(self.scales > 0, self.scales, 1).T).astype(np.float32)
        network = LocationScale.fit(self.inputs, changes, self.groups, rng)
        rows = rng.permutation(len(self.groups))[:CONTEST_ROWS]
        uniforms = (rng.random((len(rows), 1)) + rng.permutation(16)) / 16
        kernel_score, network_score = (
            energy_scores(each(self.inputs[:, rows], uniforms)[0], changes[:, rows], 1.0).mean()
            for each in (motion, network)
        )
        return replace(self, motions=(network,)) if network_score <= NETWORK_HANDICAP * kernel_score else None

    def focused_on(self, actions: np.ndarray, rng: np.random.Generator) -> Smooth:
        """The model for a policy that takes the ``(m, p)`` actions. It differs if they lie in a narrow band."""
        rows = self.states.width + np.arange(len(self.actions.numeric))
        taken = self.actions.encode(actions)[: len(rows)]
        return replace(self, local_gain=LocalGain.fit(self.inputs, self.changes, self.residuals, rows, taken, rng))

    @cached_property
    def residuals(self) -> np.ndarray:
        """``(d, n)`` residuals of the logged rows, in the user's units."""
        residuals = np.empty(self.changes.shape)
        for motion, rows, scale in zip(self.motions, self.rows, self.scales, strict=True):
            residuals[:, rows] = motion.residuals * scale[:, None]
        return residuals

    def redraw(self, rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """``(n, count)`` donors for n logged rows, spread evenly over each one's own neighbourhood."""
        donors = np.empty((len(rows), count), np.intp)
        for motion, own in zip(self.motions, self.rows, strict=True):
            some = np.isin(rows, own)
            uniforms = (np.arange(count) + rng.random((some.sum(), 1))) / count
            donors[some] = own[motion.donors(self.inputs.take(rows[some], axis=1), uniforms, 0)]
        return donors

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        draw = self.draw(states, actions, uniforms, members)
        return self.observe(draw.after.reshape(len(states), -1)), draw.covered

    def observe(self, states: np.ndarray) -> np.ndarray:
        """Clip, wrap and round ``(d, n)`` states in place, as the log does, and return them."""
        for column in np.flatnonzero(np.isfinite(self.stops).any(axis=0)):
            np.clip(states[column], *self.stops[:, column], out=states[column])
        self.states.snap(states)
        return states

    def draw(self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int) -> Draw:
        """Successors of ``(d, n)`` states under ``(m, n)`` actions, for ``(n, S)`` numbers in [0, 1)."""
        covered = self.states.covers(states) & self.actions.covers(actions)
        if not covered.all():  # what lies far outside could overflow
            states = np.where(covered, states, self.states.low[:, None].astype(states.dtype))
            actions = np.where(covered, actions, self.actions.low[:, None])
        inputs = np.vstack([self.states.encode(states), self.actions.encode(actions)])
        after, donors, known = self._changes(states, inputs, uniforms, members)
        after += states[:, :, None]
        if self.local_gain:
            after += self.local_gain(inputs, members)[:, :, None]
        return Draw(inputs, after, donors, covered & known & self.support(inputs))

    def _changes(
        self, states: np.ndarray, inputs: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What each row's motion gives, in the user's units and the log's row numbers."""
        scales = self.scales[:, :, None, None].astype(states.dtype)
        if not len(self.regimes):
            changes, donors, known = self.motions[0](inputs, uniforms, members)
            return changes * scales[0], donors, known
        changes = np.empty((len(states), *uniforms.shape), states.dtype)
        donors = np.empty(uniforms.shape, np.intp)
        known = np.empty(len(uniforms), bool)
        places = _places(self.regimes, _codes(self.states, states))
        for place, motion in enumerate(self.motions):
            if len(rows := np.flatnonzero(places == place)):
                drawn, own, known[rows] = motion(inputs.take(rows, axis=1), uniforms[rows], among(members, rows))
                changes[:, rows] = drawn * scales[place]
                donors[rows] = self.rows[place].take(own)
        return changes, donors, known

    def __str__(self) -> str:
        return "; ".join(map(str, self.motions))


def _stops(columns: Columns, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """``(2, d)``: a column's logged end if three steps or more arrive exactly there, and else infinity."""
    ends = np.array([columns.low, columns.high])
    ties = np.array([((after == end[:, None]) & (before != after)).sum(axis=1) for end in ends])
    clipped = (ties >= 3) & ~columns.whole
    for column, grid in columns.grids.items():  # readings tie anyway, so they must pile up
        clipped[:, column] &= ties[:, column] > (after[column] == grid.readings[[1, -2], None]).sum(axis=1)
    clipped[:, list(columns.angles)] = False
    return np.where(clipped, ends, [[-np.inf], [np.inf]])


def _common(codes: np.ndarray, enough: int) -> np.ndarray:
    """The sorted codes that have ``enough`` rows, and leave as many for all the others."""
    distinct, counts = np.unique(codes, return_counts=True)
    common = np.argsort(-counts)[: min((counts >= enough).sum(), MAX_REGIMES)]
    left = counts.sum() - counts[common].sum()
    return np.sort(distinct[common if left >= enough else common[:-1]])


def _codes(columns: Columns, states: np.ndarray) -> np.ndarray:
    """``(n,)``: one number for each combination of the categories, such as which legs touch the ground."""
    codes = np.zeros(states.shape[1], np.int64)
    for column, levels in zip(columns.categories[:12], columns.levels, strict=False):
        codes = codes * len(levels) + nearest(levels, states[column])
    return codes


def _places(regimes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    places = regimes.searchsorted(codes)
    return np.where(np.append(regimes, -1)[places] == codes, places, len(regimes))
