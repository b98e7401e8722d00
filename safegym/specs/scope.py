"""A frame together with the values that a monitor recalls for its conditions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np

from safegym.frames import Frame

_FRAME_FIELDS = tuple(part.name for part in fields(Frame))


class Recalled(NamedTuple):
    """``(n, k)`` values, and ``(n,)`` booleans for the rows that have them, or ``None`` if all do."""

    values: np.ndarray
    present: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> Recalled:
        return Recalled(self.values[rows], None if self.present is None else self.present[rows])


@dataclass(slots=True)
class Scope(Frame):
    """``recalled`` holds the value of each ``total(...)`` and ``prev(...)`` that this step has, by its text."""

    recalled: Mapping[str, Recalled] = field(default_factory=dict)

    @classmethod
    def of(cls, frame: Frame, recalled: Mapping[str, Recalled]) -> Scope:
        """The frame with these values. ``recalled`` is not copied, so entries that are added later are seen too."""
        return cls(**{name: getattr(frame, name) for name in _FRAME_FIELDS}, recalled=recalled)

    def take(self, rows: np.ndarray) -> Scope:
        return Scope.of(Frame.take(self, rows), {text: part.take(rows) for text, part in self.recalled.items()})
