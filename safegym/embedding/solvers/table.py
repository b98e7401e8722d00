"""Backward recursion over a fixed set of nodes: V_k = r + P V_{k+1}."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from safegym.embedding.learning.members import MEMBERS
from safegym.embedding.memory import reserve
from safegym.embedding.safety import SUCCESS, UNDECIDED, UNKNOWN
from safegym.embedding.solvers.ends import ends
from safegym.embedding.solvers.paths import SimulatedSafety, Walker
from safegym.specs import Outcome


class Nodes(Protocol):
    """M states. The index M stands for all that lies outside them."""

    def __len__(self) -> int: ...

    def locate(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``(c, n)`` indices and weights of the nodes that make up each of the states ``(n, d)``."""


def blank_values(nodes: Nodes, horizon: int, copies: int = 1) -> np.ndarray:
    """``(N + 1, M + 1, 3)`` shares of a state that is open at each step and node. The last node is unknown."""
    size = 12 * copies * (horizon + 1) * (len(nodes) + 1)
    reserve(size, f"A table of {len(nodes):,} states and {horizon:,} steps", "Shorten the horizon")
    values = np.zeros((horizon + 1, len(nodes) + 1, 3), np.float32)
    values[:, -1, UNKNOWN] = 1
    return values


def interpolate(nodes: Nodes, values: np.ndarray, states: np.ndarray) -> np.ndarray:
    """``(..., n)`` from values ``(..., M + 1)``."""
    indices, weights = nodes.locate(states)
    return (values.take(indices, axis=-1) * weights).sum(axis=-2)


@dataclass(frozen=True)
class Backup:
    """One step from each of R pairs of a node and an action."""

    decided: np.ndarray
    """``(R, 3)`` shares that the step itself settles."""
    onward: Any
    """Sparse ``(R, M + 1)`` probabilities of going on from each node."""

    @classmethod
    def of(
        cls, nodes: Nodes, starts: np.ndarray, chances: np.ndarray, states: np.ndarray, outcome: np.ndarray
    ) -> Backup:
        """Pair r has the successors ``starts[r] : starts[r + 1]``. What their chances leave of 1 is unknown."""
        sums = sparse.csr_array((chances, np.arange(len(chances)), starts), (len(starts) - 1, len(chances)))
        decided = np.empty((len(starts) - 1, 3), np.float32)
        decided[:, SUCCESS], decided[:, UNDECIDED] = (
            sums @ (outcome == o) for o in (Outcome.SUCCESS, Outcome.UNDECIDED)
        )
        decided[:, UNKNOWN] = np.maximum(1 - sums.sum(axis=1), 0)
        going = np.flatnonzero(outcome == Outcome.OPEN)
        indices, weights = nodes.locate(states.T.take(going, axis=1).T)
        entries = (
            (weights * chances.take(going)).T.ravel(),
            indices.T.ravel(),
            len(indices) * going.searchsorted(starts),
        )
        return cls(decided, sparse.csr_array(entries, (len(decided), len(nodes) + 1)))

    def __call__(self, later: np.ndarray) -> np.ndarray:
        """``(R, 3)`` shares, from ``(M + 1, 3)`` shares one step later."""
        return self.decided + self.onward @ later


class TableSafety(SimulatedSafety):
    """``solve(member)`` fills ``blank_values``. ``slack`` is the error of interpolation."""

    def __init__(self, walker: Walker, nodes: Nodes, solve: Callable[[int], np.ndarray], slack: float) -> None:
        super().__init__(walker)
        self.nodes = nodes
        self.solve = solve
        self.slack = slack

    @cached_property
    def values(self) -> np.ndarray:
        return self.solve(0)

    @cached_property
    def _members(self) -> np.ndarray:
        blank_values(self.nodes, self.spec.horizon, MEMBERS)
        return np.array([self.values, *map(self.solve, range(1, MEMBERS))])

    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        return interpolate(self.nodes, self.values[step].T, states)

    def _ends(self, states: np.ndarray, step: int) -> np.ndarray:
        at_nodes = ends(self._members[:, step].swapaxes(1, 2), self.walker.process, step, self.slack)
        return interpolate(self.nodes, at_nodes, states)


@dataclass(frozen=True)
class TableChoice:
    """The candidate of the node that weighs most."""

    nodes: Nodes
    table: np.ndarray
    """``(N, M + 1)`` indices."""

    def __call__(self, states: np.ndarray, step: int) -> np.ndarray:
        indices, weights = self.nodes.locate(states)
        return self.table[step].take(np.take_along_axis(indices, weights.argmax(axis=0)[None], axis=0)[0])
