"""Backward recursion on the counts of a finite system. It is exact for the logged frequencies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from safegym.embedding.learning.counts import Catalogue, Counts
from safegym.embedding.safety import SUCCESS, UNKNOWN
from safegym.embedding.solvers.paths import Walker
from safegym.embedding.solvers.process import Process
from safegym.embedding.solvers.table import Backup, TableSafety, blank_values
from safegym.frames import Frame
from safegym.policies import Policy
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.specs import Outcome

UNSEEN = 0.3
"""A member gives each pair about this many further rows, whose outcome is unknown."""
MOST_EDGES = 10_000_000
"""Of a product with a monitor, over all steps: some seconds. A sum of real numbers soon has more."""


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


class Layer(NamedTuple):
    """The solution at one step. The last row and column stand for states and actions that the log lacks.

    Attributes:
        nodes: M product states.
        each: ``(M + 1, K + 1)`` probabilities of success of the logged actions.
        best: ``(M + 1,)`` indices of candidates.
        failure: ``(M + 1,)`` probabilities that those fail within the log's support.
    """

    nodes: Catalogue
    each: np.ndarray
    best: np.ndarray
    failure: np.ndarray


@dataclass(frozen=True, eq=False)
class CountedValues:
    """The action values of a finite system, with a layer for each step. Its methods take open product states."""

    process: Process
    counts: Counts
    layers: list[Layer]

    def __call__(self, states: np.ndarray, step: int, actions: np.ndarray) -> np.ndarray:
        layer = self.layers[step]
        return layer.each[layer.nodes.find(states), self.counts.choices.find(actions)[:, None]]

    def choose(self, states: np.ndarray, step: int) -> np.ndarray:
        layer = self.layers[step]
        return layer.best[layer.nodes.find(states)]

    def failure(self, states: np.ndarray, step: int) -> np.ndarray:
        layer = self.layers[step]
        return layer.failure[layer.nodes.find(states)]


def best_on_counts(process: Process, counts: Counts, candidates: np.ndarray) -> CountedValues | None:
    """Dynamic programming over the candidates (the thesis's eq. 2.27 and 2.36); ``None`` for too many memories."""
    steps: Iterable[tuple[Catalogue, Backup]]
    if not process.memory_width:
        blank_values(counts.nodes, process.spec.horizon, 1 + len(counts.choices) // 3)
        steps = ((counts.nodes, backup) for _, backup in _backups(process, counts, 0, 0))
    elif unrolled := _unrolled(process, counts):
        steps = reversed(unrolled)
    else:
        return None
    allowed = counts.choices.find(candidates)
    layers: list[Layer] = []
    for nodes, backup in steps:
        if not layers:
            later = np.zeros((backup.onward.shape[1], 3))
        shares = np.zeros((len(nodes) + 1, len(counts.choices) + 1, 3))
        shares[..., UNKNOWN] = 1
        shares[:-1, :-1] = backup(later).reshape(len(nodes), -1, 3)
        best = shares[:, allowed, SUCCESS].argmax(axis=1)
        later = shares[np.arange(len(best)), allowed[best]]
        failure = 1 - later.sum(axis=1, dtype=np.float32)
        layers.append(Layer(nodes, shares[..., SUCCESS].astype(np.float32), best.astype(np.int16), failure))
    return CountedValues(process, counts, layers[::-1])


def _unrolled(process: Process, counts: Counts) -> list[tuple[Catalogue, Backup]] | None:
    """For each step: the product states that any policy can reach from any state, and their backup."""
    log = process.log
    actions = len(counts.choices)
    sizes = np.diff(counts.starts)
    pairs = np.repeat(np.arange(len(sizes)), sizes)
    # One row stands for all that the monitor cannot tell from it.
    marks = [pairs, counts.successors, log.terminated[counts.rows], log.diverged[counts.rows]]
    if process.reads_steps:
        marks += list(process.inputs[:, counts.rows])
    _, firsts, repeats = np.unique(np.column_stack(marks), axis=0, return_index=True, return_counts=True)
    pairs = pairs[firsts]
    chances = repeats / sizes[pairs]
    starts = pairs.searchsorted(np.arange(len(sizes) + 1))

    nodes = Catalogue.of(process.start(counts.nodes.rows))
    found = []
    work = 0
    for step in range(process.spec.horizon):
        own_pairs = (counts.nodes.find(process.plain(nodes.rows))[:, None] * actions + np.arange(actions)).ravel()
        lengths = np.diff(starts)[own_pairs]
        edges = np.append(0, lengths.cumsum())
        work += edges[-1]
        if work > MOST_EDGES or edges[-1] * nodes.rows.shape[1] > MOST_EDGES:
            return None
        rows = np.arange(edges[-1]) + np.repeat(starts[own_pairs] - edges[:-1], lengths)
        memory = nodes.rows[np.repeat(np.arange(len(own_pairs)) // actions, lengths), log.layout.size :]
        frame = replace(log.arrivals(counts.rows[firsts[rows]], step + 1), truncated=None)
        reading = process.monitor.advance(memory, frame)
        arrived = process.arrival(reading).states
        is_open = reading.outcome == Outcome.OPEN
        later = Catalogue.of(arrived[is_open]) if is_open.any() else nodes
        found.append((nodes, Backup.of(later, edges, chances[rows], arrived, reading.outcome)))
        nodes = later
    return found
