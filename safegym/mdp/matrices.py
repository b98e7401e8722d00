"""Transition tables as users give them, to sparse matrices with row ``s * A + a``."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import DataError, LimitError

MAX_ENTRIES = 2**30
"""Keeps every index within the 32 bits that the solvers use."""
_PART_TOLERANCE = 1e-6
"""The unsafe part of a probability may exceed the whole by this fraction, which allows for float32 rounding."""
_FORM = "Give a dense array (S, A, S), a matrix (S * A, S) with row s * A + a, or a list of A matrices (S, S)."


def as_matrix(table: Any, what: str, *, rows: int | None = None) -> sparse.csr_array:
    """Copy a transition table into the sparse form of ``MDP.P``.

    Args:
        table: Dense ``(S, A, S)``, or ``(S * A, S)``, which may be sparse.
        what: The argument's name, for messages.
        rows: A number of rows that is allowed although it is no multiple of S.

    Returns:
        A new ``(S * A, S)`` matrix of floats, with repeated entries added and zeros dropped.

    Raises:
        DataError: If the table has another shape, or does not hold numbers.
        LimitError: If it has over ``MAX_ENTRIES`` entries or rows.
    """
    try:
        array = table if sparse.issparse(table) else np.asarray(table, float)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} is not an array of numbers: {error}. {_FORM}") from None
    shape = array.shape
    is_3d = len(shape) == 3 and shape[0] == shape[2]
    if 0 in shape or not (is_3d or (len(shape) == 2 and (shape[0] % shape[1] == 0 or shape[0] == rows))):
        actions_first = len(shape) == 3 and shape[1] == shape[2]
        hint = " For (A, S, S), use P.transpose(1, 0, 2)." if actions_first else ""
        raise DataError(f"{what} has shape {shape}. {_FORM}{hint}")
    if array.size > MAX_ENTRIES or np.prod(shape[:-1]) > MAX_ENTRIES:
        raise LimitError(f"{what} has over {MAX_ENTRIES:,} entries or rows. Use a smaller or a sparse model.")
    matrix = sparse.csr_array(array.reshape(-1, shape[-1]) if is_3d else array, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    matrix.indices = matrix.indices.astype(np.int32, copy=False)
    matrix.indptr = matrix.indptr.astype(np.int32, copy=False)
    return matrix


def entry_rows(matrix: sparse.csr_array) -> np.ndarray:
    """``(nnz,)``: the row of each stored entry of a CSR matrix, to go with its ``indices`` and ``data``."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def with_self_loops(matrix: sparse.csr_array, rows: np.ndarray, states: np.ndarray) -> sparse.csr_array:
    """``matrix`` with each of its empty ``rows``, which ascend, leading surely to the matching one of ``states``."""
    if not rows.size:
        return matrix
    if matrix.nnz + len(rows) > MAX_ENTRIES:
        raise LimitError(
            f"P has over {MAX_ENTRIES:,} entries, with one for each unavailable action. Use fewer actions."
        )
    added = np.zeros(len(matrix.indptr), np.int32)
    added[rows + 1] = 1
    np.cumsum(added, out=added)
    loops = sparse.csr_array((np.ones(len(rows)), states.astype(np.int32), added), shape=matrix.shape)
    return matrix + loops


def unsafe_part(transitions: Any, P: sparse.csr_array) -> sparse.csr_array:
    """The part of P that is unsafe, from any form that ``MDP`` takes for ``unsafe_transitions``."""
    n_states = P.shape[1]
    n_actions = P.shape[0] // n_states
    array: Any = transitions
    if not sparse.issparse(transitions):
        array = np.asarray(list(transitions) if isinstance(transitions, set) else transitions)
    if not array.size:
        return sparse.csr_array(P.shape)
    if array.dtype == bool and array.shape == (n_states, n_actions):
        array = np.argwhere(array.toarray() if sparse.issparse(array) else array)
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.ndim == 2 and array.shape[1] in (2, 3):
        if (wrong := ((array < 0) | (array >= (n_states, n_actions, n_states)[: array.shape[1]])).any(axis=1)).any():
            raise DataError(f"unsafe_transitions holds {array[wrong][0].tolist()}. Give (state, action, next state).")
        rows = array[:, 0] * n_actions + array[:, 1]
        if array.shape[1] == 2:  # (state, action) pairs: the whole row is unsafe
            return as_matrix(sparse.diags_array(np.isin(np.arange(P.shape[0]), rows) * 1.0) @ P, "P")
        array = sparse.csr_array((np.ones(len(rows), bool), (rows, array[:, 2])), shape=P.shape)
    part = as_matrix(array, "unsafe_transitions")
    if part.shape != P.shape:
        raise DataError(f"unsafe_transitions has shape {array.shape}. Give triples, or an array shaped like P.")
    if (part.data == 1).all():  # a mask, not probabilities
        return as_matrix(part * P, "P")
    if not (part.data > 0).all() or (part - P * (1 + _PART_TOLERANCE)).max() > 0:
        raise DataError("unsafe_transitions is not a part of P. Give booleans, or probabilities from 0 to those of P.")
    return as_matrix(part.minimum(P), "P")
