"""The starts that a proof is about: closed boxes, of which a single state is one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from safegym.envs.starts import Starts
from safegym.errors import ArgumentError, LimitError
from safegym.frames import Layout, state_text
from safegym.proofs.grid.cells import Grid, joined_faces
from safegym.proofs.regions import box_faces
from safegym.proofs.symbolic.rules import Range
from safegym.specs import Box
from safegym.specs.sets import Union

_MOST_CELLS = 1_000_000
"""Of the grid that the boxes' faces alone make."""
_CORNER_SHARE = 0.2
"""The share of sampled coordinates that lie on a face, where the worst start often is."""


@dataclass(frozen=True)
class StartBoxes:
    """k boxes, by their ``(k, d)`` corners."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, value: Any, size: int) -> StartBoxes:
        """From a state, a list of states, a ``Box``, or boxes that are joined by ``|`` or listed.

        Raises:
            ArgumentError: If it is none of those, is unbounded, or has another number of columns.
            LimitError: If there are too many.
        """
        lists_boxes = isinstance(value, list | tuple) and any(isinstance(part, Box) for part in value)
        parts = value.parts if isinstance(value, Union) else value if lists_boxes else [value]
        corners = [_corners(part, size) for part in parts]
        boxes = cls(*(np.vstack(side).astype(float) for side in zip(*corners, strict=True)))
        if np.prod([len(np.unique(faces)) for faces in boxes.faces()], dtype=float) > _MOST_CELLS:
            raise LimitError(
                f"{len(boxes.low):,} separate starts are too many for one grid. Give a Box around them, and ask "
                "proof.bounds(states) for each."
            )
        return boxes

    @property
    def is_one_state(self) -> bool:
        return bool((self.low == self.high[0]).all() and (self.high == self.high[0]).all())

    def extents(self) -> list[Range]:
        return [Range(*ends) for ends in zip(self.low.min(axis=0), self.high.max(axis=0), strict=True)]

    def faces(self) -> list[np.ndarray]:
        return joined_faces([box_faces(*box) for box in zip(self.low, self.high, strict=True)], self.low.shape[1])

    def weights(self, grid: Grid) -> np.ndarray:
        """Each cell's share of the starts, on a grid that has the faces. Every box weighs the same, and is uniform."""
        total = np.zeros(grid.shape)
        for low, high in zip(self.low, self.high, strict=True):
            ends = zip(grid.edges, low, high, strict=True)
            spans = [slice(edges.searchsorted(least), edges.searchsorted(most, "right")) for edges, least, most in ends]
            widths = [np.diff(edges)[span] for edges, span in zip(grid.edges, spans, strict=True)]
            total[tuple(spans)] += reduce(np.multiply.outer, [each / each.sum() for each in widths]).clip(1e-300)
        return total / len(self.low)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """``(count, d)`` of the starts, with more on the faces than chance would give."""
        boxes = rng.integers(len(self.low), size=count)
        shares = rng.uniform(-_CORNER_SHARE / 2, 1 + _CORNER_SHARE / 2, self.low[boxes].shape)
        return (self.low[boxes] + shares * (self.high - self.low)[boxes]).clip(self.low[boxes], self.high[boxes])

    def rounded(self, start: np.ndarray) -> np.ndarray:
        """``(d,)`` a start with few digits, within a thousandth of its box's width from this one."""
        box = ((self.low <= start) & (start <= self.high)).all(axis=1).argmax()
        near = (self.high[box] - self.low[box]) / 1000
        low = np.maximum(start - near, self.low[box])
        high = np.minimum(start + near, self.high[box])
        return np.array(list(map(shortest_between, low, high)))

    def __str__(self) -> str:
        boxes = zip(self.low[:3], self.high[:3], strict=True)
        texts = [state_text(low) if (low == high).all() else str(Box(low, high)) for low, high in boxes]
        return " or ".join(texts) + (f", and {len(self.low) - 3:,} more" if len(self.low) > 3 else "")


def shortest_between(low: float, high: float) -> float:
    """A number from low to high with few digits, so that the start which is printed is the start which was bounded."""
    candidates = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next((number for number in candidates if low <= number <= high), float(low))


def _corners(value: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    starts = value if isinstance(value, Starts) else Starts.of(value, Layout.plain(size))
    if starts.box is not None:
        return starts.box.bounds(size)
    if starts.states is None:
        raise ArgumentError("A proof covers every start, and takes no sampler. Give states, or a safegym.Box.")
    if starts.states.shape[1] != size:
        raise ArgumentError(f"A start has {starts.states.shape[1]} numbers, and a state {size}. Give one per column.")
    return starts.states, starts.states
