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
_BOXES_AT_ONCE = 2**15
_MOST_READS = {1: 128, 2: 128, 3: 512, 4: 2048}
"""By the number of axes. A box of more cells reads a coarser copy of the array, which loosens its bounds a little."""


def covered(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Booleans of this shape for the cells that lie in any box. Each box marks its corners, and sums fill it in."""
    counts = np.zeros([count + 1 for count in shape], np.int32)
    strides = [stride // counts.itemsize for stride in counts.strides]
    for first in range(0, boxes.shape[2], _BOXES_AT_ONCE):
        corners = boxes[:, :, first : first + _BOXES_AT_ONCE].astype(np.intp)
        corners[1] += 1
        corners *= np.array(strides)[:, None]
        for sides in itertools.product((0, 1), repeat=len(shape)):
            flat = sum(corners[side, axis] for axis, side in enumerate(sides))
            np.add.at(counts.reshape(-1), flat, np.int32((-1) ** sum(sides)))
    for axis in range(len(shape)):
        np.cumsum(counts, axis=axis, out=counts)
    return counts[tuple(slice(count) for count in shape)] > 0


class Boxes:
    """Boxes on a grid of this ``shape``, prepared for finding extremes over them again and again."""

    def __init__(self, boxes: np.ndarray, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._count = boxes.shape[2]
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []
        pending = np.arange(self._count, dtype=np.int32)
        while len(pending):
            is_small = (boxes[1] - boxes[0] + 1).prod(axis=0, dtype=np.int64) <= _MOST_READS[len(shape)]
            # All get four axes, so that one loop is compiled for every system.
            padded = np.zeros((is_small.sum(), 2, MAX_COLUMNS), np.int16)
            padded[:, :, MAX_COLUMNS - len(shape) :] = boxes.transpose(2, 0, 1)[is_small]
            self._levels.append((pending[is_small], padded))
            pending = pending[~is_small]
            boxes = boxes[:, :, ~is_small] >> 1

    def write_extremes(self, bounds: np.ndarray, result: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Over each box, find the least of ``bounds[0]`` and the greatest of ``bounds[1]``.

        Args:
            bounds: ``(2, *shape)``.
            result: ``(2, cells)``, which receives them.
            positions: ``(n,)`` where in it each box's belong.

        Returns:
            ``(2, n)`` the flat indices of cells at or near which they are taken.
        """
        places = np.empty((2, self._count), np.int32)
        for level, (numbers, padded) in enumerate(self._levels):
            if level:
                bounds = np.array([_halved(np.minimum, bounds[0]), _halved(np.maximum, bounds[1])])
            shape = bounds.shape[1:]
            lengths = np.array((1,) * (MAX_COLUMNS - len(shape)) + shape, np.int64)
            flat = np.ascontiguousarray(bounds).reshape(2, -1)
            compiled_scan()(flat, lengths, padded, numbers, positions, result, places)
            if level:
                coarse = np.unravel_index(places[:, numbers].ravel(), shape)
                fine = np.ravel_multi_index(tuple(index << level for index in coarse), self._shape)
                places[:, numbers] = fine.reshape(2, -1)
        return places


def _halved(join: np.ufunc, values: np.ndarray) -> np.ndarray:
    for axis, count in enumerate(values.shape):
        even, odd, paired = ((slice(None),) * axis + (part,) for part in np.s_[::2, 1::2, : count // 2])
        halved = values[even].copy()
        join(halved[paired], values[odd], out=halved[paired])
        values = halved
    return values


@cache
def compiled_scan() -> Callable[..., None]:
    """The loop of ``write_extremes``. The first call compiles it, or loads it from Numba's cache."""
    scan = compile_loop(_scan, _nrt=False)
    bounds = np.empty((2, 1))
    no_boxes = np.empty((0, 2, MAX_COLUMNS), np.int16)
    no_numbers = np.empty(0, np.int32)
    scan(
        bounds,
        np.ones(MAX_COLUMNS, np.int64),
        no_boxes,
        no_numbers,
        no_numbers,
        bounds,
        no_numbers.reshape(2, 0),
    )
    return scan


def _scan(
    bounds: np.ndarray,
    lengths: np.ndarray,
    boxes: np.ndarray,
    numbers: np.ndarray,
    positions: np.ndarray,
    result: np.ndarray,
    places: np.ndarray,
) -> None:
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
        number = numbers[box]
        result[0, positions[number]] = least
        result[1, positions[number]] = most
        places[0, number] = least_at
        places[1, number] = most_at
