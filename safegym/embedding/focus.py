"""The rows that matter to a spec, in a log whose system ran away.

A fit has the precision of single floats at the scale of its whole log. Where some episodes grew without bound, that
can be coarser than the whole safe set.
"""

from __future__ import annotations

import numpy as np

from safegym.frames import thinned
from safegym.specs import Specification
from safegym.transitions import Transitions

RUNAWAY = 300
"""The ratio of a column's logged span to its span where the question is open."""
MARGIN = 3
"""In such open spans."""
FEWEST_ROWS = 100
SAMPLE = 50_000


def focused(log: Transitions, spec: Specification) -> Transitions | None:
    """The steps that leave from near the open states, if the others dwarf them. Where they lead plays no part."""
    sample = thinned(log.states, min(SAMPLE, 10**6 // log.layout.size + 1))
    undecided = spec.open_among(sample, log.layout).astype(float)
    low, high = undecided.min(axis=0), undecided.max(axis=0)
    if not (wide := (low < high) & (np.ptp(sample.astype(float), axis=0) > RUNAWAY * (high - low))).any():
        return None
    distances = np.abs(log.states[:, wide] - (low + high)[wide] / 2) / (high - low)[wide]
    near = (distances <= MARGIN + 0.5).all(axis=1)
    return log.take(near) if near.sum() >= FEWEST_ROWS else None
