"""The result of ``certify_mean``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from safegym.certification.means import wording
from safegym.certification.means.totals import Histogram
from safegym.certification.running.plan import Verdict
from safegym.certification.running.record import Run
from safegym.storage.files import PathLike, write_text
from safegym.storage.json_text import to_json


@dataclass(frozen=True, repr=False)
class MeanBound:
    """Bounds on the mean total of ``term``, or on the mean of its ``tail``. It is true unless a limit is not certified.

    Attributes:
        verdict: ``None`` with neither ``budget`` nor ``at_least``.
        lower: One-sided at ``confidence``. With ``tail``, it bounds the tail's mean.
        upper: The same from above.
        mean: The sample mean of all decided episodes; NaN if there is none.
        episodes: How many ran.
        undecided: Those that were cut short or diverged. They count as the maximum in ``upper``, and as the minimum
            in ``lower``.
        tail: The share of episodes: the lowest with ``at_least``, the highest with ``budget``.
        tail_mean: The sample mean of that share of the decided episodes; ``None`` if there is none.
        histogram: The decided episodes' totals.
        run: The agent, the environment, the starts and the seed. A file of version 1 has none, and also lacks
            ``horizon``, ``minimum``, ``maximum`` and ``histogram``.
    """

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
    run: Run | None

    def to_dict(self) -> dict[str, Any]:
        """The content of its JSON file."""
        from safegym.certification.means import stored

        return stored.encode(self)

    def save(self, path: PathLike) -> None:
        """Write it as versioned JSON."""
        write_text(path, to_json(self.to_dict()))

    @staticmethod
    def load(path: PathLike) -> MeanBound:
        """Read what ``save`` or ``safegym certify-mean --json`` wrote, in any version."""
        from safegym.certification.means import stored

        return stored.read(path)

    def __bool__(self) -> bool:
        return self.verdict in ("certified", None)

    def __repr__(self) -> str:
        return wording.describe(self)
