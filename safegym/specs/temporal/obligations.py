"""Trackers of obligations, the parts of which a monitor is built.

A tracker is told at which steps its formula must hold, and reports a violation as soon as the steps so far prove one.
It keeps what is still owed in a few numbers for each episode, all 0 exactly when nothing is. Of two obligations of
which one implies the other it keeps only the stronger, so that few max_memories can be reached. This is formula
progression, done for a whole batch at once.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safegym.specs.temporal.core import All, Leaf, Node, Not

WORD_BITS = 32
"""The bits that one float of memory holds."""


class StepTruth(NamedTuple):
    """The truth of every signal at one step.

    Attributes:
        truth: ``(signals, n)`` booleans.
        remaining: The number of steps that can follow.
    """

    truth: np.ndarray
    remaining: int

    def holds(self, node: Node) -> np.ndarray:
        """``(n,)`` booleans for a formula with no temporal operator."""
        if isinstance(node, Leaf):
            return self.truth[node.index]
        if isinstance(node, Not):
            return ~self.holds(node.part)
        assert isinstance(node, All)
        return np.logical_and.reduce([self.holds(part) for part in node.parts])

    def take(self, rows: np.ndarray) -> StepTruth:
        return StepTruth(self.truth.take(rows, axis=1), self.remaining)


class Tracker(ABC):
    """The obligations to meet one formula.

    Attributes:
        order: For each number of its memory: 1 if more is harder to meet, -1 if it is easier, and 0 if neither.
        max_memories: A bound on the number of distinct max_memories.
    """

    order: tuple[int, ...] = ()
    max_memories: float = 1

    @property
    def width(self) -> int:
        return len(self.order)

    @abstractmethod
    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        """Take one step.

        Args:
            memory: ``(width, n)``, changed in place. It means nothing after a violation.
            begins: ``(n,)`` booleans: where the formula must hold at this step.
            step: What is true at this step.

        Returns:
            ``(n,)`` booleans: where an obligation is violated.
        """


class ImmediateTracker(Tracker):
    """A formula with no temporal operator."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        return begins & ~step.holds(self.node)


class ConjunctionTracker(Tracker):
    """A conjunction."""

    def __init__(self, parts: Sequence[Tracker]) -> None:
        self.parts = parts
        self.order = tuple(sign for part in parts for sign in part.order)
        self.max_memories = math.prod(float(part.max_memories) for part in parts)

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        violated = np.zeros(len(begins), bool)
        first = 0
        for part in self.parts:
            violated |= part.advance(memory[first : first + part.width], begins, step)
            first += part.width
        return violated


class ImplicationTracker(Tracker):
    """An implication whose condition has no temporal operator."""

    def __init__(self, condition: Node, part: Tracker) -> None:
        self.condition = condition
        self.part = part
        self.order = part.order
        self.max_memories = part.max_memories

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        return self.part.advance(memory, begins & step.holds(self.condition), step)


class DelayTracker(Tracker):
    """A ``Delay``. It keeps a bit for each of the steps ahead, or a countdown if it begins only ``once``."""

    def __init__(self, part: Tracker, steps: int, *, strong: bool, once: bool) -> None:
        self.part = part
        self.steps = steps
        self.strong = strong
        self.once = once or steps == 1
        self.words = 1 if self.once else math.ceil(steps / WORD_BITS)
        self.order = (0,) * self.words + part.order
        if self.once:
            queue_states: float = steps + 1
        elif steps <= WORD_BITS:
            queue_states = 2.0**steps
        else:
            queue_states = math.inf
        self.max_memories = queue_states * part.max_memories

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        queue = memory[: self.words]
        due = self._count_down(queue) if self.once else self._shift(queue)
        violated = self.part.advance(memory[self.words :], due, step)
        if self.steps <= step.remaining:
            # Start the countdown, or set the bit that reaches the front of the queue after `steps` shifts.
            entry = self.steps if self.once else 2 ** ((self.steps - 1) % WORD_BITS)
            queue[-1] += begins * float(entry)
        elif self.strong:  # the step at which it would be due is past the horizon
            violated = violated | begins
        if not step.remaining:
            violated = violated | (self.strong & queue.any(axis=0))
            queue[:] = 0
        return violated

    @staticmethod
    def _count_down(queue: np.ndarray) -> np.ndarray:
        """Lower each running countdown in place, and return ``(n,)`` booleans for those that are due."""
        due = queue[0] == 1
        queue -= queue > 0
        return due

    @staticmethod
    def _shift(queue: np.ndarray) -> np.ndarray:
        """Shift the ``(words, n)`` queue of bits by one in place, and return the ``(n,)`` bits that fall out."""
        words = queue.astype(np.uint32)
        lowest = words & 1
        words >>= 1
        words[:-1] |= lowest[1:] << (WORD_BITS - 1)
        queue[:] = words
        return lowest[0] > 0


class AlwaysTracker(Tracker):
    """``always``, or a negated ``until``: ``part`` must hold through a window, or up to a step that ``releases`` it.

    The window that ends last covers the others, so it keeps the number of steps left of that one.
    """

    def __init__(self, part: Tracker, within: int | None, releases: Node | None) -> None:
        self.part = part
        self.within = within
        self.releases = releases
        self.order = (1, *part.order)
        self.max_memories = (2 if within is None else within + 1) * part.max_memories

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        left = memory[0]
        left[begins] = 1 if self.within is None else self.within + 1
        active = left > 0
        violated = self.part.advance(memory[1:], active, step)
        if self.within is not None:
            left -= active
        if self.releases is not None:
            left[step.holds(self.releases)] = 0
        if not step.remaining:
            left[:] = 0
        return violated


class UntilTracker(Tracker):
    """``eventually`` or ``until``, where the goal has no temporal operator.

    One goal meets all open obligations, and the oldest expires first, so it keeps the age of that one.
    """

    def __init__(self, hold: Tracker | None, goal: Node, within: int | None) -> None:
        self.hold = hold
        self.goal = goal
        self.within = within
        self.order = (1, *(hold.order if hold else ()))
        self.max_memories = (2 if within is None else within + 1) * (hold.max_memories if hold else 1)

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        age = memory[0]
        waiting = (begins | (age > 0)) & ~step.holds(self.goal)
        if not step.remaining:
            age[:] = 0
            violated = waiting
        elif self.within is None:
            age[:] = waiting
            violated = np.zeros_like(waiting)
        else:
            age += 1
            age *= waiting
            violated = age > self.within
        return violated if self.hold is None else violated | self.hold.advance(memory[1:], waiting, step)


class EventuallyAlwaysTracker(Tracker):
    """``eventually(always(goal, within=stay), within=within)``, for a ``goal`` with no temporal operator.

    The obligations from before the present run of steps with the goal are met together, so it keeps the age of the
    oldest and the length of the run. Each that began during the run needs ``stay`` more steps of its own, and has a
    bit. So ``stay`` must be below ``WORD_BITS``.
    """

    order = (1, -1, 0)

    def __init__(self, goal: Node, stay: int, within: int | None) -> None:
        self.goal = goal
        self.stay = stay
        self.within = within
        self.max_memories = (2 if within is None else within + stay + 1) * (stay + 1) * 2.0**stay

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        # Bit j of `recent` marks an obligation that began j steps ago, inside the present run.
        age, run, recent = memory
        holds = step.holds(self.goal)
        is_waiting = age > 0
        age += is_waiting
        run += is_waiting
        recent *= 2
        recent += begins

        oldest_recent = np.frexp(recent)[1]  # the position of the highest bit, from 1
        # A run longer than `stay` meets the obligations from before it. A lapse makes the recent ones wait as well.
        age[:] = np.where(holds, age * (run <= self.stay), np.maximum(age, oldest_recent))
        run *= holds & (run <= self.stay)
        # The oldest recent obligation is met once the goal has held for `stay` steps after its own.
        recent -= (oldest_recent > self.stay) * 2.0**self.stay
        recent *= holds

        if not step.remaining:
            violated = ~holds & (age > 0)
            memory[:] = 0
            return violated
        if self.within is None:
            age[:] = age > 0
            return np.zeros_like(holds)
        return ~holds & (age > self.within)


class NegationTracker(Tracker):
    """A formula that begins only once, and is met when its negation, which ``opposite`` tracks, is violated."""

    def __init__(self, opposite: Tracker) -> None:
        self.opposite = opposite
        self.order = (1, *(-sign for sign in opposite.order))
        self.max_memories = opposite.max_memories

    def advance(self, memory: np.ndarray, begins: np.ndarray, step: StepTruth) -> np.ndarray:
        # memory[0] flags an open obligation. A negation that is neither violated nor pending has been met.
        unmet = (begins | (memory[0] > 0)) & ~self.opposite.advance(memory[1:], begins, step)
        pending = unmet & memory[1:].any(axis=0)
        memory[0] = pending
        memory[1:] *= pending
        return unmet & ~pending
