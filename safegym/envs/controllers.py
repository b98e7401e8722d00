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
    """The state feedback u = -K x.

    Attributes:
        gain: K, of shape ``(m, d)``.
    """

    gain: np.ndarray

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        return -frame.states @ self.gain.T


@dataclass(eq=False)
class OpenLoop(Policy):
    """A fixed sequence of inputs, which ignores the state.

    Attributes:
        inputs: ``(horizon, m)``. Row k is applied at step k, and zero after the last row.
        bound: A lower bound on the probability of success, from the initial state that it was planned for.
    """

    inputs: np.ndarray
    bound: float
    time_varying = True

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        action = self.inputs[frame.step] if frame.step < len(self.inputs) else np.zeros(self.inputs.shape[1])
        return np.tile(action, (len(frame), 1))


def lqr(env: Any, *, state_cost: ArrayLike = 1.0, input_cost: ArrayLike = 1.0) -> LinearFeedback:
    """The infinite-horizon discrete-time LQR controller, which minimises the sum of xᵀ Q x + uᵀ R u.

    The gain is K = (R + Bᵀ P B)⁻¹ Bᵀ P A, where P solves the discrete algebraic Riccati equation. The controller
    ignores the safe set and the saturation of the inputs.

    Args:
        env: The id or an instance of ``safegym/Integrator-v0`` or ``safegym/CWH-v0``.
        state_cost: Q, as a ``(d, d)`` matrix or a multiple of the identity.
        input_cost: R, as an ``(m, m)`` matrix or a multiple of the identity.

    Returns:
        The policy u = -K x.

    Raises:
        EnvError: If the environment is not a linear system.
    """
    system, A = _linear_system(env)
    B = system.B
    Q = np.dot(state_cost, np.eye(len(A)))
    R = np.dot(input_cost, np.eye(B.shape[1]))
    P = linalg.solve_discrete_are(A, B, Q, R)
    return LinearFeedback(linalg.solve(R + B.T @ P @ B, B.T @ P @ A))


def open_loop(env: Any, start: ArrayLike, spec: ReachAvoid | None = None) -> OpenLoop:
    """The chance-constrained open-loop controller of Thorpe (2019), section 3.3.

    With the inputs U fixed, x_k is Gaussian with a mean μ_k(U) that is affine in U, and a known covariance Σ_k. A face
    aᵀ x <= b of a set at step k is then violated with probability Φ((aᵀ μ_k(U) - b) / sqrt(aᵀ Σ_k a)). The inputs
    minimise the sum of these risks over all faces and steps. By Boole's inequality, the probability of success is at
    least one minus that sum.

    Args:
        env: The id or an instance of ``safegym/Integrator-v0`` or ``safegym/CWH-v0``.
        start: ``(d,)`` the initial state.
        spec: A spec whose sets are boxes and polytopes; by default, the environment's. The plan reaches the target at
            the last step.

    Returns:
        The policy, with its lower bound on the probability of success.

    Raises:
        EnvError: If the system is not linear, or its noise is not Gaussian with mean zero and positive variance.
        SpecError: If the start is unsafe, the horizon is zero, or a set is neither a box nor a polytope.
    """
    system, A = _linear_system(env)
    if system.variances is None or not system.variances.all():
        raise EnvError("The open-loop controller needs Gaussian noise of mean zero and positive variance.")
    spec = spec or system.default_spec()
    size = system.size
    n_inputs = system.B.shape[1]
    horizon = spec.horizon
    mean = system.admit(start, 1)[0]
    if horizon < 1 or not spec.safe.contains(mean)[0]:
        raise SpecError("The open-loop controller needs a safe start and a horizon of 1 or more.")
    # The mean of x_k is mean + input_response @ inputs, where the inputs of all steps are one flat vector.
    input_response = np.zeros((size, horizon * n_inputs))
    covariance = np.zeros((size, size))
    # The z-score of each face's violation is affine in the inputs: slope @ inputs + offset.
    slopes = []
    offsets = []
    for step in range(1, horizon + 1):
        mean = A @ mean
        covariance = A @ covariance @ A.T + np.diag(system.variances)
        input_response = A @ input_response
        input_response[:, (step - 1) * n_inputs : step * n_inputs] = system.B
        sets = spec.safe.clauses(step)
        if step == horizon and spec.target is not None:
            sets = sets + spec.target.clauses(step)
        faces = np.unique(np.vstack([_faces(part, size) for part in sets]), axis=0)
        normals = faces[:, :-1]
        limits = faces[:, -1]
        deviations = np.sqrt(np.einsum("ij,jk,ik->i", normals, covariance, normals))
        slopes.append(normals @ input_response / deviations[:, None])
        offsets.append((normals @ mean - limits) / deviations)
    slope = np.vstack(slopes)
    offset = np.concatenate(offsets)

    def log_risk(inputs: np.ndarray) -> tuple[float, np.ndarray]:
        """The logarithm of the summed risks, and its gradient."""
        # Φ(z) flattens for z > 0, where the initial guess may lie, and would give the optimiser no gradient.
        # So for z > 0 it is replaced by its tangent at 0: Φ(0) + φ(0) z = Φ(0) (1 + 2 φ(0) z).
        z_scores = slope @ inputs + offset
        clipped = np.minimum(z_scores, 0)
        log_density = -(clipped**2) / 2 - np.log(2 * np.pi) / 2
        log_risks = special.log_ndtr(clipped) + np.log1p(2 * np.exp(log_density) * (z_scores - clipped))
        total = special.logsumexp(log_risks)
        return total, np.exp(log_density - total) @ slope

    bounds = [(-system.max_input, system.max_input)] * slope.shape[1]
    best = optimize.minimize(log_risk, np.zeros(slope.shape[1]), jac=True, bounds=bounds, tol=1e-13).x
    risk = float(special.ndtr(slope @ best + offset).sum())
    return OpenLoop(best.reshape(horizon, n_inputs), max(0.0, 1 - risk))


def _linear_system(env: Any) -> tuple[LinearSystem, np.ndarray]:
    """The system of an id or an env, and its dense A."""
    if isinstance(env, str):
        env = gymnasium.make(env)
    system = getattr(env.unwrapped, "system", None)
    if not isinstance(system, LinearSystem):
        raise EnvError("This controller needs a linear model. Use safegym/Integrator-v0 or safegym/CWH-v0.")
    return system, sparse.csr_array(system.A).toarray()


def _faces(part: Set, size: int) -> np.ndarray:
    """``(faces, size + 1)`` rows (a, b), one for each finite inequality aᵀ x <= b of a box or a polytope."""
    if isinstance(part, Polytope):
        faces = np.column_stack([part.A, part.b])
    elif isinstance(part, Box):
        low, high = part.bounds(size)
        faces = np.column_stack([np.vstack([np.eye(size), -np.eye(size)]), np.append(high, -low)])
    else:
        raise SpecError(f"The open-loop controller cannot use the set {part}. Give a spec of boxes and polytopes.")
    return faces[np.isfinite(faces[:, -1])]
