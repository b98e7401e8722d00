"""The ensemble: member 0 is the estimate, and each other member is a model that the log could equally have given."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

ENSEMBLE_SIZE = 13
"""The estimate, and twelve members whose spread around it gives the interval."""


def member_slices(member_ids: np.ndarray | int) -> list[tuple[int, slice]]:
    """Split a batch into its stretches of one member. Batches keep each member's rows together, so there are few.

    Args:
        member_ids: ``(n,)`` the member of each row, or one member for all.

    Returns:
        A pair of a member and a slice for each stretch, in order.
    """
    if isinstance(member_ids, int):
        return [(member_ids, slice(None))]
    cuts = [0, *(np.flatnonzero(member_ids[1:] != member_ids[:-1]) + 1).tolist(), len(member_ids)]
    return [(int(member_ids[start]), slice(start, end)) for start, end in pairwise(cuts) if start < end]


def members_of_rows(member_ids: np.ndarray | int, rows: np.ndarray | slice) -> np.ndarray | int:
    """The members of some rows of a batch. One number stands for all rows."""
    return member_ids if isinstance(member_ids, int) else member_ids[rows]
