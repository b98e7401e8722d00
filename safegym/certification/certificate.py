"""The result of ``certify``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from safegym.certification.estimate import Estimate, Evidence
from safegym.certification.running.plan import Stop, Verdict
from safegym.certification.running.record import Run
from safegym.certification.running.tally import Details
from safegym.errors import ArgumentError
from safegym.rollouts import Failure
from safegym.rollouts.views import View
from safegym.specs import Specification, decode_spec
from safegym.storage.closures import HoldsClosures
from safegym.storage.files import PathLike

if TYPE_CHECKING:
    import polars

    from safegym.certification.envelopes.envelope import Envelope
    from safegym.embedding import Safety
    from safegym.embedding.episodes.safety_map import EpisodeMap

_FEW_EPISODES = 2000
_FEW_IF_CERTIFIED = 100
"""A certified agent needs no envelope, and so fewer."""


@dataclass(frozen=True)
class Ending:
    """How many episodes ended at a step for a reason."""

    outcome: str
    """``"success"``, ``"failure"`` or ``"undecided"``."""
    step: int
    reason: str
    count: int


@dataclass(frozen=True)
class Trigger:
    """The condition of an ``implies`` in a clause. It held at some step in ``fired`` of the ``examined`` episodes."""

    clause: str
    condition: str
    fired: int
    examined: int


class Live(NamedTuple):
    """The objects behind a certificate that was made in this process."""

    spec: Specification
    arguments: Mapping[str, Any]
    """``agent``, ``env`` and the options of ``rollouts.prepare``, as they were given."""
    evidence: Evidence | None = None
    details: tuple[Details, ...] = ()
    view: View | None = None
    is_extension: bool = False
    """Whether ``evidence`` is of further episodes, and not of those that gave the verdict."""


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
    safety_map: EpisodeMap | None = None
    """What ``safety`` gives."""
    failures_by_clause: Mapping[str, int] = field(default_factory=dict)
    """For a ``Spec``: the episodes that failed each clause. An episode stops at its first failure."""
    triggers: tuple[Trigger, ...] = ()
    margins: np.ndarray = field(default_factory=lambda: np.empty(0))
    """How far each of the first 1,000 episodes was from the other verdict. ``table`` has them for more."""
    live: Live | None = field(default=None, compare=False)

    @property
    def certified(self) -> bool:
        return self.verdict == "certified"

    @property
    def untested(self) -> tuple[Trigger, ...]:
        """The triggers that no step fired. What they imply has passed without being put to the test."""
        return tuple(trigger for trigger in self.triggers if not trigger.fired)

    def __bool__(self) -> bool:
        """False if it was refuted or inconclusive, so that ``assert certificate`` is a real gate."""
        return self.verdict in ("certified", None)

    @property
    def method(self) -> str:
        return "Clopper-Pearson" if self.stopped == "planned" else "anytime-valid"

    @property
    def spec(self) -> Specification:
        return self.live.spec if self.live else decode_spec(self.run.spec)

    @property
    def safety(self) -> Safety:
        """The estimated probability of success from each state: ``safety(states)``, ``safety.interval(states)``."""
        if self.safety_map is None:
            why = self.skipped or "Its file holds none, or its spec has a Python function. Run certify again."
            raise ArgumentError(f"This certificate has no safety function. {why}")
        return self.safety_map

    def table(self) -> polars.DataFrame:
        """A row for each of the first 100,000 episodes, or fewer where a state has over 80 numbers.

        Returns:
            The columns ``episode``, ``outcome``, ``step``, ``reason``, ``return`` and ``margin``, and one for each
            of the start's.

        Raises:
            ArgumentError: For a certificate from a file or a log, which does not hold its episodes.
        """
        from safegym.certification.table import episode_table

        if self.live is None or self.live.evidence is None:
            raise ArgumentError("This certificate does not hold its episodes. Take verify(certificate).fresh.table().")
        return episode_table(self.live.evidence, self.live.details)

    @cached_property
    def envelope(self) -> Envelope:
        """The largest start region found within which success is certified at the threshold."""
        from safegym.certification.envelopes.envelope import find_envelope

        if self.certified or self.threshold is None or self.extended is self:
            return find_envelope(self)
        return self.extended.envelope

    @property
    def stopped_early(self) -> bool:
        """Whether the run stopped by itself with too few episodes for a map, and more can be run."""
        if self.live is None or self.live.evidence is None or self.live.is_extension:
            return False
        wants_map = self.live.evidence.samples is not None
        too_few = self.episodes < (_FEW_IF_CERTIFIED if self.certified else _FEW_EPISODES)
        return wants_map and too_few and self.stopped in ("decided", "undecided")

    @property
    def extended(self) -> Certificate:
        """The same verdict and bounds. If the run ``stopped_early``, the map is of up to 10 s of further episodes."""
        from safegym.certification.extension import extend

        if self.stopped_early and "_extended" not in vars(self):
            extension = extend(self)
            vars(self)["_extended"] = None if extension is self else extension
        found = vars(self).get("_extended")
        return self if found is None else found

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
