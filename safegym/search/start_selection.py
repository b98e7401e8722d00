"""Which start a search tries next."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from safegym.certification.estimate import Evidence, policy_to_estimate
from safegym.rollouts import Job
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.transitions import Transitions

if TYPE_CHECKING:
    from safegym.embedding import Safety

TRUST = 20.0
"""The embedding's risk at a start counts as this many episodes there."""
REACH = 0.25
"""An episode speaks for the starts within this many standard deviations of its own, in each column."""
EXPLORING = 8
"""One start in this many is the farthest from all that were tried, in case the embedding misleads."""
REPEAT = 0.9
"""A start that was tried counts a little less, so that the failures found differ."""
FLOOR = 1e-7
UNKNOWN_WEIGHT = 0.25
"""How much of the probability that leaves the log's support counts as risk, so that it gets explored."""
SIMULATED_NUMBERS = 4_000_000
PATHS = 16


def estimated_risk(job: Job, log: Transitions, states: np.ndarray) -> np.ndarray:
    """``(n,)`` chances of failure, by an embedding of the log.

    Its safety function is smooth, and can miss a narrow pocket of starts. So one path of the learned system also runs
    from as many starts as is quick, and more paths from those that it fails.
    """
    from safegym.embedding.solvers.direct import DirectSafety

    assert job.spec is not None
    policy = policy_to_estimate(job)
    with seeded_globals(sequence := stream(job.seed, "search guide", len(log))):
        safety = Evidence(job.spec, log.layout, states, np.empty(0), log, policy, job.seed).learned_safety(log)
        risk, walker = _risk(safety, states, UNKNOWN_WEIGHT), safety.walker  # type: ignore[attr-defined]
        paths = SIMULATED_NUMBERS // (job.spec.horizon * states.shape[1])
        rows = np.random.default_rng(sequence).permutation(len(states))[:paths]
        rows = rows[_risk(DirectSafety(walker, 1, 1.0), states[rows], 0.0) > 0.5][: paths // PATHS]
        risk[rows] = np.maximum(risk[rows], _risk(DirectSafety(walker, PATHS, 1.0), states[rows], 0.0))
    return risk


def _risk(safety: Safety, states: np.ndarray, unknown_weight: float) -> np.ndarray:
    return (1 - safety(states) - (1 - unknown_weight) * safety.unknown(states)).clip(0, 1)


class Prospects:
    """The chance of failure from each of ``(n, d)`` starts: (TRUST * risk + failures near) / (TRUST + episodes near).

    ``risk`` is ``(n,)``, or ``None`` while there is no embedding.
    """

    def __init__(self, states: np.ndarray) -> None:
        states = np.nan_to_num(states.astype(float), posinf=0, neginf=0)
        spread = states.std(axis=0)
        varying = np.ptp(states, axis=0) > 0
        # Scaled so that a squared distance is the mean over the columns.
        self._points = ((states - states.mean(axis=0))[:, varying] / spread[varying] / np.sqrt(varying.sum())).T.copy()
        self._norms = (self._points**2).sum(axis=0)
        self._gaps = self._norms.copy()
        self._tried, self._failed = np.zeros((2, len(states)))
        self._used, self._chosen = np.zeros(len(states), bool), 0
        self.risk: np.ndarray | None = None

    def choose(self, count: int) -> np.ndarray:
        """``(count,)`` indices. Each is taken to succeed until ``failed`` says otherwise, which spreads a block."""
        rows = np.empty(count, np.intp)
        for place in range(count):
            self._chosen += 1
            exploring = self._chosen % EXPLORING == 0 or (self.risk is None and not self._failed.any())
            if exploring and self._gaps.max() > 1e-12:
                rows[place] = self._gaps.argmax()
            else:
                prior = FLOOR if self.risk is None else self.risk + FLOOR
                chances = (TRUST * prior + self._failed) / (TRUST + self._tried)
                rows[place] = np.where(self._used, REPEAT * chances, chances).argmax()
            self._used[rows[place]] = True
            distances = self._distances(rows[place])
            self._gaps = np.minimum(self._gaps, distances)
            self._tried += _nearness(distances)
        return rows

    def failed(self, rows: np.ndarray) -> None:
        for row in rows:
            self._failed += _nearness(self._distances(row))

    def _distances(self, row: int) -> np.ndarray:
        return self._norms + self._norms[row] - 2 * self._points[:, row] @ self._points


def _nearness(distances: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * distances / REACH**2)
