"""Tighter bounds where the risk is smooth: a plane above it on each cell, in place of one number.

The excess of a plane shrinks with the square of the cell's width, and that of a number only with the width itself.

The lower bound on the risk is kept as an upper bound on success, so that both are treated alike. An array of planes
is ``(2, 1 + d, *shape)``: for success and for failure, the value at each cell's centre, and its rise from there to the
cell's upper face on each axis.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from safegym.proofs.grid.boxes import MAX_COLUMNS
from safegym.proofs.grid.cells import on_axis, shrinking_first
from safegym.proofs.grid.chords import Chords
from safegym.proofs.grid.layers import Layer
from safegym.proofs.symbolic.affine import OWN_ROUNDING, centres_of
from safegym.tabular.numerics.jit import compile_loop

_CORNERS_AT_ONCE = 2**20
_CELLS_AT_ONCE = 2**14
_EVALUATIONS_PER_CORNER = 0.6
"""For each axis. With these, the chords take about as long to make as to apply."""
_MOST_READS = 4096
"""A cell whose box of means has more corners than this keeps its flat bound."""


class PlanePass:
    """Follows the backward pass, from the last layer to the first.

    Args:
        layers: Those that have means also have their ``successors``.
        check_time: Is called often, and may raise.
    """

    def __init__(self, layers: list[Layer], check_time: Callable[[], None]) -> None:
        self._uses = Counter(layer.slot for layer in layers)
        self._check_time = check_time
        self._planes: Any = None
        self._slot: int | None = None
        self._chords: dict[int, Chords] = {}

    def step(self, layer: Layer, risks: np.ndarray) -> None:
        """Find the planes of a layer from those of the next, and from its own ``(2, *shape)`` flat bounds."""
        values = []
        if layer.successors is not None:
            if layer.slot != self._slot:
                corners = self._planes[0, 0].size * self._uses[layer.slot] << len(layer.grid.shape)
                evaluations = _EVALUATIONS_PER_CORNER * corners
                self._chords = {axis: Chords(kernel, evaluations) for axis, kernel in layer.kernels.items()}
                self._slot = layer.slot
            values = [_expected(side, self._chords, self._check_time) for side in self._planes]
        self._planes = None  # before the next are made
        self._planes = np.zeros((2, risks.ndim, *risks.shape[1:]))
        self._planes[0, 0] = 1 - risks[0] + OWN_ROUNDING
        self._planes[1, 0] = risks[1]
        if values:
            _tilt(self._planes, layer, values, self._check_time)
        layer.successors = layer.indices = None

    def risk_planes(self) -> np.ndarray:
        """``(2, 1 + d, *shape)`` planes below and above the risk, for the last layer that it was given."""
        planes = self._planes
        planes[0] *= -1
        planes[0, 0] += 1 - OWN_ROUNDING
        return planes


def _expected(planes: np.ndarray, chords: dict[int, Chords], check_time: Callable[[], None]) -> np.ndarray:
    """Bound the expectation of one side's ``(1 + d, *shape)`` planes over the noise.

    Returns:
        The values, at the points of ``_mean_points``, of a multilinear function above it.
    """
    shape = planes.shape[1:]
    ends = tuple(2 * count for count in shape)
    points = tuple(chords[axis].points if axis in chords else count for axis, count in enumerate(ends))
    order = [axis for axis in shrinking_first(ends, points) if axis in chords]
    # Each cell has 2^d corners, so they are made a slab at a time, and shrunk along the slab's axes at once.
    across = int(np.argmax(shape))
    early = [axis for axis in order if axis != across and points[axis] <= ends[axis]]
    thickness = max(_CORNERS_AT_ONCE * shape[across] // math.prod(ends), 1)

    def integrated(values: np.ndarray, axes: list[int]) -> np.ndarray:
        for axis in axes:
            check_time()
            values = on_axis(chords[axis].expect, values[None], axis)[0]
        return values

    slabs = np.split(planes, range(thickness, shape[across], thickness), axis=1 + across)
    values = np.concatenate([integrated(_corners(slab), early) for slab in slabs], axis=across)
    return np.ascontiguousarray(integrated(values, [axis for axis in order if axis not in early]))


def _corners(planes: np.ndarray) -> np.ndarray:
    """The values at each cell's corners, with the two ends of a cell side by side on each axis."""
    size = len(planes) - 1
    spaced = planes.reshape(len(planes), *(length for count in planes.shape[1:] for length in (count, 1)))
    values = spaced[0] + OWN_ROUNDING
    for axis in reversed(range(size)):
        ends = np.array([-1.0, 1.0]).reshape(2, *[1] * (2 * (size - axis - 1)))
        values = values + ends * spaced[1 + axis]
    return values.reshape([2 * count for count in planes.shape[1:]])


def _mean_points(layer: Layer, axis: int) -> np.ndarray:
    """The edges of a layer's means. On an axis with no noise, G has the jumps of R, so each cell has its own ends."""
    assert layer.means is not None
    if axis in layer.kernels:
        return layer.means.edges[axis]
    centres, halves = centres_of(*layer.means.ends(axis))
    return np.column_stack([centres - halves, centres + halves]).ravel()


def _tilt(planes: np.ndarray, layer: Layer, values: list[np.ndarray], check_time: Callable[[], None]) -> None:
    """Replace the flat plane of each open cell by a tilted one, where that is lower at the centre.

    Args:
        planes: The flat ones of this layer.
        layer: It has its ``successors``.
        values: For success and for failure, what ``_expected`` gave.
        check_time: Is called often, and may raise.
    """
    assert layer.successors is not None
    size = len(layer.grid.shape)
    unused = MAX_COLUMNS - size
    lengths = np.array((1,) * unused + values[0].shape)
    points = np.zeros((MAX_COLUMNS, lengths.max()))
    for axis in range(size):
        points[unused + axis, : lengths[unused + axis]] = _mean_points(layer, axis)
    points_per_cell = np.array([1 if axis in layer.kernels else 2 for axis in range(size)])
    magnitudes = np.abs(points[unused:]).max(axis=1, keepdims=True)
    sides = zip(planes, values, (layer.may_succeed, layer.may_fail), strict=True)
    flattened = [(own.reshape(1 + size, -1), above.ravel(), is_one.ravel()) for own, above, is_one in sides]

    for first in range(0, len(layer.open), _CELLS_AT_ONCE):
        check_time()
        part = slice(first, first + _CELLS_AT_ONCE)
        cells = layer.open[part]
        middles, rises, errors = layer.successors.on_cells(part)
        errors += OWN_ROUNDING * (magnitudes + np.abs(middles) + np.abs(rises).sum(axis=1))
        boxes = np.zeros((len(cells), 2, MAX_COLUMNS), np.int64)
        boxes[:, :, unused:] = layer.indices[:, :, part].transpose(2, 0, 1) * points_per_cell + [[0], [1]]
        for own, above, is_one in flattened:
            found = np.empty((len(cells), 1 + MAX_COLUMNS))
            compiled_fit()(above, lengths, points, boxes, found)
            slopes = found[:, 1 + unused :].T
            centres = found[:, 0] + (slopes * middles + np.abs(slopes) * errors).sum(axis=0) + OWN_ROUNDING
            is_lower = (centres < own[0, cells]) & ~is_one[cells]
            own[0, cells[is_lower]] = centres[is_lower]
            own[1:, cells[is_lower]] = np.einsum("kn,kdn->dn", slopes, rises)[:, is_lower]


@cache
def compiled_fit() -> Callable[..., None]:
    return compile_loop(_fit, _nrt=False)


def _fit(values: np.ndarray, lengths: np.ndarray, points: np.ndarray, boxes: np.ndarray, found: np.ndarray) -> None:
    """For each box of points, write the intercept and the four slopes of a plane above the values."""
    for box in range(len(boxes)):
        first = boxes[box, 0]
        last = boxes[box, 1]
        slopes = found[box, 1:]
        middle = 0
        reads = 1
        for axis in range(MAX_COLUMNS):
            middle = middle * lengths[axis] + (first[axis] + last[axis]) // 2
            reads *= last[axis] - first[axis] + 1
        # Any slopes are sound. These are the secants through the middle of the box.
        stride = 1
        for axis in range(MAX_COLUMNS - 1, -1, -1):
            start = middle - stride * ((last[axis] - first[axis]) // 2)
            rise = values[start + stride * (last[axis] - first[axis])] - values[start]
            slopes[axis] = rise / (points[axis, last[axis]] - points[axis, first[axis]] + 1e-100)
            stride *= lengths[axis]
        if reads > _MOST_READS:
            found[box, 0] = np.inf
            continue
        highest = -np.inf
        for i in range(first[0], last[0] + 1):
            for j in range(first[1], last[1] + 1):
                for k in range(first[2], last[2] + 1):
                    row = ((i * lengths[1] + j) * lengths[2] + k) * lengths[3]
                    base = slopes[0] * points[0, i] + slopes[1] * points[1, j] + slopes[2] * points[2, k]
                    for m in range(first[3], last[3] + 1):
                        highest = max(highest, values[row + m] - (base + slopes[3] * points[3, m]))
        found[box, 0] = highest
