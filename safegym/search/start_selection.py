"""Which start a search tries next."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from safegym.certification.estimate import policy_to_estimate, safety_from_log
from safegym.rollouts import Job
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.transitions import Transitions

if TYPE_CHECKING:
    from safegym.embedding import Safety

PRIOR_EPISODES = 20.0
"""The embedding's risk at a start counts as this many episodes there."""
BANDWIDTH = 0.25
"""Of the Gaussian kernel by which an episode counts for nearby starts, in standard deviations of each column."""
EXPLORE_EVERY = 8
"""One start in this many is the farthest from all that were tried, in case the embedding misleads."""
REPEAT_DISCOUNT = 0.9
"""A start that was tried counts a little less, so that the failures found differ."""
RISK_FLOOR = 1e-7
"""Added to every estimate, so that among starts with no estimated risk the least tried comes first."""
UNKNOWN_WEIGHT = 0.25
"""How much of the probability that leaves the log's support counts as risk, so that it gets explored."""
SIMULATED_NUMBERS = 4_000_000
"""The budget for one pass of simulation, as paths times steps times columns."""
PATHS = 16
"""Simulated from each start whose first path failed."""
_SAME_POINT = 1e-12
"""A squared distance that is only rounding error."""


def estimated_risk(job: Job, log: Transitions, states: np.ndarray) -> np.ndarray:
    """Estimate the probability of failure from each start, by an embedding of the log.

    Its safety function is smooth, and can miss a narrow pocket of starts. So one path of the learned system also runs
    from as many starts as is quick, and more paths from those that it fails. The larger risk counts.

    Args:
        job: The agent, the spec and the seed.
        log: The transitions so far.
        states: ``(n, d)`` the starts, as they are observed.

    Returns:
        ``(n,)`` probabilities.

    Raises:
        SafeGymError: If no embedding can be fitted.
    """
    from safegym.embedding.solvers.direct import DirectSafety

    assert job.spec is not None
    policy = policy_to_estimate(job)
    with seeded_globals(sequence := stream(job.seed, "search guide", len(log))):
        safety = safety_from_log(log, policy, job.spec, job.seed)
        risk = _risk(safety, states, UNKNOWN_WEIGHT)
        simulator = safety.simulator  # type: ignore[attr-defined]
        paths = SIMULATED_NUMBERS // (job.spec.horizon * states.shape[1])
        rows = np.random.default_rng(sequence).permutation(len(states))[:paths]
        first_path_failed = _risk(DirectSafety(simulator, 1, 1.0), states[rows], 0.0) > 0.5
        rows = rows[first_path_failed][: paths // PATHS]
        risk[rows] = np.maximum(risk[rows], _risk(DirectSafety(simulator, PATHS, 1.0), states[rows], 0.0))
    return risk


def _risk(safety: Safety, states: np.ndarray, unknown_weight: float) -> np.ndarray:
    """``(n,)`` the probability of failing within the log's support, plus a share of that of leaving it."""
    return (1 - safety(states) - (1 - unknown_weight) * safety.unknown(states)).clip(0, 1)


class StartSelector:
    """Chooses the starts most likely to fail, so that real outcomes gradually overrule the embedding.

    A start's score is (PRIOR_EPISODES * risk + failures nearby) / (PRIOR_EPISODES + episodes nearby).

    Args:
        states: ``(n, d)`` the starts to choose from.

    Attributes:
        risk: ``(n,)`` the embedding's probabilities of failure, or ``None`` while there is no embedding.
    """

    def __init__(self, states: np.ndarray) -> None:
        states = np.nan_to_num(states.astype(float), posinf=0, neginf=0)
        spread = states.std(axis=0)
        varying = np.ptp(states, axis=0) > 0
        # Scaled so that a squared distance is the mean over the columns.
        standardised = (states - states.mean(axis=0))[:, varying] / spread[varying]
        self._points = (standardised / np.sqrt(varying.sum())).T.copy()
        self._norms = (self._points**2).sum(axis=0)
        self._distance_to_tried = self._norms.copy()
        self._episodes_nearby = np.zeros(len(states))
        self._failures_nearby = np.zeros(len(states))
        self._was_tried = np.zeros(len(states), bool)
        self._chosen = 0
        self.risk: np.ndarray | None = None

    def choose(self, count: int) -> np.ndarray:
        """Return the ``(count,)`` indices of the next starts.

        Each is taken to succeed until ``record_failures`` says otherwise, which spreads the starts of one block apart.
        """
        rows = np.empty(count, np.intp)
        for place in range(count):
            self._chosen += 1
            exploring = self._chosen % EXPLORE_EVERY == 0 or (self.risk is None and not self._failures_nearby.any())
            if exploring and self._distance_to_tried.max() > _SAME_POINT:
                rows[place] = self._distance_to_tried.argmax()
            else:
                prior = RISK_FLOOR if self.risk is None else self.risk + RISK_FLOOR
                risks = (PRIOR_EPISODES * prior + self._failures_nearby) / (PRIOR_EPISODES + self._episodes_nearby)
                rows[place] = np.where(self._was_tried, REPEAT_DISCOUNT * risks, risks).argmax()
            self._was_tried[rows[place]] = True
            distances = self._squared_distances(rows[place])
            self._distance_to_tried = np.minimum(self._distance_to_tried, distances)
            self._episodes_nearby += _kernel(distances)
        return rows

    def record_failures(self, rows: np.ndarray) -> None:
        """Note that the episodes from the starts with these indices failed."""
        for row in rows:
            self._failures_nearby += _kernel(self._squared_distances(row))

    def _squared_distances(self, row: int) -> np.ndarray:
        return self._norms + self._norms[row] - 2 * self._points[:, row] @ self._points


def _kernel(distances: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * distances / BANDWIDTH**2)
