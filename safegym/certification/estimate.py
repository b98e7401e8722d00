"""The estimated side of a certificate: from which starts failure is likely, and whether held-out episodes agree."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from safegym.certification.separators import Separator, find_separators
from safegym.errors import DataError, SafeGymError
from safegym.frames import Layout
from safegym.policies import Policy
from safegym.rollouts import Job
from safegym.rollouts.operating.conditions import Draws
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
"""The most starts at which the safety function's interval is summarised."""
_MAX_QUERY_NUMBERS = 2**18
_FEWEST_QUERIES = 16
"""Wide states get fewer queries, so that they hold ``_MAX_QUERY_NUMBERS`` numbers in all, but never fewer than this."""
_STARTS_PER_QUERY = 10
"""The mean estimate is taken over this many times more starts than the interval's width."""
_RISKIEST_KEPT = 5

TOLERANCE = 0.05
"""How far an estimate may lie outside the episodes' bounds and still agree with them."""
FEWEST_HELD_OUT = 20
"""With fewer held-out episodes, the map is not checked."""
_BIN_EDGES = (0.2, 0.4, 0.6, 0.8, 0.9, 0.97)
"""Group the held-out episodes by their estimate. The bins narrow towards 1, where thresholds lie."""
_BIN_ALPHA = 0.002
"""For each one-sided bound on a bin's success rate. It is small because every bin must agree."""

_STEP_COLUMNS = 5
_STEP_COLUMNS_IF_SHORT = 16
_STEP_HORIZON = 1000
"""Past these widths or this horizon, learned dynamics cost seconds and drift out of their log, and are not used."""
_STANDARD_ERRORS = 1.5
"""How far the map's mean may stray from the observed success rate, so that it stays within the certificate's bounds."""
_HELD_OUT_EVERY = 5
_ENOUGH_HELD_OUT = 200
"""The dynamics are learned without the last fifth of the episodes, up to this many, so that those can score them."""


@dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """What a live certificate keeps of its episodes. No file holds it.

    Attributes:
        spec: The definition of success, in terms of the logged states.
        layout: The names and shapes of the states' columns.
        starts: ``(n, d)``, of episodes 0 to n - 1.
        outcomes: ``(n,)`` the ``Outcome`` of each.
        log: Some of the first episodes, whole; ``log.episode`` has their numbers.
        policy: The agent; ``None`` where the log is taken as a closed loop.
        seed: That of the run.
        samples: Some states of each episode.
        is_markov: Whether the agent's action depends on the state and the step alone, as a learned step needs.
        parameters: The varied parameters of the n episodes, if any. Every state here then ends with their columns.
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
    parameters: Draws | None = None

    def first(self, count: int) -> Evidence:
        """The evidence of the first ``count`` episodes alone."""
        log = self.log
        if log is not None and log.episode is not None:
            log = log.take(log.episode < count) if log.episode[0] < count else None
        samples = None if self.samples is None else self.samples.take(self.samples.episodes < count)
        return replace(self, starts=self.starts[:count], outcomes=self.outcomes[:count], log=log, samples=samples)

    @one_thread()
    def fit(self) -> tuple[EpisodeMap, np.ndarray]:
        """Regress the outcomes on the sampled states, helped by learned dynamics where those are affordable.

        Returns:
            The safety map; and ``(n,)`` its held-out predictions at the starts, NaN where there is none.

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
        distilled = None
        if learned is not None:
            starts = self.samples.states[self.samples.steps == 0]
            distilled = distil(learned, starts, self.samples.states, _cheap_steps(learned), rng)
        regression, held_out = weigh(
            self.samples, self.outcomes, distilled, learned_from, _STANDARD_ERRORS, rng, smooth=bool(self.parameters)
        )
        source = learned if regression.weight >= 0.5 else None  # only if the map mostly rests on it
        return EpisodeMap(self.spec, self.layout, regression, self.log, source), held_out

    def _learned_step(self) -> tuple[Safety | None, np.ndarray]:
        """The safety function of learned dynamics, or ``None`` if it would not help; and the episodes that it saw."""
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
            return safety_from_log(log, self.policy, self.spec, self.seed), np.unique(np.asarray(log.episode))
        except SafeGymError:  # such as too few transitions; the episodes still give a map
            return None, np.empty(0)


def safety_from_log(log: Transitions, policy: Policy | None, spec: Specification, seed: int) -> Safety:
    """Learn the dynamics from a log, and solve them quickly for the probability of success.

    Args:
        log: The transitions.
        policy: The agent to evaluate. With ``None``, the actions are dropped and the log is taken as a closed loop.
        spec: The definition of success.
        seed: Fixes the fit.

    Returns:
        The safety function.

    Raises:
        SafeGymError: If no model can be fitted, as with too few transitions.
    """
    from safegym.embedding import fit
    from safegym.embedding.survey import without_actions

    if policy is None:
        log = without_actions(log)
    return fit(log, seed=seed).evaluate(policy, spec, quick=True, episodes=False)


def _cheap_steps(learned: Safety) -> int:
    """At how many time steps the learned safety function is cheap to evaluate.

    A grid or a table holds every step at once. Any other solver takes a second for each.
    """
    from safegym.embedding.solvers.direct import DirectSafety
    from safegym.embedding.solvers.fitted import FittedSafety
    from safegym.embedding.solvers.process import SHORT

    is_slow = isinstance(learned, DirectSafety | FittedSafety)
    return 1 if is_slow else min(learned.spec.horizon, SHORT)


def most_queries(layout: Layout) -> int:
    """At how many starts to evaluate a safety function. States of over 131 columns get fewer, as each costs more."""
    return min(MAX_QUERIES, max(_MAX_QUERY_NUMBERS // layout.size, _FEWEST_QUERIES))


def policy_to_estimate(job: Job) -> Policy | None:
    """The job's policy, or ``None`` where its episodes are better fitted as a closed loop.

    An estimate asks a policy about millions of states. That needs one with no memory and no masks, which takes batches.
    Under operating conditions the agent alone does not decide what is applied.
    """
    policy = job.policy
    slow = job.schedule.agent_calls != "batch" and not policy.time_varying
    return None if policy.remembers or policy.needs_masks or slow or job.conditions else policy


@dataclass(frozen=True)
class Bin:
    """Held-out episodes whose starts have similar estimates.

    Attributes:
        estimate: Their mean estimated probability of success.
        low: The lower end of the map's interval around it.
        high: The upper end.
        episodes: How many there are.
        successes: How many succeeded.
    """

    estimate: float
    low: float
    high: float
    episodes: int
    successes: int

    def bounds(self) -> tuple[float, float]:
        """Clopper-Pearson bounds on the bin's true success rate, each one-sided at 99.8%."""
        lower = clopper_pearson_lower(self.successes, self.episodes, _BIN_ALPHA)
        return float(lower), float(clopper_pearson_upper(self.successes, self.episodes, _BIN_ALPHA))


@dataclass(frozen=True)
class RiskyStart:
    """One of the starts seen with the lowest ``estimate``, which is its probability of success."""

    state: list[float]
    estimate: float


@dataclass(frozen=True)
class Estimate:
    """A summary of the safety map over the starts seen. The verdict does not use it."""

    mean: float
    """The estimated probability of success. ``low`` and ``high`` are the ends of its interval."""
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
    """The ranges of start columns that best tell success from failure."""

    @property
    def answers(self) -> bool:
        """Whether enough of the probability stays within what the episodes cover for ``mean`` to be worth showing."""
        from safegym.embedding.safety import MOST_UNKNOWN

        return self.unknown <= MOST_UNKNOWN

    @classmethod
    def of(cls, safety: Safety, evidence: Evidence, held_out: np.ndarray) -> Estimate:
        """Summarise a safety map, and check it against held-out episodes.

        Args:
            safety: The map from ``Evidence.fit``.
            evidence: The episodes that it was fitted to.
            held_out: ``(n,)`` the held-out predictions from ``Evidence.fit``.

        Returns:
            The summary.
        """
        from safegym.embedding.survey import riskiest_rows

        most = most_queries(evidence.layout)
        starts = evidence.starts[: _STARTS_PER_QUERY * most]
        value, *others = safety.answer(starts)
        low, high, unknown = (part[:most] for part in others)
        order = riskiest_rows(starts[:most], value[:most], unknown)
        order = order[np.isfinite(starts[order]).all(axis=1)][:_RISKIEST_KEPT]
        riskiest = tuple(RiskyStart(starts[row].astype(float).tolist(), float(value[row])) for row in order)

        finite = np.isfinite(starts).all(axis=1)
        names = evidence.layout.column_names()
        mean = float(value.mean())
        below = float((value[:most] - low).mean())
        above = float((high - value[:most]).mean())
        scored = np.flatnonzero(~np.isnan(held_out))
        succeeded = evidence.outcomes[scored] == Outcome.SUCCESS
        bins = _calibration(held_out[scored], succeeded, below, above)
        start_succeeded = evidence.outcomes[: len(starts)] == Outcome.SUCCESS
        return cls(
            mean=mean,
            low=max(mean - below, 0.0),
            high=min(mean + above, 1.0),
            unknown=float(unknown.mean()),
            agrees=all(_agrees(each) for each in bins),
            riskiest=riskiest,
            calibration=bins,
            transitions=0 if evidence.samples is None else len(evidence.samples.steps),
            skill=_skill(held_out[scored], succeeded),
            separators=find_separators(starts[finite], start_succeeded[finite], names),
        )


def _calibration(predictions: np.ndarray, succeeded: np.ndarray, below: float, above: float) -> tuple[Bin, ...]:
    """Held-out episodes, grouped by their predictions. ``below`` and ``above`` are the mean reach of the interval."""
    if len(predictions) < FEWEST_HELD_OUT:
        return ()
    bin_of_episode = np.digitize(predictions, _BIN_EDGES)
    bins = []
    for index in np.unique(bin_of_episode):
        rows = bin_of_episode == index
        mean = float(predictions[rows].mean())
        bins.append(
            Bin(mean, max(mean - below, 0.0), min(mean + above, 1.0), int(rows.sum()), int(succeeded[rows].sum()))
        )
    return tuple(bins)


def _skill(predictions: np.ndarray, succeeded: np.ndarray) -> float | None:
    """The Brier skill score, 1 - mean((prediction - outcome) ** 2) / var(outcome), where that is meaningful."""
    if len(succeeded) < FEWEST_HELD_OUT or succeeded.all() or not succeeded.any():
        return None
    return float(1 - np.mean((predictions - succeeded) ** 2) / succeeded.var())


def _agrees(group: Bin) -> bool:
    """Whether the map's interval comes within ``TOLERANCE`` of the bounds from the bin's episodes."""
    lower, upper = group.bounds()
    return group.low - TOLERANCE <= upper and lower <= group.high + TOLERANCE
