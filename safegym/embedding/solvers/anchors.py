"""*Anchors*: the states at which a value function is fitted."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from safegym.embedding.memory_limit import check_memory
from safegym.embedding.solvers.process import Process
from safegym.frames import Frame
from safegym.specs import Outcome

JUMP_RATES = (0.0, 0.03, 0.2, 1.0)
"""Each path jumps to a random logged state with one of these probabilities per step. Paths that seldom jump let
deadlines draw near. Those that always jump soon meet every stage of a sequence.
"""
ACTION_HOLD_STEPS = 5
"""The mean number of steps for which a path keeps one action."""
MAX_ATTEMPTS = 6
"""Rounds of rejection sampling."""
ENOUGH = 0.8
"""Sampling stops at this share of the anchors that were asked for. Copies make up the rest."""
JITTER = 0.7
"""The largest part of the difference between two logged states by which a third is moved."""


def anchors(
    process: Process,
    count: int,
    step: int,
    rng: np.random.Generator,
    covered: Callable[[np.ndarray, int], np.ndarray] | None = None,
) -> np.ndarray:
    """Sample open states: a third each around the logged starts, around all logged states, and across their box.

    Args:
        process: The learned system and the spec.
        count: The number of anchors.
        step: The step at which they must be open. For a spec with memory it is 0; see ``reachable`` for the others.
        rng: For the sample.
        covered: A further test, from product states and the step to ``(n,)`` booleans.

    Returns:
        ``(count, d + w)`` product states. If none passes the tests, they are logged states.
    """
    log = process.log
    columns = process.dynamics.states
    third = count // 3 + 1
    found: list[np.ndarray] = []
    for _ in range(MAX_ATTEMPTS):
        parts = [_jittered(process.first_states, third, rng), _jittered(log.states, third, rng)]
        states = np.vstack([*parts, rng.uniform(*columns.bounds(), (third, log.layout.size))]).T
        columns.snap(states)
        states = states.T.astype(process.state_dtype)
        is_open = process.spec.judge(Frame(states, log.layout, step)) == Outcome.OPEN
        states = states[is_open & columns.covers(states.T)]
        states = process.start(states)
        found.append(states[covered(states, step)] if covered and len(states) else states)
        if sum(map(len, found)) >= ENOUGH * count:
            break
    states = np.vstack(found) if sum(map(len, found)) else process.start(log.states.astype(process.state_dtype))
    return states[np.resize(rng.permutation(len(states)), count)]


def reachable(process: Process, candidates: np.ndarray, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """For each step before the horizon, ``(count, d + w)`` open product states with all kinds of memory.

    Paths take random actions among the ``(k, m)`` candidates, and now and then jump to any logged state with the memory
    that they have. Those that end are replaced by copies of the others, and more often of those with a rare memory.
    """
    log = process.log
    size = log.layout.size
    horizon = process.spec.horizon
    check_memory(8 * count * horizon * (size + process.memory_width), "maximize", "Shorten the horizon or the windows")
    found = [anchors(process, count, 0, rng)]
    rates = np.resize(JUMP_RATES, count)
    actions = rng.choice(candidates, count)
    for step in range(horizon - 1):
        states = found[-1].copy()
        jumps = rng.random(count) < rates
        landings = _jittered(log.states, jumps.sum(), rng).T.copy()
        process.dynamics.states.snap(landings)
        states[jumps, :size] = landings.T
        changes = rng.random(count) < 1 / ACTION_HOLD_STEPS
        actions[changes] = rng.choice(candidates, changes.sum())
        after, outcome, covered = process.step(Frame(states, log.layout, step), actions, rng.random((2, count, 1)), 0)
        is_open = (outcome == Outcome.OPEN) & covered
        if not is_open.any():
            found.append(found[-1])
            continue
        open_rows = np.flatnonzero(is_open)
        # A random projection gives equal memories equal keys.
        keys = after.states[open_rows, size:] @ rng.random(process.memory_width)
        _, kinds, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        weights = 1 / sizes[kinds]
        sources = np.arange(count)
        is_replaced = ~is_open | (rng.random(count) < rates / 2)
        sources[is_replaced] = rng.choice(open_rows, is_replaced.sum(), p=weights / weights.sum())
        found.append(after.states[sources])
        actions = actions[sources]
    return found


def _jittered(states: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Logged states, each moved by a random part of the difference between two others."""
    first, second, third = states[rng.integers(len(states), size=(3, count))].astype(float)
    # Cubing keeps most of the moves small.
    return first + JITTER * rng.random((count, 1)) ** 3 * (second - third)
