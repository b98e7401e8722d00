"""Fast solutions of (I - Q) x = b, with no promise beyond a small residual."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.jit import Kernel

DIRECT = 400
"""Up to this many states a sparse LU is quick whatever its fill, and needs no compiler."""
WIDEST = 6_000
"""A chain whose moves span more states than this, in any order that we try, would fill its factors."""
_ON_A_LATTICE = (0.998, 200), (0.0, 200)
_ELSEWHERE = (None, 50), (0.998, 200), (0.0, 200)

Method = tuple[Callable[..., np.ndarray], np.ndarray]


class Stalled(Exception):
    """Floating point cannot solve this system."""


class Approximate:
    """Tries Krylov iteration, then sparse LU, and stays with the first that shrinks the residual."""

    def __init__(self, chain: Choices) -> None:
        self.chain = chain
        self.order = np.arange(chain.size)
        """An order of the states in which values settle quickly."""
        self._left: list[Callable[[], Method]] = [*_iterations(chain), partial(_last_resort, chain)]
        self._step: Callable[..., np.ndarray] | None = None

    def solve(
        self,
        b: np.ndarray,
        start: np.ndarray | None = None,
        *,
        relative: float = 1e-13,
        absolute: float = 0.0,
        transposed: bool = False,
    ) -> np.ndarray:
        """An x whose largest residual is at most ``absolute``, or ``relative`` times the largest entry of x."""
        x = np.zeros(len(b)) if start is None else start
        residual, size, scale = (b, np.abs(b).max(initial=0), 0) if start is None else self.residual(b, x, transposed)
        while size > (goal := max(absolute, relative * scale)):
            if self._step is None:
                if not self._left:
                    raise Stalled
                self._step, self.order = self._left.pop(0)()
            with np.errstate(all="ignore"):
                reduction = min(0.3 * max(goal / size, relative), 0.1)
                trial = x + size * self._step(residual / size, reduction, transposed)
                left, shrunk, grown = self.residual(b, trial, transposed)
            if not shrunk <= max(goal, 0.5 * size):
                self._step = None
            if shrunk < size:
                x, residual, size, scale = trial, left, shrunk, grown
        return x

    def residual(self, b: np.ndarray, x: np.ndarray, transposed: bool) -> tuple[np.ndarray, float, float]:
        """The residual, its largest magnitude, and that of x."""
        chain = self.chain
        if not transposed:
            return _residual(*chain.arrays, b, x)
        residual = b + chain.matrix.T @ x - chain.outflow * x
        return residual, np.abs(residual).max(initial=0), np.abs(x).max(initial=0)


@Kernel
def _residual(indptr: Any, indices: Any, data: Any, exit: Any, b: Any, x: Any) -> Any:
    residual, size, scale = np.empty(len(b), np.float64), 0.0, 0.0
    for i in range(len(b)):
        change = -exit[i] * x[i]
        for k in range(indptr[i], indptr[i + 1]):
            change += data[k] * (x[indices[k]] - x[i])
        residual[i] = b[i] + change
        size, scale = max(size, abs(residual[i]) if change == change else np.inf), max(scale, abs(x[i]))
    return residual, size, scale


def factorize(chain: Choices, diagonal: np.ndarray) -> Any:
    """SuperLU's factors of diag - Q. It is diagonally dominant, so it needs an order and no pivoting."""
    from scipy.sparse.linalg import splu

    matrix = (sparse.diags_array(diagonal) - chain.matrix).tocsc()
    return splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})


def would_fill(chain: Choices) -> bool:
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    if _span(chain, np.arange(chain.size)) <= WIDEST:
        return False
    return _span(chain, np.argsort(reverse_cuthill_mckee(chain.matrix))) > WIDEST


def _span(chain: Choices, place: np.ndarray) -> float:
    """How far apart a typical move's ends lie in an order."""
    sample = np.arange(0, len(chain.indices), len(chain.indices) // 101 + 1, dtype=np.int32)
    rows = chain.indptr.searchsorted(sample, "right") - 1
    spans = np.sort(np.abs(place[rows] - place[chain.indices[sample]]))
    return float(spans[len(spans) // 2]) if len(spans) else 0.0


def _iterations(chain: Choices) -> list[Callable[[], Method]]:
    """Keeping row sums is several times faster on a lattice, and several times slower on a random graph."""
    if chain.size <= DIRECT:
        return []
    return [partial(_krylov, chain, *how) for how in (_ON_A_LATTICE if chain.local else _ELSEWHERE)]


def _krylov(chain: Choices, relaxation: float | None, limit: int) -> Method:
    from safegym.tabular.numerics.krylov import Krylov

    krylov = Krylov(chain, relaxation, limit)
    return krylov.solve, krylov.order


def _last_resort(chain: Choices) -> Method:
    if chain.size > WIDEST and would_fill(chain):
        return _krylov(chain, 0.5, 5_000)
    try:
        factors = factorize(chain, chain.outflow)
    except RuntimeError:  # exactly singular
        raise Stalled from None
    return lambda b, _, transposed: factors.solve(b, "T" if transposed else "N"), np.arange(chain.size)
