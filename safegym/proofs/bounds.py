"""Bounds on the risk of each start."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safegym.proofs.grid.cells import Grid
from safegym.proofs.starts import StartBoxes, shortest_between
from safegym.proofs.symbolic.affine import OWN_ROUNDING, centres_of
from safegym.proofs.symbolic.graph import SINGLE

_OUTWARDS = np.array([-1.0, 1.0])
_CORNER_SHARE = 0.02
"""The worst start is taken from this share of a cell's width, where its plane is highest."""


@dataclass(frozen=True, eq=False)
class StartBounds:
    """The result of one round.

    Attributes:
        starts: What it was asked about.
        grid: It covers them, and has their faces.
        risks: ``(2, *grid.shape)`` float32 lower and upper bounds on the probability of failure, for every state of
            each cell.
        planes: ``(2, 1 + d, *grid.shape)`` float32 bounds that hold too, if the round had any: the value at each cell's
            centre, and its rise from there to the cell's upper face on each axis.
    """

    starts: StartBoxes
    grid: Grid
    risks: np.ndarray
    planes: np.ndarray | None = None

    @classmethod
    def rounded(cls, starts: StartBoxes, grid: Grid, risks: np.ndarray, planes: np.ndarray | None) -> StartBounds:
        """From bounds in float64, which are rounded outwards."""
        if planes is not None:
            spreads = np.abs(planes[:, 1:]).sum(axis=1)
            outwards = _OUTWARDS.reshape(2, *[1] * len(grid.shape))
            # This covers the rounding to float32, and that of evaluating the plane.
            planes[:, 0] += outwards * (4 * SINGLE * (np.abs(planes[:, 0]) + spreads) + OWN_ROUNDING)
            risks = _narrower(risks, planes[:, 0] + outwards * spreads)
            planes = planes.astype(np.float32)
        narrow = risks.astype(np.float32)
        narrow[0] = np.where(narrow[0] > risks[0], np.nextafter(narrow[0], np.float32(0)), narrow[0])
        narrow[1] = np.where(narrow[1] < risks[1], np.nextafter(narrow[1], np.float32(1)), narrow[1])
        return cls(starts, grid, narrow, planes)

    @classmethod
    def unknown(cls, starts: StartBoxes) -> StartBounds:
        grid = Grid(tuple(np.unique(faces) for faces in starts.faces()))
        return cls(starts, grid, np.array([np.zeros(grid.shape), np.ones(grid.shape)], np.float32))

    @cached_property
    def weights(self) -> np.ndarray:
        """Each cell's share of the starts, which is 0 exactly for a cell that holds none."""
        return self.starts.weights(self.grid)

    @cached_property
    def worst(self) -> tuple[float, float]:
        """Bounds on the greatest risk of any start. The lower one is that of ``worst_start``."""
        return float(self.at(self.worst_start[None])[0, 0]), float(self.risks[1, self.weights > 0].max())

    @property
    def at_centres(self) -> np.ndarray:
        """``(2, *grid.shape)`` the bounds at each cell's centre. On average over the cell, they are no looser."""
        return self.risks if self.planes is None else _narrower(self.risks, self.planes[:, 0])

    @cached_property
    def mean_gap(self) -> float:
        lower, upper = self.at_centres
        return float((self.weights * (upper.astype(float) - lower)).sum())

    @cached_property
    def worst_start(self) -> np.ndarray:
        """``(d,)`` a start whose lower bound is about the greatest. Among equals, one with the greatest upper bound."""
        highest = self.risks[0]
        if self.planes is not None:
            highest = np.maximum(highest, self.planes[0, 0] + np.abs(self.planes[0, 1:]).sum(axis=0))
        is_start = self.weights > 0
        is_worst = is_start & (highest == highest[is_start].max())
        cell = np.unravel_index(np.where(is_worst, self.risks[1], -1).argmax(), self.grid.shape)
        start = []
        for axis, index in enumerate(cell):
            low, high = (end[index] for end in self.grid.ends(axis))
            rise = 0 if self.planes is None else self.planes[0, 1 + axis][cell]
            near = _CORNER_SHARE * (high - low)
            start.append(shortest_between(high - near if rise > 0 else low, low + near if rise < 0 else high))
        return np.array(start)

    def at(self, states: np.ndarray) -> np.ndarray:
        """``(2, n)`` the bounds of ``(n, d)`` states: 0 and 1 outside the grid."""
        index, is_inside = self.grid.locate(states)
        flat = np.ravel_multi_index(index, self.grid.shape)
        risks = self.risks.reshape(2, -1)[:, flat].astype(float)
        if self.planes is not None:
            planes = self.planes.reshape(2, -1, self.grid.size)[:, :, flat].astype(float)
            for axis, cells in enumerate(index):
                centres, halves = centres_of(*self.grid.ends(axis))
                offsets = np.where(is_inside, states[:, axis] - centres[cells], 0)
                planes[:, 0] += planes[:, 1 + axis] * offsets / np.where(halves > 0, halves, 1)[cells]
            risks = _narrower(risks, planes[:, 0])
        return np.where(is_inside, risks, [[0.0], [1.0]])


def _narrower(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The better of two ``(2, ...)`` pairs of lower and upper bounds."""
    return np.array([np.maximum(first[0], second[0]), np.minimum(first[1], second[1])])


def success_bounds(risks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From ``(2, ...)`` bounds on the risk to the lower and the upper bound on success, rounded outwards."""
    lower = 1 - risks[1]
    upper = 1 - risks[0]
    # 1 − p is exact for p from 0.5 to 1, so taking it again shows which way it was rounded.
    lower = np.where(1 - lower < risks[1], np.nextafter(lower, 0), lower)
    return lower, np.where(1 - upper > risks[0], np.nextafter(upper, 1), upper)
