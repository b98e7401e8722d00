"""The sparse form that every solver works on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from safegym.tabular.numerics.jit import ScalarLazyJit

ROUNDOFF = 2.0**-53
"""The unit roundoff of a float: the largest relative error of one operation."""
TINY = float(np.finfo(float).tiny)
"""The least value reported where the true one is positive, so that an underflow never reads as "impossible"."""
_LOCALITY_SAMPLES = 64
_NEAR_FRACTION = 12
"""``Choices.is_local`` looks at about 64 rows, and calls a move near if it spans under 1/12 of the states."""


@dataclass(frozen=True, eq=False)
class Choices:
    """An MDP in compressed sparse rows: each *row* is one action of one state. A *chain* has one row a state.

    A row moves to other states, or leaves the system with probability ``exit``. The rest of its probability is a
    self-loop and is never read, so no 1 - p is ever formed and a tiny exit keeps all its digits. A deterministic policy
    is an array with one row for each state.

    Attributes:
        owner: ``(rows,)``, ascending: the state of each row.
        indptr: ``(rows + 1,)``: where each row's entries begin.
        indices: The next state of each entry.
        data: The probability of each entry.
        exit: ``(rows,)``: the probability of leaving the system.
        size: The number of states.
    """

    owner: np.ndarray
    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    exit: np.ndarray
    size: int

    @classmethod
    def of(cls, matrix: sparse.csr_array, exit: np.ndarray, owner: np.ndarray | None = None) -> Choices:
        """From a ``(rows, size)`` matrix, and each row's exit and state. By default all states have as many rows."""
        rows, size = matrix.shape
        if owner is None:
            owner = np.repeat(np.arange(size, dtype=np.int32), rows // max(size, 1))
        indptr = matrix.indptr.astype(np.int32, copy=False)
        indices = matrix.indices.astype(np.int32, copy=False)
        return cls(owner, indptr, indices, matrix.data, exit, size)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """``indptr``, ``indices``, ``data`` and ``exit`` for Numba. Unsigned indices save it a sign test."""
        return self.indptr.view(np.uint32), self.indices.view(np.uint32), self.data, self.exit

    @cached_property
    def first(self) -> np.ndarray:
        """``(size + 1,)``: where each state's rows begin."""
        return _first_rows(self.owner, self.size)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """The ``(rows, size)`` transition matrix, which shares this object's arrays."""
        return sparse.csr_array((self.data, self.indices, self.indptr), shape=(len(self.owner), self.size))

    @cached_property
    def sources(self) -> tuple[np.ndarray, np.ndarray]:
        """For each state, the rows that can move to it, as pointers and indices."""
        return _transpose(self.indptr, self.indices, self.size)

    @cached_property
    def predecessors(self) -> tuple[np.ndarray, np.ndarray]:
        """For each state, the states that can move to it, as pointers and indices."""
        return _transpose(self.indptr[self.first], self.indices, self.size)

    @cached_property
    def outflow(self) -> np.ndarray:
        """``(rows,)``: the probability of not staying put, if no self-loop is stored, as after ``select``."""
        return self.mean(np.ones(self.size)) + self.exit

    def mean(self, values: np.ndarray) -> np.ndarray:
        """``(rows,)``: the mean Σ p_j x_j after each row, for ``(size,)`` numbers or booleans. An exit is 0."""
        return self.matrix @ values.astype(float, copy=False)

    @cached_property
    def is_local(self) -> bool:
        """Whether most moves go to a state whose index is near, as on a lattice."""
        sample = slice(None, None, len(self.owner) // _LOCALITY_SAMPLES + 1)
        targets = self.indices.take(self.indptr[:-1][sample], mode="clip") if len(self.indices) else 0
        near = np.abs(targets - self.owner[sample]) < self.size / _NEAR_FRACTION
        return bool(2 * np.count_nonzero(near) > len(near))

    def select(self, rows: np.ndarray, label: np.ndarray) -> Choices:
        """Keep some rows and renumber the states. Self-loops are dropped.

        Args:
            rows: The distinct indices of the rows to keep, ordered so that the labels of their states ascend.
            label: ``(size,)``: the new number of each state. States that share one merge, and a move to a state
                labelled -1 becomes an exit.
        """
        label = label.astype(np.int32, copy=False)
        owner = label[self.owner[rows]]
        indptr = np.zeros(len(rows) + 1, np.int32)
        indices = np.empty(len(self.indices), np.int32)
        data = np.empty(len(self.data))
        exit = np.empty(len(rows))
        _select(*self.arrays, rows.astype(np.int64, copy=False), owner, label, (indptr, indices, data, exit))
        return Choices(owner, indptr, indices[: indptr[-1]], data[: indptr[-1]], exit, int(label.max(initial=-1)) + 1)

    def within(self, states: np.ndarray, allowed: np.ndarray | bool = True) -> tuple[Choices, np.ndarray]:
        """The system on a mask of states, and the indices of the allowed rows that it keeps."""
        rows = np.flatnonzero(states[self.owner] & allowed)
        return self.select(rows, np.where(states, np.cumsum(states) - 1, -1)), rows

    def follow(self, policy: np.ndarray) -> Choices:
        """The chain of a policy, given as one row for each state."""
        matrix = self.matrix[policy]
        first = np.arange(self.size + 1, dtype=np.int32)
        chain = Choices.of(matrix, self.exit[policy], first[:-1])
        # Fills the cached properties, which policy iteration would otherwise compute anew for every policy.
        vars(chain).update(matrix=matrix, first=first, is_local=self.is_local, outflow=self.outflow[policy])
        return chain

    def mix(self, weights: np.ndarray) -> Choices:
        """The chain of a policy, given as ``(rows,)`` probabilities."""
        indptr, indices, data, exit = _mix(*self.arrays, self.first, weights.astype(float, copy=False))
        return Choices(np.arange(self.size, dtype=np.int32), indptr, indices, data, exit, self.size)

    def advantage(self, cost: np.ndarray, terms: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The advantage c + Px - x of each row, which is the residual of the Bellman equation.

        It is summed as c + Σ p_j (x_j - x_i), so the error is relative to the local differences of x, not to x.

        Args:
            cost: c, ``(rows,)``.
            terms: ``(size,)`` arrays whose exact sum is x. Several give x more digits than one float has.

        Returns:
            ``(rows,)`` advantages, and ``(rows,)`` bounds on their rounding errors.
        """
        value = cost.astype(float)
        rounding = np.zeros(len(cost))
        for term in terms:
            add_drift(*self.arrays, self.owner, term, value, rounding, ROUNDOFF)
        return value, rounding


def add_exactly(terms: list[np.ndarray], extra: np.ndarray) -> list[np.ndarray]:
    """Add ``extra`` to a sum of arrays without rounding (Knuth's two-sum), with the leading digits first."""
    terms = [*terms, extra]
    for lead in range(len(terms) - 1):
        for k in range(len(terms) - 1, lead, -1):
            total = terms[k - 1] + terms[k]
            absorbed = total - terms[k - 1]
            rounding_error = (terms[k - 1] - (total - absorbed)) + (terms[k] - absorbed)
            terms[k - 1] = total
            terms[k] = rounding_error
    return terms


@ScalarLazyJit
def add_drift(
    indptr: Any, indices: Any, data: Any, exit: Any, owner: Any, x: Any, value: Any, rounding: Any, roundoff: Any
) -> None:
    """Add Px - x to ``value`` and a bound on its rounding error to ``rounding``, in place, for each row.

    The bound counts one ``roundoff`` of the terms' magnitudes for each entry of the row and three more, and two of the
    updated value.
    """
    for row in range(len(owner)):
        own_value = x[owner[row]]
        total = -exit[row] * own_value
        magnitude = abs(total)
        for k in range(indptr[row], indptr[row + 1]):
            change = data[k] * (x[indices[k]] - own_value)
            total += change
            magnitude += abs(change)
        value[row] += total
        rounding[row] += roundoff * (magnitude * int(indptr[row + 1] - indptr[row] + 3) + 2 * abs(value[row]))


@ScalarLazyJit
def _first_rows(owner: Any, size: int) -> Any:
    """``Choices.first``, in a third of the time that NumPy takes to count and add up."""
    first = np.zeros(size + 1, np.int32)
    for row in range(len(owner)):
        first[owner[row] + 1] = row + 1
    end = 0
    for state in range(size + 1):  # for states with no row
        end = max(end, first[state])
        first[state] = end
    return first


@ScalarLazyJit
def _select(indptr: Any, indices: Any, data: Any, exit: Any, rows: Any, owner: Any, label: Any, out: Any) -> None:
    """Write the arrays of ``Choices.select`` to ``out``. ``owner`` holds the new state of each row that is kept."""
    new_indptr, new_indices, new_data, new_exit = out
    count = 0
    for new_row in range(len(rows)):
        row = rows[new_row]
        state = owner[new_row]
        row_exit = exit[row]
        for k in range(indptr[row], indptr[row + 1]):
            target = label[indices[k]]
            # Always written, and kept only if ``count`` moves on, which saves a branch.
            new_indices[count] = target
            new_data[count] = data[k]
            row_exit += data[k] * (target < 0)
            count += (target >= 0) & (target != state)
        new_indptr[new_row + 1] = count
        new_exit[new_row] = row_exit


def _transpose(indptr: np.ndarray, indices: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The sparsity pattern of the transpose, with no repeats, as unsigned pointers and indices."""
    pattern = sparse.csr_array((np.ones(len(indices), bool), indices, indptr), shape=(len(indptr) - 1, size)).tocsc()
    pattern.sum_duplicates()
    return pattern.indptr.astype(np.uint32), pattern.indices.astype(np.int32, copy=False).view(np.uint32)


@ScalarLazyJit
def _mix(indptr: Any, indices: Any, data: Any, exit: Any, first: Any, weights: Any) -> Any:
    """The arrays of ``Choices.mix``: each state's rows, weighted and added up."""
    size = len(first) - 1
    capacity = 0
    for row in range(len(weights)):
        capacity += (int(indptr[row + 1]) - int(indptr[row])) * int(weights[row] > 0)
    new_indptr = np.zeros(size + 1, np.int32)
    new_indices = np.empty(capacity, np.int32)
    written_at = np.zeros(size, np.int32)  # 1 + where each next state was last written, to merge repeats within a row
    new_data = np.empty(capacity, np.float64)
    new_exit = np.zeros(size, np.float64)
    count = 0
    for state in range(size):
        begin = count
        for row in range(first[state], first[state + 1]):
            if weights[row] > 0:
                new_exit[state] += weights[row] * exit[row]
                for k in range(indptr[row], indptr[row + 1]):
                    if written_at[indices[k]] > begin:
                        new_data[written_at[indices[k]] - 1] += weights[row] * data[k]
                    else:
                        new_indices[count] = indices[k]
                        new_data[count] = weights[row] * data[k]
                        count += 1
                        written_at[indices[k]] = count
        new_indptr[state + 1] = count
    return new_indptr, new_indices[:count], new_data[:count], new_exit
