"""Monte Carlo from each state that is asked for. It suits short horizons and very many columns."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from safegym.embedding.learning.ensemble import ENSEMBLE_SIZE
from safegym.embedding.safety import SUCCESS
from safegym.embedding.solvers.interval import ensemble_interval
from safegym.embedding.solvers.simulator import SimulatedSafety, Simulator
from safegym.frames import Frame
from safegym.rollouts.seeds import stream

BATCH_NUMBERS = 2**18
"""The most numbers in the states of one batch of paths."""
ROUNDS = 8
"""The most rounds of paths from one state."""


class DirectSafety(SimulatedSafety):
    """Every state gets the same stratified noise, so the answer is a fixed and smooth function of the state.

    Args:
        simulator: Runs the policy in the learned system.
        paths: The paths from each state in one round.
        precision: A state gets another round while its standard error is above this.
    """

    def __init__(self, simulator: Simulator, paths: int, precision: float) -> None:
        super().__init__(simulator)
        self.paths = paths
        self.precision = precision
        self._last: tuple[Any, tuple[np.ndarray, np.ndarray]] | None = None

    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        return self._estimate(states, step)[0]

    def _estimate(self, states: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        """``(3, n)`` shares and ``(n,)`` standard errors. The last are kept, for the next question about them."""
        key = (step, states.dtype, states.tobytes())
        if self._last and self._last[0] == key:
            return self._last[1]
        shares = np.zeros((3, len(states)))
        errors = np.zeros(len(states))
        imprecise = np.arange(len(states))
        for round_index in range(ROUNDS):
            latest = self._run_round(states[imprecise], step, 0, round_index)
            shares[:, imprecise] += (latest - shares[:, imprecise]) / (round_index + 1)  # a running mean
            value = shares[SUCCESS, imprecise]
            count = (round_index + 1) * self.paths
            # The binomial standard error. The term 1 / count keeps it above 0 where all paths end alike.
            errors[imprecise] = np.sqrt((value * (1 - value) + 1 / count) / count)
            imprecise = imprecise[errors[imprecise] > self.precision]
        self._last = key, (shares, errors)
        return shares, errors

    def _run_round(self, states: np.ndarray, step: int, member: int, round_index: int) -> np.ndarray:
        """``(3, n)`` shares from one round of paths under one member of the ensemble."""

        def stratified(at: int, paths: np.ndarray) -> np.ndarray:
            rng = np.random.default_rng(stream(self.simulator.seed, "strata", at, round_index))
            strata = rng.permuted(np.tile(np.arange(self.paths), (2, 1)), axis=1) + rng.random((2, self.paths))
            return (strata / self.paths).take(paths % self.paths, axis=1)

        # A stochastic policy must draw different random numbers in each round.
        simulator = replace(self.simulator, seed=self.simulator.seed * ROUNDS + round_index)
        shares = np.empty((3, len(states)))
        batch = max(1, BATCH_NUMBERS // (self.paths * states.shape[1]))
        for start in range(0, len(states), batch):
            rows = np.repeat(states[start : start + batch].T, self.paths, axis=1).T
            frame = Frame(rows, self.layout, step)
            outcomes, _, _ = simulator.run(frame, np.full(len(rows), member), self.spec.horizon, stratified)
            shares[:, start : start + batch] = outcomes.reshape(3, -1, self.paths).mean(axis=2)
        return shares

    def _interval(self, states: np.ndarray, step: int) -> np.ndarray:
        shares, errors = self._estimate(states, step)
        ensemble = np.array([self._run_round(states, step, member, 0) for member in range(ENSEMBLE_SIZE)])
        # Members share the noise of the first round, which so cancels in part from their differences.
        return ensemble_interval(ensemble - ensemble[0] + shares, self.simulator.process, step, 2 * errors)
