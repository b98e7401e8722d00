"""The largest start region found within which success is certified.

The first episodes fit a safety function V, which proposes the nested regions {x : V(x) >= cut}. The later episodes
test them from the smallest to the largest (Learn then Test). A poor V makes the envelope
smaller, and never wrong more often.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from safegym.certification.decisions.nested import entry_cuts, lowest_cut, risk_left
from safegym.certification.estimate import Evidence
from safegym.certification.running.plan import Plan
from safegym.certification.wording import percent
from safegym.errors import ArgumentError, DataError
from safegym.frames import Frame
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.specs import Outcome

if TYPE_CHECKING:
    from safegym.certification.certificate import Certificate
    from safegym.embedding import Safety

PARTS = 8
"""One part in this many of the episodes proposes the regions."""
SPLITS = (25, 100, 400, 1600)
"""How many episodes may propose in a run that stopped by itself. Its length picks one, so they share the risk."""


@dataclass(frozen=True, repr=False)
class Envelope:
    """A region such that an episode whose start falls in it succeeds with probability at least ``threshold``.

    The claim is about the start distribution restricted to the region, not about each of its states. It is wrong
    with probability at most ``1 - confidence``.
    """

    threshold: float
    confidence: float
    share: float
    """Of the starts seen, those in the region."""
    episodes: int
    """The episodes that began in the region and tested it."""
    successes: int
    _region: Callable[[Any], np.ndarray] | None = field(default=None, compare=False)

    @property
    def empty(self) -> bool:
        return not self.episodes

    @property
    def lower(self) -> float:
        """The certified probability. The region was grown until the test failed, so no higher bound is valid."""
        return 0.0 if self.empty else self.threshold

    def contains(self, states: Any) -> np.ndarray:
        """``(n,)`` booleans for states ``(n, d)``."""
        if self._region is None:
            raise ArgumentError(
                "This envelope has its figures and not its region, which only a certificate that certify made in "
                "this process holds. Run certify again with the same seed."
            )
        return self._region(states)

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_FIGURES, "lower", "empty")}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Envelope:
        return cls(*(kind(data[name]) for name, kind in _FIGURES.items()))

    def __repr__(self) -> str:
        if self.empty:
            return (
                f"empty: no start region could be certified at {self.threshold}. "
                "A fixed, larger number of episodes, such as 4,000, may find one."
            )
        return (
            f"{math.floor(1000 * self.share) / 10:g}% of the starts: with {percent(self.confidence)} confidence, "
            f"success is at least {self.threshold} over the start distribution restricted to this region "
            "(not from each of its states)"
        )


_FIGURES = {"threshold": float, "confidence": float, "share": float, "episodes": int, "successes": int}


def find_envelope(cert: Certificate) -> Envelope:
    """All the starts if the verdict is ``"certified"``; otherwise the largest proposed region that passes."""
    if cert.threshold is None:
        raise ArgumentError("An envelope is certified at a threshold, and there is none. Give threshold=, such as 0.9.")
    evidence = cert.live and cert.live.evidence
    if cert.certified:
        whole = Envelope(cert.threshold, cert.confidence, 1.0, cert.episodes, cert.successes)
        if not evidence:
            return whole
        region = partial(_not_failed, evidence)
        return replace(whole, share=float(region(evidence.starts).mean()), _region=region)
    if not evidence or evidence.log is None:
        why = cert.skipped or "Run certify again, with the estimate on."
        raise ArgumentError(f"An envelope needs the embedding, and this certificate has none. {why}")
    plan = Plan(cert.threshold, cert.confidence, cert.run.planned, cert.run.fixed)
    risk = risk_left(plan, cert.successes, cert.episodes, cert.stopped)
    with seeded_globals(stream(evidence.seed, "envelope")):
        found = _largest(evidence, cert.threshold, cert.confidence, risk, anytime=cert.stopped != "planned")
    return found or Envelope(cert.threshold, cert.confidence, 0.0, 0, 0, partial(_nowhere, evidence))


def _largest(evidence: Evidence, threshold: float, confidence: float, risk: float, *, anytime: bool) -> Envelope | None:
    won, log = evidence.outcomes == Outcome.SUCCESS, evidence.log
    assert log is not None and log.episode is not None
    split = len(won) // PARTS
    if anytime:
        split, risk = max((size for size in SPLITS if 2 * size <= len(won)), default=0), risk / len(SPLITS)
    if threshold ** won[split:].sum() >= risk or log.episode[0] >= split:
        return None
    try:
        safety = evidence.fit(log.take(log.episode < split))
    except DataError:  # too few transitions
        return None
    distinct, back = np.unique(evidence.starts, axis=0, return_inverse=True)
    scores = safety(distinct)[back.ravel()]
    testing = 3 * split if anytime else len(won) - split  # where a run stopped must not shape the tests
    entries = entry_cuts(scores[:split], won[:split], testing, threshold, confidence)
    passed = lowest_cut(scores[split:], won[split:], entries, threshold, risk, anytime=anytime)
    if passed is None:
        return None
    tested = won[split:][scores[split:] >= passed]
    figures = float((scores >= passed).mean()), len(tested), int(tested.sum())
    return Envelope(threshold, confidence, *figures, partial(_above, safety, passed))


def _above(safety: Safety, cut: float, states: Any) -> np.ndarray:
    return safety(states) >= cut


def _not_failed(evidence: Evidence, states: Any) -> np.ndarray:
    """Leaving out the starts that have already failed can only raise the probability of success."""
    rows = evidence.layout.from_user(states)
    return evidence.spec.judge(Frame(rows, evidence.layout)) != Outcome.FAILURE if len(rows) else np.zeros(0, bool)


def _nowhere(evidence: Evidence, states: Any) -> np.ndarray:
    return np.zeros(len(evidence.layout.from_user(states)), bool)
