"""Trackers for obligations that overlap in time and that no single counter can stand for."""

from __future__ import annotations

import math

import numpy as np

from safegym.specs.temporal.core import Node, leaves
from safegym.specs.temporal.obligations import WORD_BITS, NegationTracker, StepTruth, Tracker
from safegym.specs.temporal.robustness import Traces, values


class PoolTracker(Tracker):
    """Keeps the memory of each open obligation in a slot of its own.

    The slots are sorted from easy to hard, and an obligation is dropped if the next one implies it.

    Args:
        single: Tracks one obligation.
        capacity: The most that can be open and distinct at one step.
    """

    def __init__(self, single: NegationTracker, capacity: int) -> None:
        self.single = single
        self.capacity = capacity
        self.order = single.order * capacity
        self.max_memories = math.inf
        self._signs = np.array(single.order)

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        width = self.single.width
        count = len(begins)

        # Gather the open obligations of all episodes, and then the new ones, as the columns of one batch.
        # Number j of slot s of episode r is at the flat index (s * width + j) * count + r.
        offsets = np.arange(width)[:, None] * count
        used = np.count_nonzero(memory[::width].any(axis=1))
        old_rows, slots = np.nonzero(memory[: used * width : width].T > 0)
        rows = np.concatenate([old_rows, np.flatnonzero(begins)])
        entries = np.zeros((width, len(rows)))
        entries[:, : len(slots)] = memory.take(slots * width * count + old_rows + offsets)
        memory[: used * width] = 0

        # Advance them all. An episode is violated if any of its obligations is.
        is_new = np.arange(len(rows)) >= len(slots)
        violated = np.zeros(count, bool)
        violated[rows[self.single.advance(entries, is_new, step.take(rows))]] = True

        # Write back those that are still open and not implied, into the first slots of their episodes.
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
        same_episode = np.diff(rows[ranked]) == 0
        next_is_no_easier = (gains >= 0).all(axis=0)
        unordered_differ = gains[self._signs == 0].any(axis=0)
        is_implied[:-1] = same_episode & next_is_no_easier & ~unordered_differ
        return ranked[~is_implied]


class HistoryTracker(Tracker):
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
        self.order = (0,) * math.ceil(length * self._record / WORD_BITS)
        self.max_memories = math.inf

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        violated = np.zeros(len(begins), bool)
        rows = np.flatnonzero(begins | memory.any(axis=0))
        if not len(rows):
            return violated
        newest = np.vstack([begins[rows], step.truth[self._leaves][:, rows]])
        records = np.concatenate([self._unpack(memory[:, rows]), newest[None]])
        is_open = records[:, 0]
        # Three-valued logic: 1 is true, -1 is false, and 0 depends on steps still to come.
        signals = {leaf: 2 * records[:, 1 + k].astype(np.int8) - 1 for k, leaf in enumerate(self._leaves)}
        truth = values(self.node, Traces(signals, len(records), 1, future=step.remaining), len(records))
        violated[rows] = (is_open & (truth < 0)).any(axis=0)
        is_open &= truth == 0
        # Forget the steps before the oldest obligation that is still open.
        records &= np.logical_or.accumulate(is_open, axis=0)[:, None]
        memory[:, rows] = self._pack(records)
        return violated

    def _unpack(self, memory: np.ndarray) -> np.ndarray:
        """``(T, record, n)`` booleans, oldest first, back to the oldest open obligation of any row."""
        used = np.flatnonzero(memory.any(axis=1)).max(initial=-1) + 1
        words = np.ascontiguousarray(memory[:used].T, "<u4")
        steps = min(math.ceil(used * WORD_BITS / self._record), self.length)
        bits = np.zeros((steps * self._record, len(words)), bool)
        found = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").T[: len(bits)]
        bits[: len(found)] = found
        return bits.reshape(steps, self._record, len(words))[::-1]

    def _pack(self, records: np.ndarray) -> np.ndarray:
        """``(width, n)`` words, with the newest step in the lowest bits."""
        count = records.shape[2]
        bits = records[::-1][: self.length].reshape(-1, count)
        packed = np.packbits(bits.T, axis=1, bitorder="little")
        octets = np.zeros((count, self.width * WORD_BITS // 8), np.uint8)
        octets[:, : packed.shape[1]] = packed
        return octets.view("<u4").T
