"""BiCGSTAB (van der Vorst, 1992) for a chain, preconditioned along its flow. Imported for large chains only."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.jit import compile_loop

_compile = partial(compile_loop, fastmath={"reassoc", "contract"})

_LIKELY_MOVE = 0.5
"""The order follows a state's likeliest move only if its probability is over this."""
_ALL_BUT_SIGN_BIT = 0x7FFFFFFFFFFFFFFF
_SMALLEST_REDUCTION = 1e-15
"""Floats cannot shrink a residual further than this in one run."""
_BREAKDOWN = 1e300
"""A step size past this comes from a division by almost 0, after which the iteration cannot go on."""


class Krylov:
    """Preconditioned BiCGSTAB for (I - Q) x = b.

    States are ordered so that each comes after its likeliest successor, and I - Q is split into its diagonal, lower and
    upper parts as D - L - U. The preconditioner is the incomplete factorisation (E - L) E⁻¹ (E - U).

    Args:
        chain: Q, with its exits.
        relaxation: With 0, E = D, which is symmetric Gauss-Seidel. With 1, E keeps the row sums of I - Q (Gustafsson,
            1978), which carries a value down a long path in one pass. With ``None``, the preconditioner is one plain
            Gauss-Seidel pass, which needs no setup and suits a chain that mixes quickly.
        limit: The most iterations of one solve.
    """

    def __init__(self, chain: Choices, relaxation: float | None, limit: int) -> None:
        self._plain = relaxation is None
        self._limit = limit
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
        lower, upper = self._transposed if transposed else (self._lower, self._upper)
        if self._plain:
            return _bicgstab(lower, upper, self._diagonal, True, b, reduction, self._limit)
        ordered = b[self.order] if transposed else b[self.order] / self._pivots
        found = _bicgstab(lower, upper, self._diagonal, False, ordered, reduction, self._limit)
        x = np.empty(len(b))
        x[self.order] = found / self._pivots if transposed else found
        return x

    @cached_property
    def _transposed(self) -> tuple[Any, Any]:
        """The lower and the upper part of the transposed matrix."""
        shape = len(self.order), len(self.order)

        def transpose(part: Any) -> Any:
            data, indices, indptr = part
            matrix = sparse.csc_array((data, indices.view(np.int32), indptr.view(np.int32)), shape=shape).tocsr()
            return matrix.data, matrix.indices.astype(np.uint32), matrix.indptr.astype(np.uint32)

        lower = transpose(self._upper)
        if self._plain:  # both parts are then the whole matrix
            return lower, lower
        return lower, transpose(self._lower)


@_compile
def _flow_order(indptr: Any, indices: Any, data: Any, exit: Any) -> Any:
    """An order in which each state follows its likeliest successor, and the position of each state in it.

    From each state it walks along likely moves until it meets one already placed, and places the path backwards.
    """
    size = len(exit)
    order = np.empty(size, np.uint32)
    position = np.empty(size, np.int32)
    path = np.empty(size, np.int32)
    successor = np.empty(size, np.int32)
    for state in range(size):
        position[state] = -1
        likeliest = -1
        for k in range(indptr[state], indptr[state + 1]):
            likeliest = max(likeliest, (np.int64(indices[k]) + 1) * (data[k] > _LIKELY_MOVE) - 1)  # with no branch
        successor[state] = likeliest
    count = 0
    for start in range(size):
        state = start
        depth = 0
        while state >= 0 and position[state] < 0:
            position[state] = 0
            path[depth] = state
            depth += 1
            state = successor[state]
        for back in range(depth - 1, -1, -1):
            order[count] = path[back]
            position[path[back]] = count
            count += 1
    return order, position


@_compile
def _split(indptr: Any, indices: Any, data: Any, exit: Any, order: Any, position: Any, relaxation: float) -> Any:
    """The incomplete factorisation of ``Krylov``, in the given order.

    Returns:
        E⁻¹L and E⁻¹U, each as (data, indices, indptr); the pivots E; and D/E - 2, which Eisenstat's product needs.
    """
    size = len(order)
    capacity = len(data)
    lower_data = np.empty(capacity)
    lower_indices = np.empty(capacity, np.uint32)
    lower_indptr = np.zeros(size + 1, np.uint32)
    upper_data = np.empty(capacity)
    upper_indices = np.empty(capacity, np.uint32)
    upper_indptr = np.zeros(size + 1, np.uint32)
    pivots = np.empty(size)
    diagonal = np.empty(size)
    upper_row_sums = np.empty(size)
    n_lower = n_upper = 0
    for i in range(size):
        state = order[i]
        outflow = exit[state]
        fill_in = 0.0
        upper_sum = 0.0
        for k in range(indptr[state], indptr[state + 1]):
            j = np.uint32(position[indices[k]])
            outflow += data[k]
            if j < i:
                lower_data[n_lower] = data[k]
                lower_indices[n_lower] = j
                n_lower += 1
                fill_in += data[k] * upper_row_sums[j]
            else:
                upper_data[n_upper] = data[k]
                upper_indices[n_upper] = j
                n_upper += 1
                upper_sum += data[k]
        pivots[i] = outflow - relaxation * fill_in
        scale = 1 / pivots[i]
        upper_row_sums[i] = upper_sum * scale
        diagonal[i] = outflow * scale - 2
        for k in range(lower_indptr[i], n_lower):
            lower_data[k] *= scale
        for k in range(upper_indptr[i], n_upper):
            upper_data[k] *= scale
        lower_indptr[i + 1] = n_lower
        upper_indptr[i + 1] = n_upper
    return (
        (lower_data[:n_lower], lower_indices[:n_lower], lower_indptr),
        (upper_data[:n_upper], upper_indices[:n_upper], upper_indptr),
        pivots,
        diagonal,
    )


@_compile
def _substitute(part: Any, b: Any, x: Any, backward: Any) -> None:
    """Solve (I - T) x = b into x for a strictly triangular T: an upper one if ``backward``, otherwise a lower one.

    Every index is unsigned, which saves Numba the test for a negative one.
    """
    data, indices, indptr = part
    for step in range(len(b)):
        i = np.uint64(len(b) - 1 - step if backward else step)
        total = b[i]
        k = np.uint64(indptr[i])
        end = np.uint64(indptr[i + np.uint64(1)])
        while k < end:
            total += data[k] * x[indices[k]]
            k += np.uint64(1)
        x[i] = total


@_compile
def _relax(matrix: Any, scale: Any, b: Any, x: Any) -> None:
    """One Gauss-Seidel pass over x, in place. ``scale`` is the inverse of the diagonal."""
    data, indices, indptr = matrix
    for i in range(len(x)):
        total = b[i]
        for k in range(indptr[i], indptr[i + 1]):
            total += data[k] * x[indices[k]]
        x[i] = total * scale[i]


@_compile
def _apply(lower: Any, upper: Any, diagonal: Any, plain: bool, v: Any, work: Any, out: Any) -> None:
    """Write the preconditioned matrix times v to ``out``, at the cost of one product (Eisenstat, 1981)."""
    if plain:  # then ``work`` stays 0
        for i in range(len(v)):
            out[i] = v[i]
        _relax(upper, diagonal, work, out)
        for i in range(len(v)):
            out[i] = v[i] - out[i]
        return
    _substitute(upper, v, work, np.bool_(True))
    for i in range(len(v)):
        out[i] = v[i] + diagonal[i] * work[i]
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
    bits = a.view(np.int64)
    largest = 0
    for i in range(len(bits)):
        largest = max(largest, bits[i] & _ALL_BUT_SIGN_BIT)
    return np.int64(largest).view(np.float64)


@_compile
def _bicgstab(lower: Any, upper: Any, diagonal: Any, plain: bool, b: Any, reduction: float, limit: int) -> Any:
    """The iteration itself, with van der Vorst's names for its vectors. ``step`` is his α."""
    size = len(b)
    x = np.zeros(size)
    r = np.zeros(size)
    p = np.zeros(size)
    v = np.zeros(size)
    t = np.empty(size)
    work = np.zeros(size)
    shadow = np.empty(size)
    if plain:
        _relax(upper, diagonal, b, r)
    else:
        _substitute(lower, b, r, np.bool_(False))
    # The shadow residual is dense and irregular, from a multiplicative hash of the index. The usual choice, the first
    # residual, may be sparse, and would then soon be orthogonal to all later ones.
    for i in range(size):
        shadow[i] = (i * 40503 & 65535) / 65536 + 0.1
    target = max(reduction * _largest(b), _SMALLEST_REDUCTION * _largest(r))
    rho = step = omega = 1.0
    for _ in range(limit):
        previous_rho = rho
        rho = _dot(shadow, r)
        beta = rho / previous_rho * step / omega
        for i in range(size):
            p[i] = r[i] + beta * (p[i] - omega * v[i])
        _apply(lower, upper, diagonal, plain, p, work, v)
        step = rho / _dot(shadow, v)
        if not 0 < abs(step) < _BREAKDOWN:
            break
        for i in range(size):
            x[i] += step * p[i]
            r[i] -= step * v[i]
        if not _largest(r) > target:
            break
        _apply(lower, upper, diagonal, plain, r, work, t)
        omega = _dot(t, r) / _dot(t, t)
        for i in range(size):
            x[i] += omega * r[i]
            r[i] -= omega * t[i]
        if not _largest(r) > target:
            break
    if not plain:
        _substitute(upper, x, x, np.bool_(True))
    return x
