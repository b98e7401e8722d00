"""Fast solutions of (I - Q) x = b, with no promise beyond a small residual."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from safegym.tabular.numerics import jit
from safegym.tabular.numerics.choices import Choices

MAX_DIRECT_STATES = 400
"""Up to this many states a sparse LU is quick whatever its fill-in, and needs no compiler."""
MAX_BANDWIDTH = 6_000
"""A chain whose typical move spans more states than this, in any order that we try, would fill its LU factors."""
_BANDWIDTH_SAMPLES = 101

# The relaxation of the preconditioner and the most iterations (see ``Krylov``), in the order in which they are tried.
_ON_A_LATTICE = (0.998, 200), (0.0, 200)
_IN_A_PROTOCOL = (0.9, 200), (0.998, 200)  # under two moves a state, and not a line: 2 to 4 times faster on consensus
_ELSEWHERE = (None, 50), (0.998, 200), (0.0, 200)
_TOO_WIDE_FOR_LU = 0.5, 5_000
_SHORT_RUN = 25
"""Iterations. A policy of a 500 x 500 grid takes 4 to 20, unless it lingers."""

# The time that LU takes, in the units of ``jit.Budget``: for each entry of the band, and for each multiplication in it.
_LU_WORK = 0.1
_FILLED_LU_WORK = 0.002

Method = tuple[Callable[..., np.ndarray], np.ndarray]
"""A function from (b, reduction, transposed) to an approximate solution, and the order of the states that it uses."""


class Stalled(Exception):
    """Floating point cannot solve this system."""


class ApproximateSolver:
    """Solves (I - Q) x = b by iterative refinement, with Krylov iteration and then sparse LU.

    It stays with the first method that shrinks the residual, for later right-hand sides too.

    Args:
        chain: Q, with its exits.
        patient: If ``False``, it gives up where a short run of the first Krylov method fails.
    """

    def __init__(self, chain: Choices, *, patient: bool = True) -> None:
        self.chain = chain
        self.order = np.arange(chain.size)
        """An order of the states in which values settle quickly."""
        self._untried: list[Callable[[], Method]] = _methods(chain, patient)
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
        """Find an x with a small residual.

        Args:
            b: ``(size,)``.
            start: A guess at x; by default 0.
            relative: Stop once the largest residual is at most this times the largest entry of x.
            absolute: Or once it is at most this.
            transposed: Solve x (I - Q) = b instead.

        Raises:
            Stalled: If no method gets there.
        """
        if start is None:
            x = np.zeros(len(b))
            residual = b
            norm = np.abs(b).max(initial=0)
            x_norm = 0.0
        else:
            x = start
            residual, norm, x_norm = self.residual(b, x, transposed)
        while norm > (target := max(absolute, relative * x_norm)):
            if self._step is None:
                if not self._untried:
                    raise Stalled
                self._step, self.order = self._untried.pop(0)()
            with np.errstate(all="ignore"):
                # Aim somewhat below the target, and for one digit at least.
                reduction = min(0.3 * max(target / norm, relative), 0.1)
                trial = x + norm * self._step(residual / norm, reduction, transposed)
                trial_residual, trial_norm, trial_x_norm = self.residual(b, trial, transposed)
            if not trial_norm <= max(target, 0.5 * norm):  # a method that cannot halve the residual is dropped
                self._step = None
            if trial_norm < norm:
                x = trial
                residual = trial_residual
                norm = trial_norm
                x_norm = trial_x_norm
        return x

    def residual(self, b: np.ndarray, x: np.ndarray, transposed: bool) -> tuple[np.ndarray, float, float]:
        """The ``(size,)`` residual b - (I - Q) x, its maximum norm, and the maximum norm of x."""
        chain = self.chain
        residual = chain.matrix.T @ x if transposed else chain.matrix @ x
        residual -= chain.outflow * x
        residual += b
        return residual, np.abs(residual).max(initial=0), np.abs(x).max(initial=0)


def factorize(chain: Choices, diagonal: np.ndarray) -> Any:
    """SuperLU's factors of diag - Q. It is diagonally dominant, so it needs an order and no pivoting."""
    from scipy.sparse.linalg import splu

    matrix = (sparse.diags_array(diagonal) - chain.matrix).tocsc()
    # Narrow panels suit factors this sparse: they save a third of the time on a 100 x 100 map.
    return splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, panel_size=2, options={"SymmetricMode": True})


def would_fill(chain: Choices) -> bool:
    """Whether LU would fill in badly: moves span many states, even in the reverse Cuthill-McKee order."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    if _span(chain, np.arange(chain.size)) <= MAX_BANDWIDTH:
        return False
    return _span(chain, np.argsort(reverse_cuthill_mckee(chain.matrix))) > MAX_BANDWIDTH


def _span(chain: Choices, position: np.ndarray) -> float:
    """The median distance between the two ends of a sample of moves, given each state's position in an order."""
    sample = np.arange(0, len(chain.indices), len(chain.indices) // _BANDWIDTH_SAMPLES + 1, dtype=np.int32)
    rows = chain.indptr.searchsorted(sample, "right") - 1
    spans = np.sort(np.abs(position[rows] - position[chain.indices[sample]]))
    return float(spans[len(spans) // 2]) if len(spans) else 0.0


def _methods(chain: Choices, patient: bool) -> list[Callable[[], Method]]:
    """The methods to try, each built only when its turn comes.

    A preconditioner that keeps row sums is several times faster on a lattice, and several times slower on a random
    graph.
    """
    last_resort = partial(_last_resort, chain)
    if chain.size <= MAX_DIRECT_STATES or _is_cheaper_than_compiling(chain):
        return [last_resort]
    settings = _ON_A_LATTICE if chain.is_local else _ELSEWHERE
    if chain.is_local and len(chain.data) < 2 * chain.size and _span(chain, np.arange(chain.size)) > 2:
        settings = _IN_A_PROTOCOL
    if not patient:
        return [partial(_krylov, chain, settings[0][0], _SHORT_RUN)]
    return [*(partial(_krylov, chain, relaxation, limit) for relaxation, limit in settings), last_resort]


def _is_cheaper_than_compiling(chain: Choices) -> bool:
    """Whether to factorise, because the Krylov loops are not compiled yet and LU's work does not pay for that."""
    if jit.BUDGET.is_spent:
        return False
    band = _span(chain, np.arange(chain.size))
    # On a lattice, the minimum-degree order keeps the work near size x band. Elsewhere the band fills in.
    work = chain.size * band * (_LU_WORK if chain.is_local else band * _FILLED_LU_WORK)
    return not jit.BUDGET.pays_to_compile(work + len(chain.data), "krylov._bicgstab")


def _krylov(chain: Choices, relaxation: float | None, limit: int) -> Method:
    from safegym.tabular.numerics.krylov import Krylov

    krylov = Krylov(chain, relaxation, limit)
    return krylov.solve, krylov.order


def _last_resort(chain: Choices) -> Method:
    """Sparse LU; or, where its factors would fill in, a long run of BiCGSTAB."""
    if chain.size > MAX_BANDWIDTH and would_fill(chain):
        return _krylov(chain, *_TOO_WIDE_FOR_LU)
    try:
        factors = factorize(chain, chain.outflow)
    except RuntimeError:  # exactly singular
        raise Stalled from None
    return lambda b, _, transposed: factors.solve(b, "T" if transposed else "N"), np.arange(chain.size)
