"""The result of ``certify_mean``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from safegym.certification.means import stored, wording
from safegym.certification.means.result import MeanBoundData
from safegym.storage.files import PathLike, write_text
from safegym.storage.json_text import to_json


@dataclass(frozen=True, repr=False)
class MeanBound(MeanBoundData):
    """Bounds on the mean total of ``term``, or on the mean of its ``tail``. It is true unless a limit is not certified.

    Attributes:
        verdict: ``None`` with neither ``budget`` nor ``at_least``.
        lower: One-sided at ``confidence``. With ``tail``, it bounds the tail's mean.
        upper: The same from above.
        mean: The sample mean of all decided episodes; NaN if there is none.
        episodes: How many ran.
        undecided: Those that were cut short or diverged. They count as the maximum in ``upper``, and as the minimum
            in ``lower``.
        term: What each step added to the total.
        budget: The upper limit that the verdict is about, if any.
        confidence: The probability that each bound holds.
        notes: Warnings and advice.
        at_least: The lower limit that the verdict is about, if any.
        tail: The share of episodes: the lowest with ``at_least``, the highest with ``budget``.
        tail_mean: The sample mean of that share of the decided episodes; ``None`` if there is none.
        horizon: The most steps in a total.
        minimum: The smallest possible total, as the user stated it.
        maximum: The largest possible total, as the user stated it.
        histogram: The decided episodes' totals.
        run: The agent, the environment, the starts and the seed. A file of version 1 has none, and also lacks
            ``horizon``, ``minimum``, ``maximum`` and ``histogram``.
    """

    def to_dict(self) -> dict[str, Any]:
        """The content of its JSON file."""
        return stored.encode(self)

    def save(self, path: PathLike) -> None:
        """Write the result as versioned JSON.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            SafeGymError: If the file cannot be written.
        """
        write_text(path, to_json(self.to_dict()))

    @staticmethod
    def load(path: PathLike) -> MeanBound:
        """Read a result of this release or an earlier one.

        Args:
            path: A file that ``save`` or ``safegym certify-mean --json`` wrote.

        Returns:
            The result as it was saved.

        Raises:
            DataError: If the file is of another kind, is damaged, or has a verdict that its bounds do not give.
            LimitError: If it is over 1 GiB.
        """
        return MeanBound(**vars(stored.read(path)))

    def __bool__(self) -> bool:
        return self.verdict in ("certified", None)

    def __repr__(self) -> str:
        return wording.describe(self)
