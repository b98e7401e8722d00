"""The values that each column of a space can take."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.frames.layout import Layout


@dataclass(frozen=True)
class Range:
    """The least and greatest ``(m,)`` values, and which columns take whole numbers."""

    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray

    @classmethod
    def of(cls, layout: Layout) -> Range:
        """For a layout that knows its space."""
        bounds = []
        for part in layout.fields:
            if part.counts is None or part.first is None:
                box = part.of(layout.space)
                bounds.append([box.low.ravel(), box.high.ravel()])
            else:
                bounds.append([np.array(part.first), np.add(part.first, part.counts) - 1])
        low, high = np.hstack(bounds).astype(float)
        return cls(low, high, layout.whole)

    def holds(self, values: np.ndarray) -> bool:
        """Whether all of ``(n, m)`` values lie in it."""
        inside = (self.low <= values) & (values <= self.high)
        return bool(inside.all() and (values[:, self.whole] % 1 == 0).all())
