"""Many paths from each state that is asked for. It suits short horizons and very many columns."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from safegym.embedding.learning.members import MEMBERS
from safegym.embedding.safety import SUCCESS
from safegym.embedding.solvers.ends import ends
from safegym.embedding.solvers.paths import SimulatedSafety, Walker
from safegym.frames import Frame
from safegym.rollouts.seeds import stream

BATCH_NUMBERS = 2**18
ROUNDS = 8


class DirectSafety(SimulatedSafety):
    """Every state gets the same stratified noise, so the answer is a fixed and smooth function of the state.

    Paths come in rounds. A state gets more of them while its standard error is above ``precision``.
    """

    def __init__(self, walker: Walker, paths: int, precision: float) -> None:
        super().__init__(walker)
        self.paths = paths
        self.precision = precision
        self._last: tuple[Any, tuple[np.ndarray, np.ndarray]] | None = None

    def _shares(self, states: np.ndarray, step: int) -> np.ndarray:
        return self._refined(states, step)[0]

    def _refined(self, states: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        """``(3, n)`` shares and ``(n,)`` standard errors. The last are kept, for the next question about them."""
        key = step, states.dtype, states.tobytes()
        if self._last and self._last[0] == key:
            return self._last[1]
        shares, errors, rough = np.zeros((3, len(states))), np.zeros(len(states)), np.arange(len(states))
        for turn in range(ROUNDS):
            shares[:, rough] += (self._round(states[rough], step, 0, turn) - shares[:, rough]) / (turn + 1)
            value, count = shares[SUCCESS, rough], (turn + 1) * self.paths
            errors[rough] = np.sqrt((value * (1 - value) + 1 / count) / count)
            rough = rough[errors[rough] > self.precision]
        self._last = key, (shares, errors)
        return shares, errors

    def _round(self, states: np.ndarray, step: int, member: int, turn: int) -> np.ndarray:
        def chance(at: int, paths: np.ndarray) -> np.ndarray:
            rng = np.random.default_rng(stream(self.walker.seed, "strata", at, turn))
            strata = rng.permuted(np.tile(np.arange(self.paths), (2, 1)), axis=1) + rng.random((2, self.paths))
            return (strata / self.paths).take(paths % self.paths, axis=1)

        walker = replace(self.walker, seed=self.walker.seed * ROUNDS + turn)  # fresh chance for a random policy
        shares, batch = np.empty((3, len(states))), max(1, BATCH_NUMBERS // (self.paths * states.shape[1]))
        for start in range(0, len(states), batch):
            rows = np.repeat(states[start : start + batch].T, self.paths, axis=1).T
            outcomes = walker.run(Frame(rows, self.layout, step), np.full(len(rows), member), self.spec.horizon, chance)
            shares[:, start : start + batch] = outcomes[0].reshape(3, -1, self.paths).mean(axis=2)
        return shares

    def _ends(self, states: np.ndarray, step: int) -> np.ndarray:
        shares, errors = self._refined(states, step)
        members = np.array([self._round(states, step, member, 0) for member in range(MEMBERS)])
        # Members share the noise of the first round, which so cancels in part from their differences.
        return ends(members - members[0] + shares, self.walker.process, step, 2 * errors)
