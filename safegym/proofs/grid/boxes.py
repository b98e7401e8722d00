"""Boxes of cells: which cells they cover, and the extremes of an array over each.

A set of n boxes is ``(2, d, n)``: the first and the last index on each axis.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cache

import numpy as np

from safegym.tabular.numerics.jit import compile_loop

MAX_COLUMNS = 4
_MOST_READS = {1: 256, 2: 256, 3: 512, 4: 2048}
"""By the number of axes. A box of more cells reads a coarser copy of the array, which loosens its bounds a little."""


def covered(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Booleans of this shape for the cells that lie in any box. Each box marks its corners, and sums fill it in."""
    counts = np.zeros([count + 1 for count in shape], np.int32)
    strides = [stride // counts.itemsize for stride in counts.strides]
    offsets = [
        [(boxes[side, axis].astype(np.intp) + side) * strides[axis] for side in (0, 1)] for axis in range(len(shape))
    ]
    for corner in itertools.product((0, 1), repeat=len(shape)):
        flat = sum(offsets[axis][side] for axis, side in enumerate(corner))
        np.add.at(counts.reshape(-1), flat, np.int32((-1) ** sum(corner)))
    for axis in range(len(shape)):
        np.cumsum(counts, axis=axis, out=counts)
    return counts[tuple(slice(count) for count in shape)] > 0


def extremes(bounds: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over each box, the least of ``bounds[0]`` and the greatest of ``bounds[1]``.

    Returns:
        ``(2, n)`` those values, and ``(2, n)`` the flat indices of cells at or near which they are taken.
    """
    shape = bounds.shape[1:]
    count = boxes.shape[2]
    values = np.empty((2, count))
    places = np.empty((2, count), np.int32)
    pending = np.arange(count)
    level = 0
    while len(pending):
        coarse = (boxes if len(pending) == count else boxes[:, :, pending]) >> level
        is_small = (coarse[1] - coarse[0] + 1).prod(axis=0, dtype=np.int64) <= _MOST_READS[len(shape)]
        chosen = slice(None) if level == 0 and is_small.all() else pending[is_small]
        values[:, chosen], found = _scanned(bounds, coarse if is_small.all() else coarse[:, :, is_small])
        if level:
            found = np.ravel_multi_index(
                tuple(each << level for each in np.unravel_index(found, bounds.shape[1:])), shape
            )
        places[:, chosen] = found
        pending = pending[~is_small]
        if len(pending):
            bounds = np.array([_halved(np.minimum, bounds[0]), _halved(np.maximum, bounds[1])])
            level += 1
    return values, places


def _halved(join: np.ufunc, values: np.ndarray) -> np.ndarray:
    for axis, count in enumerate(values.shape):
        values = join.reduceat(values, np.arange(0, count, 2), axis=axis)
    return values


def _scanned(bounds: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pads to four axes, so that one loop is compiled for all systems."""
    missing = MAX_COLUMNS - boxes.shape[1]
    padded = np.zeros((boxes.shape[2], 2, MAX_COLUMNS), np.int32)
    padded[:, :, missing:] = boxes.transpose(2, 0, 1)
    values = np.empty((2, len(padded)))
    places = np.empty((2, len(padded)), np.int32)
    lengths = np.array((1,) * missing + bounds.shape[1:], np.int64)
    compiled_scan()(np.ascontiguousarray(bounds).reshape(2, -1), lengths, padded, values, places)
    return values, places


@cache
def compiled_scan() -> Callable[..., None]:
    """The loop of ``extremes``. The first call compiles it, or loads it from Numba's cache."""
    scan = compile_loop(_scan, _nrt=False)
    no_boxes = np.empty((0, 2, MAX_COLUMNS), np.int32)
    scan(np.empty((2, 1)), np.ones(MAX_COLUMNS, np.int64), no_boxes, np.empty((2, 1)), np.empty((2, 1), np.int32))
    return scan


def _scan(bounds: np.ndarray, lengths: np.ndarray, boxes: np.ndarray, values: np.ndarray, places: np.ndarray) -> None:
    for box in range(len(boxes)):
        middle = 0
        for axis in range(MAX_COLUMNS):
            middle = middle * lengths[axis] + (boxes[box, 0, axis] + boxes[box, 1, axis]) // 2
        # Among equals the middle is kept, so that the chains of `losses` do not drift to a corner.
        least_at = most_at = middle
        least = bounds[0, middle]
        most = bounds[1, middle]
        for i in range(boxes[box, 0, 0], boxes[box, 1, 0] + 1):
            for j in range(boxes[box, 0, 1], boxes[box, 1, 1] + 1):
                for k in range(boxes[box, 0, 2], boxes[box, 1, 2] + 1):
                    row = ((i * lengths[1] + j) * lengths[2] + k) * lengths[3]
                    for cell in range(row + boxes[box, 0, 3], row + boxes[box, 1, 3] + 1):
                        if bounds[0, cell] < least:
                            least = bounds[0, cell]
                            least_at = cell
                        if bounds[1, cell] > most:
                            most = bounds[1, cell]
                            most_at = cell
        values[0, box] = least
        values[1, box] = most
        places[0, box] = least_at
        places[1, box] = most_at
