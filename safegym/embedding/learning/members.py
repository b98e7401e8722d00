"""The ensemble: member 0 is the estimate, and each other member is a model that the log could equally have given."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

MEMBERS = 13


def runs(members: np.ndarray | int) -> list[tuple[int, slice]]:
    """Each member with its slice of a batch. A batch keeps each member's rows together, so there are few."""
    if isinstance(members, int):
        return [(members, slice(None))]
    cuts = [0, *(np.flatnonzero(members[1:] != members[:-1]) + 1).tolist(), len(members)]
    return [(int(members[start]), slice(start, end)) for start, end in pairwise(cuts) if start < end]


def among(members: np.ndarray | int, rows: np.ndarray | slice) -> np.ndarray | int:
    """The members of some rows of a batch. One number stands for all rows."""
    return members if isinstance(members, int) else members[rows]
