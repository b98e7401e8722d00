"""State elimination without subtraction (Grassmann, Taksar and Heyman, 1985), in floats or in decimals.

An entry of (I - Q)⁻¹ is a ratio of sums of products that take one factor from each row (the matrix-forest
theorem). So changing one row by a relative ε changes it by a relative 2ε at most, however slowly the chain mixes.
Each elimination of a state from a row is such a change, by four roundings, which gives ``Elimination.roundings``.
"""

from __future__ import annotations

import decimal
import heapq
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from safegym.errors import LimitError
from safegym.tabular.numerics.approximate import MAX_BANDWIDTH, factorize, would_fill
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.jit import LazyJit

MAX_FLOAT_WORK = 1e11
MAX_DECIMAL_WORK = 5e8
"""The most multiplications that a factorisation may take, in floats and in decimals."""
_COMPILE_ABOVE = 1e6
"""Fill-in makes the work far larger than the arrays show, so past this the compiled loop is asked for at once."""
_ROUNDINGS_PER_ENTRY = 10
"""An entry of the factors costs four roundings, which count twice in G. The rest is for the substitution."""

decimals = np.frompyfunc(decimal.Decimal, 1, 1)
"""An array of floats as decimals, exactly."""


def digits(count: int) -> AbstractContextManager[decimal.Context]:
    """Decimal arithmetic with this many digits, which neither underflows nor overflows."""
    return decimal.localcontext(decimal.Context(count, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX))


class Elimination:
    """Triangular factors of I - Q, whose relative error does not grow with the chain's mixing time.

    Args:
        chain: Q, with its exits.
        precise: Compute in decimals. The object must then be built and used inside ``digits``.

    Raises:
        LimitError: If the factorisation would take too long.
    """

    def __init__(self, chain: Choices, precise: bool) -> None:
        self._order, work = _plan(chain)
        if work > (MAX_DECIMAL_WORK if precise else MAX_FLOAT_WORK):
            raise LimitError(
                f"This chain of {chain.size:,} states mixes too slowly for floating point, and is too large for state "
                "elimination, so no value could be checked. Use a finite horizon, a smaller model, or a policy that "
                "does not linger."
            )
        ordered = chain.select(self._order, np.argsort(self._order))
        indptr = ordered.indptr.astype(int)
        indices = ordered.indices.astype(int)
        data = ordered.data
        exit = ordered.exit
        self._precise = precise
        if precise:
            self._factors = _factor.plain(indptr.tolist(), indices.tolist(), decimals(data), decimals(exit))
        else:
            factor = _factor.compiled if work > _COMPILE_ABOVE else _factor
            self._factors = factor(indptr, indices, data, exit)
        pivots, _, lower_indices, _, _, upper_indices, _ = self._factors
        self.singular = not pivots[-1] > 0
        """Whether some states never exit, or in floats, whether their exits underflow."""
        self.roundings = _ROUNDINGS_PER_ENTRY * (len(lower_indices) + len(upper_indices) + len(data) + chain.size)
        """The error of G b is at most this many unit roundoffs of G |b|."""

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        """G b, or b G if ``transposed``, for ``(size,)`` numbers of the same type as the factors."""
        x = b[self._order]
        substitute = _substitute.plain if self._precise else _substitute
        substitute(*self._factors, x, transposed)
        result = np.empty_like(x)
        result[self._order] = x
        return result


def _plan(chain: Choices) -> tuple[np.ndarray, float]:
    """An elimination order with little fill-in, and the multiplications that it takes.

    SuperLU finds both, on a well-conditioned matrix with the same sparsity pattern.
    """
    if chain.size > MAX_BANDWIDTH and would_fill(chain):
        return np.arange(chain.size), np.inf
    factors = factorize(chain, chain.outflow * 1.001 + 1e-3)  # a larger diagonal, so that no pivot is near 0
    work = np.diff(factors.L.indptr).astype(float) @ np.bincount(factors.U.indices, minlength=chain.size)
    return np.argsort(factors.perm_c), work


@LazyJit
def _factor(indptr: Any, indices: Any, data: Any, exit: Any) -> Any:
    """Factor I - Q = (D - L)(I - U), row by row. It stops at a pivot of 0, which leaves the last pivot 0.

    Returns:
        The diagonal of D, and then the ``indptr``, ``indices`` and ``data`` of L and of U.
    """
    size = len(exit)
    # ``exit - exit`` makes zeros of the input's type, which may be decimals. ``[x][:0]`` is an empty list whose type
    # Numba can infer.
    row = exit - exit
    pivots = exit - exit
    scaled_exit = exit - exit
    zero = row[0]
    mark = [-1] * size  # mark[j] == i says that row[j] holds an entry of row i
    lower_indptr = [0]
    lower_indices = [0][:0]
    lower_data = [zero][:0]
    upper_indptr = [0]
    upper_indices = [0][:0]
    upper_data = [zero][:0]
    for i in range(size):
        pending = [size]  # a heap of the row's columns, with a sentinel
        row_exit = exit[i]
        for k in range(indptr[i], indptr[i + 1]):
            j = indices[k]
            if mark[j] != i:
                mark[j] = i
                row[j] = zero
                heapq.heappush(pending, j)
            row[j] += data[k]
        while pending[0] < i:  # replace each move to an eliminated state j by the moves that j makes
            j = heapq.heappop(pending)
            probability = row[j]
            lower_indices.append(j)
            lower_data.append(probability)
            row_exit += probability * scaled_exit[j]
            for k in range(upper_indptr[j], upper_indptr[j + 1]):
                target = upper_indices[k]
                if mark[target] == i:
                    row[target] += probability * upper_data[k]
                elif target != i:  # a return to i is a self-loop, which is never stored
                    mark[target] = i
                    row[target] = probability * upper_data[k]
                    heapq.heappush(pending, target)
        # The pivot is the sum of all that leaves i, rather than 1 minus the self-loop, which would cancel.
        total = row_exit
        carry = zero
        for j in pending:
            if j < size:  # Kahan's sum, so that the pivot's error does not grow with the row's length
                term = row[j] - carry
                new_total = total + term
                carry = (new_total - total) - term
                total = new_total
        if total == 0:
            break
        for j in pending:
            if j < size:
                upper_indices.append(j)
                upper_data.append(row[j] / total)
        pivots[i] = total
        scaled_exit[i] = row_exit / total
        lower_indptr.append(len(lower_data))
        upper_indptr.append(len(upper_data))
    return (
        pivots,
        np.array(lower_indptr),
        np.array(lower_indices),
        np.array(lower_data),
        np.array(upper_indptr),
        np.array(upper_indices),
        np.array(upper_data),
    )


@LazyJit
def _substitute(
    pivots: Any,
    lower_indptr: Any,
    lower_indices: Any,
    lower_data: Any,
    upper_indptr: Any,
    upper_indices: Any,
    upper_data: Any,
    x: Any,
    transposed: bool,
) -> None:
    """Forward and then backward substitution with the factors from ``_factor``. It overwrites x with the solution."""
    for i in range(len(x)):
        if transposed:
            for k in range(upper_indptr[i], upper_indptr[i + 1]):
                x[upper_indices[k]] += upper_data[k] * x[i]
        else:
            for k in range(lower_indptr[i], lower_indptr[i + 1]):
                x[i] += lower_data[k] * x[lower_indices[k]]
            x[i] /= pivots[i]
    for i in range(len(x) - 1, -1, -1):
        if transposed:
            x[i] /= pivots[i]
            for k in range(lower_indptr[i], lower_indptr[i + 1]):
                x[lower_indices[k]] += lower_data[k] * x[i]
        else:
            for k in range(upper_indptr[i], upper_indptr[i + 1]):
                x[i] += upper_data[k] * x[upper_indices[k]]
