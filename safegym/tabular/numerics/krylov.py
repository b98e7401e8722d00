"""BiCGSTAB (van der Vorst, 1992) for a chain, preconditioned along its flow. Imported for large chains only."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numba
import numpy as np
from scipy import sparse

from safegym.tabular.numerics.choices import Choices

_compile = numba.njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract"})


class Krylov:
    """States are ordered so that each comes after its likeliest successor, and I - Q is split as D - L - U.

    The preconditioner is (E - L) E⁻¹ (E - U). With ``relaxation`` 0, E = D: symmetric Gauss-Seidel. With 1, E
    keeps the row sums of I - Q (Gustafsson, 1978), which carries a value down a long path in one pass.
    With ``None``, it is one plain Gauss-Seidel pass, which needs no setup and suits a chain that mixes quickly.
    """

    def __init__(self, chain: Choices, relaxation: float | None, limit: int) -> None:
        self._plain, self._limit = relaxation is None, limit
        if relaxation is None:
            indptr, indices, data, _ = chain.arrays
            self.order = np.arange(chain.size)
            self._lower = self._upper = data, indices, indptr
            self._diagonal = 1 / chain.outflow
        else:
            self.order, place = _flow_order(*chain.arrays)
            self._lower, self._upper, self._pivots, self._diagonal = _split(
                *chain.arrays, self.order, place, relaxation
            )

    def solve(self, b: np.ndarray, reduction: float, transposed: bool) -> np.ndarray:
        """Shrink the largest residual of (I - Q) x = b by ``reduction``, in at most ``limit`` iterations."""
        lower, upper = self._flipped if transposed else (self._lower, self._upper)
        if self._plain:
            return _bicgstab(lower, upper, self._diagonal, True, b, reduction, self._limit)
        x, ordered = np.empty(len(b)), b[self.order] if transposed else b[self.order] / self._pivots
        found = _bicgstab(lower, upper, self._diagonal, False, ordered, reduction, self._limit)
        x[self.order] = found / self._pivots if transposed else found
        return x

    @cached_property
    def _flipped(self) -> tuple[Any, Any]:
        def flip(part: Any) -> Any:
            data, indices, indptr = part
            matrix = sparse.csc_array((data, indices.view(np.int32), indptr.view(np.int32)), shape=shape).tocsr()
            return matrix.data, matrix.indices.astype(np.uint32), matrix.indptr.astype(np.uint32)

        shape = len(self.order), len(self.order)
        return (flip(self._upper),) * 2 if self._plain else (flip(self._upper), flip(self._lower))


@_compile
def _flow_order(indptr: Any, indices: Any, data: Any, exit: Any) -> Any:
    size = len(exit)
    order, place, path = np.empty(size, np.int64), np.empty(size, np.int32), np.empty(size, np.int32)
    for state in range(size):
        place[state] = -1
    count = 0
    for start in range(size):
        state, depth = start, 0
        while state >= 0 and place[state] < 0:
            place[state], path[depth] = 0, state
            depth += 1
            heaviest, successor = exit[state], -1
            for k in range(indptr[state], indptr[state + 1]):
                if data[k] > heaviest:
                    heaviest, successor = data[k], indices[k]
            state = successor if heaviest > 0.5 else -1
        for back in range(depth - 1, -1, -1):
            order[count], place[path[back]] = path[back], count
            count += 1
    return order, place


@_compile
def _split(indptr: Any, indices: Any, data: Any, exit: Any, order: Any, place: Any, relaxation: float) -> Any:
    size, room = len(order), len(data)
    low, low_at, low_end = np.empty(room), np.empty(room, np.uint32), np.zeros(size + 1, np.uint32)
    high, high_at, high_end = np.empty(room), np.empty(room, np.uint32), np.zeros(size + 1, np.uint32)
    pivots, excess, onward = np.empty(size), np.empty(size), np.empty(size)
    below = above = 0
    for i in range(size):
        state = order[i]
        total, returning, ahead = exit[state], 0.0, 0.0
        for k in range(indptr[state], indptr[state + 1]):
            j = place[indices[k]]
            total += data[k]
            if j < i:
                low[below], low_at[below] = data[k], j
                below += 1
                returning += data[k] * onward[j]
            else:
                high[above], high_at[above] = data[k], j
                above += 1
                ahead += data[k]
        pivots[i] = total - relaxation * returning
        scale = 1 / pivots[i]
        onward[i], excess[i] = ahead * scale, total * scale - 2
        for k in range(low_end[i], below):
            low[k] *= scale
        for k in range(high_end[i], above):
            high[k] *= scale
        low_end[i + 1], high_end[i + 1] = below, above
    return (low[:below], low_at[:below], low_end), (high[:above], high_at[:above], high_end), pivots, excess


@_compile
def _substitute(part: Any, b: Any, x: Any, backward: Any) -> None:
    data, indices, indptr = part
    for step in range(len(b)):
        i = np.uint64(len(b) - 1 - step if backward else step)
        total, k, end = b[i], np.uint64(indptr[i]), np.uint64(indptr[i + np.uint64(1)])
        while k < end:
            total += data[k] * x[indices[k]]
            k += np.uint64(1)
        x[i] = total


@_compile
def _relax(matrix: Any, scale: Any, b: Any, x: Any) -> None:
    data, indices, indptr = matrix
    for i in range(len(x)):
        total = b[i]
        for k in range(indptr[i], indptr[i + 1]):
            total += data[k] * x[indices[k]]
        x[i] = total * scale[i]


@_compile
def _apply(lower: Any, upper: Any, excess: Any, plain: bool, v: Any, work: Any, out: Any) -> None:
    """The preconditioned matrix times v, at the cost of one product (Eisenstat, 1981)."""
    if plain:  # then ``work`` stays 0
        for i in range(len(v)):
            out[i] = v[i]
        _relax(upper, excess, work, out)
        for i in range(len(v)):
            out[i] = v[i] - out[i]
        return
    _substitute(upper, v, work, np.bool_(True))
    for i in range(len(v)):
        out[i] = v[i] + excess[i] * work[i]
    _substitute(lower, out, out, np.bool_(False))
    for i in range(len(v)):
        out[i] += work[i]


@_compile
def _dot(a: Any, b: Any) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_compile
def _largest(a: Any) -> float:
    """The largest magnitude. Positive floats order as their bits do, and a maximum of integers vectorises."""
    bits, largest = a.view(np.int64), 0
    for i in range(len(bits)):
        largest = max(largest, bits[i] & 0x7FFFFFFFFFFFFFFF)
    return np.int64(largest).view(np.float64)


@_compile
def _bicgstab(lower: Any, upper: Any, excess: Any, plain: bool, b: Any, reduction: float, limit: int) -> Any:
    size = len(b)
    x, r, p, v = np.zeros(size), np.zeros(size), np.zeros(size), np.zeros(size)
    t, work, shadow = np.empty(size), np.zeros(size), np.empty(size)
    if plain:
        _relax(upper, excess, b, r)
    else:
        _substitute(lower, b, r, np.bool_(False))
    for i in range(size):  # a sparse residual would soon be orthogonal to all later ones
        shadow[i] = (i * 40503 & 65535) / 65536 + 0.1
    goal = max(reduction * _largest(b), 1e-15 * _largest(r))
    rho = alpha = omega = 1.0
    for _ in range(limit):
        previous, rho = rho, _dot(shadow, r)
        beta = rho / previous * alpha / omega
        for i in range(size):
            p[i] = r[i] + beta * (p[i] - omega * v[i])
        _apply(lower, upper, excess, plain, p, work, v)
        alpha = rho / _dot(shadow, v)
        if not 0 < abs(alpha) < 1e300:
            break
        for i in range(size):
            x[i] += alpha * p[i]
            r[i] -= alpha * v[i]
        if not _largest(r) > goal:
            break
        _apply(lower, upper, excess, plain, r, work, t)
        omega = _dot(t, r) / _dot(t, t)
        for i in range(size):
            x[i] += omega * r[i]
            r[i] -= omega * t[i]
        if not _largest(r) > goal:
            break
    if not plain:
        _substitute(upper, x, x, np.bool_(True))
    return x
