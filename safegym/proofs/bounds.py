"""Bounds on the risk of each start."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safegym.proofs.grid.cells import Grid
from safegym.proofs.starts import StartBoxes, shortest_between


@dataclass(frozen=True, eq=False)
class StartBounds:
    """The result of one round.

    Attributes:
        starts: What it was asked about.
        grid: It covers them, and has their faces.
        risks: ``(2, *grid.shape)`` float32 lower and upper bounds on the probability of failure, for every state of
            each cell.
    """

    starts: StartBoxes
    grid: Grid
    risks: np.ndarray

    @classmethod
    def rounded(cls, starts: StartBoxes, grid: Grid, risks: np.ndarray) -> StartBounds:
        """From bounds in float64, which are rounded outwards."""
        narrow = risks.astype(np.float32)
        narrow[0] = np.where(narrow[0] > risks[0], np.nextafter(narrow[0], np.float32(0)), narrow[0])
        narrow[1] = np.where(narrow[1] < risks[1], np.nextafter(narrow[1], np.float32(1)), narrow[1])
        return cls(starts, grid, narrow)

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
        """Bounds on the greatest risk of any start."""
        least, most = self.risks[:, self.weights > 0].max(axis=1).tolist()
        return least, most

    @cached_property
    def mean_gap(self) -> float:
        return float((self.weights * (self.risks[1].astype(float) - self.risks[0])).sum())

    def worst_start(self) -> np.ndarray:
        """``(d,)`` a start whose lower bound is the greatest. Among equals, one with the greatest upper bound."""
        is_worst = (self.weights > 0) & (self.risks[0] == self.worst[0])
        cell = np.unravel_index(np.where(is_worst, self.risks[1], -1).argmax(), self.grid.shape)
        ends = [self.grid.ends(axis) for axis in range(len(cell))]
        return np.array(
            [shortest_between(each.low[index], each.high[index]) for each, index in zip(ends, cell, strict=True)]
        )

    def at(self, states: np.ndarray) -> np.ndarray:
        """``(2, n)`` the bounds of ``(n, d)`` states: 0 and 1 outside the grid."""
        index, is_inside = self.grid.locate(states)
        return np.where(is_inside, np.array([side[index] for side in self.risks], float), [[0.0], [1.0]])


def success_bounds(risks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From ``(2, ...)`` bounds on the risk to the lower and the upper bound on success, rounded outwards."""
    lower = 1 - risks[1]
    upper = 1 - risks[0]
    # 1 − p is exact for p from 0.5 to 1, so taking it again shows which way it was rounded.
    lower = np.where(1 - lower < risks[1], np.nextafter(lower, 0), lower)
    return lower, np.where(1 - upper > risks[0], np.nextafter(upper, 1), upper)
