"""The stochastic chain of integrators (Thorpe 2019, section 3.2)."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from safegym.arguments import whole_number
from safegym.envs.linear import LinearSystem
from safegym.errors import EnvError
from safegym.specs import Box

MAX_DIM = 10_000_000
NOISES = ("gaussian", "beta", "exponential")


class Integrator(LinearSystem):
    """A[i, j] = T^(j-i) / (j-i)! for j >= i, and B[i] = T^(n-i) / (n-i)!, counting from 0.

    Each column gets its own noise ``shift + scale * w``, where w is Normal(0, ``variance``),
    Beta(``alpha``, ``beta``) or Exponential(``rate``).
    """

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
        if not (variance >= 0 and min(period, alpha, beta, rate) > 0):
            raise EnvError("period, alpha, beta and rate must be positive, and variance must not be negative.")
        super().__init__(dim, 1, max_input)
        taylor = np.cumprod(np.append(1.0, period / np.arange(1, dim + 1)))
        # Later terms are under the rounding error of the sum, which keeps A banded in any dimension.
        bands = min(dim, np.flatnonzero(taylor > 1e-18 * taylor.max())[-1] + 1)
        self.A = sparse.diags_array(taylor[:bands], offsets=range(bands), shape=(dim, dim), format="csr")
        self.B = taylor[:0:-1, None]
        self.safe, self.target, self.view = Box(-1, 1), Box(-0.5, 0.5), Box(-1.5, 1.5)
        self.start_box = Box(-start_radius, start_radius)
        self.state_names = ("position", "velocity") if dim == 2 else ()
        self.kind, self.scale, self.shift = noise.lower(), scale, shift
        self.variance, self.alpha, self.beta, self.rate = variance, alpha, beta, rate
        self.variances = np.full(dim, variance * scale**2) if self.kind == "gaussian" and not shift else None

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        shape = (count, self.size)
        if self.kind == "gaussian":
            draws = rng.normal(0, np.sqrt(self.variance), shape)
        elif self.kind == "beta":
            draws = rng.beta(self.alpha, self.beta, shape)
        else:
            draws = rng.exponential(1 / self.rate, shape)
        return self.shift + self.scale * draws

    def distance(self, states: np.ndarray) -> np.ndarray:
        return np.sqrt(np.einsum("ij,ij->i", states, states) / self.size)
