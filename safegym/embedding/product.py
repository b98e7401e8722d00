"""Product states: rows ``(n, d + w)`` of a state followed by the monitor's memory, once it has read that state.

They are Markov for any spec, so the solvers take them wherever they take states. With no memory, they are the states.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MOST_COLUMNS = 32
"""Of memory, that a network reads. A wide memory is mostly slots that are seldom used."""
_LARGEST_INPUT = 4.0


def product(states: np.ndarray, memory: np.ndarray, width: int) -> np.ndarray:
    """``(n, d + width)`` product states. The columns that a monitor has yet to add for ``prev`` are 0."""
    if not width:
        return states
    rows = np.zeros((len(states), states.shape[1] + width))
    rows[:, : states.shape[1]] = states
    rows[:, states.shape[1] : states.shape[1] + memory.shape[1]] = memory[:, :width]
    return rows


def nearest_memories(visited: np.ndarray, states: np.ndarray, count: int) -> np.ndarray:
    """``(n count, w)``: for each of ``(n, d)`` states, the memories of the nearest ``(m, d + w)`` product states."""
    from scipy.spatial import KDTree

    known = visited[:, : states.shape[1]]
    scale = np.where(np.ptp(known, axis=0) > 0, known.std(axis=0), 1)
    queries = np.nan_to_num(states / scale).clip(-1e100, 1e100)
    ranks = 1 + np.arange(count) % len(visited)
    return visited[KDTree(known / scale).query(queries, ranks)[1].ravel(), states.shape[1] :]


@dataclass(frozen=True, eq=False)
class MemoryInputs:
    """From memory to a network's inputs: each column at unit scale, and whether it is 0, where values jump.

    Attributes:
        columns: ``(k,)`` indices, among the product state's, of the memory's columns that vary.
        centre: ``(k,)``.
        scale: ``(k,)``.
    """

    columns: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, examples: np.ndarray, size: int) -> MemoryInputs:
        """From ``(n, size + w)`` product states."""
        memory = np.nan_to_num(examples[:, size:], posinf=0, neginf=0)
        unusual = (memory != np.median(memory, axis=0)).sum(axis=0)
        columns = np.argsort(-unusual, kind="stable")[: min(np.count_nonzero(unusual), MOST_COLUMNS)]
        return cls(size + columns, memory[:, columns].mean(axis=0), memory[:, columns].std(axis=0))

    @property
    def width(self) -> int:
        return 2 * len(self.columns)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """``(width, n)`` inputs for ``(n, d + w)`` product states."""
        memory = states[:, self.columns]
        scaled = np.nan_to_num((memory - self.centre) / self.scale).clip(-_LARGEST_INPUT, _LARGEST_INPUT)
        return np.vstack([scaled.T, memory.T != 0], dtype=np.float32)
