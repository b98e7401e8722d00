"""Policy iteration (Howard, 1960) in floating point: fast, and not yet checked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from safegym.tabular.numerics.approximate import Approximate, Stalled
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.jit import Kernel

PRECISION = 1e-13
MAX_ROUNDS = 2_000


class Unbounded(Exception):
    """A policy can circle for ever at a negative mean cost."""


def polish(
    choices: Choices, cost: np.ndarray, policy: np.ndarray, x: np.ndarray, *, signed: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """A policy that no action beats by more than ``PRECISION`` of the largest value, and its values.

    ``policy`` must be sure to exit, and ``x`` is a guess. While the gains are large, each policy is evaluated only
    as well as they require. ``signed`` says that a cycle may have a negative cost.
    """
    policy, rough = policy.copy(), 0.0
    for round_ in range(MAX_ROUNDS):
        solver = Approximate(choices.follow(policy))
        if round_ == 0 and not signed:
            rough = 1e-6 * np.abs(solver.residual(cost[policy], x, False)).max()
        x = solver.solve(cost[policy], x, relative=PRECISION / 10, absolute=rough)
        floor = PRECISION * np.abs(x).max()
        gain = _sweeps(choices, cost, solver.order, x, policy, max(floor, 10 * rough))
        if not gain and 10 * rough <= floor:
            return policy, x
        if signed and not _exits(choices.follow(policy)):
            raise Unbounded
        rough = min(1e-4 * gain, rough) if gain else 1e-4 * rough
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


def _exits(chain: Choices) -> bool:
    return bool(attractor(chain, chain.exit > 0).states.all())


def _sweeps(
    choices: Choices, cost: np.ndarray, order: np.ndarray, x: np.ndarray, policy: np.ndarray, threshold: float
) -> float:
    """Improve ``policy`` and lower ``x`` in place. Returns the largest gain; with none, x is left as it was."""
    trial, largest = x.copy(), 0.0
    for _ in range(SWEEPS):
        gain, switched = _sweep(*choices.arrays, choices.first, cost, order, trial, policy, threshold)
        largest = max(largest, gain)
        if switched * FEW < choices.size:
            break
    if largest:
        x[:] = trial
    return largest


SWEEPS = 6
FEW = 300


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
