"""Backward recursion on the counts of a finite system. It is exact for the logged frequencies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from safegym.embedding.learning.counts import Counts, RowIndex
from safegym.embedding.safety import SUCCESS, UNKNOWN
from safegym.embedding.solvers.process import Process
from safegym.embedding.solvers.simulator import Simulator
from safegym.embedding.solvers.table import Backup, TableSafety, check_table_memory, empty_value_table
from safegym.frames import Frame
from safegym.policies import Policy
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.specs import Outcome

UNSEEN = 0.3
"""A member gives each pair about this many further rows, whose outcome is unknown."""
MOST_EDGES = 10_000_000
"""The most transitions between product states, over all steps: some seconds' work. A sum of real numbers soon has more.
"""
MAX_SAMPLED_NUMBERS = 2**21
"""The most numbers in the states at which a stochastic policy is sampled, over all steps."""
ACTION_SAMPLES = (64, 2**15)
"""The least and the most samples of such a policy at each state."""


def _backups(process: Process, counts: Counts, member: int, seed: int) -> Iterator[tuple[int, Backup]]:
    """Each step from the last to the first, with its backup. Other members use a Bayesian bootstrap (Rubin, 1981)."""
    spec = process.spec
    sizes = np.diff(counts.starts)
    pairs = np.repeat(np.arange(len(sizes)), sizes)
    rng = np.random.default_rng(stream(seed, "counts", member))
    weights = rng.exponential(size=len(pairs)) if member else np.ones(len(pairs))
    totals = np.bincount(pairs, weights, len(sizes)) + (rng.gamma(UNSEEN, size=len(sizes)) if member else 0)
    # A truncation in the log is only missing data, so the spec must not see it.
    frame = replace(process.log.arrivals(counts.rows), truncated=None)
    for step in reversed(range(spec.horizon)):
        # Unless the spec varies in time, only the last step is judged differently, and earlier ones share a backup.
        if spec.time_varying or step >= spec.horizon - 2:
            frame = replace(frame, step=step + 1)
            backup = Backup.of(counts.nodes, counts.starts, weights / totals[pairs], frame.states, spec.judge(frame))
            backup.onward.sum_duplicates()
        yield step, backup


def on_counts(simulator: Simulator, counts: Counts, policy: Policy | None) -> TableSafety:
    """Evaluate a policy on a finite system: V_k(x) = Σ_u π(u | x) Σ_x′ P(x′ | x, u) V_{k+1}(x′).

    Args:
        simulator: Holds the process and runs the policy.
        counts: The logged frequencies P.
        policy: The policy π, or ``None`` for a closed loop.
    """
    process = simulator.process
    varies = bool(policy and policy.time_varying)
    cache: dict[int, np.ndarray] = {}  # not functools.cache, which would keep a certificate from pickling

    def solve(member: int) -> np.ndarray:
        values = empty_value_table(counts.nodes, process.spec.horizon)
        for step, backup in _backups(process, counts, member, simulator.seed):
            key = step if varies else 0
            if key not in cache:
                cache[key] = _action_probabilities(simulator, counts, policy, key)
            probabilities = cache[key]
            each = backup(values[step + 1]).reshape(len(probabilities), -1, 3)
            values[step, :-1] = np.einsum("mk,mkc->mc", probabilities[:, :-1], each)
            values[step, :-1, UNKNOWN] += probabilities[:, -1]
        return values

    return TableSafety(simulator, counts.nodes, solve, 0.0)


def _action_probabilities(simulator: Simulator, counts: Counts, policy: Policy | None, step: int) -> np.ndarray:
    """``(M, K + 1)`` probabilities of each logged action at each state, and last of any other action.

    They are exact if the policy gives its probabilities, and else sampled.
    """
    log = simulator.process.log
    size = len(counts.nodes)
    width = len(counts.choices) + 1
    frame = Frame(counts.nodes.rows, log.layout, step)
    if policy and log.action_layout and (exact := policy.probabilities(frame)) is not None:
        first_action = (log.action_layout.fields[0].first or (0,))[0]  # a Discrete space need not start at 0
        columns = counts.choices.find(first_action + np.arange(exact.shape[1])[:, None])
        return exact @ np.eye(width)[columns]
    sampled_steps = simulator.process.spec.horizon if policy and policy.time_varying else 1
    budget = MAX_SAMPLED_NUMBERS // (log.layout.size * sampled_steps)
    copies = int(np.clip(budget // size, *ACTION_SAMPLES)) if policy and policy.stochastic is not False else 1
    owners = np.tile(np.arange(size), copies)
    with seeded_globals(sequence := stream(simulator.seed, "mixture", step)):
        taken = counts.choices.find(simulator.act(frame.take(owners), np.random.default_rng(sequence)))
    return np.bincount(owners * width + taken, minlength=size * width).reshape(size, width) / copies


class Layer(NamedTuple):
    """The solution at one step. The last row and column stand for states and actions that the log lacks.

    Attributes:
        nodes: M product states.
        each: ``(M + 1, K + 1)`` probabilities of success of the logged actions.
        best: ``(M + 1,)`` indices of candidates.
        failure: ``(M + 1,)`` probabilities that those fail within the log's support.
    """

    nodes: RowIndex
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
        """``(k, n)`` probabilities of success of ``(k, m)`` actions at ``(n, d + w)`` states."""
        layer = self.layers[step]
        return layer.each[layer.nodes.find(states), self.counts.choices.find(actions)[:, None]]

    def choose(self, states: np.ndarray, step: int) -> np.ndarray:
        """``(n,)`` indices of the best candidate at ``(n, d + w)`` states."""
        layer = self.layers[step]
        return layer.best[layer.nodes.find(states)]

    def failure(self, states: np.ndarray, step: int) -> np.ndarray:
        """The maximal policy's probability of failing within the log's support.

        Args:
            states: ``(n, d + w)`` open product states.
            step: Their step, below the horizon.

        Returns:
            ``(n,)`` probabilities. They are 0 at states that the log lacks.
        """
        layer = self.layers[step]
        return layer.failure[layer.nodes.find(states)]


def best_on_counts(process: Process, counts: Counts, candidates: np.ndarray) -> CountedValues | None:
    """Dynamic programming on the counts: V_k(x) = max_u Σ_x′ P(x′ | x, u) V_{k+1}(x′) (Thorpe, 2019, eq. 2.27, 2.36).

    Args:
        process: The learned system and the spec.
        counts: The logged frequencies P.
        candidates: ``(k, m)`` actions.

    Returns:
        The action values at every step, or ``None`` if the spec's memory takes too many values.
    """
    steps: Iterable[tuple[RowIndex, Backup]]
    if not process.memory_width:
        check_table_memory(counts.nodes, process.spec.horizon, copies=1 + len(counts.choices) // 3)
        steps = ((counts.nodes, backup) for _, backup in _backups(process, counts, 0, 0))
    elif unrolled := _unrolled_product(process, counts):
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


def _unrolled_product(process: Process, counts: Counts) -> list[tuple[RowIndex, Backup]] | None:
    """For each step: the product states that any policy can reach from any state, and their backup."""
    log = process.log
    actions = len(counts.choices)
    sizes = np.diff(counts.starts)
    pairs = np.repeat(np.arange(len(sizes)), sizes)
    # Merge the logged rows that the monitor cannot tell apart.
    signatures = [pairs, counts.successors, log.terminated[counts.rows], log.diverged[counts.rows]]
    if process.reads_steps:
        signatures += list(process.event_targets[:, counts.rows])
    _, firsts, repeats = np.unique(np.column_stack(signatures), axis=0, return_index=True, return_counts=True)
    pairs = pairs[firsts]
    probabilities = repeats / sizes[pairs]
    starts = pairs.searchsorted(np.arange(len(sizes) + 1))

    nodes = RowIndex.of(process.start(counts.nodes.rows))
    found = []
    work = 0
    for step in range(process.spec.horizon):
        # Expand each product state into its actions, and each of those pairs into its merged rows.
        own_pairs = (
            counts.nodes.find(process.without_memory(nodes.rows))[:, None] * actions + np.arange(actions)
        ).ravel()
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
        later = RowIndex.of(arrived[is_open]) if is_open.any() else nodes
        found.append((nodes, Backup.of(later, edges, probabilities[rows], arrived, reading.outcome)))
        nodes = later
    return found
