"""Proposes nested boxes of starts, by peeling off the least safe slice each time (Friedman and Fisher, 1999)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from safegym.specs import Box

_SLICE = 0.04
"""The share of the remaining starts that one peel removes."""
_SMALLEST_SHARE = 0.05
_FEWEST_STARTS = 8
"""Peeling ends at ``_SMALLEST_SHARE`` of the starts, or at this many if that is more."""
_MOST_COLUMNS = 32
"""Of a wider state, only the columns that correlate most with the estimate are peeled."""


class NestedBoxes(NamedTuple):
    """From the largest box to the smallest.

    Attributes:
        lows: ``(k, d)`` the lower corners.
        highs: ``(k, d)`` the upper corners.
        levels: ``(k,)`` rising: the estimated safety of the starts that each box holds and the next does not.
    """

    lows: np.ndarray
    highs: np.ndarray
    levels: np.ndarray

    def scores(self, starts: np.ndarray) -> np.ndarray:
        """``(n,)``: the level of the smallest box that holds each start, or 0. So {score >= cut} is a box."""
        scores = np.zeros(len(starts))
        for low, high, level in zip(self.lows, self.highs, self.levels, strict=True):
            scores[((starts >= low) & (starts <= high)).all(axis=1)] = level
        return scores

    def above(self, cut: float) -> Box:
        """The largest box whose level is at least ``cut``."""
        index = min(int(self.levels.searchsorted(cut)), len(self.levels) - 1)
        return Box(self.lows[index], self.highs[index])


def peel(starts: np.ndarray, estimates: np.ndarray) -> NestedBoxes:
    """Shrink the starts' bounding box a slice at a time, as the patient rule induction method (PRIM) does.

    Args:
        starts: ``(n, d)`` finite states.
        estimates: ``(n,)`` their estimated probabilities of success.

    Returns:
        The box before the first peel, and after each.
    """
    starts = starts.astype(float)
    spread = starts.std(axis=0)
    correlation = np.abs((estimates - estimates.mean()) @ starts) / np.where(spread > 0, spread, np.inf)
    columns = np.argsort(-correlation)[:_MOST_COLUMNS]
    fewest = max(_SMALLEST_SHARE * len(starts), _FEWEST_STARTS)
    lows = [starts.min(axis=0)]
    highs = [starts.max(axis=0)]
    levels = []
    while len(starts) > fewest and (found := _worst_slice(starts[:, columns], estimates)) is not None:
        index, removed = found
        levels.append(estimates[removed].mean())
        starts = starts[~removed]
        estimates = estimates[~removed]
        lows.append(lows[-1].copy())
        highs.append(highs[-1].copy())
        lows[-1][columns[index]] = starts[:, columns[index]].min()
        highs[-1][columns[index]] = starts[:, columns[index]].max()
    levels.append(estimates.mean())
    # Each box needs a level of its own, so a small ramp breaks ties. The factor leaves room for it below 1.
    strictly_rising = 0.999 * np.maximum.accumulate(levels) + 1e-6 * np.arange(1, len(levels) + 1)
    return NestedBoxes(np.array(lows), np.array(highs), strictly_rising)


def _worst_slice(starts: np.ndarray, estimates: np.ndarray) -> tuple[int, np.ndarray] | None:
    """The column, and ``(n,)`` booleans: the slice at one of its ends with the lowest mean estimate."""
    lower = starts <= np.quantile(starts, _SLICE, axis=0, method="lower")
    upper = starts >= np.quantile(starts, 1 - _SLICE, axis=0, method="higher")
    slices = np.hstack([lower, upper])
    sizes = slices.sum(axis=0)
    means = np.where(sizes < len(starts), estimates @ slices / sizes, np.inf)
    best = int(means.argmin())
    if np.isinf(means[best]):  # every slice would remove all the starts
        return None
    return best % starts.shape[1], slices[:, best]
