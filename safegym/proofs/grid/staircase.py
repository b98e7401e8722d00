"""A table that bounds the tail of a distribution, and the tail's mean over any interval."""

from __future__ import annotations

import numpy as np

from safegym.proofs.symbolic.graph import DOUBLE

_OWN_ROUNDINGS = 16


class Staircase:
    """A step function that lies wholly above P(w > z), or wholly below it.

    Args:
        points: ``(n,)`` rising values of z, at which it steps.
        heights: ``(n + 1,)`` its value before each point, and after the last.
        is_above: Which of the two it is.
    """

    def __init__(self, points: np.ndarray, heights: np.ndarray, *, is_above: bool) -> None:
        self._points = points
        self._heights = heights
        self._is_above = is_above
        self._step_ends = np.append(points, points[-1])
        areas = heights[1:] * np.diff(self._step_ends)
        self._areas_beyond = np.append(areas[::-1].cumsum()[::-1], 0)

    def bounds(self, z: np.ndarray) -> np.ndarray:
        """Bound the tail at the edges of c intervals, and its mean over each.

        Args:
            z: ``(k, c + 1)`` rows of rising edges.

        Returns:
            ``(k, 2 c + 1)`` for the edges and the intervals between them, in turn.
        """
        steps = self._points.searchsorted(z, "right")
        at_edges = self._heights[steps]
        areas = self._areas_beyond[steps] + at_edges * (self._step_ends[steps] - z)
        # The difference of two running sums has one rounding for each step between them.
        doubt = DOUBLE * (np.diff(steps) + _OWN_ROUNDINGS) * (np.abs(areas[:, :-1]) + np.abs(areas[:, 1:]))
        result = np.empty((len(z), 2 * z.shape[1] - 1))
        result[:, ::2] = at_edges
        with np.errstate(divide="ignore", invalid="ignore"):  # a sliver takes the bound at one of its edges
            if self._is_above:
                result[:, 1::2] = np.fmin((doubt - np.diff(areas)) / np.diff(z), at_edges[:, :-1])
            else:
                result[:, 1::2] = np.fmax((-doubt - np.diff(areas)) / np.diff(z), at_edges[:, 1:])
        return result
