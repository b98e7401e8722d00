"""Dynamic programming on a product. Every value is a sum of products of probabilities, so nothing cancels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from safegym.policies.controllers import Controller
from safegym.specs import Outcome
from safegym.tabular.product.construction import LIMITS, OUTCOMES, Product, too_large

PolicyByStep = Callable[[int], np.ndarray]
"""From a step to the ``(n, A)`` probabilities of the actions in the nodes of its layer."""
NEGLIGIBLE = 1e-18
"""A probability of open episodes below this changes no result."""


def optimal_values(product: Product, later: np.ndarray | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """From the last step to the first: Q_k(z, a) = E[max_a' Q_{k+1}(z', a')], where success is worth 1.

    Each is ``(n, A)``, for the nodes z of the step's layer. An action that the state lacks is worth 0.

    Args:
        product: The MDP with the monitor.
        later: ``(A,)`` booleans: the actions a' that later steps may take; by default, all.

    Raises:
        LimitError: At once, if there are too many values to keep.
    """
    if product.entries > LIMITS.entries:
        raise too_large(f"{LIMITS.entries:,} action values over its steps")
    return _backups(product, later)


def _backups(product: Product, later: np.ndarray | None) -> Iterator[tuple[int, np.ndarray]]:
    """The generator of ``optimal_values``. It is apart so that the size is checked at the call, not on first use."""
    decided_values = (np.arange(OUTCOMES) == Outcome.SUCCESS).astype(float)
    available = product.dynamics.available
    lacks_actions = not available.all()
    best = np.zeros(0)
    for step, matrix in product.transitions(reversed(range(product.steps))):
        values = np.minimum(matrix @ np.concatenate([decided_values, best]), 1).reshape(-1, available.shape[1])
        if lacks_actions:
            values *= available[product.nodes.states[product.layers[step]]]
        best = reduce(np.maximum, values.T if later is None else values.T[later])  # faster than max along a short axis
        yield step, values


def outcomes_by_start(product: Product, choice: PolicyByStep) -> np.ndarray:
    """``(starts, 4)``: the probability of each ``Outcome`` from each start, by backward recursion."""
    decided_values = np.eye(OUTCOMES)
    values = np.zeros((0, OUTCOMES))
    for step, matrix in product.transitions(reversed(range(product.steps))):
        by_action = (matrix @ np.vstack([decided_values, values])).reshape(-1, product.dynamics.n_actions, OUTCOMES)
        values = np.einsum("na,nao->no", choice(step), by_action)
    return np.minimum(np.vstack([decided_values, values])[product.start_columns], 1)


def outcomes_by_step(product: Product, choice: PolicyByStep, initial: np.ndarray) -> np.ndarray:
    """The probability of each ``Outcome`` at each step, by pushing the start distribution forward.

    Args:
        product: The MDP with the monitor.
        choice: The policy.
        initial: ``(starts,)`` probabilities.

    Returns:
        ``(k + 1, 4)``, where k is the last step, or the first after which a negligible probability is open.
    """
    mass = np.bincount(product.start_columns, initial, OUTCOMES + sum(map(len, product.layers[:1])))
    decided = [mass[:OUTCOMES].copy()]
    last_matrix = None
    for step, matrix in product.transitions(range(product.steps)):
        if mass[OUTCOMES:].sum() < NEGLIGIBLE:
            break
        if matrix is not last_matrix:
            forward = matrix.T
            last_matrix = matrix
        mass = forward @ (mass[OUTCOMES:, None] * choice(step)).ravel()
        decided.append(mass[:OUTCOMES].copy())
    return np.array(decided)


def by_state(product: Product, table_at: Callable[[int], np.ndarray]) -> PolicyByStep:
    """The choice of a policy with no memory, whose ``(S, A)`` probabilities at a step are ``table_at(step)``."""
    return lambda step: table_at(step).take(product.nodes.states[product.layers[step]], axis=0)


def by_memory(product: Product, controller: Controller) -> PolicyByStep:
    """The choice of a controller, in a product that was built for it."""

    def choice(step: int) -> np.ndarray:
        layer = product.layers[step]
        if not len(layer):
            return np.zeros((0, product.dynamics.n_actions))
        memory = product.nodes.memory(layer)[:, : controller.width]
        return controller.choose(product.nodes.states[layer], memory, step)

    return choice
