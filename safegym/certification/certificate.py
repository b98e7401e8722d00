"""The result of ``certify``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from safegym.certification.estimate import Estimate, Evidence
from safegym.certification.record import Run
from safegym.certification.running.plan import Stop, Verdict
from safegym.errors import ArgumentError
from safegym.rollouts import Failure
from safegym.specs import ReachAvoid
from safegym.storage.closures import HoldsClosures
from safegym.storage.files import PathLike

if TYPE_CHECKING:
    from safegym.certification.decisions.envelope import Envelope
    from safegym.embedding import Safety


@dataclass(frozen=True)
class Ending:
    """How many episodes ended at a step for a reason."""

    outcome: str
    """``"success"``, ``"failure"`` or ``"undecided"``."""
    step: int
    reason: str
    count: int


class Live(NamedTuple):
    """The objects behind a certificate that was made in this process."""

    spec: ReachAvoid
    arguments: Mapping[str, Any]
    """``agent``, ``env`` and the options of ``rollouts.prepare``, as they were given."""
    evidence: Evidence | None = None
    safety: Safety | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(HoldsClosures):
    """``lower`` and ``upper`` bound the probability of success over the start distribution.

    Each is a one-sided bound that is wrong with probability at most ``1 - confidence``. An undecided episode counts
    as a failure in ``lower`` and as a success in ``upper``.
    """

    verdict: Verdict | None
    lower: float
    upper: float
    episodes: int
    successes: int
    failures: int
    undecided: int
    threshold: float | None
    confidence: float
    stopped: Stop
    run: Run
    digest: str
    """Of each episode's outcome and length."""
    endings: tuple[Ending, ...] = ()
    counterexamples: tuple[Failure, ...] = ()
    """The first failing episodes."""
    estimate: Estimate | None = None
    skipped: str | None = None
    """Why there is no estimate."""
    exact: tuple[float, float] | None = None
    """For a finite env with a known table: the probability of success, without and with the undecided."""
    notes: tuple[str, ...] = ()
    identical: bool = False
    """Whether all episodes had the same observations, actions and rewards, so that the bounds speak of that one."""
    live: Live | None = field(default=None, compare=False)

    @property
    def certified(self) -> bool:
        return self.verdict == "certified"

    def __bool__(self) -> bool:
        """False if it was refuted or inconclusive, so that ``assert certificate`` is a real gate."""
        return self.verdict in ("certified", None)

    @property
    def method(self) -> str:
        return "Clopper-Pearson" if self.stopped == "planned" else "anytime-valid"

    @property
    def spec(self) -> ReachAvoid:
        return self.live.spec if self.live else ReachAvoid.decode(self.run.spec)

    @property
    def safety(self) -> Safety:
        """The estimated probability of success from each state: ``safety(states)``, ``safety.interval(states)``."""
        if self.live is None or self.live.safety is None:
            why = self.skipped or "A stored certificate does not hold the embedding; run certify again."
            raise ArgumentError(f"This certificate has no safety function. {why}")
        return self.live.safety

    @cached_property
    def envelope(self) -> Envelope:
        """The largest start region found within which success is certified at the threshold."""
        from safegym.certification.decisions.envelope import find_envelope

        return find_envelope(self)

    def to_dict(self) -> dict[str, Any]:
        from safegym.certification import stored

        return stored.encode(self)

    def save(self, path: PathLike) -> None:
        """Write it as versioned JSON."""
        from safegym.certification import stored

        stored.write(self, path)

    @staticmethod
    def load(path: PathLike) -> Certificate:
        from safegym.certification import stored

        return stored.read(path)

    def __repr__(self) -> str:
        from safegym.certification.wording import describe

        return describe(self)
