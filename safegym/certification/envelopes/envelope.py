"""The largest start region found within which success is certified.

The first episodes fit a safety function V, which proposes the nested regions {x : V(x) >= cut}. The later episodes
test them from the smallest to the largest (Learn then Test). A poor V makes the envelope
smaller, and never wrong more often.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from safegym.certification.envelopes.boxes import peel
from safegym.certification.envelopes.region_tests import alpha_left, entry_cuts, lowest_cut
from safegym.certification.estimate import Evidence
from safegym.certification.result import CertificateData
from safegym.certification.rounding import percent
from safegym.certification.running.plan import Plan
from safegym.errors import ArgumentError, DataError, SpecError
from safegym.frames import Frame, Layout, state_text
from safegym.rollouts.seeds import seeded_globals, stream
from safegym.specs import Box, Outcome, Spec, Specification, decode_spec
from safegym.specs.parameter_columns import on_states

if TYPE_CHECKING:
    from safegym.embedding.episodes.safety_map import EpisodeMap

PARTS = 8
"""One part in this many of the episodes proposes the regions."""
MOST_PROPOSING = 2500
"""The most episodes that propose; all the others test."""
SPLITS = (25, 100, 400, 1600)
"""How many episodes may propose in a run that stopped by itself. Its length picks one, so they share alpha."""
_NOMINAL_TESTING_RATIO = 3
"""The testing episodes that such a run is assumed to have for each proposing one."""
BOX_SHARE = 0.2
"""Of the alpha that the verdict leaves, the part that tests the box."""


@dataclass(frozen=True)
class Region:
    """A set of starts, which is called on ``(n, d)`` states and returns ``(n,)`` booleans.

    Attributes:
        spec: The definition of success.
        layout: The names and shapes of the states' columns.
        cut: The least estimate of a start in the region; ``None`` for the empty region.
        safety: Gives the estimates. With ``None``, the region is every start that has not already failed.
    """

    spec: Specification
    layout: Layout
    cut: float | None
    safety: EpisodeMap | None = None

    def __call__(self, states: Any) -> np.ndarray:
        rows = self.layout.from_user(states)
        if self.cut is None or not len(rows):
            return np.zeros(len(rows), bool)
        if self.safety is not None:
            return self.safety(rows) >= self.cut
        if isinstance(on_states(self.spec), Spec) and "info" in self.spec.reads:  # the reset's info may save any start
            return np.isfinite(rows).all(axis=1)
        # Leaving out the starts that have already failed can only raise the probability of success.
        return self.spec.judge(Frame(rows, self.layout)) != Outcome.FAILURE

    def encode(self) -> dict[str, Any]:
        from safegym.embedding.episodes import stored

        safety = None if self.safety is None else stored.encode(self.safety)
        return {"spec": self.spec.encode(), "layout": self.layout.encode(), "cut": self.cut, "safety": safety}

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> Region:
        from safegym.embedding.episodes import stored

        safety = None if data["safety"] is None else stored.decode(data["safety"])
        return cls(decode_spec(data["spec"]), Layout.decode(data["layout"]), data["cut"], safety)


@dataclass(frozen=True, repr=False)
class Envelope:
    """A region such that an episode whose start falls in it succeeds with probability at least ``threshold``.

    The claim is about the start distribution restricted to the region, not about each of its states. It is wrong
    with probability at most ``1 - confidence``.

    Attributes:
        threshold: The certified probability of success.
        confidence: The probability that the claim holds.
        share: The share of the starts seen that lie in the region.
        episodes: The episodes that began in the region and tested it.
        successes: Those of them that succeeded.
        box: A box of starts with the same claim, by a test of its own; ``None`` if none passed.
        region: What ``contains`` evaluates; ``None`` if a file could not hold it.
        varied: The names of the varied parameters. The box and the region have their columns after the start's.
    """

    threshold: float
    confidence: float
    share: float
    episodes: int
    successes: int
    box: Box | None = field(default=None, compare=False)
    region: Region | None = field(default=None, compare=False)
    varied: tuple[str, ...] = ()

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The least and the greatest value of each varied parameter in ``box``; empty if there is no box."""
        if self.box is None or not self.box.low.ndim or not self.varied:
            return {}
        ends = np.column_stack([self.box.low, self.box.high])[-len(self.varied) :].tolist()
        return {name: (low, high) for name, (low, high) in zip(self.varied, ends, strict=True)}

    @property
    def empty(self) -> bool:
        """Whether no region could be certified. There may still be a ``box``."""
        return not self.episodes

    @property
    def lower(self) -> float:
        """The certified probability. The region was grown until the test failed, so no higher bound is valid."""
        return 0.0 if self.empty else self.threshold

    def contains(self, states: Any) -> np.ndarray:
        """Test which starts lie in the region.

        Args:
            states: ``(n, d)`` states, or one state.

        Returns:
            ``(n,)`` booleans.

        Raises:
            ArgumentError: If the envelope is from a file that could not hold its region.
        """
        if self.region is None:
            raise ArgumentError(
                "This envelope has its figures and not its region: its file is of version 1, or its spec has a Python "
                "function. Run certify again with the same seed."
            )
        return self.region(states)

    def to_dict(self) -> dict[str, Any]:
        """The JSON data that a certificate's file holds under ``envelope``."""
        data = {name: getattr(self, name) for name in (*_FIGURES, "lower", "empty")}
        data["box"] = None if self.box is None else self.box.encode()["box"]
        data["varied"] = list(self.varied)
        return data if self.region is None else {**data, "region": self.region.encode()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Envelope:
        """The inverse of ``to_dict``. A region whose spec has a Python function is left out."""
        figures = {name: kind(data[name]) for name, kind in _FIGURES.items()}
        box = None if data.get("box") is None else Box(*data["box"])
        region = None
        with suppress(SpecError):  # its spec has a Python function
            region = Region.decode(data["region"]) if "region" in data else None
        return cls(**figures, box=box, region=region, varied=tuple(data.get("varied", ())))

    def __repr__(self) -> str:
        if self.empty and self.box is not None:
            return (
                f"only a box: with {percent(self.confidence)} confidence, success is at least {self.threshold} over "
                f"the starts {self._corners_text(self.box)}"
            )
        if self.empty:
            return (
                f"empty: no start region could be certified at {self.threshold}. "
                "A fixed, larger number of episodes, such as 4,000, may find one."
            )
        return (
            f"{math.floor(1000 * self.share) / 10:g}% of the starts: with {percent(self.confidence)} confidence, "
            f"success is at least {self.threshold} over the start distribution restricted to this region "
            f"(not from each of its states){self._box_text()}"
        )

    def _box_text(self) -> str:
        if self.box is None or not np.isfinite(self.box.low).all():
            return ""
        return f"; so it is over the box {self._corners_text(self.box)}"

    def _corners_text(self, box: Box) -> str:
        ranges = [f"{name} from {low:.4g} to {high:.4g}" for name, (low, high) in self.ranges.items()]
        if not ranges:
            return f"from {state_text(box.low)} to {state_text(box.high)}"
        starts = f"from {state_text(box.low[: -len(ranges)])} to {state_text(box.high[: -len(ranges)])}"
        return f"{starts}, with {' and '.join(ranges)}, on average"


_FIGURES: dict[str, Any] = {"threshold": float, "confidence": float, "share": float, "episodes": int, "successes": int}


def find_envelope(cert: CertificateData) -> Envelope:
    """Compute ``Certificate.envelope``.

    Args:
        cert: A certificate with a threshold. Unless it is certified, it must be live and have logged transitions.

    Returns:
        All the starts if the verdict is ``"certified"``; otherwise the largest proposed region that passes its test.

    Raises:
        ArgumentError: If the certificate lacks what is needed.
    """
    if cert.threshold is None:
        raise ArgumentError("An envelope is certified at a threshold, and there is none. Give threshold=, such as 0.9.")
    evidence = cert.live and cert.live.evidence
    varied = cert.run.varied
    if cert.certified:
        box = _all_starts(cert)
        whole = Envelope(cert.threshold, cert.confidence, 1.0, cert.episodes, cert.successes, box, varied=varied)
        if not evidence:
            return whole
        region = Region(evidence.spec, evidence.layout, 0.0)
        return replace(whole, share=float(region(evidence.starts).mean()), region=region)
    if not evidence or evidence.log is None:
        why = cert.skipped or "Run certify again, with the estimate on."
        raise ArgumentError(f"An envelope needs the embedding, and this certificate has none. {why}")
    plan = Plan(cert.threshold, cert.confidence, cert.run.planned, cert.run.fixed)
    alpha = alpha_left(plan, cert.successes, cert.episodes, cert.stopped)
    no_region = Region(evidence.spec, evidence.layout, None)
    empty = Envelope(cert.threshold, cert.confidence, 0.0, 0, 0, region=no_region, varied=varied)
    with seeded_globals(stream(evidence.seed, "envelope")):
        return _largest_envelope(evidence, empty, alpha, anytime=cert.stopped != "planned")


def _all_starts(cert: CertificateData) -> Box:
    """A box that holds every start and every value of the parameters, of which a certified verdict speaks."""
    starts = cert.run.starts or {}
    box = Box(*starts["box"]) if "box" in starts and not cert.run.set_state else Box(-np.inf, np.inf)
    evidence = cert.live and cert.live.evidence
    if not cert.run.varied:
        return box
    if not evidence or evidence.parameters is None:
        return Box(-np.inf, np.inf)
    supports = np.array([each.support() for each in evidence.parameters.vary.values()])
    size = evidence.layout.size - len(supports)
    low, high = (box if box.low.size in (1, size) else Box(-np.inf, np.inf)).bounds(size)
    return Box(np.append(low, supports[:, 0]), np.append(high, supports[:, 1]))


def _largest_envelope(evidence: Evidence, empty: Envelope, alpha: float, *, anytime: bool) -> Envelope:
    """The first episodes propose regions and boxes, and the others test them."""
    threshold = empty.threshold
    succeeded = evidence.outcomes == Outcome.SUCCESS
    split = min(len(succeeded) // PARTS, MOST_PROPOSING)
    if anytime:
        split = max((size for size in SPLITS if 2 * size <= len(succeeded)), default=0)
        alpha /= len(SPLITS)
    # A region that held every success and no failure would have this p-value, so none can do better.
    if not split or threshold ** succeeded[split:].sum() >= alpha:
        return empty
    try:
        safety, _ = evidence.first(split).fit()
    except DataError:  # none of them took a step
        return empty
    # Where a run stopped must not shape the tests, so the entry cuts then assume a nominal number of episodes.
    testing = _NOMINAL_TESTING_RATIO * split if anytime else len(succeeded) - split

    def cut_that_passes(scores: np.ndarray, alpha_share: float) -> float | None:
        entries = entry_cuts(scores[:split], succeeded[:split], testing, threshold, empty.confidence)
        return lowest_cut(scores[split:], succeeded[split:], entries, threshold, alpha_share * alpha, anytime=anytime)

    distinct, inverse = np.unique(evidence.starts, axis=0, return_inverse=True)
    scores = safety(distinct)[inverse.ravel()]
    found = empty
    if (cut := cut_that_passes(scores, 1 - BOX_SHARE)) is not None:
        tested = succeeded[split:][scores[split:] >= cut]
        region = Region(evidence.spec, evidence.layout, cut, safety)
        share = float((scores >= cut).mean())
        found = replace(empty, share=share, episodes=len(tested), successes=int(tested.sum()), region=region)
    proposing = np.flatnonzero(np.isfinite(evidence.starts[:split]).all(axis=1))
    boxes = peel(evidence.starts[proposing], scores[proposing])
    cut = cut_that_passes(boxes.scores(evidence.starts), BOX_SHARE)
    return found if cut is None else replace(found, box=boxes.above(cut))
