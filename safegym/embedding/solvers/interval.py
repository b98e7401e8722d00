"""From the members' answers to an interval."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr, ndtri

from safegym.embedding.learning.wide import SparseLinearDynamics
from safegym.embedding.safety import SUCCESS
from safegym.embedding.solvers.process import Process

DEVIATIONS = 2.0
"""The half-width, in root-mean-square distances of the members from the estimate."""
EDGE = 0.01
"""Probabilities are kept this far from 0 and 1, where the probit is infinite."""


def ensemble_interval(shares: np.ndarray, process: Process, step: int, solver_error: np.ndarray | float) -> np.ndarray:
    """The interval around an estimate. Each half-width is √(ensemble² + solver² + unseen²).

    The first term is the members' spread. The last allows for an event that the log never shows, and so no member
    knows: a log of M rows may well lack one that comes once in M steps, and that strikes within the remaining T steps
    with probability 1 − (1 − 1/M)^T.

    Args:
        shares: ``(ENSEMBLE_SIZE, 3, n)`` outcome shares under each member.
        process: The learned system and the spec.
        step: The step of the states.
        solver_error: ``(n,)`` bounds on the solver's own error, or one for all.

    Returns:
        ``(2, n)`` lower and upper ends, not yet clipped to [0, 1].
    """
    if (
        isinstance(process.dynamics, SparseLinearDynamics) and process.dynamics.misfit
    ):  # every member has the same wrong form
        return np.outer([0.0, 1.0], np.ones(shares.shape[2]))
    # The lower end starts from success alone, and the upper from all that is not failure.
    values = np.array([shares[:, SUCCESS], shares.sum(axis=1)], float)
    centres = values[:, 0]
    signs = np.array([[-1], [1]])
    # Members crowd together near 0 and 1. On the probit scale, their spread depends little on the estimate.
    probits = ndtri(EDGE + (1 - 2 * EDGE) * values.clip(0, 1))
    deviations = np.sqrt(((probits[:, 1:] - probits[:, :1]) ** 2).mean(axis=1))
    reached = (ndtr(probits[:, 0] + signs * DEVIATIONS * deviations) - EDGE) / (1 - 2 * EDGE)
    unseen_probability = 1 - (1 - 1 / len(process.log)) ** (process.spec.horizon - step)
    unseen = np.array([centres[0], 1 - centres[1]]) * unseen_probability
    return centres + signs * np.sqrt((reached - centres) ** 2 + solver_error**2 + unseen**2)
