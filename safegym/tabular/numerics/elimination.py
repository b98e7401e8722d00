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
from safegym.tabular.numerics.approximate import WIDEST, factorize, would_fill
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.jit import Kernel

MAX_FLOAT_WORK = 1e11
MAX_DECIMAL_WORK = 5e8

decimals = np.frompyfunc(decimal.Decimal, 1, 1)
"""An array of floats as decimals, exactly."""


def digits(count: int) -> AbstractContextManager[decimal.Context]:
    """Decimal arithmetic with this many digits, which neither underflows nor overflows."""
    return decimal.localcontext(decimal.Context(count, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX))


class Elimination:
    """Factors of I - Q. With ``precise``, they are decimals, and it must be used inside ``digits``."""

    def __init__(self, chain: Choices, precise: bool) -> None:
        self._order, work = _plan(chain)
        if work > (MAX_DECIMAL_WORK if precise else MAX_FLOAT_WORK):
            raise LimitError(
                f"This chain of {chain.size:,} states mixes too slowly for floating point, and is too large for state "
                "elimination, so no value could be checked. Use a finite horizon, a smaller model, or a policy that "
                "does not linger."
            )
        ordered = chain.select(self._order, np.argsort(self._order))
        indptr, indices, data, exit = (
            ordered.indptr.astype(int),
            ordered.indices.astype(int),
            ordered.data,
            ordered.exit,
        )
        self._precise = precise
        if precise:
            self._factors = _factor.plain(indptr.tolist(), indices.tolist(), decimals(data), decimals(exit))
        else:
            self._factors = (_factor.compiled if work > 1e6 else _factor)(indptr, indices, data, exit)
        self.singular = not self._factors[0][-1] > 0
        """Whether some states never exit, or in floats, whether their exits underflow."""
        self.roundings = 10 * (len(self._factors[2]) + len(self._factors[5]) + len(data) + chain.size)
        """The error of G b is at most this many unit roundoffs of G |b|."""

    def solve(self, b: np.ndarray, transposed: bool = False) -> np.ndarray:
        x = b[self._order]
        (_substitute.plain if self._precise else _substitute)(*self._factors, x, transposed)
        result = np.empty_like(x)
        result[self._order] = x
        return result


def _plan(chain: Choices) -> tuple[np.ndarray, float]:
    """An order with little fill, and the multiplications it takes, from a harmless matrix of the same pattern."""
    if chain.size > WIDEST and would_fill(chain):
        return np.arange(chain.size), np.inf
    factors = factorize(chain, chain.outflow * 1.001 + 1e-3)
    work = np.diff(factors.L.indptr).astype(float) @ np.bincount(factors.U.indices, minlength=chain.size)
    return np.argsort(factors.perm_c), work


@Kernel
def _factor(indptr: Any, indices: Any, data: Any, exit: Any) -> Any:
    """I - Q = (D - L)(I - U), row by row. It stops at a pivot of 0, which leaves the last pivot 0."""
    size = len(exit)
    work, pivots, leaving = exit - exit, exit - exit, exit - exit
    zero, mark = work[0], [-1] * size
    low_end, low_at, low = [0], [0][:0], [zero][:0]
    high_end, high_at, high = [0], [0][:0], [zero][:0]
    for i in range(size):
        pending, lost = [size], exit[i]
        for k in range(indptr[i], indptr[i + 1]):
            j = indices[k]
            if mark[j] != i:
                mark[j], work[j] = i, zero
                heapq.heappush(pending, j)
            work[j] += data[k]
        while pending[0] < i:
            j = heapq.heappop(pending)
            share = work[j]
            low_at.append(j)
            low.append(share)
            lost += share * leaving[j]
            for k in range(high_end[j], high_end[j + 1]):
                target = high_at[k]
                if mark[target] == i:
                    work[target] += share * high[k]
                elif target != i:  # a return to i only delays
                    mark[target], work[target] = i, share * high[k]
                    heapq.heappush(pending, target)
        total, carry = lost, zero
        for j in pending:
            if j < size:  # Kahan's sum, so that the pivot's error does not grow with the row's length
                term = work[j] - carry
                carry, total = ((total + term) - total) - term, total + term
        if total == 0:
            break
        for j in pending:
            if j < size:
                high_at.append(j)
                high.append(work[j] / total)
        pivots[i], leaving[i] = total, lost / total
        low_end.append(len(low))
        high_end.append(len(high))
    return (
        pivots,
        np.array(low_end),
        np.array(low_at),
        np.array(low),
        np.array(high_end),
        np.array(high_at),
        np.array(high),
    )


@Kernel
def _substitute(
    pivots: Any, low_end: Any, low_at: Any, low: Any, high_end: Any, high_at: Any, high: Any, x: Any, transposed: bool
) -> None:
    for i in range(len(x)):
        if transposed:
            for k in range(high_end[i], high_end[i + 1]):
                x[high_at[k]] += high[k] * x[i]
        else:
            for k in range(low_end[i], low_end[i + 1]):
                x[i] += low[k] * x[low_at[k]]
            x[i] /= pivots[i]
    for i in range(len(x) - 1, -1, -1):
        if transposed:
            x[i] /= pivots[i]
            for k in range(low_end[i], low_end[i + 1]):
                x[low_at[k]] += low[k] * x[i]
        else:
            for k in range(high_end[i], high_end[i + 1]):
                x[i] += high[k] * x[high_at[k]]
