"""Trackers for obligations that overlap in time and that no single counter can stand for."""

from __future__ import annotations

import math

import numpy as np

from safegym.specs.temporal.core import Node, leaves
from safegym.specs.temporal.obligations import WORD, Refuting, Step, Tracker
from safegym.specs.temporal.robustness import Traces, values


class Pool(Tracker):
    """Keeps the memory of each open obligation, sorted, less those that the next in that order implies.

    Args:
        single: Tracks one obligation.
        capacity: The most that can be open and distinct at one step.
    """

    def __init__(self, single: Refuting, capacity: int) -> None:
        self.single = single
        self.capacity = capacity
        self.order = single.order * capacity
        self.memories = math.inf
        self._signs = np.array(single.order)

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: Step) -> np.ndarray:
        width = self.single.width
        count = len(begins)
        offsets = np.arange(width)[:, None] * count
        used = np.count_nonzero(memory[::width].any(axis=1))
        old_rows, slots = np.nonzero(memory[: used * width : width].T > 0)
        rows = np.concatenate([old_rows, np.flatnonzero(begins)])
        entries = np.zeros((width, len(rows)))
        entries[:, : len(slots)] = memory.take(slots * width * count + old_rows + offsets)
        memory[: used * width] = 0

        is_new = np.arange(len(rows)) >= len(slots)
        violated = np.zeros(count, bool)
        violated[rows[self.single.advance(entries, is_new, step.take(rows))]] = True

        pending = np.flatnonzero(entries[0])
        kept = pending[self._strongest(entries.take(pending, axis=1), rows[pending])]
        rows = rows[kept]
        sizes = np.bincount(rows, minlength=count)
        slots = np.arange(len(rows)) - (sizes.cumsum() - sizes)[rows]
        memory.put(slots * width * count + rows + offsets, entries.take(kept, axis=1))
        return violated

    def _strongest(self, entries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The indices of the ``(width, m)`` entries to keep, by row and then from easy to hard."""
        hardness = entries * np.where(self._signs, self._signs, 1)[:, None]
        ranked = np.lexsort([*hardness[:0:-1], rows])  # the first number is 1 in every open entry
        gains = np.diff(hardness.take(ranked, axis=1), axis=1)
        is_implied = np.zeros(len(rows), bool)
        is_implied[:-1] = (np.diff(rows[ranked]) == 0) & (gains >= 0).all(axis=0) & ~gains[self._signs == 0].any(axis=0)
        return ranked[~is_implied]


class History(Tracker):
    """Serves any formula: it keeps the truth of its signals since the oldest open obligation, and evaluates that.

    Args:
        node: The formula.
        length: The most steps for which an obligation stays open.
    """

    def __init__(self, node: Node, length: int) -> None:
        self.node = node
        self.length = length
        self._leaves = leaves(node)
        self._record = 1 + len(self._leaves)
        """The bits of one step: whether its obligation is open, and each signal."""
        self.order = (0,) * -(-length * self._record // WORD)
        self.memories = math.inf

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: Step) -> np.ndarray:
        violated = np.zeros(len(begins), bool)
        rows = np.flatnonzero(begins | memory.any(axis=0))
        if not len(rows):
            return violated
        newest = np.vstack([begins[rows], step.truth[self._leaves][:, rows]])
        records = np.concatenate([self._unpack(memory[:, rows]), newest[None]])
        is_open = records[:, 0]
        signals = {leaf: 2 * records[:, 1 + k].astype(np.int8) - 1 for k, leaf in enumerate(self._leaves)}
        truth = values(self.node, Traces(signals, len(records), 1, future=step.remaining), len(records))
        violated[rows] = (is_open & (truth < 0)).any(axis=0)
        is_open &= truth == 0
        records &= np.logical_or.accumulate(is_open, axis=0)[:, None]
        memory[:, rows] = self._pack(records)
        return violated

    def _unpack(self, memory: np.ndarray) -> np.ndarray:
        """``(T, record, n)`` booleans, oldest first, back to the oldest open obligation of any row."""
        used = np.flatnonzero(memory.any(axis=1)).max(initial=-1) + 1
        words = np.ascontiguousarray(memory[:used].T, "<u4")
        steps = min(-(-used * WORD // self._record), self.length)
        bits = np.zeros((steps * self._record, len(words)), bool)
        found = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").T[: len(bits)]
        bits[: len(found)] = found
        return bits.reshape(steps, self._record, len(words))[::-1]

    def _pack(self, records: np.ndarray) -> np.ndarray:
        """``(width, n)`` words, with the newest step in the lowest bits."""
        count = records.shape[2]
        bits = records[::-1][: self.length].reshape(-1, count)
        packed = np.packbits(bits.T, axis=1, bitorder="little")
        octets = np.zeros((count, self.width * WORD // 8), np.uint8)
        octets[:, : packed.shape[1]] = packed
        return octets.view("<u4").T
