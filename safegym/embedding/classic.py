"""Algorithms 1 to 3 of Thorpe's 2019 thesis, as written. They are kept for comparison."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np

from safegym.embedding.maximal import Maximal, MaximalPolicy
from safegym.embedding.memory import reserve
from safegym.embedding.model import Method, Model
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
    """Weights β = (G + λMI)⁻¹ k / Σ|β| (eq. 2.7 to 2.10), with k(a, b) = exp(−‖a − b‖² / 2σ²) on (state, action)."""

    sigma: float = 0.1
    regularization: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ArgumentError(f"{name} is {value!r}. Give a number above 0.")

    def fit(self, log: Transitions, seed: int) -> Model:
        reserve(32 * len(log) ** 2, f"Classic on {len(log):,} transitions", "Use the default method, or a shorter log")
        return ClassicModel(log, seed, float(self.sigma), float(self.regularization))


@dataclass(frozen=True, eq=False)
class ClassicModel(Model):
    sigma: float
    regularization: float

    def __repr__(self) -> str:
        return f"Model(Classic, sigma={self.sigma:g}, regularization={self.regularization:g}, {self.log})"

    @cached_property
    def weights(self) -> Weights:
        log = self.log
        return Weights(
            log.states if log.actions is None else np.hstack([log.states, log.actions]), self.sigma, self.regularization
        )

    def expect(self, states: np.ndarray, actions: np.ndarray, values: np.ndarray) -> np.ndarray:
        """``(3, n)`` shares whose success is Σ β_i values_i (eq. 2.11). Where β is 0/0, all is unknown."""
        shares = np.zeros((3, len(states)))
        shares[SUCCESS], shares[UNKNOWN] = self.weights.average(np.hstack([states, actions]), values)
        return shares

    def _evaluate(self, policy: Policy | None, spec: Specification, quick: bool) -> Safety:
        return _Recursion(self, spec, policy, None)

    def _maximize(self, spec: Specification, actions: np.ndarray) -> Maximal:
        recursion = _Recursion(self, spec, None, actions)
        return Maximal(MaximalPolicy(self.log, spec, actions, recursion.best), recursion, recursion.action_values)


class _Recursion(Safety):
    """Algorithms 2 and 3: ``values[k]`` is V_k at the logged next states, for a policy or for the best candidate."""

    def __init__(self, model: ClassicModel, spec: Specification, policy: Policy | None, actions: np.ndarray | None):
        super().__init__(spec, model.log)
        if spec.has_memory:
            raise SpecError("Classic has no memory, which a Spec or a running sum needs. Use the default method.")
        log = model.log
        reserve(8 * len(log) * spec.horizon, f"Classic over {spec.horizon:,} steps", "Shorten the horizon")
        self.model, self.policy, self.actions = model, policy, actions
        self.values: dict[int, np.ndarray] = {}
        for step in range(spec.horizon, 0, -1):
            frame = log.arrivals(np.arange(len(log)), step)
            frame.truncated = None  # only missing data
            outcome = spec.judge(frame)
            values = (outcome == Outcome.SUCCESS).astype(float)
            if (undone := outcome == Outcome.OPEN).any():
                values[undone] = self._shares(log.next_states[undone], step)[SUCCESS]
            self.values[step] = values

    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        if self.actions is not None:
            shares = self.each(states, step, self.actions)
            return shares[shares[:, SUCCESS].argmax(axis=0), :, np.arange(len(states))].T
        with seeded_globals(sequence := stream(self.model.seed, "classic", step)):
            actions = self.model.act(self.policy, Frame(states, self.layout, step), np.random.default_rng(sequence))
        return self.model.expect(states, actions, self.values[step + 1])

    def each(self, states: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
        """``(k, 3, n)`` shares, one for each action."""
        later = self.values[step + 1]
        return np.stack([self.model.expect(states, np.tile(action, (len(states), 1)), later) for action in actions])

    def action_values(self, states: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
        return self.each(states, step, actions)[:, SUCCESS]

    def best(self, states: np.ndarray, step: int) -> np.ndarray:
        assert self.actions is not None
        return self.action_values(states, step, self.actions).argmax(axis=0)

    def _ends(self, states: np.ndarray, step: int) -> np.ndarray:
        """The thesis's bound on the error gives no number, so nothing is ruled out."""
        return np.outer([0.0, 1.0], np.ones(len(states)))
