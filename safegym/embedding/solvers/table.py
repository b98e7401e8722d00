"""Backward recursion over a fixed set of nodes: V_k = r + P V_{k+1}."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE
from safegym.embedding.memory_limit import check_memory
from safegym.embedding.safety import SUCCESS, UNDECIDED, UNKNOWN
from safegym.embedding.solvers.interval import ensemble_interval
from safegym.embedding.solvers.simulator import SimulatedSafety, Simulator
from safegym.specs import Outcome


class NodeSet(Protocol):
    """M states. The index M stands for all that lies outside them."""

    def __len__(self) -> int: ...

    def locate(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``(c, n)`` indices and weights of the nodes that make up each of the states ``(n, d)``."""


def check_table_memory(nodes: NodeSet, horizon: int, copies: int) -> None:
    """Raise ``LimitError`` unless so many copies of a value table fit in memory."""
    bytes_per_entry = 3 * 4  # three shares in single precision
    size = bytes_per_entry * copies * (horizon + 1) * (len(nodes) + 1)
    check_memory(size, f"A table of {len(nodes):,} states and {horizon:,} steps", "Shorten the horizon")


def empty_value_table(nodes: NodeSet, horizon: int) -> np.ndarray:
    """``(N + 1, M + 1, 3)`` zeros, for the shares of an open state at each step and node. Node M is all unknown."""
    check_table_memory(nodes, horizon, copies=1)
    values = np.zeros((horizon + 1, len(nodes) + 1, 3), np.float32)
    values[:, -1, UNKNOWN] = 1
    return values


def interpolate(nodes: NodeSet, values: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Evaluate a table between its nodes.

    Args:
        nodes: M nodes.
        values: ``(..., M + 1)`` values at them. The last is for states outside.
        states: ``(n, d)`` states.

    Returns:
        ``(..., n)`` weighted means of the values at each state's nodes.
    """
    indices, weights = nodes.locate(states)
    return (values.take(indices, axis=-1) * weights).sum(axis=-2)


@dataclass(frozen=True)
class Backup:
    """The Bellman backup V ↦ r + P V, for R pairs of a node and an action. r is ``decided``, and P is ``onward``."""

    decided: np.ndarray
    """``(R, 3)`` shares that the step itself settles."""
    onward: Any
    """Sparse ``(R, M + 1)`` probabilities of going on from each node."""

    @classmethod
    def of(
        cls, nodes: NodeSet, starts: np.ndarray, probabilities: np.ndarray, states: np.ndarray, outcome: np.ndarray
    ) -> Backup:
        """Build the backup from p sampled or logged successors.

        Args:
            nodes: The nodes on which the next step's values are given.
            starts: ``(R + 1,)`` offsets. Pair r has the successors ``starts[r] : starts[r + 1]``.
            probabilities: ``(p,)`` their probabilities. What those of a pair leave of 1 is unknown.
            states: ``(p, d + w)`` their product states.
            outcome: ``(p,)`` their ``Outcome`` values.
        """
        # Multiplying by this matrix takes the expectation over each pair's successors.
        sums = sparse.csr_array(
            (probabilities, np.arange(len(probabilities)), starts), (len(starts) - 1, len(probabilities))
        )
        decided = np.empty((len(starts) - 1, 3), np.float32)
        decided[:, SUCCESS] = sums @ (outcome == Outcome.SUCCESS)
        decided[:, UNDECIDED] = sums @ (outcome == Outcome.UNDECIDED)
        decided[:, UNKNOWN] = np.maximum(1 - sums.sum(axis=1), 0)
        open_rows = np.flatnonzero(outcome == Outcome.OPEN)
        indices, weights = nodes.locate(states.T.take(open_rows, axis=1).T)
        entries = (weights * probabilities.take(open_rows)).T.ravel()
        row_starts = len(indices) * open_rows.searchsorted(starts)
        onward = sparse.csr_array((entries, indices.T.ravel(), row_starts), (len(decided), len(nodes) + 1))
        return cls(decided, onward)

    def __call__(self, later: np.ndarray) -> np.ndarray:
        """``(R, 3)`` shares, from ``(M + 1, 3)`` shares one step later."""
        return self.decided + self.onward @ later


class TableSafety(SimulatedSafety):
    """A safety function that is interpolated from a table of values.

    Args:
        simulator: Holds the process and runs the policy.
        nodes: The table's states.
        solve: Maps a member of the ensemble to its filled ``empty_value_table``.
        solver_error: The error of interpolation, for the interval.
    """

    def __init__(
        self, simulator: Simulator, nodes: NodeSet, solve: Callable[[int], np.ndarray], solver_error: float
    ) -> None:
        super().__init__(simulator)
        self.nodes = nodes
        self.solve = solve
        self.solver_error = solver_error

    @cached_property
    def values(self) -> np.ndarray:
        return self.solve(0)

    @cached_property
    def _ensemble_values(self) -> np.ndarray:
        check_table_memory(self.nodes, self.spec.horizon, copies=ENSEMBLE_SIZE)
        return np.array([self.values, *map(self.solve, range(1, ENSEMBLE_SIZE))])

    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        return interpolate(self.nodes, self.values[step].T, states)

    def _interval(self, states: np.ndarray, step: int) -> np.ndarray:
        at_nodes = ensemble_interval(
            self._ensemble_values[:, step].swapaxes(1, 2), self.simulator.process, step, self.solver_error
        )
        return interpolate(self.nodes, at_nodes, states)


@dataclass(frozen=True)
class TableChoice:
    """A ``Choice`` from a table: each state takes the candidate of its nearest node."""

    nodes: NodeSet
    table: np.ndarray
    """``(N, M + 1)`` indices."""

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        indices, weights = self.nodes.locate(states)
        return self.table[step].take(np.take_along_axis(indices, weights.argmax(axis=0)[None], axis=0)[0])
