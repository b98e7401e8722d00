"""What the plots need of a result, in one form for a certificate, a survey and a bare safety function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np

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
from safegym.report.plots.ranking import rank_columns
from safegym.rollouts import Failure
from safegym.specs import ReachAvoid, Specification
from safegym.transitions import Transitions

Column = int | str
LONGEST_CURVE = 1000
_STAND_IN_STARTS = 200
"""Enough to rank the columns by their effect on a stored map."""
CONTRADICTED, TOO_FEW = "The episodes contradict this map", "Too few data for this map"


@dataclass(frozen=True, eq=False)
class Scene:
    question: dict[str, Any]
    """The encoded spec, which every result has."""
    layout: Layout
    starts: np.ndarray
    """``(n, d)`` finite states."""
    results: np.ndarray
    """``(n,)``: an ``Outcome`` for each start if ``observed``, and otherwise its estimate."""
    observed: bool
    visited: np.ndarray
    """``(m, d)`` finite states that episodes passed through."""
    spec: Specification | None = None
    """``None`` where it cannot be asked about states: a file with no map holds no names of columns."""
    safety: Safety | None = None
    endings: tuple[Ending, ...] = ()
    failures: tuple[Failure, ...] = ()
    """The worst first."""
    warning: str = ""
    """Why the map must not be trusted."""
    envelope: Callable[[np.ndarray], np.ndarray] | None = None
    has_real_starts: bool = True
    """A file holds only the range of its starts. ``starts`` then fill that range, and are not drawn."""

    @property
    def sets(self) -> ReachAvoid | None:
        """The spec, if it has a safe set and a target."""
        return self.spec if isinstance(self.spec, ReachAvoid) else None

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.layout.column_names()

    @cached_property
    def seen(self) -> np.ndarray:
        """``(k, d)``: a sample of all the states that a plot may show."""
        paths = [thinned(path(failure), 50) for failure in self.failures]
        rows = np.vstack([thinned(self.starts, self._rows), thinned(self.visited, self._rows), *paths])
        return _finite(rows).astype(float)

    @property
    def _rows(self) -> int:
        return min(5000, 2**21 // self.layout.size + 1)

    @cached_property
    def whole(self) -> np.ndarray:
        """``(d,)`` booleans: the columns that take whole numbers only."""
        return self.layout.discrete | ((self.seen % 1 == 0).all(axis=0) & (len(self.seen) >= 20))

    @cached_property
    def centre(self) -> np.ndarray:
        """``(d,)``: the start nearest the median. Unlike the median itself, it is a state that can occur."""
        rows = thinned(self.starts if len(self.starts) else self.seen, self._rows)
        rows = (rows if self.spec is None else self.spec.open_among(rows, self.layout)).astype(float)
        spread = np.maximum(np.ptp(rows, axis=0), 1e-300)
        return rows[(((rows - np.median(rows, axis=0)) / spread) ** 2).sum(axis=1).argmin()]

    @cached_property
    def ranking(self) -> list[int]:
        """The columns, most informative first."""
        return rank_columns(self)

    @cached_property
    def curve(self) -> np.ndarray | None:
        """``(N + 1,)`` estimates for each horizon. They take a simulation of every step, so long ones are left out."""
        work = self.question["horizon"] * max(self.layout.size / 32, 1)
        is_formula = "formula" in self.question  # with a shorter horizon, it would be another requirement
        if self.safety is None or is_formula or work > LONGEST_CURVE or self.warning == TOO_FEW:
            return None
        return self.safety.by_horizon(thinned(self.starts, 2048))

    @cached_property
    def unknown(self) -> np.ndarray:
        """``(k,)`` shares of the probability that leave what the data cover, for the first starts."""
        if self.safety is None or not len(self.starts) or not self.has_real_starts:
            return np.empty(0)
        starts = self.starts[: most_queries(self.layout)]
        distinct, back = np.unique(starts, axis=0, return_inverse=True)
        return self.safety.unknown(distinct)[back.ravel()]

    def columns(self, chosen: Column | Sequence[Column] | None) -> tuple[int, ...]:
        """One or two indices, from names or indices; by default, the most informative."""
        if chosen is None:
            return tuple(sorted(self.ranking[:2]))
        wanted = list(chosen) if isinstance(chosen, list | tuple | np.ndarray) else [chosen]
        found: list[Any] = [self.names.index(c) if c in self.names else c for c in wanted]
        known = all(isinstance(c, Integral) and 0 <= int(c) < self.layout.size for c in found)
        if not known or not 1 <= len(set(found)) == len(found) <= 2:
            raise ArgumentError(
                f"The columns are {chosen!r:.80}. Give one or two different ones, each an index from 0 to "
                f"{self.layout.size - 1} or a name such as {self.names[0]!r}."
            )
        return tuple(map(int, found))


def scene_of(result: Any, states: Any = None) -> Scene:
    """A bare safety function has no starts: ``states``, or else the logged ones, stand for them."""
    if isinstance(result, Safety):
        rows = _finite(result.layout.from_user(_logged_states(result) if states is None else states))
        if not len(rows):
            raise ArgumentError("There is no finite state in states=. Give a batch, such as log.states.")
        starts = thinned(rows, 200)
        unknown = result.unknown(starts)
        results, warning = result(starts) + unknown, TOO_FEW * bool(unknown.mean() > MOST_UNKNOWN)
        spec = result.spec
        return Scene(spec.encode(), result.layout, starts, results, False, rows, spec, result, warning=warning)
    if states is not None:
        raise ArgumentError("states= goes with a bare safety function. This result has its own; leave them out.")
    if isinstance(result, Scene):
        return result
    if isinstance(result, Certificate):
        return _of_certificate(result)
    if isinstance(result, Survey):
        return _of_survey(result)
    raise ArgumentError(f"The result is a {type(result).__name__}. Give what certify, survey or evaluate returned.")


def log_of(safety: Safety) -> Transitions | None:
    """The log that it was estimated from. A stored certificate's safety function keeps none."""
    return getattr(safety, "log", None)


def _logged_states(safety: Safety) -> np.ndarray:
    log = log_of(safety)
    if log is None:
        raise ArgumentError("This safety function keeps no log. Give states= to ask about, or give its certificate.")
    return safety.spec.open_among(log.states, safety.layout)


def envelope_of(cert: Certificate) -> Any:
    """The envelope that was stored or found already, or one that a failed certificate can still find."""
    if cert.verdict in ("refuted", "inconclusive") and cert.live and cert.estimate:
        with suppress(SafeGymError):
            return cert.envelope
    return vars(cert).get("envelope")


def _of_certificate(cert: Certificate) -> Scene:
    failures = _worst_first(cert)
    live = cert.live
    if live is None or (evidence := live.evidence) is None:
        if cert.safety_map is not None and cert.safety_map.regression.windows:
            return _of_stored_map(cert, cert.safety_map, failures)
        layout = Layout.plain(failures[0].start.size if failures else 1)
        none = np.empty((0, layout.size))
        return Scene(cert.run.spec, layout, none, np.empty(0), True, none, None, None, cert.endings, failures)
    finite = np.isfinite(evidence.starts).all(axis=1)
    return Scene(
        cert.run.spec,
        evidence.layout,
        evidence.starts[finite],
        evidence.outcomes[finite],
        True,
        evidence.starts[:0] if evidence.log is None else _visited(evidence.log),
        evidence.spec,
        cert.safety_map,
        cert.endings,
        failures if evidence.spec is live.spec else (),  # with state=, they hold observations and not states
        _map_warning(cert),
        _envelope_test(cert),
    )


def _of_stored_map(cert: Certificate, safety: EpisodeMap, failures: tuple[Failure, ...]) -> Scene:
    """Each window of the regression knows the range of its states, and the first is that of the starts."""
    layout = safety.layout
    ranges = np.array([[window.low[: layout.size], window.high[: layout.size]] for window in safety.regression.windows])
    low, high = ranges[0].astype(float)
    count = min(_STAND_IN_STARTS, most_queries(layout))
    starts = np.vstack([low, high, (low + high) / 2, np.random.default_rng(0).uniform(low, high, (count, layout.size))])
    starts = np.where(layout.discrete | (ranges % 1 == 0).all(axis=(0, 1)), starts.round(), starts).astype(layout.dtype)
    # With state=, the map is of the user's state, and the failures hold observations.
    is_of_observations = safety.spec.encode() == cert.run.spec
    return Scene(
        cert.run.spec,
        layout,
        starts,
        safety(starts),
        False,
        _finite(ranges.reshape(-1, layout.size)).astype(layout.dtype),
        safety.spec,
        safety,
        cert.endings,
        tuple(failure for failure in failures if is_of_observations and failure.start.size == layout.size),
        _map_warning(cert),
        _envelope_test(cert),
        has_real_starts=False,
    )


def _map_warning(cert: Certificate) -> str:
    estimate = cert.estimate
    if estimate is None or (estimate.answers and estimate.agrees):
        return ""
    return CONTRADICTED if estimate.answers else TOO_FEW


def _envelope_test(cert: Certificate) -> Callable[[np.ndarray], np.ndarray] | None:
    envelope = envelope_of(cert)
    return None if envelope is None or envelope.empty else envelope.contains


def _of_survey(survey: Survey) -> Scene:
    safety, log, counted = survey.safety, survey.log, _count_episodes(survey)
    warning = TOO_FEW if survey.unknown.mean() > MOST_UNKNOWN and not survey.chosen else ""
    if counted is not None and max(counted.lower - survey.high.mean(), survey.low.mean() - counted.upper) > TOLERANCE:
        warning = CONTRADICTED
    finite = np.isfinite(survey.states).all(axis=1)
    return Scene(
        safety.spec.encode(),
        log.layout,
        survey.states[finite],
        (survey.value + survey.unknown)[finite],
        False,
        _visited(log),
        safety.spec,
        safety,
        () if counted is None else counted.endings,
        () if counted is None else _worst_first(counted),
        warning,
    )


def _count_episodes(survey: Survey) -> Certificate | None:
    """How a sample of the log's episodes ended, if they answer the survey's question.

    They may not be independent, so the bounds serve only to doubt the estimate, and are never shown.
    """
    log, spec = survey.log, survey.safety.spec
    if (
        not survey.closed_loop
        or survey.over != "logged starts"
        or log.episode is None
        or min(spec.horizon, len(log)) > LOGGED_STEPS
    ):
        return None
    numbers = np.unique(log.episode)
    sample = np.isin(log.episode, thinned(numbers, max(len(numbers) * LOGGED_STEPS // len(log), 100)))
    with suppress(SafeGymError):  # such as a log with gaps
        return certify_log(log.take(sample), spec, independent=True, confidence=0.998)
    return None


def _worst_first(cert: Certificate) -> tuple[Failure, ...]:
    """The soonest of each cause, then the second soonest of each, and so on."""
    turns: defaultdict[str, Iterator[int]] = defaultdict(count)
    drawable = [failure for failure in cert.counterexamples if failure.start.size]  # a file holds no large state
    soonest = sorted(drawable, key=lambda failure: (failure.step == 0, failure.step))
    return tuple(sorted(soonest, key=lambda failure: next(turns[failure.reason])))


def _visited(log: Transitions) -> np.ndarray:
    return _finite(np.vstack([thinned(log.states, 2500), thinned(log.next_states, 2500)]))


def _finite(rows: np.ndarray) -> np.ndarray:
    return rows[np.isfinite(rows).all(axis=1)]


def path(failure: Failure) -> np.ndarray:
    """``(k, d)`` states; only the first and the last where the rest were not kept."""
    return np.array([failure.start, failure.end]) if failure.states is None else failure.states
