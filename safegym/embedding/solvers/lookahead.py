"""The value of an action: one step of the learned system, then a value function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safegym.embedding.solvers.process import Process
from safegym.frames import Frame
from safegym.specs import Outcome

BATCH_DRAWS = 2**16
GOLDEN = (5**0.5 - 1) / 2


def strata(count: int, offsets: np.ndarray) -> np.ndarray:
    """``(2, n, count)`` numbers in [0, 1): for each of n offsets, a shifted lattice that covers the square evenly."""
    ticks = np.arange(count)
    return np.array([(ticks + offsets[:, None]) / count, (ticks * GOLDEN + 7919 * offsets[:, None]) % 1])


@dataclass(frozen=True)
class Lookahead:
    """Q_k(x, u) = E[V_{k+1}(x')]. ``later(states, step)`` gives V where the question is open."""

    process: Process
    later: Callable[[np.ndarray, int], np.ndarray]
    draws: int
    counted: Outcome = Outcome.SUCCESS
    """The outcome whose probability V is. A step that the log does not cover counts towards none."""
    member: int = 0
    """Of the ensemble."""

    def __call__(
        self, states: np.ndarray, step: int, actions: np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """``(k, n)`` values. All actions share their noise; so do all states, unless ``rng`` is given."""
        values, batch = np.empty((len(states), len(actions))), max(1, BATCH_DRAWS // (len(actions) * self.draws))
        for start in range(0, len(states), batch):
            part = states[start : start + batch]
            offsets = np.repeat(rng.random(len(part)), len(actions)) if rng else np.array([(0.5 + step * GOLDEN) % 1])
            before = Frame(np.repeat(part.T, len(actions), axis=1).T, self.process.log.layout, step)
            after, outcome, covered = self.process.step(
                before, np.tile(actions, (len(part), 1)), strata(self.draws, offsets), self.member
            )
            wins = (outcome == self.counted).astype(float)
            if len(going := np.flatnonzero(outcome == Outcome.OPEN)):
                wins[going] = self.later(after.states.T.take(going, axis=1).T, step + 1)
            values[start : start + batch] = (wins.reshape(-1, self.draws).mean(axis=1) * covered).reshape(len(part), -1)
        return values.T
