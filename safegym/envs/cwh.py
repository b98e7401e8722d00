"""Spacecraft rendezvous in the plane (Thorpe 2019, section 3.3)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import expm

from safegym.envs.linear import LinearSystem
from safegym.errors import EnvError
from safegym.specs import Box, Polytope, ReachAvoid, Tube

_SMALL_ANGLE = 0.05
"""Below this angle θ, three terms of its series give θ − sin θ more exactly than the difference does."""


class CWH(LinearSystem):
    """A spacecraft approaching a dock in a circular orbit, under the Clohessy-Wiltshire-Hill equations.

    With z1 the radial and z2 the along-track offset from the dock, ω the orbital rate and m the mass::

        z1'' = 3 ω² z1 + 2 ω z2' + u1 / m
        z2'' = -2 ω z1' + u2 / m

    The state is (z1, z2, z1', z2'). The equations are discretised exactly under a zero-order hold, and Gaussian noise
    is added after each step. The safe set is the cone |z1| <= -z2 <= depth, with bounded velocities.

    See Thorpe (2019), section 3.3. Two misprints there are corrected: 3 ω z1 for 3 ω² z1, and a cone that misses the
    target.

    Args:
        orbital_rate: ω, in rad/s.
        mass: m, in kg.
        period: The duration of a step, in seconds.
        max_input: Each thrust saturates at this magnitude, in N.
        variances: ``(4,)`` variances of the noise.
        start_low: ``(4,)`` lower corner of the box in which initial states are uniform.
        start_high: ``(4,)`` upper corner of that box.
        depth: How far the cone extends from the dock.
        max_speed: The safe bound on the magnitude of each velocity.
        target_low: ``(4,)`` lower corner of the target box.
        target_high: ``(4,)`` upper corner of the target box.

    Raises:
        EnvError: If a parameter is out of range.
    """

    state_names = ("z1", "z2", "v1", "v2")
    batched_constants = ("orbital_rate", "mass", "period", "max_input", "depth", "max_speed")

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
        super().__init__(size=4, inputs=2, max_input=max_input)
        self.variances = np.array(variances, float)
        self.orbital_rate = orbital_rate
        self.mass = mass
        self.period = period
        self.depth = depth
        self.max_speed = max_speed
        self.check_constants()
        # Zero-order hold: with u constant, (x, u)' = M (x, u), and expm(M T) = [[A, B], [0, I]].
        # The rows and columns of M are z1, z2, v1, v2, u1, u2.
        continuous = np.zeros((6, 6))
        continuous[0, 2] = continuous[1, 3] = 1
        continuous[2, 0] = 3 * orbital_rate**2
        continuous[2, 3] = 2 * orbital_rate
        continuous[3, 2] = -2 * orbital_rate
        continuous[2, 4] = continuous[3, 5] = 1 / mass
        discrete = expm(continuous * period)
        self.A = discrete[:4, :4]
        self.B = discrete[:4, 4:]
        cone = [[1, 1, 0, 0], [-1, 1, 0, 0], [0, -1, 0, 0]]  # z1 + z2 <= 0, -z1 + z2 <= 0 and -z2 <= depth
        velocity_rows = np.eye(4)[2:]
        self.safe = Polytope(np.vstack([cone, velocity_rows, -velocity_rows]), [0, 0, depth, *[max_speed] * 4])
        self.target = Box(target_low, target_high)
        self.start_box = Box(start_low, start_high)
        self.view = Box([-0.6 * depth, -1.1 * depth], [0.6 * depth, 0.1 * depth])  # the axis of the cone, with a margin
        self._deviations = np.sqrt(self.variances)
        self._dock = np.add(target_low, target_high) / 2

    def check_constants(self) -> None:
        super().check_constants()
        assert self.variances is not None
        are_variances = self.variances.shape == (4,) and (self.variances >= 0).all()
        if not (are_variances and np.min(self.mass) > 0 and np.min(self.period) > 0):
            raise EnvError("variances takes four numbers that are not negative; mass and period must be positive.")

    def drift(self, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        if self.varied_constants & {"orbital_rate", "period"}:
            return _closed_form(states, inputs / self.mass, np.ravel(self.orbital_rate), np.ravel(self.period))
        if "mass" in self.varied_constants:
            inputs = inputs * (self.constants["mass"] / self.mass)  # B is for the nominal mass
        return super().drift(states, inputs)

    def is_safe(self, states: np.ndarray) -> np.ndarray:
        if not self.varied_constants & {"depth", "max_speed"}:
            return super().is_safe(states)
        z1, z2, v1, v2 = states.T
        in_cone = (np.abs(z1) <= -z2) & (-z2 <= np.ravel(self.depth))
        return in_cone & (np.maximum(np.abs(v1), np.abs(v2)) <= np.ravel(self.max_speed))

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._deviations * rng.standard_normal((count, 4))

    def distributions(self) -> list[Any]:
        from scipy import stats

        return [stats.norm(0, deviation) if deviation else None for deviation in self._deviations]

    def distance(self, states: np.ndarray) -> np.ndarray:
        """``(n,)`` distances from the dock to where the craft would coast in one step, so that braking is rewarded."""
        offset = states - self._dock
        return np.hypot(*(offset[:, :2] + self.period * offset[:, 2:]).T)

    def default_spec(self) -> ReachAvoid:
        return self.adapted_spec()

    def adapted_spec(self, **changes: Any) -> ReachAvoid:
        """The default spec with ``changes``, and with the target as the safe set of the last step.

        Part of the target lies outside the cone, and the thesis exempts the last state from the safe set.
        """
        spec = ReachAvoid(self.safe, self.target, **self.entry.spec).replace(**changes)
        return spec.replace(safe=Tube([spec.safe] * spec.horizon + [self.target]))


def _closed_form(states: np.ndarray, accelerations: np.ndarray, rate: np.ndarray, period: np.ndarray) -> np.ndarray:
    """One step of the equations, solved in closed form so that each row can have its own constants.

    Args:
        states: ``(n, 4)``.
        accelerations: ``(n, 2)`` thrusts over the mass, which are constant during the step.
        rate: ``(n,)`` or ``(1,)`` values of ω.
        period: The same for T.

    Returns:
        ``(n, 4)`` next states, without noise.
    """
    z1, z2, v1, v2 = states.T
    a1, a2 = accelerations.T
    angle = rate * period
    # The first three integrals of cos(ω t) from 0 to T, in forms that hold as ω goes to 0.
    once = period * np.sinc(angle / np.pi)
    twice = (period * np.sinc(angle / (2 * np.pi))) ** 2 / 2
    square = angle**2
    thrice = period**3 * (1 / 6 - square / 120 + square**2 / 5040)
    np.divide(period - once, rate**2, out=thrice, where=np.abs(angle) > _SMALL_ANGLE)
    # z1 is a harmonic oscillator. These are its acceleration and the steady part of its jerk at the start.
    radial = 3 * rate**2 * z1 + 2 * rate * v2 + a1
    jerk = 2 * rate * a2
    moved = once * v1 + twice * radial + thrice * jerk
    next_v1 = (1 - rate**2 * twice) * v1 + once * radial + twice * jerk
    # The second equation integrates to z2' = v2 − 2 ω (z1(t) − z1) + a2 t.
    next_v2 = v2 - 2 * rate * moved + period * a2
    along = period * v2 - 2 * rate * (twice * v1 + thrice * radial) + (4 * twice - 1.5 * period**2) * a2
    return np.column_stack([z1 + moved, z2 + along, next_v1, next_v2])
