"""The embedding's side of a certificate: where the risk lies, and whether the episodes bear it out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames import Layout
from safegym.policies import Policy
from safegym.rollouts import Job
from safegym.specs import Outcome, ReachAvoid
from safegym.stats.binomial import clopper_pearson_lower, clopper_pearson_upper
from safegym.transitions import Transitions

if TYPE_CHECKING:
    from safegym.embedding import Safety

MAX_QUERIES = 2000
TOLERANCE = 0.05
"""How far an estimate may lie outside the episodes' bounds and still agree with them."""
_RISK = 0.002


@dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """What a live certificate keeps of its episodes. No file holds it."""

    spec: ReachAvoid
    """As it is asked of ``log``."""
    layout: Layout
    starts: np.ndarray
    """``(n, d)``, of episodes 0 to n - 1."""
    outcomes: np.ndarray
    log: Transitions | None
    """Some of the first episodes, whole; ``log.episode`` has their numbers."""
    policy: Policy | None
    """``None`` where the log is taken as a closed loop."""
    seed: int

    def fit(self, log: Transitions | None = None) -> Safety:
        """The safety function that the log, or a part of it, gives."""
        from safegym.embedding import fit
        from safegym.embedding.survey import without_actions

        log = self.log if log is None else log
        if log is None:
            raise ArgumentError("No episode took a step, so there is nothing to fit.")
        if self.policy is None:
            log = without_actions(log)
        return fit(log, seed=self.seed).evaluate(self.policy, self.spec, quick=True)


def policy_to_estimate(job: Job) -> Policy | None:
    """The job's policy, or ``None`` where its episodes are better fitted as a closed loop.

    An estimate asks a policy about millions of states. That needs one with no memory and no masks, which takes batches.
    """
    policy = job.policy
    slow = job.schedule.agent_calls != "batch" and not policy.time_varying
    return None if policy.remembers or policy.needs_masks or slow else policy


@dataclass(frozen=True)
class Bin:
    """Starts with similar estimates, and what their episodes did."""

    estimate: float
    low: float
    high: float
    episodes: int
    successes: int

    def bounds(self) -> tuple[float, float]:
        lower = clopper_pearson_lower(self.successes, self.episodes, _RISK)
        return float(lower), float(clopper_pearson_upper(self.successes, self.episodes, _RISK))


@dataclass(frozen=True)
class RiskyStart:
    state: list[float]
    estimate: float


@dataclass(frozen=True)
class Estimate:
    """Means over the starts seen. It is an estimate: the verdict does not use it."""

    mean: float
    low: float
    high: float
    unknown: float
    """The share of probability that leaves what the log covers. It counts as failure in ``mean``."""
    agrees: bool
    """Whether the episodes bear out the mean, and the interval of every bin."""
    riskiest: tuple[RiskyStart, ...]
    """Empty where the log cannot answer."""
    calibration: tuple[Bin, ...]
    transitions: int

    @property
    def answers(self) -> bool:
        from safegym.embedding.safety import MOST_UNKNOWN

        return self.unknown <= MOST_UNKNOWN

    @classmethod
    def of(cls, safety: Safety, evidence: Evidence) -> Estimate:
        from safegym.embedding.survey import riskiest_rows

        starts = evidence.starts[: min(MAX_QUERIES, max(2**18 // evidence.layout.size, 16))]
        won = evidence.outcomes[: len(starts)] == Outcome.SUCCESS
        distinct, back = np.unique(starts, axis=0, return_inverse=True)
        answers = np.array([safety(distinct), *safety.interval(distinct), safety.unknown(distinct)])
        value, low, high, unknown = answers[:, back.ravel()]

        def summary(rows: np.ndarray) -> Bin:
            means = [float(part[rows].mean()) for part in (value, low, high)]
            return Bin(means[0], means[1], means[2], int(rows.sum()), int(won[rows].sum()))

        places = np.digitize(value, [0.2, 0.4, 0.6, 0.8, 0.9, 0.97])
        bins, whole = tuple(summary(places == place) for place in np.unique(places)), summary(places >= 0)
        agrees = _overlap(whole.estimate, whole.estimate, whole) and all(_overlap(b.low, b.high, b) for b in bins)
        order = riskiest_rows(starts, value, unknown)
        order = order[np.isfinite(starts[order]).all(axis=1)][:5]
        riskiest = tuple(RiskyStart(starts[row].astype(float).tolist(), float(value[row])) for row in order)
        logged = len(evidence.log) if evidence.log is not None else 0
        return cls(whole.estimate, whole.low, whole.high, float(unknown.mean()), agrees, riskiest, bins, logged)


def _overlap(low: float, high: float, episodes: Bin) -> bool:
    lower, upper = episodes.bounds()
    return low - TOLERANCE <= upper and lower <= high + TOLERANCE
