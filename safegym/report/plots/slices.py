"""A line or a plane through the state space, and the values of the sets and the safety function on it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import ndimage

from safegym.frames import Frame
from safegym.report.plots.plot_data import PlotData
from safegym.specs import Outcome
from safegym.specs.sets import UndefinedAs

Limits = tuple[float, float]
BatchFunction = Callable[[np.ndarray], np.ndarray]
"""From ``(n, d)`` states to ``(k, n)`` numbers."""

_PLANE_POINTS = 300
_LINE_POINTS = 1200
"""The points a side of the fine grid, on which the sets are drawn. They are cheap to evaluate."""
_MAX_GRID_ENTRIES = 2**24
_MIN_FINE_POINTS = 15
"""With many columns the fine grid shrinks to fit in that many numbers (128 MB), down to this many points a side."""
_COARSE_POINTS = (61, 41, 29, 21, 15, 11, 7)
"""The points a side for the safety function: the first that the time allows. Each halves the work of the last."""
_TRIAL_SIZES = (2, 16, 128, 1024)
"""The batches that measure a function's speed."""
_CLOCK_RESOLUTION = 1e-4

_MAX_COLUMNS_FOR_SETS = 100
"""With more columns, fitting the limits to the sets would take too long."""
_PADDING = 0.06
"""The space around the states seen, as a share of their range."""
_UNSAFE_PADDING = 0.1
"""How much of the unsafe set stays in view, as a share of the safe set's range."""
_TARGET_PADDING = 0.04
_ZOOM_PADDING = 0.15
_ZOOM_BELOW = 0.4
"""Starts that span less than this share of an axis hide each other. Wider ones are better seen with the sets."""
_MIN_STARTS_TO_ZOOM = 10
"""Fewer distinct values do not outline a region to zoom to."""


@dataclass(frozen=True, eq=False)
class Slice:
    """The states in which one or two columns vary, and the others are fixed.

    A *grid* is an array over the slice's fine grid, with one axis for each of ``columns``, in order.

    Attributes:
        data: The result that is drawn.
        columns: The indices of the columns that vary.
        through: ``(d,)`` the state that gives the other columns their values.
        limits: The range of each of ``columns``.
    """

    data: PlotData
    columns: tuple[int, ...]
    through: np.ndarray
    limits: list[Limits]

    @classmethod
    def spanning(cls, data: PlotData, columns: tuple[int, ...], through: np.ndarray) -> Slice:
        """The slice over the states seen, without the far reaches of the unsafe set, and with a nearby target."""
        seen_limits = [_padded_range(data.sample[:, column], data.is_integer[column]) for column in columns]
        seen = cls(data, columns, through, seen_limits)
        if data.reach_avoid is None or data.is_integer[list(columns)].any() or data.layout.size > _MAX_COLUMNS_FOR_SETS:
            return seen
        # Look for the sets in a region three times as wide.
        wide = replace(seen, limits=[(2 * low - high, 2 * high - low) for low, high in seen_limits])
        try:
            safe = wide.inside("safe")
            target = wide.inside("target")
        except Exception:  # A user's function may raise at states far from the episodes.
            return seen
        endpoints = np.vstack([data.starts, *(failure.end for failure in data.failures)])
        limits = [
            _fit_to_sets(seen_range, coordinates, safe, target, endpoints[:, column])
            for column, seen_range, coordinates in zip(columns, seen_limits, wide.coordinates(), strict=True)
        ]
        return replace(seen, limits=limits)

    def zoomed(self) -> Slice:
        """The same slice, with each axis cut to the starts where they fill little of it."""
        limits = list(self.limits)
        for axis, column in enumerate(self.columns):
            starts = self.data.starts[:, column].astype(float)
            if self.data.is_integer[column] or len(np.unique(starts)) < _MIN_STARTS_TO_ZOOM:
                continue
            low, high = _padded_range(starts, is_integer=False, padding=_ZOOM_PADDING)
            if np.ptp(starts.clip(low, high)) < _ZOOM_BELOW * np.ptp(limits[axis]):
                limits[axis] = (low, high)
        return replace(self, limits=limits)

    @property
    def is_plane(self) -> bool:
        return len(self.columns) == 2

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """A plane's left, right, bottom and top, as ``imshow`` takes them."""
        return (*self.limits[0], *self.limits[1])

    @cached_property
    def centres(self) -> list[np.ndarray]:
        """For each of ``columns``, the centres of the fine grid's cells."""
        wanted = _PLANE_POINTS if self.is_plane else _LINE_POINTS
        affordable = (_MAX_GRID_ENTRIES / self.data.layout.size) ** (1 / len(self.columns))
        return self._cell_centres(int(np.clip(affordable, _MIN_FINE_POINTS, wanted)))

    def coordinates(self) -> list[np.ndarray]:
        """For each of ``columns``, the grid of its values."""
        return list(np.meshgrid(*self.centres, indexing="ij"))

    def inside(self, name: Literal["safe", "target"]) -> np.ndarray:
        """The boolean grid of a set, at the first step at which the spec tests it.

        A formula has no sets. Its starts are safe unless they violate it, and in the target if they meet it at once.
        """
        is_safe_set = name == "safe"
        spec = self.data.reach_avoid
        if spec is None and self.data.spec is not None:
            return self.outcomes != Outcome.FAILURE if is_safe_set else self.outcomes == Outcome.SUCCESS
        region = None if spec is None else getattr(spec, name)
        if spec is None or region is None:  # With no safe set all is safe, and with no target nothing is in it.
            return np.full(_shape_of(self.centres), is_safe_set)
        step = spec.horizon if name == "target" and spec.hitting == "terminal" else 0
        frame = Frame(self._fine_states, self.data.layout, step)
        # A test that a state alone cannot decide, such as one on the reward, counts as safe and as no target.
        return region.holds(frame, UndefinedAs(skipped=is_safe_set)).reshape(_shape_of(self.centres))

    @cached_property
    def outcomes(self) -> np.ndarray:
        """The grid of the spec's ``Outcome`` at step 0. It is ``OPEN`` where the start alone decides nothing."""
        return self._judge(self._fine_states).reshape(_shape_of(self.centres))

    def evaluate(self, function: BatchFunction, seconds: float) -> np.ndarray | None:
        """Evaluate a costly function at the open states of a coarse grid, and interpolate it to the fine grid.

        Args:
            function: From ``(n, d)`` states to ``(k, n)`` numbers.
            seconds: About how much processor time to spend. It sets the coarse grid.

        Returns:
            ``k`` grids, or ``None`` if no grid that the time allows holds an open state.
        """
        open_states = self._fine_states[self.outcomes.ravel() == Outcome.OPEN]
        if not len(open_states):
            n_outputs = len(function(self._fine_states[:1]))
            return np.zeros((n_outputs, *self.outcomes.shape))
        # Only open states cost time, so the grid may have more points than can be evaluated.
        max_points = _affordable_states(function, open_states, seconds) * len(self._fine_states) / len(open_states)
        coarse = self._finest_centres(max_points)
        if coarse is None:
            return None
        states = self._states_at(coarse)
        shape = _shape_of(coarse)
        is_decided = self._judge(states) != Outcome.OPEN
        if is_decided.all():
            return None
        values = function(states[~is_decided])

        # A decided point takes its nearest open neighbour's value, so that no 0 or 1 leaks across a set's edge.
        nearest_open = ndimage.distance_transform_edt(
            is_decided.reshape(shape), return_distances=False, return_indices=True
        )
        index_among_open = (np.cumsum(~is_decided) - 1).reshape(shape)
        value_index = index_among_open[tuple(nearest_open)]

        # Where each fine centre lies on the coarse grid, as a fractional index.
        fractional = [
            np.interp(fine_axis, coarse_axis, np.arange(len(coarse_axis)))
            for fine_axis, coarse_axis in zip(self.centres, coarse, strict=True)
        ]
        positions = np.meshgrid(*fractional, indexing="ij")
        return np.array(
            [
                ndimage.map_coordinates(output[value_index], positions, output=float, order=1, mode="nearest")
                for output in values
            ]
        )

    def _finest_centres(self, max_points: float) -> list[np.ndarray] | None:
        """The cell centres of the finest coarse grid that has at most ``max_points`` points."""
        candidates = _COARSE_POINTS if self.is_plane else (_LINE_POINTS, _PLANE_POINTS, *_COARSE_POINTS)
        for points in candidates:
            centres = self._cell_centres(points)
            if math.prod(_shape_of(centres)) <= max_points:
                return centres
        return None

    def _cell_centres(self, points: int) -> list[np.ndarray]:
        centres = []
        for column, (low, high) in zip(self.columns, self.limits, strict=True):
            if self.data.is_integer[column]:  # The limits lie half a cell beyond the first and the last integer.
                count = min(points, round(high - low))
                centres.append(np.linspace(low + 0.5, high - 0.5, count).round())
            else:
                edges_and_centres = np.linspace(low, high, 2 * points + 1)
                centres.append(edges_and_centres[1::2])
        return centres

    def _states_at(self, centres: list[np.ndarray]) -> np.ndarray:
        """``(n, d)`` full states, one for each point of the grid with these centres."""
        dtype = self.data.visited.dtype
        if not self.data.is_integer.all():
            dtype = np.result_type(dtype, np.float32)
        grids = np.meshgrid(*centres, indexing="ij")
        states = np.tile(self.through.astype(dtype), (grids[0].size, 1))
        states[:, self.columns] = np.column_stack([grid.ravel() for grid in grids])
        return states

    @cached_property
    def _fine_states(self) -> np.ndarray:
        return self._states_at(self.centres)

    def _judge(self, states: np.ndarray) -> np.ndarray:
        assert self.data.spec is not None
        return self.data.spec.judge(Frame(states, self.data.layout))


def _shape_of(centres: list[np.ndarray]) -> tuple[int, ...]:
    return tuple(len(axis) for axis in centres)


def _fit_to_sets(
    seen: Limits, coordinates: np.ndarray, safe: np.ndarray, target: np.ndarray, endpoints: np.ndarray
) -> Limits:
    """Narrow one axis to the safe set and the episodes' ``endpoints``, then widen it to a target that lies near.

    ``coordinates`` is the grid of this axis's values, and ``safe`` and ``target`` are boolean grids.
    """
    low, high = seen
    if safe.any():
        kept = np.append(coordinates[safe], endpoints.clip(low, high))
        first = np.nanmin(kept)
        last = np.nanmax(kept)
        padding = _UNSAFE_PADDING * (last - first)
        low = max(low, first - padding)
        high = min(high, last + padding)
    in_target = coordinates[target]
    is_bounded = len(in_target) and in_target.min() > coordinates.min() and in_target.max() < coordinates.max()
    if is_bounded:
        padding = _TARGET_PADDING * (high - low)
        low = min(low, in_target.min() - padding)
        high = max(high, in_target.max() + padding)
    return (low, high) if low < high else seen


def _affordable_states(function: BatchFunction, states: np.ndarray, seconds: float) -> float:
    """How many states ``function`` can take in the time. Embeddings differ in cost a millionfold, so it is timed."""
    rng = np.random.default_rng(0)
    function(states[:1])  # The first call may solve or compile.
    states_per_second = 0.0
    for size in _TRIAL_SIZES:
        began = time.process_time()
        function(states[rng.integers(len(states), size=size)])
        spent = max(time.process_time() - began, _CLOCK_RESOLUTION)
        states_per_second = max(states_per_second, size / spent)
        if spent > seconds / 8:  # The next trial is eight times as large, and would use up the time.
            break
    return states_per_second * seconds


def _padded_range(values: np.ndarray, is_integer: bool, padding: float = _PADDING) -> Limits:
    """The range of the values with some space around it, less the outliers that would squeeze the rest together."""
    inner_low, inner_high = np.quantile(values, [0.01, 0.99])
    inner_span = inner_high - inner_low
    if inner_span and not is_integer:
        values = values[(values >= inner_low - inner_span) & (values <= inner_high + inner_span)]
    low = float(values.min())
    high = float(values.max())
    if is_integer:
        space = 0.5
    elif high > low:
        space = padding * (high - low)
    else:  # A single value has no range to take a share of.
        space = 0.1 * abs(low) or 0.1
    return low - space, high + space
