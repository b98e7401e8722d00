"""x = G b for a chain that is sure to exit, where G = (I - Q)⁻¹, with an error bound that is checked."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from safegym.tabular.numerics.approximate import ApproximateSolver, Stalled
from safegym.tabular.numerics.choices import ROUNDOFF, TINY, Choices
from safegym.tabular.numerics.elimination import Elimination, decimals, digits
from safegym.tabular.numerics.graph import attractor

TOLERANCE = 2e-9
"""Relative to max(1, |value|). A result adds up a few such errors, and still stays under 1e-8."""
_WEIGHT_FLOORS = (1e-2, 1e-6)
"""Fractions of the largest residual that are added to each. A higher floor is easier to solve for, a lower tighter."""
_MAX_FLOAT_STEPS = 1e250
"""An underflow is off by 1e-308 at most for each step of the chain, which is negligible up to this many steps."""
_FIRST_DIGITS = 40


class CheckedSolution(NamedTuple):
    """The solution of a linear system.

    Attributes:
        values: ``(size,)``.
        error: No entry is off by more than this, times max(1, |entry|).
    """

    values: np.ndarray
    error: float


def relative(error: np.ndarray, values: np.ndarray) -> float:
    """The largest of ``(n,)`` errors, each divided by max(1, |value|)."""
    return float((error / np.maximum(1, np.abs(values))).max(initial=0))


class CheckedSolver:
    """Applies G = (I - Q)⁻¹ for a chain that is sure to exit, and bounds the error.

    The error of any x is G r, where r is its residual. G >= 0, so each z with (I - Q) z >= |r| bounds it. Such a z is
    found roughly and then verified, with all rounding counted. Where that fails, the chain mixes too slowly for
    iteration or LU, and states are eliminated instead.
    """

    def __init__(self, chain: Choices) -> None:
        self.chain = chain
        self._fast = ApproximateSolver(chain)

    def solve(self, b: np.ndarray, start: np.ndarray | None = None) -> CheckedSolution:
        """G b: the expected total of the ``(size,)`` numbers b until the exit. ``start`` is a guess at it.

        Raises:
            LimitError: If the chain needs state elimination, and is too large for it.
        """
        if not b.any():
            return CheckedSolution(np.zeros(len(b)), 0.0)
        with suppress(Stalled):
            steps = self.steps_to_exit
            x = self._fast.solve(b, start)
            residual, rounding = self.chain.advantage(b, [x])
            # The cheap bound: G |r| <= max |r| times the expected steps to exit.
            error = relative((np.abs(residual) + rounding).max() * steps, x)
            if error <= TOLERANCE / 10:
                return CheckedSolution(x, error + ROUNDOFF)
            # A second float for each state takes the residual down to the rounding of the local differences.
            correction = self._fast.solve(residual, absolute=1e-9 * np.abs(residual).max())
            residual, rounding = self.chain.advantage(b, [x, correction])
            weight = np.abs(residual) + rounding
            for floor in _WEIGHT_FLOORS:
                error = relative(self._upper_bound(weight + floor * weight.max()), x + correction)
                if error <= TOLERANCE:
                    return CheckedSolution(x + correction, error + ROUNDOFF)
        return self._eliminate(b, transposed=False)

    def visits(self, initial: np.ndarray) -> CheckedSolution:
        """μG: the expected visits to each state from the ``(size,)`` start μ.

        The error is that of the sum over states, relative to max(1, Σ|μ|G).
        """
        chain = self.chain
        with suppress(Stalled):
            steps = self.steps_to_exit
            x = self._fast.solve(initial, relative=1e-14, transposed=True)
            # A state's residual sums its entries in and out, and takes four more operations.
            operations = np.bincount(chain.indices, minlength=chain.size) + np.diff(chain.indptr) + 4
            magnitude = np.abs(initial) + chain.matrix.T @ np.abs(x) + chain.outflow * np.abs(x)
            rounding = ROUNDOFF * operations * magnitude
            residual = self._fast.residual(initial, x, True)[0]
            error = (np.abs(residual) + rounding) @ steps / max(1, np.abs(x).sum())
            if error <= TOLERANCE:
                return CheckedSolution(x, float(error))
        return self._eliminate(initial, transposed=True)

    @cached_property
    def steps_to_exit(self) -> np.ndarray:
        """``(size,)``: an upper bound on the expected number of steps until the exit."""
        return self._upper_bound(np.ones(self.chain.size))

    def _upper_bound(self, weight: np.ndarray) -> np.ndarray:
        """An upper bound on G w, for ``(size,)`` weights w > 0.

        A rough solution z has (I - Q) z >= ``covered`` * w, as verified here. So z / ``covered`` is at least G w.
        """
        z = self._fast.solve(weight, relative=0, absolute=0.4 * weight.min(initial=1))  # so about 0.6 is covered
        drift, rounding = self.chain.advantage(np.zeros(len(z)), [z])
        covered = ((-drift - rounding) / weight).min(initial=1)
        if not covered > 0.1:
            raise Stalled
        return z * (1.001 / covered)  # the 0.1% allows for the rounding of these last steps

    @cached_property
    def _factors(self) -> Elimination | None:
        """The factors in floats, or ``None`` where an underflow could matter."""
        with np.errstate(all="ignore"):
            factors = Elimination(self.chain, precise=False)
            if factors.singular or not factors.solve(np.ones(self.chain.size)).max() < _MAX_FLOAT_STEPS:
                return None
            return factors

    def _eliminate(self, b: np.ndarray, transposed: bool) -> CheckedSolution:
        """Solve by state elimination: in floats if their error bound is small enough, and otherwise in decimals."""
        if (factors := self._factors) is not None:
            x = factors.solve(b, transposed)
            error = relative(factors.roundings * ROUNDOFF * factors.solve(np.abs(b), transposed), x)
            if error <= TOLERANCE:
                return CheckedSolution(x, error)
        n_digits = _FIRST_DIGITS
        while True:  # more than one round only where costs of both signs cancel
            with digits(n_digits):
                factors = Elimination(self.chain, precise=True)
                x = factors.solve(decimals(b), transposed)
                magnitude = factors.solve(decimals(np.abs(b)), transposed)
                error = float((magnitude / np.maximum(1, np.abs(x))).max() * factors.roundings / 10 ** (n_digits - 1))
            if error <= TOLERANCE:
                return CheckedSolution(x.astype(float), error + ROUNDOFF)
            n_digits *= 2


def expected_total(chain: Choices, inside: np.ndarray, gain: np.ndarray) -> CheckedSolution:
    """The expected total gain until a chain leaves a set of states: x = (I - Q)⁻¹ gain.

    States that cannot reach a gain are found on the graph first. That leaves I - Q invertible, and makes a value 0
    exactly where the true one is.

    Args:
        chain: One row for each of n states.
        inside: ``(n,)`` booleans: the set.
        gain: ``(n,)`` numbers >= 0, which are 0 on every part of the set that the chain cannot leave.

    Returns:
        ``(n,)`` totals, which are 0 outside the set, and their error bound.
    """
    positive = attractor(chain, gain > 0, inside).states
    solved = CheckedSolver(chain.within(positive)[0]).solve(gain[positive])
    values = np.zeros(chain.size)
    values[positive] = np.maximum(solved.values, TINY)
    return CheckedSolution(values, solved.error)
