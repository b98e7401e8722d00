"""The separate ways in which an episode can fail, each with a margin of its own.

A spec's margin is the least of these, in their own units. The one with the smallest units would lead every level, and
the others would be lost on the way down.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from safegym.errors import SpecError
from safegym.frames import Frame
from safegym.specs import Box, ReachAvoid, Set, Specification
from safegym.specs.sets import UndefinedAs

MOST_WAYS = 64


class Ways:
    """Keeps the least margin of each conjunct of a ``ReachAvoid``'s safe set and terminal target, for n episodes.

    A ``Spec`` has none here, since its review gives the margin of each clause.
    """

    def __init__(self, spec: Specification, count: int) -> None:
        self._spec = spec if isinstance(spec, ReachAvoid) and spec.has_distance else None
        self._margins = np.full((2, MOST_WAYS // 2, count), np.inf)

    @property
    def margins(self) -> np.ndarray:
        """``(n, MOST_WAYS)``, infinite where there is no such way."""
        return self._margins.reshape(MOST_WAYS, -1).T

    def add(self, rows: np.ndarray, frame: Frame) -> None:
        """Take in one step of the episodes ``rows``. ``frame`` is that of the monitor's reading."""
        spec = self._spec
        if spec is None:
            return
        is_last = spec.hitting == "terminal" and frame.step == spec.horizon
        for part, region in enumerate([spec.safe, spec.target if is_last else None]):
            margins = [] if region is None else _conjunct_margins(region, frame)
            if part or len(margins) > 1 or spec.target is not None:  # else the spec's own margin is the same
                for way, margin in enumerate(margins[: MOST_WAYS // 2]):
                    self._margins[part, way, rows] = np.fmin(self._margins[part, way, rows], margin)


def _conjunct_margins(region: Set, frame: Frame) -> list[np.ndarray]:
    margins = []
    for conjunct in region.clauses(frame.step):
        if isinstance(conjunct, Box) and frame.layout.size <= MOST_WAYS // 4:
            low, high = conjunct.bounds(frame.layout.size)
            margins += [*(frame.states - low).T, *(high - frame.states).T]
        elif conjunct.has_distance:
            with suppress(SpecError):  # alone, a test may read a key that another test guards
                margins.append(conjunct.margin(frame, UndefinedAs(skipped=True)))
    return margins


class BalancedMargin:
    """The least of an episode's margins, once each is scaled to be the same as the spec's in a typical episode.

    With one way to fail, it is the spec's margin.

    Args:
        margins: ``(n, k)`` of episodes that succeeded. The first column is the spec's own.
    """

    def __init__(self, margins: np.ndarray) -> None:
        typical = np.array([np.median(finite) if len(finite := each[np.isfinite(each)]) else 0 for each in margins.T])
        self.columns = np.flatnonzero((typical > 0) & (margins != margins[0]).any(axis=0))
        self.scales = (typical[0] if typical[0] > 0 else 1) / typical[self.columns]

    def __call__(self, margins: np.ndarray) -> np.ndarray:
        """``(n,)`` from ``(n, k)``."""
        return np.fmin.reduce(margins[:, self.columns] * self.scales, axis=1)
