"""Policy iteration (Howard, 1960) in floating point: fast, and not yet checked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from safegym.tabular.numerics.approximate import Approximate, Stalled
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.jit import Kernel

PRECISION = 1e-12
ROUGH = 1e-4
"""A policy is evaluated to this share of the last gain."""
MAX_ROUNDS = 2_000
SWEEPS, FEW = 6, 300
"""Gains travel slowly on a lattice. So sweep up to so many times, until under one state in ``FEW`` switches."""


class Unbounded(Exception):
    """A policy can circle for ever at a negative mean cost."""


def polish(
    choices: Choices, cost: np.ndarray, policy: np.ndarray, x: np.ndarray, *, signed: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """A policy that no action beats by more than ``PRECISION`` of the largest value, and its values.

    ``policy`` must be sure to exit, and ``x`` is a guess. While the gains are large, each policy is evaluated only
    as well as they require. ``signed`` says that a cycle may have a negative cost.
    """
    policy, solver = policy.copy(), Approximate(choices.follow(policy))
    rough = coarsest = 0.0 if signed else ROUGH * solver.residual(cost[policy], x, False)[1]
    for _ in range(MAX_ROUNDS):
        x = solver.solve(cost[policy], x, relative=PRECISION / 10, absolute=rough)
        floor = PRECISION * np.abs(x).max()
        if gain := _sweeps(choices, cost, solver.order, x, policy, max(floor, 10 * rough)):
            solver = Approximate(choices.follow(policy))
            if signed and not attractor(solver.chain, solver.chain.exit > 0).states.all():
                raise Unbounded
        elif 10 * rough <= floor:
            return policy, x
        coarsest = min(coarsest, ROUGH * gain) if gain else coarsest
        rough = coarsest if gain else 0.0
    raise Stalled


def improvements(
    choices: Choices, cost: np.ndarray, policy: np.ndarray, threshold: float
) -> Iterator[tuple[np.ndarray, bool]]:
    """The values of ever better policies, and whether no action beats the last by more than ``threshold``."""
    policy, x = policy.copy(), np.zeros(choices.size)
    while True:
        solver = Approximate(choices.follow(policy))
        x = solver.solve(cost[policy], x, relative=0, absolute=threshold / 2)
        yield x, not _sweeps(choices, cost, solver.order, x, policy, threshold)


def _sweeps(
    choices: Choices, cost: np.ndarray, order: np.ndarray, x: np.ndarray, policy: np.ndarray, threshold: float
) -> float:
    """Improve ``policy`` and lower ``x`` in place. Returns the largest gain; with none, x is left as it was."""
    trial, largest = x.copy(), 0.0
    for _ in range(SWEEPS if choices.local else 2):
        gain, switched = _sweep(*choices.arrays, choices.first, cost, order, trial, policy, threshold)
        largest = max(largest, gain)
        if switched * FEW < choices.size:
            break
    if largest:
        x[:] = trial
    return largest


@Kernel
def _sweep(
    indptr: Any, indices: Any, data: Any, exit: Any, first: Any, cost: Any, order: Any, x: Any, policy: Any, gap: float
) -> tuple[float, int]:
    """One Gauss-Seidel pass, so that a gain is passed on within the pass."""
    largest, switched = 0.0, 0
    for state in order:
        here, held = x[state], policy[state]
        best, lowest, best_outflow, current, current_outflow = held, np.inf, 1.0, 0.0, 1.0
        for row in range(first[state], first[state + 1]):
            outflow, advantage = exit[row], cost[row] - exit[row] * here
            for k in range(indptr[row], indptr[row + 1]):
                outflow += data[k]
                advantage += data[k] * (x[indices[k]] - here)
            if row == held:
                current, current_outflow = advantage, outflow
            if advantage < lowest:
                best, lowest, best_outflow = row, advantage, outflow
        if lowest < current - gap:
            largest, switched = max(largest, current - lowest), switched + 1
            policy[state], x[state] = best, here + lowest / best_outflow
        elif current < -gap:
            x[state] = here + current / current_outflow
    return largest, switched
