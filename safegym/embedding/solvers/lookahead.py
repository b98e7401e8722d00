"""The value of an action: one step of the learned system, then a value function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from safegym.embedding.solvers.process import Process
from safegym.frames import Frame
from safegym.specs import Outcome

BATCH_DRAWS = 2**16
"""The most successors that are simulated at once."""
GOLDEN = (5**0.5 - 1) / 2
"""The fractional parts of its multiples spread evenly over [0, 1)."""
OFFSET_SCRAMBLE = 7919
"""A large multiplier, so that one offset gives unrelated shifts in the two coordinates."""


def strata(count: int, offsets: np.ndarray) -> np.ndarray:
    """Quasi-random numbers for ``Process.step``: a shifted lattice that covers the unit square evenly.

    Args:
        count: The points of the lattice, one for each successor.
        offsets: ``(n,)`` shifts in [0, 1), one for each row.

    Returns:
        ``(2, n, count)`` numbers in [0, 1).
    """
    ticks = np.arange(count)
    return np.array([(ticks + offsets[:, None]) / count, (ticks * GOLDEN + OFFSET_SCRAMBLE * offsets[:, None]) % 1])


@dataclass(frozen=True)
class Lookahead:
    """Q_k(x, u) = E[V_{k+1}(x′) | x, u], as a mean over simulated successors.

    Attributes:
        process: The learned system and the spec.
        later: V. It maps ``(n, d + w)`` open product states and their step to ``(n,)`` values.
        draws: The successors of each state and action.
        counted: The outcome whose probability V is. A step that the log does not cover counts towards none.
        member: The member of the ensemble that takes the step.
    """

    process: Process
    later: Callable[[np.ndarray, int], np.ndarray]
    draws: int
    counted: Outcome = Outcome.SUCCESS
    member: int = 0

    def __call__(
        self, states: np.ndarray, step: int, actions: np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """The value of each action at each state. All actions share their noise, so differences are precise.

        Args:
            states: ``(n, d + w)`` open product states.
            step: Their step.
            actions: ``(k, m)`` actions.
            rng: Gives each state its own noise. Without it, all states share the same, and the result is repeatable.

        Returns:
            ``(k, n)`` values.
        """
        values = np.empty((len(states), len(actions)))
        batch = max(1, BATCH_DRAWS // (len(actions) * self.draws))
        for start in range(0, len(states), batch):
            part = states[start : start + batch]
            offsets = np.repeat(rng.random(len(part)), len(actions)) if rng else np.array([(0.5 + step * GOLDEN) % 1])
            before = Frame(np.repeat(part.T, len(actions), axis=1).T, self.process.log.layout, step)
            after, outcome, covered = self.process.step(
                before, np.tile(actions, (len(part), 1)), strata(self.draws, offsets), self.member
            )
            successor_values = (outcome == self.counted).astype(float)
            if len(open_rows := np.flatnonzero(outcome == Outcome.OPEN)):
                successor_values[open_rows] = self.later(after.states.T.take(open_rows, axis=1).T, step + 1)
            means = successor_values.reshape(-1, self.draws).mean(axis=1) * covered
            values[start : start + batch] = means.reshape(len(part), -1)
        return values.T
