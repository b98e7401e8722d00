"""The actions among which a shield chooses, where the user lists none."""

from __future__ import annotations

import itertools

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames.ranges import Range

MAX_LEVELS = 9
"""The most values along one continuous axis. The number is always odd, so that the centre is a candidate."""
MAX_GRID = 32
"""The most default candidates for continuous actions: the time of a step grows past it."""
MAX_DISCRETE = 1024


def candidate_grid(span: Range) -> np.ndarray:
    """List every discrete action, combined with as fine a grid of continuous ones as is quick to evaluate.

    Args:
        span: The bounds of the ``m`` action columns, and which of them are discrete.

    Returns:
        ``(k, m)`` actions.

    Raises:
        ArgumentError: If an action is unbounded, or there are over ``MAX_DISCRETE`` discrete ones.
    """
    if not (np.isfinite(span.low) & np.isfinite(span.high)).all():
        raise ArgumentError("The actions are unbounded, so the shield needs candidates. Give actions=, as (k, m).")
    discrete_count = np.prod((span.high - span.low + 1)[span.whole])
    if discrete_count > MAX_DISCRETE:
        raise ArgumentError(f"There are over {MAX_DISCRETE:,} discrete actions. Give fewer as actions=, as (k, m).")
    continuous = np.flatnonzero(~span.whole)
    levels = max(
        (n for n in range(3, MAX_LEVELS + 1, 2) if n ** len(continuous) * discrete_count <= MAX_GRID), default=0
    )
    # Each row of ``fractions`` says how far to go from the low to the high end of each continuous axis.
    if levels:
        fractions = np.array(list(itertools.product(np.linspace(0, 1, levels), repeat=len(continuous))))
    else:  # the centre, and each end of each axis
        fractions = 0.5 + 0.5 * np.vstack(
            [np.zeros(len(continuous)), np.eye(len(continuous)), -np.eye(len(continuous))]
        )
    ranges = map(np.arange, span.low[span.whole], span.high[span.whole] + 1)
    pairs = list(itertools.product(itertools.product(*ranges), fractions))
    rows = np.empty((len(pairs), len(span.low)))
    rows[:, span.whole] = [categories for categories, _ in pairs]
    rows[:, continuous] = [
        (1 - fraction) * span.low[continuous] + fraction * span.high[continuous] for _, fraction in pairs
    ]
    return rows
