"""The data of a bound on a mean, apart from the methods that print and store it, so that imports go one way."""

from __future__ import annotations

from dataclasses import dataclass

from safegym.certification.means.totals import Histogram
from safegym.certification.running.plan import Verdict
from safegym.certification.running.record import RunRecord


@dataclass(frozen=True, repr=False)
class MeanBoundData:
    """The fields of a ``MeanBound``, which describes each. Their names are part of its file's format."""

    verdict: Verdict | None
    lower: float
    upper: float
    mean: float
    episodes: int
    undecided: int
    term: str
    budget: float | None
    confidence: float
    notes: tuple[str, ...]
    at_least: float | None
    tail: float | None
    tail_mean: float | None
    horizon: int | None
    minimum: float | None
    maximum: float | None
    histogram: Histogram | None
    run: RunRecord | None
