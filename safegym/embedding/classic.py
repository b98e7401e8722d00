"""Algorithms 1 to 3 of Thorpe's 2019 thesis on stochastic reachability, as written. They are kept for comparison."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

import numpy as np

from safegym.embedding.maximal import Maximal, MaximalPolicy
from safegym.embedding.memory_limit import check_memory
from safegym.embedding.method import Estimator, Method
from safegym.embedding.safety import SUCCESS, UNKNOWN, Safety
from safegym.embedding.weights import Weights
from safegym.errors import ArgumentError, SpecError
from safegym.frames import Frame
from safegym.policies import Policy
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.specs import Outcome, Specification
from safegym.transitions import Transitions


@dataclass(frozen=True)
class Classic(Method):
    """The thesis's method: E[V(x′) | x, u] ≈ Σ_i β_i V(x′_i), over the M logged next states.

    The weights are β = (G + λMI)⁻¹ k(x, u), divided by Σ|β| (Thorpe, 2019, eq. 2.7 to 2.10). G is the Gram matrix of
    the logged pairs (x, u) under k(a, b) = exp(−‖a − b‖² / 2σ²).

    Args:
        sigma: σ, the kernel's width, in the units of the states and actions.
        regularization: λ.

    Raises:
        ArgumentError: If either is not a finite number above 0.
    """

    sigma: float = 0.1
    regularization: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ArgumentError(f"{name} is {value!r}. Give a number above 0.")

    def fit(self, log: Transitions, seed: int) -> Estimator:
        # The bound allows four M × M matrices of 8-byte floats.
        check_memory(
            32 * len(log) ** 2, f"Classic on {len(log):,} transitions", "Use the default method, or a shorter log"
        )
        return ClassicEstimator(log, seed, float(self.sigma), float(self.regularization))


@dataclass(frozen=True, eq=False)
class ClassicEstimator(Estimator):
    """A log with the settings of ``Classic``. The Gram matrix is inverted when it is first needed."""

    sigma: float
    regularization: float

    def summary(self) -> str:
        return f"Classic, sigma={self.sigma:g}, regularization={self.regularization:g}, {self.log}"

    @cached_property
    def weights(self) -> Weights:
        log = self.log
        points = log.states if log.actions is None else np.hstack([log.states, log.actions])
        return Weights(points, self.sigma, self.regularization)

    def expect(self, states: np.ndarray, actions: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The conditional expectation Σ_i β_i(x, u) V(x′_i) (eq. 2.11).

        Args:
            states: ``(n, d)`` states x.
            actions: ``(n, m)`` actions u.
            values: ``(M,)`` V at the logged next states.

        Returns:
            ``(3, n)`` outcome shares, with the expectation as success. Where β is 0/0, all is unknown.
        """
        shares = np.zeros((3, len(states)))
        shares[SUCCESS], shares[UNKNOWN] = self.weights.average(np.hstack([states, actions]), values)
        return shares

    def evaluate(self, policy: Policy | None, spec: Specification, quick: bool) -> Safety:
        return _ClassicSafety(self, spec, policy, None)

    def maximize(self, spec: Specification, actions: np.ndarray) -> Maximal:
        recursion = _ClassicSafety(self, spec, None, actions)
        return Maximal(MaximalPolicy(self.log, spec, actions, recursion.best), recursion, recursion.action_values)


class _ClassicSafety(Safety):
    """Algorithms 2 and 3: ``values[k]`` is V_k at the logged next states, for a policy or for the best candidate."""

    def __init__(
        self, estimator: ClassicEstimator, spec: Specification, policy: Policy | None, actions: np.ndarray | None
    ):
        super().__init__(spec, estimator.log)
        if spec.has_memory:
            raise SpecError("Classic has no memory, which a Spec or a running sum needs. Use the default method.")
        log = estimator.log
        check_memory(8 * len(log) * spec.horizon, f"Classic over {spec.horizon:,} steps", "Shorten the horizon")
        self.estimator = estimator
        self.policy = policy
        self.actions = actions
        self.values: dict[int, np.ndarray] = {}
        for step in range(spec.horizon, 0, -1):
            # A truncation in the log is only missing data, so the spec must not see it.
            frame = replace(log.arrivals(np.arange(len(log)), step), truncated=None)
            outcome = spec.judge(frame)
            values = (outcome == Outcome.SUCCESS).astype(float)
            if (is_open := outcome == Outcome.OPEN).any():
                values[is_open] = self._shares(log.next_states[is_open], step)[SUCCESS]
            self.values[step] = values

    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        if self.actions is not None:
            shares = self.each(states, step, self.actions)
            best = shares[:, SUCCESS].argmax(axis=0)
            return shares[best, :, np.arange(len(states))].T
        with seeded_globals(sequence := stream(self.estimator.seed, "classic", step)):
            frame = Frame(states, self.layout, step)
            actions = self.estimator.act(self.policy, frame, np.random.default_rng(sequence))
        return self.estimator.expect(states, actions, self.values[step + 1])

    def each(self, states: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
        """The outcome shares of each action, followed by this policy.

        Args:
            states: ``(n, d)`` open states.
            step: Their step, below the horizon.
            actions: ``(k, m)`` actions to try at every state.

        Returns:
            ``(k, 3, n)`` shares.
        """
        later = self.values[step + 1]
        repeated = (np.tile(action, (len(states), 1)) for action in actions)
        return np.stack([self.estimator.expect(states, rows, later) for rows in repeated])

    def action_values(self, states: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
        return self.each(states, step, actions)[:, SUCCESS]

    def best(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(n,)`` indices of the candidate with the highest value at each of ``(n, d)`` states."""
        assert self.actions is not None
        return self.action_values(states, step, self.actions).argmax(axis=0)

    def _interval(self, states: np.ndarray, step: int) -> np.ndarray:
        """The thesis's bound on the error gives no number, so nothing is ruled out."""
        return np.outer([0.0, 1.0], np.ones(len(states)))
