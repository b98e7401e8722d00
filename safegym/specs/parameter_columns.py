"""A spec for rows that hold a state and then the episode's varied parameters, as the inputs of a safety map do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from safegym.frames import Frame, Layout
from safegym.specs.monitor import Monitor, Reading
from safegym.specs.references import Reference
from safegym.specs.review import Review
from safegym.specs.specification import Specification


class IgnoringParameters(Specification):
    """Judges the leading columns of each row, and ignores the others.

    Args:
        spec: The definition of success.
        layout: The layout of the states that it is about.
    """

    def __init__(self, spec: Specification, layout: Layout) -> None:
        self.spec = spec
        self.layout = layout
        self.horizon = spec.horizon

    def monitor(self, *, margins: bool = False) -> Monitor:
        return _StateMonitor(self.spec.monitor(margins=margins), self.layout)

    def review(self, count: int) -> Review:
        return self.spec.review(count)

    def check(self, layout: Layout, states: np.ndarray | None = None, action_layout: Layout | None = None) -> None:
        self.spec.check(self.layout, None if states is None else states[:, : self.layout.size], action_layout)

    def references(self) -> Iterator[Reference]:
        return self.spec.references()

    def optimistic(self) -> Specification:
        return IgnoringParameters(self.spec.optimistic(), self.layout)

    def replace(self, **changes: Any) -> Specification:
        return IgnoringParameters(self.spec.replace(**changes), self.layout)

    def encode(self) -> dict[str, Any]:
        return {**self.spec.encode(), "state_layout": self.layout.encode()}

    @property
    def has_memory(self) -> bool:
        return self.spec.has_memory

    @property
    def time_varying(self) -> bool:
        return self.spec.time_varying

    def __str__(self) -> str:
        return str(self.spec)


def on_states(spec: Specification) -> Specification:
    """The spec itself, or the one inside an ``IgnoringParameters``."""
    return spec.spec if isinstance(spec, IgnoringParameters) else spec


class _StateMonitor(Monitor):
    def __init__(self, monitor: Monitor, layout: Layout) -> None:
        self.monitor = monitor
        self.layout = layout
        self.width = monitor.width

    def blank(self, count: int) -> np.ndarray:
        return self.monitor.blank(count)

    def start(self, frame: Frame) -> Reading:
        return self.monitor.start(self._states_of(frame))

    def advance(self, memory: np.ndarray, frame: Frame) -> Reading:
        return self.monitor.advance(memory, self._states_of(frame))

    def _states_of(self, frame: Frame) -> Frame:
        states = frame.states[:, : self.layout.size]
        if self.layout.dtype.kind == "f":  # a set compares in the precision of the states
            states = states.astype(self.layout.dtype)
        return replace(frame, states=states, layout=self.layout)
