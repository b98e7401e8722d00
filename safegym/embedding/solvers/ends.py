"""From the members' answers to an interval."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr, ndtri

from safegym.embedding.learning.wide import Wide
from safegym.embedding.safety import SUCCESS
from safegym.embedding.solvers.process import Process

SPREADS = 2.0
EDGE = 0.01
"""Probabilities are kept this far from 0 and 1, where the probit is infinite."""


def ends(shares: np.ndarray, process: Process, step: int, slack: np.ndarray | float) -> np.ndarray:
    """``(2, n)`` ends from ``(MEMBERS, 3, n)`` shares at a step. ``slack`` is the solver's own error.

    No member knows of an event that the log never shows. A log of M rows may well lack one that comes once in M
    steps, so the ends also allow for such an event at every step.
    """
    if isinstance(process.dynamics, Wide) and process.dynamics.misfit:  # every member has the same wrong form
        return np.outer([0.0, 1.0], np.ones(shares.shape[2]))
    values = np.array([shares[:, SUCCESS], shares.sum(axis=1)], float)
    centres = values[:, 0]
    signs = np.array([[-1], [1]])
    # Members crowd together near 0 and 1. On the probit scale, their spread depends little on the estimate.
    probits = ndtri(EDGE + (1 - 2 * EDGE) * values.clip(0, 1))
    deviations = np.sqrt(((probits[:, 1:] - probits[:, :1]) ** 2).mean(axis=1))
    reached = (ndtr(probits[:, 0] + signs * SPREADS * deviations) - EDGE) / (1 - 2 * EDGE)
    unseen = np.array([centres[0], 1 - centres[1]]) * (1 - (1 - 1 / len(process.log)) ** (process.spec.horizon - step))
    return centres + signs * np.sqrt((reached - centres) ** 2 + slack**2 + unseen**2)
