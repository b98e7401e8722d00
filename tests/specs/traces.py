"""A spec's monitor on traces that are given in advance."""

import numpy as np

from safegym.frames import Frame, Layout
from safegym.specs import Outcome


def judge_traces(spec, states):
    """The ``(n,)`` last steps and margins, for the ``(N + 1, n, d)`` states of n episodes."""
    count = states.shape[1]
    layout = Layout.plain(states.shape[2])
    monitor = spec.monitor(margins=True)
    review = spec.review(count)
    rows = np.arange(count)
    memory = monitor.blank(count)
    outcomes = np.zeros(count, np.int8)
    lengths = np.zeros(count, int)
    for step, batch in enumerate(states):
        reading = monitor.advance(memory, Frame(batch if len(rows) == count else batch[rows], layout, step))
        review.add(rows, reading)
        memory = reading.memory
        if reading.outcome.any():
            outcomes[rows] = reading.outcome
            lengths[rows] = step
            going = reading.outcome == Outcome.OPEN
            rows = rows[going]
            memory = memory[going]
            if not len(rows):
                break
    return lengths, review.findings(outcomes).margin
