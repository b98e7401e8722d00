"""Backward recursion on the counts of a finite system. It is exact for the logged frequencies."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from safegym.embedding.learning.counts import Counts
from safegym.embedding.maximal import ActionValues, Choice
from safegym.embedding.safety import SUCCESS, UNKNOWN
from safegym.embedding.solvers.paths import Walker
from safegym.embedding.solvers.process import Process
from safegym.embedding.solvers.table import Backup, TableChoice, TableSafety, blank_values
from safegym.frames import Frame
from safegym.policies import Policy
from safegym.rollouts.seeds import seeded_globals, stream

UNSEEN = 0.3
"""A member gives each pair about this many further rows, whose outcome is unknown."""


def _backups(process: Process, counts: Counts, member: int, seed: int) -> Iterator[tuple[int, Backup]]:
    """Each step from the last to the first, with its backup. A member weighs the rows at random (Rubin 1981)."""
    spec, sizes = process.spec, np.diff(counts.starts)
    pairs, rng = np.repeat(np.arange(len(sizes)), sizes), np.random.default_rng(stream(seed, "counts", member))
    weights = rng.exponential(size=len(pairs)) if member else np.ones(len(pairs))
    totals = np.bincount(pairs, weights, len(sizes)) + (rng.gamma(UNSEEN, size=len(sizes)) if member else 0)
    frame = process.log.arrivals(counts.rows)
    frame.truncated = None  # only missing data
    for step in reversed(range(spec.horizon)):
        if spec.time_varying or step >= spec.horizon - 2:
            frame.step = step + 1
            backup = Backup.of(counts.nodes, counts.starts, weights / totals[pairs], frame.states, spec.judge(frame))
            backup.onward.sum_duplicates()
        yield step, backup


def on_counts(walker: Walker, counts: Counts, policy: Policy | None) -> TableSafety:
    process, varies = walker.process, bool(policy and policy.time_varying)
    mixtures: dict[int, np.ndarray] = {}  # not functools.cache, which would keep a certificate from pickling

    def solve(member: int) -> np.ndarray:
        values = blank_values(counts.nodes, process.spec.horizon)
        for step, backup in _backups(process, counts, member, walker.seed):
            if (key := step * varies) not in mixtures:
                mixtures[key] = _mixture(walker, counts, policy, key)
            chances = mixtures[key]
            each = backup(values[step + 1]).reshape(len(chances), -1, 3)
            values[step, :-1] = np.einsum("mk,mkc->mc", chances[:, :-1], each)
            values[step, :-1, UNKNOWN] += chances[:, -1]
        return values

    return TableSafety(walker, counts.nodes, solve, 0.0)


def _mixture(walker: Walker, counts: Counts, policy: Policy | None, step: int) -> np.ndarray:
    """``(M, K + 1)`` chances of each logged action, and last of any other. Sampled, unless the policy tells."""
    log, size, width = walker.process.log, len(counts.nodes), len(counts.choices) + 1
    frame = Frame(counts.nodes.rows, log.layout, step)
    if policy and log.action_layout and (exact := policy.probabilities(frame)) is not None:
        first = (log.action_layout.fields[0].first or (0,))[0]
        return exact @ np.eye(width)[counts.choices.find(first + np.arange(exact.shape[1])[:, None])]
    budget = 2**21 // (log.layout.size * (walker.process.spec.horizon if policy and policy.time_varying else 1))
    copies = int(np.clip(budget // size, 64, 2**15)) if policy and policy.stochastic is not False else 1
    owners = np.tile(np.arange(size), copies)
    with seeded_globals(sequence := stream(walker.seed, "mixture", step)):
        taken = counts.choices.find(walker.act(frame.take(owners), np.random.default_rng(sequence)))
    return np.bincount(owners * width + taken, minlength=size * width).reshape(size, width) / copies


def best_on_counts(process: Process, counts: Counts, candidates: np.ndarray) -> tuple[Choice, ActionValues]:
    """Dynamic programming over the candidates (the thesis's eq. 2.27 and 2.36)."""
    size, horizon = len(counts.nodes), process.spec.horizon
    blank_values(counts.nodes, horizon, 1 + len(counts.choices) // 3)
    # The last row and column stand for states and actions that the log lacks.
    each = np.zeros((horizon, size + 1, len(counts.choices) + 1), np.float32)
    allowed, later = counts.choices.find(candidates), np.zeros(size + 1)
    table = np.zeros((horizon, size + 1), np.int16)
    for step, backup in _backups(process, counts, 0, 0):
        exact = np.pad((backup.decided[:, SUCCESS] + backup.onward @ later).reshape(size, -1), (0, 1))
        each[step], table[step], later = exact, exact[:, allowed].argmax(axis=1), exact[:, allowed].max(axis=1)
    return TableChoice(counts.nodes, table), partial(_look_up, counts, each)


def _look_up(counts: Counts, each: np.ndarray, states: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
    return each[step][counts.nodes.find(states), counts.choices.find(actions)[:, None]]
