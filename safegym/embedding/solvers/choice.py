"""Which solver answers which question."""

from __future__ import annotations

import numpy as np

from safegym.embedding.learning.counts import Counts
from safegym.embedding.maximal import ActionValues, Choice
from safegym.embedding.safety import Safety
from safegym.embedding.solvers.direct import DirectSafety
from safegym.embedding.solvers.finite import best_on_counts, on_counts
from safegym.embedding.solvers.fitted import FittedSafety
from safegym.embedding.solvers.iteration import best_by_iteration
from safegym.embedding.solvers.lattice import Lattice, best_on_lattice, on_lattice
from safegym.embedding.solvers.process import SHORT, Process
from safegym.embedding.solvers.simulator import Simulator
from safegym.policies import Policy

NETWORK_WIDTH = 16
"""With more inputs than this, a network follows the safety function poorly."""
VERY_WIDE = 512
"""With more inputs than this, a path costs so much that few are run."""
STEPS = 12_000_000
"""The budget of simulated steps for a long horizon."""
QUICK_STEPS = 2_500_000
"""The same for ``quick=True``."""
CHEAP_PARAMETERS = 12_000
"""A network of this size takes about as long as a step of the learned system."""


def quick_steps(policy: Policy | None) -> int:
    """The budget of simulated steps for a quick answer.

    Args:
        policy: The policy that will act at each step, or ``None`` for a closed loop.

    Returns:
        ``QUICK_STEPS``, or fewer for a large network, so that they take no longer.
    """
    return QUICK_STEPS * CHEAP_PARAMETERS // max(policy.parameters if policy else 0, CHEAP_PARAMETERS)


def solve_policy(simulator: Simulator, policy: Policy | None, steps: int) -> Safety:
    """A policy's safety function, from the first solver that suits. ``docs/methods/embedding.md`` has the table.

    Args:
        simulator: Runs the policy in the learned system.
        policy: The same policy, or ``None`` for a closed loop.
        steps: The budget of simulated steps. One below ``STEPS`` asks for a quick answer.
    """
    process = simulator.process
    dynamics = process.dynamics
    quick = steps < STEPS
    short = process.spec.horizon <= SHORT
    if process.markov and isinstance(dynamics, Counts):
        return on_counts(simulator, dynamics, policy)
    if isinstance(dynamics, Counts):  # its states are few, and a network would blur them
        return DirectSafety(simulator, paths=256, precision=0.03 if quick else 0.01)
    suits_grid = process.markov and short and process.spec.horizon and Lattice.suits(dynamics.states)
    if suits_grid and (safety := on_lattice(simulator, bool(policy and policy.time_varying))):
        return safety
    if dynamics.states.width > VERY_WIDE:
        if quick:
            return DirectSafety(simulator, paths=16, precision=0.1)
        return DirectSafety(simulator, paths=64, precision=0.025)
    if not quick and short:
        return DirectSafety(simulator, paths=256, precision=0.01)
    if not quick and dynamics.states.width > NETWORK_WIDTH:
        return DirectSafety(simulator, paths=256, precision=0.02)
    return FittedSafety(simulator, steps)


def solve_best(process: Process, actions: np.ndarray, rng: np.random.Generator) -> tuple[Choice, ActionValues, int]:
    """The safest choice among ``(k, m)`` candidates, its action values, and the budget of steps to evaluate it."""
    if isinstance(process.dynamics, Counts) and (values := best_on_counts(process, process.dynamics, actions)):
        return values.choose, values, STEPS
    if Lattice.suits(process.dynamics.states) and not process.memory_width:
        return *best_on_lattice(process, actions, rng), STEPS
    return *best_by_iteration(process, actions, rng), STEPS // len(actions)  # it looks ahead, so a step costs more
