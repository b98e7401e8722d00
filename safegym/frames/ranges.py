"""The values that each column of a space can take."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.frames.layout import Layout


@dataclass(frozen=True)
class Range:
    """The bounds of each column of a flattened space.

    Attributes:
        low: ``(m,)`` inclusive lower bounds, which may be infinite.
        high: ``(m,)`` inclusive upper bounds, which may be infinite.
        whole: ``(m,)`` booleans: the columns that take only integers.
    """

    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray

    @classmethod
    def of(cls, layout: Layout) -> Range:
        """The bounds of a layout's space. A ``Box`` field needs ``layout.space``, which a stored log lacks."""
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
        """Whether every row of ``(n, m)`` values is within the bounds, with integers in the integer columns."""
        inside = (self.low <= values) & (values <= self.high)
        return bool(inside.all() and (values[:, self.whole] % 1 == 0).all())
