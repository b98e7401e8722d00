"""x = G b for a chain that is sure to exit, where G = (I - Q)⁻¹, with an error bound that is checked."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from safegym.tabular.numerics.approximate import Approximate, Stalled
from safegym.tabular.numerics.choices import ROUNDOFF, Choices
from safegym.tabular.numerics.elimination import Elimination, decimals, digits

TOLERANCE = 2e-9
"""Relative to max(1, |value|). A result adds up a few such errors, and still stays under 1e-8."""


class Checked(NamedTuple):
    values: np.ndarray
    error: float
    """No entry is off by more than this, times max(1, |entry|)."""


def relative(error: np.ndarray, values: np.ndarray) -> float:
    return float((error / np.maximum(1, np.abs(values))).max(initial=0))


class Solver:
    """The error of any x is G r, where r is its residual. G >= 0, so each z with (I - Q) z >= |r| bounds it.

    Such a z is found roughly and then verified, with all rounding counted. Where that fails, the chain mixes too
    slowly for iteration or LU, and states are eliminated instead.
    """

    def __init__(self, chain: Choices) -> None:
        self.chain = chain
        self._fast = Approximate(chain)

    def solve(self, b: np.ndarray, start: np.ndarray | None = None) -> Checked:
        if not b.any():
            return Checked(np.zeros(len(b)), 0.0)
        with suppress(Stalled):
            time = self.time
            x = self._fast.solve(b, start)
            residual, slack = self.chain.advantage(b, [x])
            if (error := relative((np.abs(residual) + slack).max() * time, x)) <= TOLERANCE / 10:
                return Checked(x, error + ROUNDOFF)
            # A second float for each state takes the residual down to the rounding of the local differences.
            low = self._fast.solve(residual, absolute=1e-9 * np.abs(residual).max())
            residual, slack = self.chain.advantage(b, [x, low])
            weight = np.abs(residual) + slack
            for floor in (1e-2, 1e-6):
                if (error := relative(self._above(weight + floor * weight.max()), x + low)) <= TOLERANCE:
                    return Checked(x + low, error + ROUNDOFF)
        return self._eliminate(b, transposed=False)

    def visits(self, initial: np.ndarray) -> Checked:
        """μG. The error is that of the sum over states, relative to max(1, Σ|μ|G)."""
        chain = self.chain
        with suppress(Stalled):
            time = self.time
            x = self._fast.solve(initial, relative=1e-14, transposed=True)
            terms = np.bincount(chain.indices, minlength=chain.size) + np.diff(chain.indptr) + 4
            slack = ROUNDOFF * terms * (np.abs(initial) + chain.matrix.T @ np.abs(x) + chain.outflow * np.abs(x))
            error = (np.abs(self._fast.residual(initial, x, True)[0]) + slack) @ time / max(1, np.abs(x).sum())
            if error <= TOLERANCE:
                return Checked(x, float(error))
        return self._eliminate(initial, transposed=True)

    @cached_property
    def time(self) -> np.ndarray:
        """An upper bound on the expected number of steps until the exit."""
        return self._above(np.ones(self.chain.size))

    def _above(self, weight: np.ndarray) -> np.ndarray:
        """An upper bound on G w, for w > 0."""
        z = self._fast.solve(weight, relative=0, absolute=0.4 * weight.min(initial=1))
        drift, slack = self.chain.advantage(np.zeros(len(z)), [z])
        covered = ((-drift - slack) / weight).min(initial=1)
        if not covered > 0.1:
            raise Stalled
        return z * (1.001 / covered)

    @cached_property
    def _factors(self) -> Elimination | None:
        """``None`` where an underflow could matter: its effect is at most 1e-308 for each step of the chain."""
        with np.errstate(all="ignore"):
            factors = Elimination(self.chain, precise=False)
            return None if factors.singular or not factors.solve(np.ones(self.chain.size)).max() < 1e250 else factors

    def _eliminate(self, b: np.ndarray, transposed: bool) -> Checked:
        if (factors := self._factors) is not None:
            x = factors.solve(b, transposed)
            error = relative(factors.roundings * ROUNDOFF * factors.solve(np.abs(b), transposed), x)
            if error <= TOLERANCE:
                return Checked(x, error)
        count = 40
        while True:  # more than one round only where costs of both signs cancel
            with digits(count):
                factors = Elimination(self.chain, precise=True)
                x, size = (factors.solve(decimals(side), transposed) for side in (b, np.abs(b)))
                error = float((size / np.maximum(1, np.abs(x))).max() * factors.roundings / 10 ** (count - 1))
            if error <= TOLERANCE:
                return Checked(x.astype(float), error + ROUNDOFF)
            count *= 2
