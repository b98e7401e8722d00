"""The stochastic chain of integrators (Thorpe 2019, section 3.2)."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from safegym.arguments import whole_number
from safegym.envs.linear import LinearSystem
from safegym.errors import EnvError
from safegym.specs import Box

MAX_DIM = 10_000_000
NOISES = ("gaussian", "beta", "exponential")
_NEGLIGIBLE_TERM = 1e-18
"""A term below this fraction of the largest is lost in float64 rounding, whose epsilon is 2e-16."""


class Integrator(LinearSystem):
    """A chain of n integrators sampled with period T: x' = A x + B u + w, where u drives the last state.

    The exact zero-order hold gives A[i, j] = T^(j-i) / (j-i)! for j >= i and B[i] = T^(n-i) / (n-i)!, counting from 0.
    Each column of w is ``shift + scale * z``, with its own independent z. The safe set is [-1, 1]^n and the target is
    [-0.5, 0.5]^n. See Thorpe (2019), section 3.2.

    Args:
        dim: n, the number of integrators.
        period: T, the sampling period.
        max_input: u saturates at this magnitude.
        start_radius: Initial states are uniform in [-start_radius, start_radius]^n.
        noise: The distribution of z: ``"gaussian"``, ``"beta"`` or ``"exponential"``.
        variance: The variance of Gaussian z, whose mean is zero.
        alpha: The first shape parameter of Beta z. It is unrelated to a confidence level.
        beta: The second shape parameter of Beta z.
        rate: The rate of exponential z, which is 1 / mean.
        scale: Multiplies z.
        shift: Is added after scaling.

    Raises:
        EnvError: If the noise is unknown, or a parameter is out of range.
    """

    batched_constants = ("period", "max_input", "start_radius", "variance", "alpha", "beta", "rate", "scale", "shift")
    kind: str
    variance: float
    alpha: float
    beta: float
    rate: float
    scale: float
    shift: float

    def __init__(
        self,
        dim: int,
        period: float,
        max_input: float,
        start_radius: float,
        noise: str,
        variance: float,
        alpha: float,
        beta: float,
        rate: float,
        scale: float,
        shift: float,
    ) -> None:
        dim = whole_number("dim", dim, most=MAX_DIM)
        if str(noise).lower() not in NOISES:
            raise EnvError(f"noise is {noise!r}. Use one of: {', '.join(NOISES)}.")
        super().__init__(dim, 1, max_input)
        self.period = period
        self.start_radius = start_radius
        self.scale = scale
        self.shift = shift
        self.variance = variance
        self.alpha = alpha
        self.beta = beta
        self.rate = rate
        self.check_constants()
        taylor = np.cumprod(np.append(1.0, period / np.arange(1, dim + 1)))  # taylor[k] = T^k / k!
        # Dropping the negligible terms keeps A banded in any dimension.
        bands = min(dim, np.flatnonzero(taylor > _NEGLIGIBLE_TERM * taylor.max())[-1] + 1)
        self.A = sparse.diags_array(taylor[:bands], offsets=range(bands), shape=(dim, dim), format="csr")
        self.B = taylor[:0:-1, None]
        self.safe = Box(-1, 1)
        self.target = Box(-0.5, 0.5)
        self.view = Box(-1.5, 1.5)
        self.start_box = Box(-start_radius, start_radius)
        self.state_names = ("position", "velocity") if dim == 2 else ()
        self.kind = noise.lower()
        self.variances = np.full(dim, variance * scale**2) if self.kind == "gaussian" and not shift else None

    def check_constants(self) -> None:
        super().check_constants()
        least_positive = min(np.min(each) for each in (self.period, self.alpha, self.beta, self.rate))
        if not (least_positive > 0 and np.min(self.variance) >= 0 and np.min(self.start_radius) >= 0):
            raise EnvError(
                "period, alpha, beta and rate must be positive, and variance and start_radius must not be negative."
            )

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-self.start_radius, self.start_radius, (count, self.size))

    def drift(self, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        if "period" not in self.varied_constants:
            return super().drift(states, inputs)
        # With u as one more state, x'_i is the sum over k of T^k / k! times x_{i+k}.
        chain = np.hstack([states, inputs])
        result = states.copy()
        term = np.ones((len(states), 1))
        for order in range(1, self.size + 1):
            term = term * self.period / order
            result[:, : self.size + 1 - order] += term * chain[:, order:]
            if term.max() < _NEGLIGIBLE_TERM:
                break
        return result

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        shape = (count, self.size)
        if self.kind == "gaussian":
            draws = np.sqrt(self.variance) * rng.standard_normal(shape)
        elif self.kind == "beta":
            draws = rng.beta(self.alpha, self.beta, shape)
        else:
            draws = rng.exponential(1 / self.rate, shape)
        return self.shift + self.scale * draws

    def distributions(self) -> list[Any]:
        from scipy import stats

        if self.scale < 0:
            raise EnvError("A proof takes no negative scale. Write the system as safegym.Equations.")
        if self.scale == 0 or (self.kind == "gaussian" and self.variance == 0):
            return [stats.randint(0, 1, loc=self.shift) if self.shift else None] * self.size
        if self.kind == "gaussian":
            return [stats.norm(self.shift, self.scale * np.sqrt(self.variance))] * self.size
        if self.kind == "beta":
            return [stats.beta(self.alpha, self.beta, self.shift, self.scale)] * self.size
        return [stats.expon(self.shift, self.scale / self.rate)] * self.size

    def distance(self, states: np.ndarray) -> np.ndarray:
        """``(n,)`` root mean squares of the rows of ``(n, d)`` states."""
        return np.sqrt(np.einsum("ij,ij->i", states, states) / self.size)
