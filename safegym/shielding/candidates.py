"""The actions among which a shield chooses, where the user lists none."""

from __future__ import annotations

import itertools

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames.ranges import Range

MAX_LEVELS = 9
MAX_GRID = 32
"""The most default candidates for continuous actions: the time of a step grows past it."""
MAX_DISCRETE = 1024


def candidate_grid(span: Range) -> np.ndarray:
    """``(k, m)`` candidates: every discrete action, and as fine a grid of continuous ones as is quick to value."""
    if not (np.isfinite(span.low) & np.isfinite(span.high)).all():
        raise ArgumentError("The actions are unbounded, so the shield needs candidates. Give actions=, as (k, m).")
    choices = np.prod((span.high - span.low + 1)[span.whole])
    if choices > MAX_DISCRETE:
        raise ArgumentError(f"There are over {MAX_DISCRETE:,} discrete actions. Give fewer as actions=, as (k, m).")
    free = np.flatnonzero(~span.whole)
    levels = max((n for n in range(3, MAX_LEVELS + 1, 2) if n ** len(free) * choices <= MAX_GRID), default=0)
    if levels:
        places = np.array(list(itertools.product(np.linspace(0, 1, levels), repeat=len(free))))
    else:  # the centre, and each end of each axis
        places = 0.5 + 0.5 * np.vstack([np.zeros(len(free)), np.eye(len(free)), -np.eye(len(free))])
    ranges = map(np.arange, span.low[span.whole], span.high[span.whole] + 1)
    pairs = list(itertools.product(itertools.product(*ranges), places))
    rows = np.empty((len(pairs), len(span.low)))
    rows[:, span.whole] = [categories for categories, _ in pairs]
    rows[:, free] = [(1 - place) * span.low[free] + place * span.high[free] for _, place in pairs]
    return rows
