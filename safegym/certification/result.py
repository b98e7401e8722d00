"""The data of a certificate, without the methods that print, store or extend it.

The modules that do those jobs import ``CertificateData``, and ``Certificate`` imports them, so imports go one way.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from safegym.certification.estimate import Estimate, Evidence
from safegym.certification.running.plan import Stop, Verdict
from safegym.certification.running.record import RunRecord
from safegym.certification.running.tally import Details
from safegym.errors import ArgumentError
from safegym.rollouts import Failure
from safegym.rollouts.views import View
from safegym.specs import Specification, decode_spec
from safegym.storage.closures import HoldsClosures

if TYPE_CHECKING:
    from safegym.embedding import Safety
    from safegym.embedding.episodes.safety_map import EpisodeMap

_FEW_EPISODES = 2000
"""A run that stopped by itself before this many episodes gets further ones for its safety map and envelope."""
_FEW_IF_CERTIFIED = 100
"""The same for a certified agent, whose envelope needs no episodes of its own."""


@dataclass(frozen=True)
class Ending:
    """How many episodes ended at a step for a reason."""

    outcome: str
    """``"success"``, ``"failure"`` or ``"undecided"``."""
    step: int
    reason: str
    count: int


@dataclass(frozen=True)
class TriggerCoverage:
    """How often the condition of an ``implies`` held.

    Attributes:
        clause: The name of the clause that holds the ``implies``.
        condition: The condition, as text.
        fired: The number of episodes in which it held at some step.
        examined: The number of episodes in which it was looked for.
    """

    clause: str
    condition: str
    fired: int
    examined: int


class Live(NamedTuple):
    """The objects behind a certificate that was made in this process. No file holds them.

    Attributes:
        spec: The spec itself, with any Python functions in it.
        arguments: ``agent``, ``env`` and the env's options for ``rollouts.prepare``, as they were given.
        evidence: The starts, outcomes and transitions of the first episodes.
        details: The lengths, reasons, returns and margins of those episodes.
        view: Applies the user's ``state=`` function, if there is one.
        is_extension: Whether ``evidence`` is of further episodes, and not of those that gave the verdict.
    """

    spec: Specification
    arguments: Mapping[str, Any]
    evidence: Evidence | None = None
    details: tuple[Details, ...] = ()
    view: View | None = None
    is_extension: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class CertificateData(HoldsClosures):
    """The fields of a ``Certificate``, which describes each, and the properties that follow from them alone."""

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
    run: RunRecord
    digest: str
    endings: tuple[Ending, ...] = ()
    counterexamples: tuple[Failure, ...] = ()
    estimate: Estimate | None = None
    skipped: str | None = None
    exact: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()
    identical: bool = False
    safety_map: EpisodeMap | None = None
    failures_by_clause: Mapping[str, int] = field(default_factory=dict)
    triggers: tuple[TriggerCoverage, ...] = ()
    margins: np.ndarray = field(default_factory=lambda: np.empty(0))
    live: Live | None = field(default=None, compare=False)

    @property
    def certified(self) -> bool:
        """Whether the verdict is ``"certified"``. With no threshold there is no verdict, and this is false."""
        return self.verdict == "certified"

    @property
    def untested(self) -> tuple[TriggerCoverage, ...]:
        """The ``implies`` conditions that never held. What they imply has passed vacuously."""
        return tuple(trigger for trigger in self.triggers if not trigger.fired)

    def __bool__(self) -> bool:
        """False if it was refuted or inconclusive, so that ``assert certificate`` is a real gate."""
        return self.verdict in ("certified", None)

    @property
    def method(self) -> str:
        """The kind of bound: ``"Clopper-Pearson"`` after a fixed number of episodes, else ``"anytime-valid"``."""
        return "Clopper-Pearson" if self.stopped == "planned" else "anytime-valid"

    @property
    def spec(self) -> Specification:
        """The definition of success. For a certificate from a file, it is decoded from ``run``."""
        return self.live.spec if self.live else decode_spec(self.run.spec)

    @property
    def safety(self) -> Safety:
        """The estimated probability of success from each state. It is no part of the certified claim.

        Returns:
            A function from ``(n, d)`` states to ``(n,)`` probabilities, which also has ``interval(states)``. With
            ``vary=``, each state is followed by the p varied parameters, in the order of ``vary``.

        Raises:
            ArgumentError: If the certificate has no estimate.
        """
        if self.safety_map is None:
            why = self.skipped or "Its file holds none, or its spec has a Python function. Run certify again."
            raise ArgumentError(f"This certificate has no safety function. {why}")
        return self.safety_map

    @property
    def stopped_early(self) -> bool:
        """Whether the run stopped by itself with too few episodes for a map, and more can be run."""
        if self.live is None or self.live.evidence is None or self.live.is_extension:
            return False
        wants_map = self.live.evidence.samples is not None
        enough = _FEW_IF_CERTIFIED if self.certified else _FEW_EPISODES
        return wants_map and self.episodes < enough and self.stopped in ("decided", "undecided")


AnyCertificate = TypeVar("AnyCertificate", bound=CertificateData)
"""For functions that return a changed copy of the certificate that they are given."""
