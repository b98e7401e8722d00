"""States at which to learn a value function."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from safegym.embedding.solvers.process import Process
from safegym.frames import Frame
from safegym.specs import Outcome


def anchors(
    process: Process,
    count: int,
    step: int,
    rng: np.random.Generator,
    covered: Callable[[np.ndarray, int], np.ndarray] | None = None,
) -> np.ndarray:
    """``(count, d)`` open states: around those that begin episodes, around all logged ones, and across the box."""
    log, columns, third = process.log, process.dynamics.states, count // 3 + 1
    found: list[np.ndarray] = []
    for _ in range(6):
        parts = [_around(process.first_states, third, rng), _around(log.states, third, rng)]
        states = np.vstack([*parts, rng.uniform(*columns.reach(), (third, log.layout.size))]).T
        columns.snap(states)
        states = states.T.astype(process.shown)
        states = states[
            (process.spec.judge(Frame(states, log.layout, step)) == Outcome.OPEN) & columns.covers(states.T)
        ]
        found.append(states[covered(states, step)] if covered and len(states) else states)
        if sum(map(len, found)) >= 0.8 * count:
            break
    states = np.vstack(found) if sum(map(len, found)) else log.states.astype(process.shown)
    return states[np.resize(rng.permutation(len(states)), count)]


def _around(states: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Logged states, each moved by a random part of the difference between two others."""
    first, second, third = states[rng.integers(len(states), size=(3, count))].astype(float)
    return first + 0.7 * rng.random((count, 1)) ** 3 * (second - third)
