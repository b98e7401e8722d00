"""The result of ``certify``."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from safegym.certification import stored
from safegym.certification.envelopes.envelope import Envelope, find_envelope
from safegym.certification.extension import extend
from safegym.certification.result import CertificateData
from safegym.certification.wording import describe
from safegym.errors import ArgumentError
from safegym.storage.files import PathLike

if TYPE_CHECKING:
    import polars


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(CertificateData):
    """Bounds on the probability that an episode succeeds, over the start distribution and any varied parameters.

    Each is a one-sided bound that is wrong with probability at most ``1 - confidence``. An undecided episode counts
    as a failure in ``lower`` and as a success in ``upper``. A certificate is false if it is refuted or inconclusive.

    Attributes:
        verdict: ``"certified"``, ``"refuted"`` or ``"inconclusive"``; ``None`` if there is no threshold.
        lower: The lower bound.
        upper: The upper bound.
        episodes: The number of episodes that count.
        successes: Those that met the spec.
        failures: Those that violated it.
        undecided: Those that ended before either was settled.
        threshold: The probability that the verdict is about.
        confidence: The probability that each bound holds.
        stopped: Why the run ended: ``"planned"``, ``"decided"``, ``"undecided"``, ``"limit"`` or ``"interrupted"``.
        run: The agent, the environment, the spec and the seed, as plain data.
        digest: A hash of each episode's outcome and length, which ``verify`` compares.
        endings: How many episodes ended with each outcome, step and reason.
        counterexamples: The first failing episodes.
        estimate: A summary of the estimated safety function, which the verdict does not use.
        skipped: Why there is no estimate.
        exact: For a finite env with a known table: the probability of success, without and with the undecided.
        notes: Warnings and advice.
        identical: Whether all episodes had the same observations, actions and rewards. The bounds then speak of that
            one episode.
        safety_map: What ``safety`` returns, or ``None``.
        failures_by_clause: For a ``Spec``: the episodes that failed each clause. An episode stops at its first failure.
        triggers: For a ``Spec``: how often the condition of each ``implies`` held.
        margins: ``(n,)`` how far each of the first 1,000 episodes was from the other outcome. ``table`` has more.
        live: The objects behind a certificate that was made in this process.
    """

    def table(self) -> polars.DataFrame:
        """A row for each of the first 100,000 episodes, or fewer where a state has over 80 numbers.

        Returns:
            The columns ``episode``, ``outcome``, ``step``, ``reason``, ``return`` and ``margin``, one for each
            of the start's, and one for each varied parameter.

        Raises:
            ArgumentError: For a certificate from a file or a log, which does not hold its episodes.
        """
        from safegym.certification.table import episode_table  # it imports Polars

        if self.live is None or self.live.evidence is None:
            raise ArgumentError("This certificate does not hold its episodes. Take verify(certificate).fresh.table().")
        return episode_table(self.live.evidence, self.live.details)

    @cached_property
    def envelope(self) -> Envelope:
        """The largest start region found within which success is certified at the threshold.

        It is computed on first use, and from then on printed and saved with the certificate.

        Raises:
            ArgumentError: If there is no threshold, or the agent is not certified and there is no estimate.
        """
        if self.certified or self.threshold is None or self.extended is self:
            return find_envelope(self)
        return self.extended.envelope

    @property
    def _computed_envelope(self) -> Envelope | None:
        """What ``cached_property`` has stored, without starting the computation."""
        return vars(self).get("envelope")

    @property
    def extended(self) -> Certificate:
        """The same verdict and bounds. If the run ``stopped_early``, the map is of up to 10 s of further episodes."""
        cache = vars(self)  # the class is frozen
        if self.stopped_early and "_extended" not in cache:
            extension = extend(self)
            cache["_extended"] = None if extension is self else extension  # a cycle through itself could not be pickled
        found = cache.get("_extended")
        return self if found is None else found

    def to_dict(self) -> dict[str, Any]:
        """The content of the JSON file that ``save`` writes."""
        return stored.encode(self, self._computed_envelope)

    def save(self, path: PathLike) -> None:
        """Write the certificate as versioned JSON.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            SafeGymError: If the file cannot be written, or would be too large to open again.
        """
        stored.write(self.to_dict(), path)

    @staticmethod
    def load(path: PathLike) -> Certificate:
        """Read a certificate of this release or an earlier one.

        Args:
            path: A file that ``save`` or ``safegym certify --json`` wrote.

        Returns:
            The certificate. It holds no agent, no env and no table of episodes.

        Raises:
            DataError: If the file is missing, damaged or of another kind.
            LimitError: If it is over 1 GiB.
        """
        return stored.read(path, Certificate)

    def __repr__(self) -> str:
        return describe(self, self._computed_envelope)
