"""Policy iteration (Howard, 1960) in floating point: fast, and not yet checked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from safegym.tabular.numerics.approximate import ApproximateSolver, Stalled
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import attractor
from safegym.tabular.numerics.jit import InPlaceLazyJit

PRECISION = 1e-12
"""The precision that a proof starts from."""
EVALUATION_TOLERANCE = 1e-5
"""While the policy still changes, it is evaluated only to this fraction of the last improvement."""
MAX_ROUNDS = 2_000
LATTICE_VISITS = 2
"""Between evaluations, improvement visits about this many times the states of a lattice at most."""
NOTABLE_CHANGE = 0.03
"""A change is passed on if it is this fraction of the largest advantage. Grids are about as fast from 0.003 to 0.1."""


class Unbounded(Exception):
    """A policy can circle for ever at a negative mean cost."""


def policy_iteration(
    choices: Choices,
    cost: np.ndarray,
    policy: np.ndarray,
    x: np.ndarray,
    *,
    signed: bool = False,
    precision: float = PRECISION,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise the expected cost to exit by policy iteration, with inexact evaluation while the policy changes.

    Args:
        choices: The MDP.
        cost: ``(rows,)``.
        policy: ``(size,)`` rows: the first policy, which must be sure to exit.
        x: ``(size,)``: a guess at its values.
        signed: Whether a cycle may have a negative cost. Every policy is then evaluated in full.
        precision: Stop when no action improves a value by this fraction of the largest.

    Returns:
        A policy that no action beats by more than ``precision`` of the largest value, and its ``(size,)`` values.

    Raises:
        Unbounded: If an improved policy no longer exits.
        Stalled: If floating point cannot evaluate a policy, or the iteration does not end.
    """
    policy = policy.copy()
    solver = ApproximateSolver(choices.follow(policy))
    first_tolerance = 0.0 if signed else EVALUATION_TOLERANCE * solver.residual(cost[policy], x, False)[1]
    tolerance = loosest_tolerance = first_tolerance
    for _ in range(MAX_ROUNDS):
        x = solver.solve(cost[policy], x, relative=precision / 10, absolute=tolerance)
        final_threshold = precision * np.abs(x).max()
        # An action must win by ten times the evaluation's tolerance, so that its error does not switch the policy.
        improvement = _improve(choices, cost, solver.order, x, policy, max(final_threshold, 10 * tolerance))
        if improvement:
            solver = ApproximateSolver(choices.follow(policy))
            if signed and not attractor(solver.chain, solver.chain.exit > 0).states.all():
                raise Unbounded
            loosest_tolerance = min(loosest_tolerance, EVALUATION_TOLERANCE * improvement)
            tolerance = loosest_tolerance
        elif 10 * tolerance <= final_threshold:
            return policy, x
        else:  # stable under a rough evaluation, so repeat it at full precision
            tolerance = 0.0
    raise Stalled


def improvements(
    choices: Choices, cost: np.ndarray, policy: np.ndarray, threshold: float, *, patient: bool
) -> Iterator[tuple[np.ndarray, bool]]:
    """Policy iteration without end: yield each policy's values, and whether no action beats it by ``threshold``.

    ``patient`` is passed to ``ApproximateSolver``.
    """
    policy = policy.copy()
    x = np.zeros(choices.size)
    while True:
        solver = ApproximateSolver(choices.follow(policy), patient=patient)
        x = solver.solve(cost[policy], x, relative=0, absolute=threshold / 2)
        yield x, not _improve(choices, cost, solver.order, x, policy, threshold)


def _improve(
    choices: Choices, cost: np.ndarray, order: np.ndarray, x: np.ndarray, policy: np.ndarray, threshold: float
) -> float:
    """Improve ``policy`` and lower ``x`` in place. Returns the largest improvement; with none, x is left as it was."""
    # One sparse product finds the states that may improve. It rounds more than ``_sweep`` does, so it asks for less.
    advantage = choices.mean(x)
    advantage += cost
    advantage -= choices.outflow * x.take(choices.owner)
    is_queued = np.zeros(choices.size, bool)
    is_queued[choices.owner[advantage < -threshold / 2]] = True
    candidates = order[is_queued[order]]
    if not len(candidates):
        return 0.0
    # Elsewhere than on a lattice, a change reaches every state in a few moves, and the next evaluation spreads it.
    visits = LATTICE_VISITS * choices.size if choices.is_local else 0
    predecessors = choices.predecessors if visits else choices.arrays[:2]
    queue = np.empty(visits + choices.size, np.uint32)
    queue[: len(candidates)] = candidates
    notable = max(threshold, -NOTABLE_CHANGE * advantage.min())
    trial = x.copy()
    worklist = queue, len(candidates), is_queued, notable
    model = *choices.arrays, choices.outflow, choices.first
    largest = _sweep(*model, *predecessors, *worklist, cost, trial, policy, threshold)
    if largest:
        x[:] = trial
    return largest


@InPlaceLazyJit
def _sweep(
    indptr: Any,
    indices: Any,
    data: Any,
    exit: Any,
    outflow: Any,
    first: Any,
    pointers: Any,
    predecessors: Any,
    queue: Any,
    end: int,
    is_queued: Any,
    notable: float,
    cost: Any,
    x: Any,
    policy: Any,
    threshold: float,
) -> float:
    """Gauss-Seidel policy improvement of the states ``queue[:end]``, in place. Returns the largest improvement.

    A state whose value falls by over ``notable`` adds its predecessors to the queue, while there is room. So the work
    follows the front along which the policy changes, as in prioritised sweeping (Moore and Atkeson, 1993).
    """
    room = len(queue) - len(x)
    largest = 0.0
    done = 0
    while done < end:
        state = queue[done]
        done += 1
        is_queued[state] = False
        value = x[state]
        current_row = policy[state]
        best_row = current_row
        best_advantage = np.inf
        current_advantage = 0.0
        for row in range(first[state], first[state + 1]):
            advantage = cost[row] - exit[row] * value
            for k in range(indptr[row], indptr[row + 1]):
                advantage += data[k] * (x[indices[k]] - value)
            if row == current_row:
                current_advantage = advantage
            if advantage < best_advantage:
                best_row = row
                best_advantage = advantage
        # Dividing by the outflow solves the state's own equation, which accounts for its self-loop.
        if best_advantage < current_advantage - threshold:
            largest = max(largest, current_advantage - best_advantage)
            policy[state] = best_row
            x[state] = value + best_advantage / outflow[best_row]
        elif current_advantage < -threshold:
            x[state] = value + current_advantage / outflow[current_row]
        if value - x[state] > notable and end < room:
            for k in range(pointers[state], pointers[state + 1]):
                if not is_queued[predecessors[k]]:
                    is_queued[predecessors[k]] = True
                    queue[end] = predecessors[k]
                    end += 1
    return largest
