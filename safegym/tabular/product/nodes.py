"""Numbers for the nodes of a product. A node is a state together with a row of a monitor's memory."""

from __future__ import annotations

import numpy as np


class NodeIndex:
    """Numbers nodes in the order in which they are added.

    Two memories are the same only if their bits are, so no rounding can merge episodes that a spec tells apart. Columns
    of zeros at the end do not count, since a monitor's memory widens when ``prev`` first meets a value.

    Attributes:
        states: ``(N,)``: the state of each node.
        memories: ``(M, w)``: the distinct memories.
    """

    def __init__(self, n_states: int) -> None:
        self.states = np.zeros(0, np.int64)
        self.memories = np.zeros((0, 0))
        self._n_states = n_states
        self._memory_numbers: dict[bytes, int] = {}
        self._memory_of = np.zeros(0, np.int64)
        self._keys = np.zeros(0, np.int64)
        """``memory's number * S + state`` of each node, ascending."""
        self._numbers = np.zeros(0, np.int64)
        """The node that has each of those keys."""

    def __len__(self) -> int:
        return len(self.states)

    def memory(self, nodes: np.ndarray) -> np.ndarray:
        """``(n, w)``: the memories of ``(n,)`` nodes."""
        return self.memories[self._memory_of[nodes]]

    def find(self, states: np.ndarray, memory: np.ndarray) -> np.ndarray:
        """``(n,)`` numbers of the nodes with ``(n,)`` states and ``(n, w)`` memories; -1 where there is none."""
        rows, inverse = _distinct(memory)
        numbers = np.array([self._memory_numbers.get(_as_bytes(row), -1) for row in rows], np.int64)
        return self._look_up(numbers[inverse] * self._n_states + states)

    def add(self, states: np.ndarray, memory: np.ndarray) -> np.ndarray:
        """As ``find``, after numbering the nodes that are new."""
        keys = self._add_memories(memory) * self._n_states + states
        numbers = self._look_up(keys)
        is_new = numbers < 0
        if not is_new.any():
            return numbers
        fresh, inverse = np.unique(keys[is_new], return_inverse=True)
        numbers[is_new] = len(self) + inverse
        places = self._keys.searchsorted(fresh)
        self._keys = np.insert(self._keys, places, fresh)
        self._numbers = np.insert(self._numbers, places, len(self) + np.arange(len(fresh)))
        self._memory_of = np.append(self._memory_of, fresh // self._n_states)
        self.states = np.append(self.states, fresh % self._n_states)
        return numbers

    def _add_memories(self, memory: np.ndarray) -> np.ndarray:
        """``(n,)`` numbers of ``(n, w)`` memories, after numbering those that are new."""
        rows, inverse = _distinct(memory)
        known = self._memory_numbers
        numbers = np.array([known.setdefault(_as_bytes(row), len(known)) for row in rows], np.int64)
        fresh = rows[numbers >= len(self.memories)]
        if len(fresh):
            width = max(self.memories.shape[1], fresh.shape[1])
            self.memories = np.vstack([with_width(self.memories, width), with_width(fresh, width)])
        return numbers[inverse]

    def _look_up(self, keys: np.ndarray) -> np.ndarray:
        """``(n,)`` numbers of the nodes with these keys; -1 where there is none."""
        if not len(self._keys):
            return np.full(len(keys), -1)
        has_gaps = self._keys[-1] >= len(self._keys)  # otherwise each key is its own place, and needs no search
        places = np.clip(self._keys.searchsorted(keys) if has_gaps else keys, 0, len(self._keys) - 1)
        return np.where(self._keys[places] == keys, self._numbers[places], -1)


def with_width(memory: np.ndarray, width: int) -> np.ndarray:
    """``(n, width)``: the memory, cut or filled up with zeros."""
    if memory.shape[1] >= width:
        return memory[:, :width]
    return np.hstack([memory, np.zeros((len(memory), width - memory.shape[1]))])


def _as_bytes(row: np.ndarray) -> bytes:
    """A memory as a dictionary key, without the zeros at its end."""
    return row.tobytes().rstrip(b"\0")


def _distinct(memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``(m, w)`` distinct rows, and the ``(n,)`` place of each row among them."""
    bits = np.asarray(memory, float).view(np.int64)
    varying = bits[:, (bits != bits[:1]).any(axis=0)]
    if not varying.size:
        return memory[:1], np.zeros(len(memory), np.intp)
    order = np.lexsort(varying.T)
    ranked = varying[order]
    is_first = np.append(True, (ranked[1:] != ranked[:-1]).any(axis=1))
    inverse = np.empty(len(memory), np.intp)
    inverse[order] = is_first.cumsum() - 1
    return memory[order[is_first]], inverse
