"""Drops the rows of a log in which the system ran away, far from the states that matter to a spec.

A fit has single precision at the scale of its whole log. If some episodes grew without bound, that precision can be
coarser than the whole safe set.
"""

from __future__ import annotations

import numpy as np

from safegym.frames import thinned
from safegym.specs import Specification
from safegym.transitions import Transitions

RUNAWAY_RATIO = 300
"""A column ran away if its logged span is this many times its span among the open states."""
MARGIN_SPANS = 3
"""Rows are kept up to this many open spans beyond either end of the open states."""
FEWEST_ROWS = 100
"""If fewer rows would remain, the whole log is used."""
MAX_SAMPLE_ROWS = 50_000
MAX_SAMPLE_NUMBERS = 10**6
"""The spans are measured on a sample of at most this many numbers, and ``MAX_SAMPLE_ROWS`` rows."""


def without_runaways(log: Transitions, spec: Specification) -> Transitions | None:
    """The transitions that start near the spec's open states, wherever they lead.

    Args:
        log: The whole log.
        spec: Decides which states are open.

    Returns:
        The smaller log, or ``None`` if no column ran away or too few rows would remain.
    """
    sample = thinned(log.states, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_NUMBERS // log.layout.size + 1))
    open_states = spec.open_among(sample, log.layout).astype(float)
    low = open_states.min(axis=0)
    high = open_states.max(axis=0)
    logged_span = np.ptp(sample.astype(float), axis=0)
    ran_away = (low < high) & (logged_span > RUNAWAY_RATIO * (high - low))
    if not ran_away.any():
        return None
    distances = np.abs(log.states[:, ran_away] - (low + high)[ran_away] / 2) / (high - low)[ran_away]
    # Distances are from the centre of the open states, whose ends lie half a span away.
    near = (distances <= MARGIN_SPANS + 0.5).all(axis=1)
    return log.take(near) if near.sum() >= FEWEST_ROWS else None
