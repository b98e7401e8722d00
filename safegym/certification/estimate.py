"""The embedding's side of a certificate: where the risk lies, and whether the episodes bear it out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from safegym.certification.separators import Separator, find_separators
from safegym.errors import DataError, SafeGymError
from safegym.frames import Layout
from safegym.policies import Policy
from safegym.rollouts import Job
from safegym.rollouts.samples import Samples
from safegym.rollouts.seeds import stream
from safegym.rollouts.threads import one_thread
from safegym.specs import Outcome, Specification
from safegym.stats.binomial import clopper_pearson_lower, clopper_pearson_upper
from safegym.transitions import Transitions

if TYPE_CHECKING:
    from safegym.embedding import Safety
    from safegym.embedding.episodes.safety_map import EpisodeMap

MAX_QUERIES = 2000
TOLERANCE = 0.05
"""How far an estimate may lie outside the episodes' bounds and still agree with them."""
FEWEST_HELD_OUT = 20
_RISK = 0.002
_STEP_COLUMNS = 5
_STEP_COLUMNS_IF_SHORT = 16
_STEP_HORIZON = 1000
"""Past these, a learned step costs seconds and drifts out of its log, so only the episodes are used."""
_STANDARD_ERRORS = 1.5
"""So that the map's mean stays within the certificate's bounds."""
_HELD_OUT_EVERY = 5
_ENOUGH_HELD_OUT = 200
"""The learned step does not see the last episodes, so that they can score it."""


@dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """What a live certificate keeps of its episodes. No file holds it.

    Attributes:
        spec: As it is asked of ``log``.
        layout: Of the states.
        starts: ``(n, d)``, of episodes 0 to n - 1.
        outcomes: ``(n,)``.
        log: Some of the first episodes, whole; ``log.episode`` has their numbers.
        policy: ``None`` where the log is taken as a closed loop.
        seed: That of the run.
        samples: Some states of each episode.
        is_markov: Whether the agent's action depends on the state and the step alone, as a learned step needs.
    """

    spec: Specification
    layout: Layout
    starts: np.ndarray
    outcomes: np.ndarray
    log: Transitions | None
    policy: Policy | None
    seed: int
    samples: Samples | None = None
    is_markov: bool = True

    def first(self, count: int) -> Evidence:
        """Of the first ``count`` episodes alone."""
        log = self.log
        if log is not None and log.episode is not None:
            log = log.take(log.episode < count) if log.episode[0] < count else None
        samples = None if self.samples is None else self.samples.take(self.samples.episodes < count)
        return replace(self, starts=self.starts[:count], outcomes=self.outcomes[:count], log=log, samples=samples)

    @one_thread()
    def fit(self) -> tuple[EpisodeMap, np.ndarray]:
        """The safety function; and ``(n,)`` its held-out predictions at the starts, NaN where there is none.

        Raises:
            DataError: If no episode took a step.
        """
        from safegym.embedding.episodes.learned_step import distil
        from safegym.embedding.episodes.safety_map import EpisodeMap
        from safegym.embedding.episodes.weighing import weigh

        if self.samples is None or not np.any(self.samples.steps == 0):
            raise DataError("No episode took a step, so there is nothing to fit.")
        rng = np.random.default_rng(stream(self.seed, "map"))
        learned, learned_from = self._learned_step()
        copy = None
        if learned is not None:
            starts = self.samples.states[self.samples.steps == 0]
            copy = distil(learned, starts, self.samples.states, _cheap_steps(learned), rng)
        regression, held_out = weigh(self.samples, self.outcomes, copy, learned_from, _STANDARD_ERRORS, rng)
        source = learned if regression.weight >= 0.5 else None
        return EpisodeMap(self.spec, self.layout, regression, self.log, source), held_out

    def learned_safety(self, log: Transitions) -> Safety:
        """The safety function that a step learned from this log gives."""
        from safegym.embedding import fit
        from safegym.embedding.survey import without_actions

        if self.policy is None:
            log = without_actions(log)
        return fit(log, seed=self.seed).evaluate(self.policy, self.spec, quick=True, episodes=False)

    def _learned_step(self) -> tuple[Safety | None, np.ndarray]:
        """Where one may pay: its safety function, and the numbers of the episodes that it was fitted to."""
        from safegym.embedding.solvers.choice import quick_steps
        from safegym.embedding.solvers.fitted import FEWEST_PATHS
        from safegym.embedding.solvers.process import SHORT

        log = self.log
        most_columns = _STEP_COLUMNS_IF_SHORT if self.spec.horizon <= SHORT else _STEP_COLUMNS
        may_pay = self.is_markov and self.layout.size <= most_columns and self.spec.horizon <= _STEP_HORIZON
        is_affordable = FEWEST_PATHS * self.spec.horizon <= quick_steps(self.policy)
        if log is None or log.episode is None or not (may_pay and is_affordable):
            return None, np.empty(0)
        held_out = min(len(self.outcomes) // _HELD_OUT_EVERY, _ENOUGH_HELD_OUT)
        is_kept = log.episode < len(self.outcomes) - held_out
        if held_out >= FEWEST_HELD_OUT and is_kept.any():
            log = log.take(is_kept)
        try:
            return self.learned_safety(log), np.unique(np.asarray(log.episode))
        except SafeGymError:  # such as too few transitions; the episodes still give a map
            return None, np.empty(0)


def _cheap_steps(learned: Safety) -> int:
    """A grid or a table holds every step at once. Any other solver takes a second for each."""
    from safegym.embedding.solvers.direct import DirectSafety
    from safegym.embedding.solvers.fitted import FittedSafety
    from safegym.embedding.solvers.process import SHORT

    is_slow = isinstance(learned, DirectSafety | FittedSafety)
    return 1 if is_slow else min(learned.spec.horizon, SHORT)


def most_queries(layout: Layout) -> int:
    """At how many starts a safety function is asked; fewer for states of over 131 numbers, as each costs more."""
    return min(MAX_QUERIES, max(2**18 // layout.size, 16))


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
    """Whether held-out episodes bear out the interval of every bin."""
    riskiest: tuple[RiskyStart, ...]
    """Empty where the log cannot answer."""
    calibration: tuple[Bin, ...]
    """Of held-out episodes. Empty where there are too few."""
    transitions: int
    """The sampled states that the map was regressed on."""
    skill: float | None = None
    """1 - (the map's Brier score) / (a constant's), at held-out starts. ``None`` if they are few or all ended alike."""
    separators: tuple[Separator, ...] = ()

    @property
    def answers(self) -> bool:
        from safegym.embedding.safety import MOST_UNKNOWN

        return self.unknown <= MOST_UNKNOWN

    @classmethod
    def of(cls, safety: Safety, evidence: Evidence, held_out: np.ndarray) -> Estimate:
        """From ``Evidence.fit``'s safety function and held-out predictions."""
        from safegym.embedding.survey import riskiest_rows

        most = most_queries(evidence.layout)
        starts = evidence.starts[: 10 * most]
        value, *others = safety.answer(starts)
        low, high, unknown = (part[:most] for part in others)
        order = riskiest_rows(starts[:most], value[:most], unknown)
        order = order[np.isfinite(starts[order]).all(axis=1)][:5]
        riskiest = tuple(RiskyStart(starts[row].astype(float).tolist(), float(value[row])) for row in order)

        finite = np.isfinite(starts).all(axis=1)
        names = evidence.layout.column_names()
        mean = float(value.mean())
        below = float((value[:most] - low).mean())
        above = float((high - value[:most]).mean())
        scored = np.flatnonzero(~np.isnan(held_out))
        won = evidence.outcomes[scored] == Outcome.SUCCESS
        bins = _calibration(held_out[scored], won, below, above)
        return cls(
            mean,
            max(mean - below, 0.0),
            min(mean + above, 1.0),
            float(unknown.mean()),
            all(_overlap(each.low, each.high, each) for each in bins),
            riskiest,
            bins,
            0 if evidence.samples is None else len(evidence.samples.steps),
            _skill(held_out[scored], won),
            find_separators(starts[finite], evidence.outcomes[: len(starts)][finite] == Outcome.SUCCESS, names),
        )


def _calibration(predictions: np.ndarray, won: np.ndarray, below: float, above: float) -> tuple[Bin, ...]:
    """Held-out episodes, grouped by their predictions. ``below`` and ``above`` are the mean reach of the interval."""
    if len(predictions) < FEWEST_HELD_OUT:
        return ()
    places = np.digitize(predictions, [0.2, 0.4, 0.6, 0.8, 0.9, 0.97])
    bins = []
    for place in np.unique(places):
        rows = places == place
        mean = float(predictions[rows].mean())
        bins.append(Bin(mean, max(mean - below, 0.0), min(mean + above, 1.0), int(rows.sum()), int(won[rows].sum())))
    return tuple(bins)


def _skill(predictions: np.ndarray, won: np.ndarray) -> float | None:
    if len(won) < FEWEST_HELD_OUT or won.all() or not won.any():
        return None
    return float(1 - np.mean((predictions - won) ** 2) / won.var())


def _overlap(low: float, high: float, episodes: Bin) -> bool:
    lower, upper = episodes.bounds()
    return low - TOLERANCE <= upper and lower <= high + TOLERANCE
