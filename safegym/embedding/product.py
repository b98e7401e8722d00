"""Product states: rows ``(n, d + w)`` of a state followed by the monitor's memory, once it has read that state.

They are Markov for any spec, so the solvers take them wherever they take states. With no memory, they are the states.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MAX_MEMORY_COLUMNS = 32
"""The most columns of memory that a network reads. A wide memory is mostly slots that are seldom used."""
_LARGEST_INPUT = 4.0
"""A network's inputs are clipped at this many standard deviations."""


def product(states: np.ndarray, memory: np.ndarray, width: int) -> np.ndarray:
    """Join states and the monitor's memory into product states.

    Args:
        states: ``(n, d)`` states.
        memory: The monitor's memory once it has read them, with n rows. A monitor adds columns for ``prev`` as it runs;
            those that it has yet to add become 0.
        width: w, the full width of the memory.

    Returns:
        ``(n, d + w)`` product states. With w = 0, ``states`` itself.
    """
    if not width:
        return states
    rows = np.zeros((len(states), states.shape[1] + width))
    rows[:, : states.shape[1]] = states
    rows[:, states.shape[1] : states.shape[1] + memory.shape[1]] = memory[:, :width]
    return rows


def nearest_memories(visited: np.ndarray, states: np.ndarray, count: int) -> np.ndarray:
    """Plausible memories for states whose own memory is not known: those of the nearest visited states.

    Args:
        visited: ``(p, d + w)`` product states of simulated or logged episodes.
        states: ``(n, d)`` states.
        count: The number of memories for each state. They repeat if p is smaller.

    Returns:
        ``(n * count, w)`` memories, with those of each state together.
    """
    from scipy.spatial import KDTree

    known = visited[:, : states.shape[1]]
    scale = np.where(np.ptp(known, axis=0) > 0, known.std(axis=0), 1)
    # The clip keeps squared distances finite.
    queries = np.nan_to_num(states / scale).clip(-1e100, 1e100)
    ranks = 1 + np.arange(count) % len(visited)
    _, neighbours = KDTree(known / scale).query(queries, ranks)
    return visited[neighbours.ravel(), states.shape[1] :]


@dataclass(frozen=True, eq=False)
class MemoryInputs:
    """From memory to a network's inputs: each column at unit scale, and whether it is 0, where values jump.

    Attributes:
        columns: ``(k,)`` indices, among the product state's, of the memory's columns that vary.
        centre: ``(k,)`` their means.
        scale: ``(k,)`` their standard deviations.
    """

    columns: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, examples: np.ndarray, size: int) -> MemoryInputs:
        """Choose the columns that most often differ from their median, in ``(n, size + w)`` product states."""
        memory = np.nan_to_num(examples[:, size:], posinf=0, neginf=0)
        unusual = (memory != np.median(memory, axis=0)).sum(axis=0)
        columns = np.argsort(-unusual, kind="stable")[: min(np.count_nonzero(unusual), MAX_MEMORY_COLUMNS)]
        return cls(size + columns, memory[:, columns].mean(axis=0), memory[:, columns].std(axis=0))

    @property
    def width(self) -> int:
        return 2 * len(self.columns)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """``(width, n)`` inputs for ``(n, d + w)`` product states."""
        memory = states[:, self.columns]
        scaled = np.nan_to_num((memory - self.centre) / self.scale).clip(-_LARGEST_INPUT, _LARGEST_INPUT)
        return np.vstack([scaled.T, memory.T != 0], dtype=np.float32)
