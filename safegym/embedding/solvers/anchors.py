"""States at which to learn a value function."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from safegym.embedding.memory import reserve
from safegym.embedding.solvers.process import Process
from safegym.frames import Frame
from safegym.specs import Outcome

JUMP_RATES = (0.0, 0.03, 0.2, 1.0)
"""Paths that seldom jump let deadlines draw near. Those that always jump soon meet every stage of a sequence."""
HABIT_STEPS = 5
"""The mean number of steps for which a path keeps one action."""


def anchors(
    process: Process,
    count: int,
    step: int,
    rng: np.random.Generator,
    covered: Callable[[np.ndarray, int], np.ndarray] | None = None,
) -> np.ndarray:
    """``count`` open product states: around those that begin episodes, around all logged ones, and across the box.

    For a spec with memory, ``step`` is 0. See ``reachable`` for the others.
    """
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
        states = process.start(states)
        found.append(states[covered(states, step)] if covered and len(states) else states)
        if sum(map(len, found)) >= 0.8 * count:
            break
    states = np.vstack(found) if sum(map(len, found)) else process.start(log.states.astype(process.shown))
    return states[np.resize(rng.permutation(len(states)), count)]


def reachable(process: Process, candidates: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """For each step before the horizon, ``(count, d + w)`` open product states with all kinds of memory.

    Paths take random actions among the ``(k, m)`` candidates, and now and then jump to any logged state with the memory
    that they have. Those that end are replaced by copies of the others, and more often of those with a rare memory.
    """
    log = process.log
    size = log.layout.size
    horizon = process.spec.horizon
    reserve(8 * count * horizon * (size + process.memory_width), "maximize", "Shorten the horizon or the windows")
    found = [anchors(process, count, 0, rng)]
    rates = np.resize(JUMP_RATES, count)
    actions = rng.choice(candidates, count)
    for step in range(horizon - 1):
        states = found[-1].copy()
        jumps = rng.random(count) < rates
        landings = _around(log.states, jumps.sum(), rng).T.copy()
        process.dynamics.states.snap(landings)
        states[jumps, :size] = landings.T
        changes = rng.random(count) < 1 / HABIT_STEPS
        actions[changes] = rng.choice(candidates, changes.sum())
        after, outcome, covered = process.step(Frame(states, log.layout, step), actions, rng.random((2, count, 1)), 0)
        is_open = (outcome == Outcome.OPEN) & covered
        if not is_open.any():
            found.append(found[-1])
            continue
        going = np.flatnonzero(is_open)
        keys = after.states[going, size:] @ rng.random(process.memory_width)
        _, kinds, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        weights = 1 / sizes[kinds]
        sources = np.arange(count)
        is_replaced = ~is_open | (rng.random(count) < rates / 2)
        sources[is_replaced] = rng.choice(going, is_replaced.sum(), p=weights / weights.sum())
        found.append(after.states[sources])
        actions = actions[sources]
    return found


def _around(states: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Logged states, each moved by a random part of the difference between two others."""
    first, second, third = states[rng.integers(len(states), size=(3, count))].astype(float)
    return first + 0.7 * rng.random((count, 1)) ** 3 * (second - third)
