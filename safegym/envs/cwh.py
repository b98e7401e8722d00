"""Spacecraft rendezvous in the plane (Thorpe 2019, section 3.3)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import expm

from safegym.envs.linear import LinearSystem
from safegym.errors import EnvError
from safegym.specs import Box, Polytope, ReachAvoid, Tube


class CWH(LinearSystem):
    """z1'' = 3 w^2 z1 + 2 w z2' + u1 / m and z2'' = -2 w z1' + u2 / m, under an exact zero-order hold.

    The thesis prints 3 w z1 for 3 w^2 z1, and a cone that misses the target; the cone here is |z1| <= -z2.
    """

    state_names = ("z1", "z2", "v1", "v2")

    def __init__(
        self,
        orbital_rate: float,
        mass: float,
        period: float,
        max_input: float,
        variances: Sequence[float],
        start_low: Sequence[float],
        start_high: Sequence[float],
        depth: float,
        max_speed: float,
        target_low: Sequence[float],
        target_high: Sequence[float],
    ) -> None:
        super().__init__(4, 2, max_input)
        self.variances = np.array(variances, float)
        if self.variances.shape != (4,) or not (self.variances >= 0).all() or not min(mass, period) > 0:
            raise EnvError("variances takes four numbers that are not negative; mass and period must be positive.")
        flow = np.zeros((6, 6))  # of the state and the held input
        flow[0, 2] = flow[1, 3] = 1
        flow[2, 0], flow[2, 3], flow[3, 2] = 3 * orbital_rate**2, 2 * orbital_rate, -2 * orbital_rate
        flow[2, 4] = flow[3, 5] = 1 / mass
        held = expm(flow * period)
        self.A, self.B = held[:4, :4], held[:4, 4:]
        cone, speeds = [[1, 1, 0, 0], [-1, 1, 0, 0], [0, -1, 0, 0]], np.eye(4)[2:]
        self.safe = Polytope(np.vstack([cone, speeds, -speeds]), [0, 0, depth, *[max_speed] * 4])
        self.target, self.start_box = Box(target_low, target_high), Box(start_low, start_high)
        self.view = Box([-0.6 * depth, -1.1 * depth], [0.6 * depth, 0.1 * depth])
        self._deviations, self._period = np.sqrt(self.variances), period
        self._dock = np.add(target_low, target_high) / 2

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._deviations * rng.standard_normal((count, 4))

    def distance(self, states: np.ndarray) -> np.ndarray:
        """From the dock to where the craft would coast in one step, so that braking pays."""
        offset = states - self._dock
        return np.hypot(*(offset[:, :2] + self._period * offset[:, 2:]).T)

    def default_spec(self) -> ReachAvoid:
        return self.adapted_spec()

    def adapted_spec(self, **changes: Any) -> ReachAvoid:
        """The target overhangs the cone, and the thesis exempts the last state: so the last safe set is the target."""
        spec = ReachAvoid(self.safe, self.target, **self.entry.spec).replace(**changes)
        return spec.replace(safe=Tube([spec.safe] * spec.horizon + [self.target]))
