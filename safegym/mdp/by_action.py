"""Tables in pymdptoolbox's forms: a matrix for each action, and costs on transitions."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import DataError
from safegym.mdp.matrices import as_matrix, entry_rows


def stacked(table: Any, what: str) -> sparse.csr_array | None:
    """Interleave A matrices ``(S, S)``, one for each action, into ``(S * A, S)``.

    Args:
        table: A list, a tuple or an object array of arrays or sparse matrices; or a table in another form.
        what: The argument's name, for messages.

    Returns:
        The matrix, or ``None`` if the table is in another form.

    Raises:
        DataError: If the matrices differ in shape, or could as well be one for each state.
    """
    is_object_array = isinstance(table, np.ndarray) and table.dtype == object and table.ndim == 1
    if not (is_object_array or isinstance(table, list | tuple)) or not len(table):
        return None
    if not all(getattr(matrix, "ndim", None) == 2 for matrix in table):
        return None
    n_actions = len(table)
    n_states = table[0].shape[1]
    shapes = {matrix.shape for matrix in table}
    if not is_object_array and not any(map(sparse.issparse, table)):
        if n_actions == n_states > 1 and shapes == {(n_states, n_states)}:
            raise DataError(
                f"{what} lists {n_actions} square arrays of that size, so they could be one for each action or for "
                f"each state. For the first, give np.stack({what}, axis=1); for the second, np.stack({what})."
            )
        if n_actions == n_states and len(shapes) == 1:  # an (A, S) array for each state
            return None
    if shapes != {(n_states, n_states)}:
        raise DataError(f"{what} lists matrices of the shapes {sorted(shapes)}. Give one (S, S) for each action.")
    by_action = sparse.vstack([as_matrix(matrix, what) for matrix in table], format="csr")
    return by_action[np.arange(n_actions * n_states).reshape(n_actions, n_states).T.ravel()]


def transition_costs(cost: Any, n_states: int, n_actions: int, actions_first: bool | None) -> sparse.csr_array | None:
    """Costs that are given for each transition, as ``(S * A, S)``; ``None`` for costs in another form.

    Args:
        cost: As for ``MDP``.
        n_states: S.
        n_actions: A.
        actions_first: Whether P had a matrix for each action, or was ``(S, A, S)``; ``None`` if it was neither. It
            decides between ``(A, S, S)`` and ``(S, A, S)`` where S equals A.

    Raises:
        DataError: If the shape does not fit, or nothing decides between those two.
    """
    shape = n_states * n_actions, n_states
    is_dense_list = isinstance(cost, list | tuple) and not any(map(sparse.issparse, cost))
    matrix = None if is_dense_list else stacked(cost, "cost")
    if matrix is None and sparse.issparse(cost):
        matrix = as_matrix(cost, "cost", rows=n_states)
    if matrix is None:
        try:
            array = np.asarray(cost, float)
        except (TypeError, ValueError):
            return None  # ``MDP.per_action`` says what is wrong
        if array.ndim != 3 and (array.shape != shape or n_states == 1):
            return None
        if array.shape == (n_actions, n_states, n_states) and n_states > 1:
            if n_states == n_actions and actions_first is None:
                raise DataError("cost could be (S, A, S) or (A, S, S). Give it as (S * A, S), with row s * A + a.")
            if n_states != n_actions or actions_first:
                array = array.transpose(1, 0, 2)
        matrix = as_matrix(array, "cost")
    if matrix.shape != shape:
        raise DataError(
            f"The costs of transitions do not fit {n_states} states and {n_actions} actions. Give them in the form of "
            "P, or a dense (S, A) array."
        )
    return matrix


def expected_costs(costs: sparse.csr_array, choices: sparse.csr_array, choice_rows: np.ndarray) -> np.ndarray:
    """``(S * A,)``: Σ P(s' | s, a) c(s, a, s'). The cost of an impossible transition is not read."""
    rows = choice_rows[entry_rows(choices)]
    return np.bincount(rows, choices.data * np.asarray(costs[rows, choices.indices]).ravel(), costs.shape[0])
