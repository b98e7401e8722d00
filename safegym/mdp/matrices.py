"""Transition tables as users give them, to sparse matrices with row ``s * A + a``."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import DataError, LimitError

MAX_ENTRIES = 2**30
_FORM = "Give a dense array (S, A, S), or a matrix (S * A, S) with row s * A + a."


def as_matrix(table: Any, what: str) -> sparse.csr_array:
    """A new matrix of floats, with repeats added and zeros dropped."""
    try:
        array = table if sparse.issparse(table) else np.asarray(table, float)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} is not an array of numbers: {error}. {_FORM}") from None
    shape = array.shape
    square = len(shape) == 3 and shape[0] == shape[2]
    if 0 in shape or not (square or (len(shape) == 2 and shape[0] % shape[1] == 0)):
        swap = " For (A, S, S), use P.transpose(1, 0, 2)." * (len(shape) == 3 and shape[1] == shape[2])
        raise DataError(f"{what} has shape {shape}. {_FORM}{swap}")
    if array.size > MAX_ENTRIES or np.prod(shape[:-1]) > MAX_ENTRIES:
        raise LimitError(f"{what} has over {MAX_ENTRIES:,} entries or rows. Use a smaller or a sparse model.")
    matrix = sparse.csr_array(array.reshape(-1, shape[-1]) if square else array, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    matrix.indices, matrix.indptr = (part.astype(np.int32, copy=False) for part in (matrix.indices, matrix.indptr))
    return matrix


def entry_rows(matrix: sparse.csr_array) -> np.ndarray:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def unsafe_part(moves: Any, P: sparse.csr_array) -> sparse.csr_array:
    """The part of P that is unsafe, from any form that ``MDP`` takes for ``unsafe_transitions``."""
    size = P.shape[1]
    actions = P.shape[0] // size
    array: Any = moves if sparse.issparse(moves) else np.asarray(list(moves) if isinstance(moves, set) else moves)
    if not array.size:
        return sparse.csr_array(P.shape)
    if array.dtype == bool and array.shape == (size, actions):
        array = np.argwhere(array.toarray() if sparse.issparse(array) else array)
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.ndim == 2 and array.shape[1] in (2, 3):
        if (wrong := ((array < 0) | (array >= (size, actions, size)[: array.shape[1]])).any(axis=1)).any():
            raise DataError(f"unsafe_transitions holds {array[wrong][0].tolist()}. Give (state, action, next state).")
        rows = array[:, 0] * actions + array[:, 1]
        if array.shape[1] == 2:
            return as_matrix(sparse.diags_array(np.isin(np.arange(P.shape[0]), rows) * 1.0) @ P, "P")
        array = sparse.csr_array((np.ones(len(rows), bool), (rows, array[:, 2])), shape=P.shape)
    part = as_matrix(array, "unsafe_transitions")
    if part.shape != P.shape:
        raise DataError(f"unsafe_transitions has shape {array.shape}. Give triples, or an array shaped like P.")
    if (part.data == 1).all():
        return as_matrix(part * P, "P")
    if not (part.data > 0).all() or (part - P * (1 + 1e-6)).max() > 0:
        raise DataError("unsafe_transitions is not a part of P. Give booleans, or probabilities from 0 to those of P.")
    return as_matrix(part.minimum(P), "P")
