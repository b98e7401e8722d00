"""A line or a plane through the state space, and what the sets and the embedding say on it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from safegym.frames import Frame
from safegym.report.plots.scene import Scene
from safegym.specs import Outcome
from safegym.specs.sets import UndefinedAs

FINE = 300
"""Points a side for the sets, which are cheap to test."""
SIDES = (61, 41, 29, 21, 15, 11, 7)
"""Points a side for the embedding: the first that the time allows."""
ZOOM_BELOW = 0.4
"""Starts that span less than this share of an axis hide each other. Wider ones are better seen with the sets."""
ZOOM_MARGIN = 0.15
"""Of the starts' range, on either side."""
FEWEST_STARTS = 10
"""Fewer distinct values do not outline a region to zoom to."""


@dataclass(frozen=True, eq=False)
class Slice:
    """``columns`` vary, and the others keep their values in ``through``. Grids are indexed by column, in order."""

    scene: Scene
    columns: tuple[int, ...]
    through: np.ndarray
    limits: list[tuple[float, float]]

    @classmethod
    def of(cls, scene: Scene, columns: tuple[int, ...], through: np.ndarray) -> Slice:
        """It spans the states seen, without the far reaches of the unsafe set, and with a target that lies near."""
        seen = [_limits(scene.seen[:, column], scene.whole[column]) for column in columns]
        if scene.sets is None or scene.whole[list(columns)].any() or scene.layout.size > 100:
            return cls(scene, columns, through, seen)
        around = cls(scene, columns, through, [(2 * low - high, 2 * high - low) for low, high in seen])
        ends = np.vstack([scene.starts, *(failure.end for failure in scene.failures)])
        try:
            safe, target, limits = around.inside("safe"), around.inside("target"), []
        except Exception:  # a user's function need not hold far from the episodes
            return cls(scene, columns, through, seen)
        for axis, (low, high) in enumerate(seen):
            places = np.meshgrid(*around.ticks, indexing="ij")[axis]
            if safe.any():
                kept = np.append(places[safe], ends[:, columns[axis]].clip(low, high))
                first, last = np.nanmin(kept), np.nanmax(kept)
                low, high = max(low, first - 0.1 * (last - first)), min(high, last + 0.1 * (last - first))
            goal, margin = places[target], 0.04 * (high - low)
            if len(goal) and goal.min() > places.min() and goal.max() < places.max():
                low, high = min(low, goal.min() - margin), max(high, goal.max() + margin)
            limits.append((low, high) if low < high else seen[axis])
        return cls(scene, columns, through, limits)

    def zoomed(self) -> Slice:
        """The same slice, with each axis cut to the starts where they fill little of it."""
        limits = list(self.limits)
        for axis, column in enumerate(self.columns):
            starts = self.scene.starts[:, column].astype(float)
            if self.scene.whole[column] or len(np.unique(starts)) < FEWEST_STARTS:
                continue
            low, high = _limits(starts, False, ZOOM_MARGIN)
            if np.ptp(starts.clip(low, high)) < ZOOM_BELOW * np.ptp(limits[axis]):
                limits[axis] = (low, high)
        return replace(self, limits=limits)

    @cached_property
    def ticks(self) -> list[np.ndarray]:
        """The centres of the fine grid's cells."""
        side = FINE if len(self.columns) == 2 else 4 * FINE
        return self._ticks(int(np.clip((2**24 / self.scene.layout.size) ** (1 / len(self.columns)), 15, side)))

    def _ticks(self, side: int) -> list[np.ndarray]:
        return [
            np.linspace(low + 0.5, high - 0.5, min(side, round(high - low))).round()
            if self.scene.whole[column]
            else np.linspace(low, high, 2 * side + 1)[1::2]
            for column, (low, high) in zip(self.columns, self.limits, strict=True)
        ]

    def _states(self, ticks: list[np.ndarray]) -> np.ndarray:
        grids, dtype = np.meshgrid(*ticks, indexing="ij"), self.scene.visited.dtype
        states = np.tile(
            self.through.astype(dtype if self.scene.whole.all() else np.result_type(dtype, "f")), (grids[0].size, 1)
        )
        states[:, self.columns] = np.column_stack([grid.ravel() for grid in grids])
        return states

    @cached_property
    def _fine(self) -> np.ndarray:
        return self._states(self.ticks)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values.reshape([len(ticks) for ticks in self.ticks])

    def inside(self, name: str) -> np.ndarray:
        """Where ``"safe"`` or ``"target"`` holds, at the first step that asks for it.

        A formula has no sets. Its starts are safe unless they violate it, and in the target if they meet it at once.
        """
        spec = self.scene.sets
        if spec is None and self.scene.spec is not None:
            return self.outcomes != Outcome.FAILURE if name == "safe" else self.outcomes == Outcome.SUCCESS
        if spec is None or (region := getattr(spec, name)) is None:
            return self._shaped(np.full(len(self._fine), name == "safe"))
        step = spec.horizon if name == "target" and spec.hitting == "terminal" else 0
        return self._shaped(
            region.holds(Frame(self._fine, self.scene.layout, step), UndefinedAs(skipped=name == "safe"))
        )

    @cached_property
    def outcomes(self) -> np.ndarray:
        return self._shaped(self._judge(self._fine))

    def _judge(self, states: np.ndarray) -> np.ndarray:
        assert self.scene.spec is not None
        return self.scene.spec.judge(Frame(states, self.scene.layout))

    def sample(self, function: Callable[[np.ndarray], np.ndarray], seconds: float) -> np.ndarray | None:
        """``function`` maps states to ``(k, n)`` numbers. They are taken where the question is open, on the finest grid
        that about ``seconds`` of processor time allow, and interpolated to ``(k, *fine)``. ``None`` if none does.
        """
        undone = self._fine[self.outcomes.ravel() == Outcome.OPEN]
        if not len(undone):
            return np.zeros((len(function(self._fine[:1])), *self.outcomes.shape))
        count = _affordable(function, undone, seconds) * len(self._fine) / len(undone)
        sides = SIDES if len(self.columns) == 2 else (4 * FINE, FINE, *SIDES)
        ticks = next((t for t in map(self._ticks, sides) if np.prod([len(part) for part in t]) <= count), None)
        if ticks is None:
            return None
        states, shape = self._states(ticks), [len(part) for part in ticks]
        decided = self._judge(states) != Outcome.OPEN
        if decided.all():
            return None
        answers = function(states[~decided])
        # A decided point takes its nearest open neighbour's answer, so that no 0 or 1 leaks across a set's edge.
        nearest = ndimage.distance_transform_edt(decided.reshape(shape), return_distances=False, return_indices=True)
        source = (np.cumsum(~decided) - 1).reshape(shape)[tuple(nearest)]
        places = [np.interp(fine, part, np.arange(len(part))) for fine, part in zip(self.ticks, ticks, strict=True)]
        where = np.meshgrid(*places, indexing="ij")
        return np.array([ndimage.map_coordinates(row[source], where, float, 1, "nearest") for row in answers])


def _affordable(function: Callable[[np.ndarray], np.ndarray], states: np.ndarray, seconds: float) -> float:
    """How many states fit in the time. Embeddings differ in cost a millionfold, and only a trial can tell."""
    rng, rate = np.random.default_rng(0), 0.0
    function(states[:1])  # the first call may solve or compile
    for count in (2, 16, 128, 1024):
        start = time.process_time()
        function(states[rng.integers(len(states), size=count)])
        spent = max(time.process_time() - start, 1e-4)
        rate = max(rate, count / spent)
        if spent > seconds / 8:
            break
    return rate * seconds


def _limits(values: np.ndarray, whole: bool, share: float = 0.06) -> tuple[float, float]:
    """All the values with a margin, but for those so far out that they would squeeze the rest into a corner."""
    inner = np.quantile(values, [0.01, 0.99])
    if (reach := np.ptp(inner)) and not whole:
        values = values[(values >= inner[0] - reach) & (values <= inner[1] + reach)]
    low, high = float(values.min()), float(values.max())
    margin = 0.5 if whole else share * (high - low) or 0.1 * abs(low) or 0.1
    return low - margin, high + margin
