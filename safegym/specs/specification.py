"""What ``ReachAvoid`` and ``Spec`` have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from types import EllipsisType
from typing import Any

import numpy as np

from safegym.errors import LimitError, SpecError
from safegym.frames import Frame, Layout
from safegym.specs.monitor import Monitor, Outcome
from safegym.specs.references import Reference
from safegym.specs.review import Review

MAX_HORIZON = 1_000_000
_MAX_MEMORY_AT_ONCE = 2**22
"""The most floats of monitor memory (32 MiB) that ``judge`` allocates at once. It splits larger batches."""


class Specification(ABC):
    """A definition of success over the states x_0 to x_N, where N is the ``horizon``."""

    horizon: int

    @abstractmethod
    def monitor(self, *, margins: bool = False) -> Monitor:
        """Make a monitor, for one environment or log.

        Args:
            margins: Whether its readings must hold what a review needs to compute margins, which takes longer.

        Returns:
            A new monitor.
        """

    @abstractmethod
    def review(self, count: int) -> Review:
        """A new ``Review``, to which the readings of ``count`` episodes that begin together can be added."""

    @abstractmethod
    def check(self, layout: Layout, states: np.ndarray | None = None, action_layout: Layout | None = None) -> None:
        """Raise now if the spec does not fit the states or the actions.

        Args:
            layout: Of the states.
            states: ``(n, d)`` examples on which to try the user's functions.
            action_layout: Of the actions, if it is known.

        Raises:
            SpecError: If a set has another dimension, or a condition reads a name or an index that does not exist.
        """

    @abstractmethod
    def references(self) -> Iterator[Reference]:
        """The values that its conditions read."""

    @abstractmethod
    def optimistic(self) -> Specification:
        """The spec in which every test on a NaN counts in favour of success."""

    @abstractmethod
    def replace(
        self, *, horizon: int | EllipsisType = ..., on_termination: str | EllipsisType | None = ...
    ) -> Specification:
        """A copy with the given arguments replaced. Each kind of spec also takes its own other arguments."""

    @abstractmethod
    def encode(self) -> dict[str, Any]:
        """The spec as JSON data, which ``decode_spec`` reads."""

    @property
    @abstractmethod
    def has_memory(self) -> bool:
        """Whether an outcome can depend on more than the last frame."""

    @property
    @abstractmethod
    def time_varying(self) -> bool:
        """Whether its monitor depends on the number of a step between the first and the last."""

    @property
    def needs_memory(self) -> bool:
        """Whether an agent may do better if it sees the monitor's memory, and not only the state."""
        return self.has_memory

    @property
    def reads_actions(self) -> bool:
        """Whether its monitor needs ``Frame.action``."""
        return False

    @property
    def clause_names(self) -> tuple[str, ...]:
        """The names by which failures are counted."""
        return ()

    @property
    def triggers(self) -> tuple[tuple[str, str], ...]:
        """For each ``implies``, the name of its clause and the text of its condition."""
        return ()

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of its certificate could otherwise misread."""
        return ()

    @property
    def functions(self) -> list[Any]:
        """The user's Python functions in it."""
        return []

    @cached_property
    def reads(self) -> frozenset[str]:
        """Which of ``"reward"``, ``"terminated"``, ``"info"`` and ``"total"`` its conditions use."""
        return frozenset(r.root for r in self.references()) & {"reward", "terminated", "info", "total"}

    @property
    def info_paths(self) -> list[tuple[str, ...]]:
        """The nested keys of ``info`` that its conditions use, with those that hold attributes of the env."""
        return list(dict.fromkeys(r.info_path for r in self.references() if r.root == "info"))

    @property
    def env_attributes(self) -> tuple[str, ...]:
        """The attributes of the env that it reads, such as ``"env.vehicle.speed"``."""
        return tuple(dict.fromkeys(r.keys[0] for r in self.references() if r.is_attribute))

    def judge(self, frame: Frame) -> np.ndarray:
        """Judge a frame on its own, with no earlier steps.

        Args:
            frame: n rows of step 0, or of any step if the spec has no memory.

        Returns:
            ``(n,)`` ``Outcome`` values.
        """
        monitor = self.monitor()
        parts = math.ceil(len(frame) * monitor.width / _MAX_MEMORY_AT_ONCE)
        if parts <= 1:
            return monitor.start(frame).outcome
        groups = np.array_split(np.arange(len(frame)), parts)
        return np.concatenate([monitor.start(frame.take(rows)).outcome for rows in groups])

    def open_among(self, states: np.ndarray, layout: Layout) -> np.ndarray:
        """Drop the start states at which an episode would be decided before its first step.

        Args:
            states: ``(n, d)`` start states.
            layout: Their layout.

        Returns:
            ``(m, d)`` states with an open outcome, or all n if there is none.
        """
        is_open = self.judge(Frame(states, layout)) == Outcome.OPEN
        return states[is_open] if is_open.any() else states


def checked_horizon(horizon: Any) -> int:
    """The horizon as an ``int``.

    Raises:
        SpecError: If it is not a whole number, 0 or more.
        LimitError: If it is above ``MAX_HORIZON``.
    """
    if not isinstance(horizon, Integral) or isinstance(horizon, bool) or horizon < 0:
        raise SpecError(f"The horizon is {horizon!r}. Give the number of steps as a whole number, 0 or more.")
    if int(horizon) > MAX_HORIZON:
        raise LimitError(f"The horizon is {horizon:,} steps; the limit is {MAX_HORIZON:,}. Shorten it.")
    return int(horizon)


def made_finite(frame: Frame) -> tuple[Frame, Any]:
    """Replace NaN and infinity in the states by 0, so that any set can test them. The caller fails those rows.

    Returns:
        The frame, and ``(n,)`` booleans for the rows that were finite, or the scalar ``np.True_`` if all were.
    """
    if frame.states.dtype.kind != "f" or np.isfinite(frame.states).all():
        return frame, np.True_
    finite = np.isfinite(frame.states)
    return replace(frame, states=np.where(finite, frame.states, 0)), finite.all(axis=1)


def example_frame(layout: Layout, states: np.ndarray | None) -> Frame:
    """A frame of step 0 on which to try conditions."""
    example = np.zeros((1, layout.size), layout.dtype) if states is None else states
    # On a square batch, a function written for one state would return the right number of values.
    count = 3 if layout.size == 2 else 2
    return made_finite(Frame(example[np.arange(count) % len(example)], layout))[0]
