"""What the plots need of a result, in one form for a certificate, a survey and a bare safety function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.certification.certificate import Certificate
from safegym.certification.estimate import TOLERANCE, most_queries
from safegym.certification.logs import certify_log
from safegym.certification.result import Ending
from safegym.certification.running.tally import LOGGED_STEPS
from safegym.embedding import Safety
from safegym.embedding.episodes.safety_map import EpisodeMap
from safegym.embedding.safety import MOST_UNKNOWN
from safegym.embedding.survey import Survey
from safegym.errors import ArgumentError, SafeGymError
from safegym.frames import Layout, thinned
from safegym.report.plots.ranking import TINY, columns_read_by, rank_columns
from safegym.rollouts import Failure
from safegym.specs import Outcome, ReachAvoid, Specification
from safegym.specs.parameter_columns import on_states
from safegym.transitions import Transitions

if TYPE_CHECKING:
    from safegym.certification.envelopes.envelope import Envelope

Column = int | str
"""A column of the state, by its index or its name."""

CONTRADICTED = "The episodes contradict this map"
TOO_FEW_DATA = "Too few data for this map"

MAX_CURVE_HORIZON = 1000
"""The estimated curve simulates every step, so it is left out above this horizon."""
_CURVE_COLUMNS = 32
"""Above this many columns, that limit shrinks in proportion."""
_CURVE_STARTS = 2048
"""The curve is a mean over this many starts, which leaves a standard error of about 0.01 at most."""

_MAX_SAMPLE_ROWS = 5000
_MAX_SAMPLE_ENTRIES = 2**21
"""A sample of states, which sets the limits of the axes, has at most so many rows and so many numbers (16 MB)."""
_STATES_PER_FAILURE = 50
_MIN_ROWS_FOR_INTEGER = 20
"""In a smaller sample, a continuous column may hold only integers, such as a start of 0."""
_STAND_IN_STARTS = 200
"""For a result with no starts of its own. It is enough to rank the columns."""
_MIN_COUNTED_EPISODES = 100
_CHECK_CONFIDENCE = 0.998
"""High, so that a sound estimate is hardly ever called contradicted."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PlotData:
    """The states, outcomes and estimates of one result. Build it with ``plot_data_of``.

    Attributes:
        encoded_spec: The spec as a JSON dict. Every result has this, even one whose ``spec`` is ``None``.
        layout: The columns of a state.
        starts: ``(n, d)`` finite start states.
        outcomes: ``(n,)`` the ``Outcome`` of each start's episode, or ``None`` if the result holds no episodes.
        estimates: ``(n,)`` each start's estimated probability of success, where there are no ``outcomes``.
        visited: ``(m, d)`` finite states that episodes passed through, in the environment's dtype.
        spec: ``None`` where it cannot be evaluated: a file with no map holds no names of columns.
        safety: The estimated safety function, if there is one.
        endings: The counts of episodes by outcome, step and reason.
        failures: The failed episodes that can be drawn, the worst first.
        warning: ``CONTRADICTED`` or ``TOO_FEW_DATA`` if the map must not be trusted, and otherwise empty.
        in_envelope: From ``(k, d)`` states to ``(k,)`` booleans, if there is an envelope that is not empty.
        has_real_starts: A file holds only the range of its starts. ``starts`` then fill that range, and are not drawn.
    """

    encoded_spec: dict[str, Any]
    layout: Layout
    starts: np.ndarray
    outcomes: np.ndarray | None = None
    estimates: np.ndarray | None = None
    visited: np.ndarray
    spec: Specification | None = None
    safety: Safety | None = None
    endings: tuple[Ending, ...] = ()
    failures: tuple[Failure, ...] = ()
    warning: str = ""
    in_envelope: Callable[[np.ndarray], np.ndarray] | None = None
    has_real_starts: bool = True

    @property
    def reach_avoid(self) -> ReachAvoid | None:
        """The spec, if it is a ``ReachAvoid`` and so has sets that can be outlined."""
        return self.spec if isinstance(self.spec, ReachAvoid) else None

    @property
    def is_formula(self) -> bool:
        """Whether the spec is a temporal ``Spec``."""
        return "formula" in self.encoded_spec

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        return self.layout.column_names()

    @cached_property
    def sample(self) -> np.ndarray:
        """``(k, d)`` floats: a sample of all the states that a plot may show."""
        starts = thinned(self.starts, self._max_sample_rows)
        visited = thinned(self.visited, self._max_sample_rows)
        trajectories = [thinned(trajectory_of(failure), _STATES_PER_FAILURE) for failure in self.failures]
        return _finite_rows(np.vstack([starts, visited, *trajectories])).astype(float)

    @property
    def _max_sample_rows(self) -> int:
        return min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_ENTRIES // self.layout.size + 1)

    @cached_property
    def is_integer(self) -> np.ndarray:
        """``(d,)`` booleans: the columns that are discrete, or in which only integers were seen."""
        only_integers = (self.sample % 1 == 0).all(axis=0)
        return self.layout.discrete | (only_integers & (len(self.sample) >= _MIN_ROWS_FOR_INTEGER))

    @cached_property
    def centre(self) -> np.ndarray:
        """``(d,)`` the start nearest the median. Unlike the median itself, it is a state that can occur."""
        candidates = thinned(self.starts if len(self.starts) else self.sample, self._max_sample_rows)
        if self.spec is not None:
            candidates = self.spec.open_among(candidates, self.layout)
        candidates = candidates.astype(float)
        scale = np.maximum(np.ptp(candidates, axis=0), TINY)
        offsets = (candidates - np.median(candidates, axis=0)) / scale
        return candidates[(offsets**2).sum(axis=1).argmin()]

    @cached_property
    def ranked_columns(self) -> list[int]:
        """All the columns, the most informative about success first."""
        if self.layout.size == 1 or not len(self.sample):
            return list(range(self.layout.size))
        success = self.estimates if self.outcomes is None else self.outcomes == Outcome.SUCCESS
        assert success is not None
        return rank_columns(
            self.starts,
            success,
            sample=self.sample,
            failure_ends=[failure.end for failure in self.failures],
            spec_columns=self._spec_columns(),
        )

    def _spec_columns(self) -> list[int]:
        if self.spec is None:
            return []
        try:
            return columns_read_by(
                self.spec,
                self.layout,
                centre=self.centre,
                sample=self.sample,
                is_integer=self.is_integer,
                dtype=self.visited.dtype,
            )
        except Exception:  # A user's function may raise at states far from the episodes.
            return []

    @cached_property
    def estimate_by_horizon(self) -> np.ndarray | None:
        """``(N + 1,)`` the mean estimate over the starts for each horizon from 0 to N, or ``None`` if there is none."""
        # With a shorter horizon, a formula would be another requirement.
        if self.safety is None or self.is_formula or self.warning == TOO_FEW_DATA:
            return None
        work = self.encoded_spec["horizon"] * max(self.layout.size / _CURVE_COLUMNS, 1)
        if work > MAX_CURVE_HORIZON:
            return None
        return self.safety.by_horizon(thinned(self.starts, _CURVE_STARTS))

    @cached_property
    def unknown(self) -> np.ndarray:
        """``(k,)`` for each of the first starts, the probability of leaving what the data cover."""
        if self.safety is None or not len(self.starts) or not self.has_real_starts:
            return np.empty(0)
        starts = self.starts[: most_queries(self.layout)]
        distinct, inverse = np.unique(starts, axis=0, return_inverse=True)
        return self.safety.unknown(distinct)[inverse.ravel()]

    def column_indices(self, columns: Column | Sequence[Column] | None) -> tuple[int, ...]:
        """Resolve the ``columns`` argument of a plot to one or two indices; ``None`` gives the most informative.

        Raises:
            ArgumentError: Unless they are one or two different columns of the state.
        """
        if columns is None:
            return tuple(sorted(self.ranked_columns[:2]))
        names = self.column_names
        given = list(columns) if isinstance(columns, list | tuple | np.ndarray) else [columns]
        indices: list[Any] = [names.index(column) if column in names else column for column in given]
        all_exist = all(isinstance(index, Integral) and 0 <= int(index) < self.layout.size for index in indices)
        if not all_exist or len(indices) not in (1, 2) or len(set(indices)) < len(indices):
            raise ArgumentError(
                f"The columns are {columns!r:.80}. Give one or two different ones, each an index from 0 to "
                f"{self.layout.size - 1} or a name such as {names[0]!r}."
            )
        return tuple(map(int, indices))


Plottable = Certificate | Survey | Safety | PlotData


def plot_data_of(result: Plottable, states: ArrayLike | None = None) -> PlotData:
    """Gather what the plots need.

    Args:
        result: A certificate, a survey or a safety function. ``PlotData`` is returned as it is, so that the plots of
            one page share its cached values.
        states: ``(n, d)`` states that stand for the starts of a bare safety function; by default, those of its log.

    Raises:
        ArgumentError: For any other result, for ``states`` with a result that has its own, or for a safety function
            that has neither ``states`` nor a log.
    """
    if isinstance(result, Safety):
        return _from_safety(result, states)
    if states is not None:
        raise ArgumentError("states= goes with a bare safety function. This result has its own; leave them out.")
    if isinstance(result, PlotData):
        return result
    if isinstance(result, Certificate):
        return _from_certificate(result)
    if isinstance(result, Survey):
        return _from_survey(result)
    raise ArgumentError(f"The result is a {type(result).__name__}. Give what certify, survey or evaluate returned.")


def log_of(safety: Safety) -> Transitions | None:
    """The log that a safety function was estimated from. That of a certificate keeps none."""
    return getattr(safety, "log", None)


def envelope_of(cert: Certificate) -> Envelope | None:
    """The certificate's envelope if it has one already. For a failed run of this process, it is computed now."""
    if cert.verdict in ("refuted", "inconclusive") and cert.live and cert.estimate:
        with suppress(SafeGymError):
            return cert.envelope
    return vars(cert).get("envelope")  # Reads the cached property without computing it.


def trajectory_of(failure: Failure) -> np.ndarray:
    """``(k, d)`` states of a failed episode; only the first and the last where the rest were not kept."""
    if failure.states is None:
        return np.array([failure.start, failure.end])
    return failure.states


def _from_safety(safety: Safety, states: ArrayLike | None) -> PlotData:
    if states is None:
        log = log_of(safety)
        if log is None:
            raise ArgumentError(
                "This safety function keeps no log. Give states= to ask about, or give its certificate."
            )
        states = safety.spec.open_among(log.states, safety.layout)
    rows = _finite_rows(safety.layout.from_user(states))
    if not len(rows):
        raise ArgumentError("There is no finite state in states=. Give a batch, such as log.states.")
    starts = thinned(rows, _STAND_IN_STARTS)
    unknown = safety.unknown(starts)
    return PlotData(
        encoded_spec=safety.spec.encode(),
        layout=safety.layout,
        starts=starts,
        estimates=safety(starts) + unknown,  # So that the columns are ranked by known risk, and not by missing data.
        visited=rows,
        spec=safety.spec,
        safety=safety,
        warning=TOO_FEW_DATA if unknown.mean() > MOST_UNKNOWN else "",
    )


def _from_certificate(cert: Certificate) -> PlotData:
    failures = _worst_first(cert)
    live = cert.live
    if live is None or live.evidence is None:
        if cert.safety_map is not None and cert.safety_map.regression.windows:
            return _from_stored_map(cert, cert.safety_map, failures)
        return _from_counts(cert, failures)
    evidence = live.evidence
    is_finite = np.isfinite(evidence.starts).all(axis=1)
    # With state=, the map is of the user's state, while the failures hold observations.
    map_is_of_observations = on_states(evidence.spec) is live.spec
    if evidence.parameters is not None:
        failures = tuple(_with_columns(each, _numeric_parameters(each)) for each in failures)
        failures = tuple(each for each in failures if each.start.size == evidence.layout.size)
    return PlotData(
        encoded_spec=cert.run.spec,
        layout=evidence.layout,
        starts=evidence.starts[is_finite],
        outcomes=evidence.outcomes[is_finite],
        visited=evidence.starts[:0] if evidence.log is None else _visited_states(evidence.log),
        spec=evidence.spec,
        safety=cert.safety_map,
        endings=cert.endings,
        failures=failures if map_is_of_observations else (),
        warning=_map_warning(cert),
        in_envelope=_envelope_predicate(cert),
    )


def _with_columns(failure: Failure, numbers: np.ndarray) -> Failure:
    """The failure with its ``(p,)`` parameters after each of its states, as the map has them."""
    states = failure.states
    if not len(numbers):
        return failure
    if states is not None:
        states = np.hstack([states, np.tile(numbers, (len(states), 1))])
    return replace(failure, start=np.append(failure.start, numbers), end=np.append(failure.end, numbers), states=states)


def _numeric_parameters(failure: Failure) -> np.ndarray:
    """Those of its parameters that are numbers. A failure that has others is then too narrow to be drawn."""
    return np.array([value for value in failure.parameters.values() if isinstance(value, int | float)])


def _from_counts(cert: Certificate, failures: tuple[Failure, ...]) -> PlotData:
    """For a certificate with neither episodes nor a map: one from a log, or a file saved with no estimate."""
    layout = Layout.plain(failures[0].start.size if failures else 1)
    no_states = np.empty((0, layout.size))
    return PlotData(
        encoded_spec=cert.run.spec,
        layout=layout,
        starts=no_states,
        outcomes=np.empty(0),
        visited=no_states,
        endings=cert.endings,
        failures=failures,
    )


def _from_stored_map(cert: Certificate, safety: EpisodeMap, failures: tuple[Failure, ...]) -> PlotData:
    """For a loaded certificate, which has its safety function and no episodes.

    The regression covers the steps in windows, and stores the range of the states in each. That of the first window
    is the range of the starts, so uniform draws from it stand for them.
    """
    layout = safety.layout
    windows = safety.regression.windows
    ranges = np.array([[window.low[: layout.size], window.high[: layout.size]] for window in windows])  # (w, 2, d)
    low, high = ranges[0].astype(float)
    count = min(_STAND_IN_STARTS, most_queries(layout))
    draws = np.random.default_rng(0).uniform(low, high, (count, layout.size))
    starts = np.vstack([low, high, (low + high) / 2, draws])
    is_integer = layout.discrete | (ranges % 1 == 0).all(axis=(0, 1))
    starts = np.where(is_integer, starts.round(), starts).astype(layout.dtype)
    # With state=, the map is of the user's state, while the failures hold observations.
    map_is_of_observations = on_states(safety.spec).encode() == cert.run.spec
    failures = tuple(_with_columns(each, _numeric_parameters(each)) for each in failures)
    drawable = [failure for failure in failures if map_is_of_observations and failure.start.size == layout.size]
    return PlotData(
        encoded_spec=cert.run.spec,
        layout=layout,
        starts=starts,
        estimates=safety(starts),
        visited=_finite_rows(ranges.reshape(-1, layout.size)).astype(layout.dtype),
        spec=safety.spec,
        safety=safety,
        endings=cert.endings,
        failures=tuple(drawable),
        warning=_map_warning(cert),
        in_envelope=_envelope_predicate(cert),
        has_real_starts=False,
    )


def _map_warning(cert: Certificate) -> str:
    estimate = cert.estimate
    if estimate is None:
        return ""
    if not estimate.answers:
        return TOO_FEW_DATA
    return "" if estimate.agrees else CONTRADICTED


def _envelope_predicate(cert: Certificate) -> Callable[[np.ndarray], np.ndarray] | None:
    envelope = envelope_of(cert)
    if envelope is None or envelope.empty:
        return None
    return envelope.contains


def _from_survey(survey: Survey) -> PlotData:
    counted = _count_logged_episodes(survey)
    is_finite = np.isfinite(survey.states).all(axis=1)
    return PlotData(
        encoded_spec=survey.safety.spec.encode(),
        layout=survey.log.layout,
        starts=survey.states[is_finite],
        estimates=(survey.value + survey.unknown)[is_finite],  # As for a safety function.
        visited=_visited_states(survey.log),
        spec=survey.safety.spec,
        safety=survey.safety,
        endings=() if counted is None else counted.endings,
        failures=() if counted is None else _worst_first(counted),
        warning=_survey_warning(survey, counted),
    )


def _survey_warning(survey: Survey, counted: Certificate | None) -> str:
    if counted is not None:
        gap_between_intervals = max(counted.lower - survey.high.mean(), survey.low.mean() - counted.upper)
        if gap_between_intervals > TOLERANCE:
            return CONTRADICTED
    if survey.unknown.mean() > MOST_UNKNOWN and not survey.chosen:
        return TOO_FEW_DATA
    return ""


def _count_logged_episodes(survey: Survey) -> Certificate | None:
    """Judge a sample of the log's own episodes, if they are of the survey's policy and starts.

    They may not be independent, so the bounds serve only to doubt the estimate, and are never shown.
    """
    log = survey.log
    spec = survey.safety.spec
    if not survey.closed_loop or survey.over != "logged starts" or log.episode is None:
        return None
    if min(spec.horizon, len(log)) > LOGGED_STEPS:  # A single episode could take too long to judge.
        return None
    episode_ids = np.unique(log.episode)
    count = max(len(episode_ids) * LOGGED_STEPS // len(log), _MIN_COUNTED_EPISODES)
    is_sampled = np.isin(log.episode, thinned(episode_ids, count))
    try:
        return certify_log(log.take(is_sampled), spec, independent=True, confidence=_CHECK_CONFIDENCE)
    except SafeGymError:  # Such as a log with gaps.
        return None


def _worst_first(cert: Certificate) -> tuple[Failure, ...]:
    """Order the counterexamples: the soonest of each cause, then the second soonest of each, and so on."""
    drawable = [failure for failure in cert.counterexamples if failure.start.size]  # A file holds no large state.
    # A failure at step 0 has no trajectory to show, so it comes last.
    soonest_first = sorted(drawable, key=lambda failure: (failure.step == 0, failure.step))
    earlier_of_cause: Counter[str] = Counter()
    ranked = []
    for failure in soonest_first:
        ranked.append((earlier_of_cause[failure.reason], failure))
        earlier_of_cause[failure.reason] += 1
    ranked.sort(key=lambda pair: pair[0])
    return tuple(failure for _, failure in ranked)


def _visited_states(log: Transitions) -> np.ndarray:
    half = _MAX_SAMPLE_ROWS // 2
    return _finite_rows(np.vstack([thinned(log.states, half), thinned(log.next_states, half)]))


def _finite_rows(rows: np.ndarray) -> np.ndarray:
    return rows[np.isfinite(rows).all(axis=1)]
