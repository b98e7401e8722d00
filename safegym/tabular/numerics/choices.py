"""The sparse form that every solver works on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from safegym.tabular.numerics.jit import Kernel

ROUNDOFF = 2.0**-53


@dataclass(frozen=True, eq=False)
class Choices:
    """States that each own some rows, one for each action. A chain has one row a state.

    A row moves to other states, or leaves the system with probability ``exit``. The rest of its probability stays
    put and is never read, so no 1 - p is ever formed and a tiny exit keeps all its digits.
    """

    owner: np.ndarray
    """``(rows,)``, ascending: the state of each row."""
    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    exit: np.ndarray
    size: int

    @classmethod
    def of(cls, matrix: sparse.csr_array, exit: np.ndarray) -> Choices:
        """From a matrix with the same number of rows for each state."""
        rows, size = matrix.shape
        owner = np.repeat(np.arange(size, dtype=np.int32), rows // max(size, 1))
        indptr, indices = (part.astype(np.int32, copy=False) for part in (matrix.indptr, matrix.indices))
        return cls(owner, indptr, indices, matrix.data, exit, size)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For compiled loops, in which an unsigned index saves the test for a negative one."""
        return self.indptr.view(np.uint32), self.indices.view(np.uint32), self.data, self.exit

    @cached_property
    def first(self) -> np.ndarray:
        """``(size + 1,)``: where each state's rows begin."""
        return np.concatenate([[0], np.cumsum(np.bincount(self.owner, minlength=self.size))])

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return sparse.csr_array((self.data, self.indices, self.indptr), shape=(len(self.owner), self.size))

    @cached_property
    def sources(self) -> tuple[np.ndarray, np.ndarray]:
        """For each state, the rows that can move to it, as pointers and indices."""
        return _transpose(*self.arrays[:2], self.size)

    @cached_property
    def outflow(self) -> np.ndarray:
        """``(rows,)``: the probability of not staying put. For a system that ``select`` made."""
        return self.mean(np.ones(self.size)) + self.exit

    def mean(self, values: np.ndarray) -> np.ndarray:
        """``(rows,)``: Σ p_j x_j, for ``(size,)`` numbers or booleans."""
        return _product(*self.arrays[:3], values if values.dtype == bool else values.astype(float, copy=False))

    @cached_property
    def local(self) -> bool:
        """Whether most moves go to a state whose index is near, as on a lattice."""
        sample = slice(None, None, len(self.owner) // 64 + 1)
        targets = self.indices.take(self.indptr[:-1][sample], mode="clip") if len(self.indices) else 0
        near = np.abs(targets - self.owner[sample]) < self.size / 12
        return bool(2 * np.count_nonzero(near) > len(near))

    def select(self, rows: np.ndarray, label: np.ndarray) -> Choices:
        """The system of these rows, with states renamed by ``label``, which must ascend along their owners.

        States that share a label merge. A move to a state labelled -1 becomes an exit.
        """
        label = label.astype(np.int32, copy=False)
        owner = label[self.owner[rows]]
        indptr, indices, data, exit = _select(*self.arrays, rows.astype(np.int64, copy=False), owner, label)
        return Choices(owner, indptr, indices, data, exit, int(label.max(initial=-1)) + 1)

    def within(self, states: np.ndarray, allowed: np.ndarray | bool = True) -> tuple[Choices, np.ndarray]:
        """The system on a mask of states, and the indices of the allowed rows that it keeps."""
        rows = np.flatnonzero(states[self.owner] & allowed)
        return self.select(rows, np.where(states, np.cumsum(states) - 1, -1)), rows

    def follow(self, policy: np.ndarray) -> Choices:
        """The chain of a policy, given as one row for each state."""
        states = np.arange(self.size, dtype=np.int32)
        indptr, indices, data, exit = _select(*self.arrays, policy, states, states)
        chain = Choices(states, indptr, indices, data, exit, self.size)
        vars(chain).update(local=self.local, outflow=self.outflow[policy])  # spares policy iteration finding them anew
        return chain

    def mix(self, weights: np.ndarray) -> Choices:
        """The chain of a policy, given as ``(rows,)`` probabilities."""
        indptr, indices, data, exit = _mix(*self.arrays, self.first, weights.astype(float, copy=False))
        return Choices(np.arange(self.size, dtype=np.int32), indptr, indices, data, exit, self.size)

    def advantage(self, cost: np.ndarray, terms: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """c + Px - x for each row, where x is the exact sum of ``terms``, and a bound on its rounding error.

        It is summed as c + Σ p_j (x_j - x_i), so the error is relative to the local differences of x, not to x.
        """
        value, slack = cost.astype(float), np.zeros(len(cost))
        for term in terms:
            add_drift(*self.arrays, self.owner, term, value, slack, ROUNDOFF)
        return value, slack


def expand(terms: list[np.ndarray], extra: np.ndarray) -> list[np.ndarray]:
    """Add ``extra`` to a sum of arrays without rounding (Knuth's two-sum), with the leading digits first."""
    terms = [*terms, extra]
    for lead in range(len(terms) - 1):
        for k in range(len(terms) - 1, lead, -1):
            total = terms[k - 1] + terms[k]
            part = total - terms[k - 1]
            terms[k - 1], terms[k] = total, (terms[k - 1] - (total - part)) + (terms[k] - part)
    return terms


@Kernel
def add_drift(
    indptr: Any, indices: Any, data: Any, exit: Any, owner: Any, x: Any, value: Any, slack: Any, unit: Any
) -> None:
    for row in range(len(owner)):
        here = x[owner[row]]
        total = -exit[row] * here
        size = abs(total)
        for k in range(indptr[row], indptr[row + 1]):
            change = data[k] * (x[indices[k]] - here)
            total += change
            size += abs(change)
        value[row] += total
        slack[row] += unit * (size * int(indptr[row + 1] - indptr[row] + 3) + 2 * abs(value[row]))


@Kernel
def _select(indptr: Any, indices: Any, data: Any, exit: Any, rows: Any, owner: Any, label: Any) -> Any:
    room = 0
    for row in rows:
        room += int(indptr[row + 1]) - int(indptr[row])
    pointers, columns = np.empty(len(rows) + 1, np.int32), np.empty(room, np.int32)
    values, leaving = np.empty(room, np.float64), np.empty(len(rows), np.float64)
    pointers[0] = count = 0
    for new in range(len(rows)):
        row = rows[new]
        lost = exit[row]
        for k in range(indptr[row], indptr[row + 1]):
            target = label[indices[k]]
            columns[count], values[count] = target, data[k]  # kept only if counted, which saves a branch
            lost += data[k] * (target < 0)
            count += int((target >= 0) & (target != owner[new]))
        pointers[new + 1], leaving[new] = count, lost
    return pointers, columns[:count], values[:count], leaving


@Kernel
def _transpose(indptr: Any, indices: Any, size: int) -> Any:
    pointers, rows = np.zeros(size + 2, np.uint32), np.empty(len(indices), np.uint32)
    for column in indices:
        pointers[column + 2] += 1
    for column in range(size):
        pointers[column + 2] += pointers[column + 1]
    for row in range(len(indptr) - 1):
        for k in range(indptr[row], indptr[row + 1]):
            rows[pointers[indices[k] + 1]] = row
            pointers[indices[k] + 1] += 1
    return pointers[:-1], rows


@Kernel
def _mix(indptr: Any, indices: Any, data: Any, exit: Any, first: Any, weights: Any) -> Any:
    size, room = len(first) - 1, 0
    for row in range(len(weights)):
        room += (int(indptr[row + 1]) - int(indptr[row])) * int(weights[row] > 0)
    pointers, columns, place = np.zeros(size + 1, np.int32), np.empty(room, np.int32), np.zeros(size, np.int32)
    values, leaving, count = np.empty(room, np.float64), np.zeros(size, np.float64), 0
    for state in range(size):
        begin = count
        for row in range(first[state], first[state + 1]):
            if weights[row] > 0:
                leaving[state] += weights[row] * exit[row]
                for k in range(indptr[row], indptr[row + 1]):
                    if place[indices[k]] > begin:
                        values[place[indices[k]] - 1] += weights[row] * data[k]
                    else:
                        columns[count], values[count] = indices[k], weights[row] * data[k]
                        count += 1
                        place[indices[k]] = count
        pointers[state + 1] = count
    return pointers, columns[:count], values[:count], leaving


@Kernel
def _product(indptr: Any, indices: Any, data: Any, x: Any) -> Any:
    result = np.empty(len(indptr) - 1, np.float64)
    for row in range(len(result)):
        total = 0.0
        for k in range(indptr[row], indptr[row + 1]):
            total += data[k] * x[indices[k]]
        result[row] = total
    return result
