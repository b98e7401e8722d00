"""Model-based controllers for the linear environments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, optimize, sparse, special

from safegym.envs.linear import LinearSystem
from safegym.errors import EnvError, SpecError
from safegym.frames import Frame
from safegym.policies import Memory, Policy
from safegym.specs import Box, Polytope, ReachAvoid, Set


@dataclass(eq=False)
class LinearFeedback(Policy):
    """u = -K x, with the ``gain`` K of shape ``(m, d)``."""

    gain: np.ndarray

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        return -frame.states @ self.gain.T


@dataclass(eq=False)
class OpenLoop(Policy):
    """Applies ``inputs[k]`` at step k, and nothing after the last."""

    inputs: np.ndarray
    bound: float
    """A lower bound on its probability of success, from the start that it was planned for."""
    time_varying = True

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        now = self.inputs[frame.step] if frame.step < len(self.inputs) else np.zeros(self.inputs.shape[1])
        return np.tile(now, (len(frame), 1))


def lqr(env: Any, *, state_cost: ArrayLike = 1.0, input_cost: ArrayLike = 1.0) -> LinearFeedback:
    """The discrete-time LQR controller. Each cost is a matrix, or a multiple of the identity."""
    system, A = _linear(env)
    B = system.B
    Q, R = np.dot(state_cost, np.eye(len(A))), np.dot(input_cost, np.eye(B.shape[1]))
    P = linalg.solve_discrete_are(A, B, Q, R)
    return LinearFeedback(linalg.solve(R + B.T @ P @ B, B.T @ P @ A))


def open_loop(env: Any, start: ArrayLike, spec: ReachAvoid | None = None) -> OpenLoop:
    """The chance-constrained open-loop controller (Thorpe 2019, section 3.3).

    With the inputs fixed, x_k is Gaussian with a known covariance, so each face of each step's set has a tail
    risk. The inputs minimise the sum of these risks, and one minus that sum bounds the success from below.
    """
    system, A = _linear(env)
    if system.variances is None or not system.variances.all():
        raise EnvError("The open-loop controller needs Gaussian noise of mean zero and positive variance.")
    spec = spec or system.default_spec()
    size, width, horizon = system.size, system.B.shape[1], spec.horizon
    mean = system.admit(start, 1)[0]
    if horizon < 1 or not spec.safe.contains(mean)[0]:
        raise SpecError("The open-loop controller needs a safe start and a horizon of 1 or more.")
    effect, covariance = np.zeros((size, horizon * width)), np.zeros((size, size))
    slopes, offsets = [], []  # of each face's excess, in deviations, as a function of the inputs
    for step in range(1, horizon + 1):
        mean, effect, covariance = A @ mean, A @ effect, A @ covariance @ A.T + np.diag(system.variances)
        effect[:, (step - 1) * width : step * width] = system.B
        sets = spec.safe.clauses(step) + (
            spec.target.clauses(step) if step == horizon and spec.target is not None else []
        )
        faces = np.unique(np.vstack([_faces(part, size) for part in sets]), axis=0)
        normals, limits = faces[:, :-1], faces[:, -1]
        deviations = np.sqrt(np.einsum("ij,jk,ik->i", normals, covariance, normals))
        slopes.append(normals @ effect / deviations[:, None])
        offsets.append((normals @ mean - limits) / deviations)
    slope, offset = np.vstack(slopes), np.concatenate(offsets)

    def log_risk(inputs: np.ndarray) -> tuple[float, np.ndarray]:
        # Phi(z) is flat for z > 0, where a first guess lies. There the risk goes on along its tangent.
        excess = slope @ inputs + offset
        inside = np.minimum(excess, 0)
        log_density = -(inside**2) / 2 - np.log(2 * np.pi) / 2
        log_risks = special.log_ndtr(inside) + np.log1p(2 * np.exp(log_density) * (excess - inside))
        total = special.logsumexp(log_risks)
        return total, np.exp(log_density - total) @ slope

    limit = [(-system.max_input, system.max_input)] * slope.shape[1]
    best = optimize.minimize(log_risk, np.zeros(slope.shape[1]), jac=True, bounds=limit, tol=1e-13).x
    return OpenLoop(best.reshape(horizon, width), max(0.0, 1 - float(special.ndtr(slope @ best + offset).sum())))


def _linear(env: Any) -> tuple[LinearSystem, np.ndarray]:
    """The system of an id or an env, and its dense A."""
    system = getattr((gymnasium.make(env) if isinstance(env, str) else env).unwrapped, "system", None)
    if not isinstance(system, LinearSystem):
        raise EnvError("This controller needs a linear model. Use safegym/Integrator-v0 or safegym/CWH-v0.")
    return system, sparse.csr_array(system.A).toarray()


def _faces(part: Set, size: int) -> np.ndarray:
    """Rows (a, b) of the inequalities a x <= b."""
    if isinstance(part, Polytope):
        faces = np.column_stack([part.A, part.b])
    elif isinstance(part, Box):
        low, high = part.bounds(size)
        faces = np.column_stack([np.vstack([np.eye(size), -np.eye(size)]), np.append(high, -low)])
    else:
        raise SpecError(f"The open-loop controller cannot use the set {part}. Give a spec of boxes and polytopes.")
    return faces[np.isfinite(faces[:, -1])]
