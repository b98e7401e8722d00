"""From the members' answers to an interval."""

from __future__ import annotations

import numpy as np

from safegym.embedding.learning.wide import Wide
from safegym.embedding.safety import SUCCESS
from safegym.embedding.solvers.process import Process

SPREADS = 2.0


def ends(shares: np.ndarray, process: Process, step: int, slack: np.ndarray | float) -> np.ndarray:
    """``(2, n)`` ends from ``(MEMBERS, 3, n)`` shares at a step. ``slack`` is the solver's own error.

    No member knows of an event that the log never shows. A log of M rows may well lack one that comes once in M
    steps, so the ends also allow for such an event at every step.
    """
    if isinstance(process.dynamics, Wide) and process.dynamics.misfit:  # every member has the same wrong form
        return np.outer([0.0, 1.0], np.ones(shares.shape[2]))
    values = np.array([shares[:, SUCCESS], shares.sum(axis=1)])
    centres = values[:, 0]
    variances = ((values[:, 1:] - centres[:, None]) ** 2).mean(axis=1)
    unseen = np.array([centres[0], 1 - centres[1]]) * (1 - (1 - 1 / len(process.log)) ** (process.spec.horizon - step))
    return centres + [[-1], [1]] * np.sqrt(SPREADS**2 * variances + slack**2 + unseen**2)
