"""Watches a user's function for what would tie the episodes of a batch together.

A batch must get the actions that its states would get one at a time. A function breaks that if it flips one coin for
all rows, if it was written for one state and mixes the rows, or if it remembers its earlier calls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.errors import PolicyError
from safegym.frames import Frame, state_text
from safegym.policies.generators import global_generators, private_generators, rewound, snapshot
from safegym.policies.holdings import Contents

Call = Callable[[np.ndarray], np.ndarray]
"""From the indices of some rows of a batch to their actions. It may be called again."""
TRIES = 16
SPOT_CHECK = 8
"""At one step in this many, a row is also asked for alone."""


class Guard:
    def __init__(self, function: Any) -> None:
        self.function, self._private = function, private_generators(function)
        self.shares_a_coin: bool | None = None
        """``None`` until it has drawn chance for a batch."""
        self.hidden_chance = False
        """Whether it acts at random by a generator that cannot be found."""
        self._first: tuple[Frame, np.ndarray] | None = None
        self._contents = Contents.of(function)
        self._calls = 0

    def __call__(self, frame: Frame, act: Callable[[], np.ndarray], call: Call) -> np.ndarray:
        """What ``act`` gives for the frame; or, where one draw served several rows, an action for each on its own."""
        rows = np.arange(len(frame))
        if len(rows) == 1:
            return act()
        before = self._snapshots() if self.shares_a_coin is None else None
        actions = act()
        if before is not None and self._snapshots() != before:
            self.shares_a_coin = self.draws_once(call, rows)
        elif before is not None and frame.step % SPOT_CHECK == 0:
            self._spot_check(frame, call, actions)
        return np.concatenate([call(rows[row : row + 1]) for row in rows]) if self.shares_a_coin else actions

    def _sources(self) -> list[Any]:
        return [*self._private, *global_generators()]

    def _snapshots(self) -> list[Any]:
        return [snapshot(source) for source in self._sources()]

    def draws_once(self, call: Call, rows: np.ndarray) -> bool:
        """Whether a batch draws less than its halves do. Rejection sampling can differ by luck, but seldom."""
        for part in (rows[:2], rows[-2:], rows):
            halves, alike = np.array_split(part, 2), []
            with rewound(self._sources()):
                for _ in range(TRIES):
                    before = self._snapshots()
                    with rewound(self._sources()):
                        call(part)
                        whole = self._snapshots()
                    for half in halves:
                        call(half)
                    alike += [self._snapshots() == whole] * (whole != before)
            if alike:
                return sum(alike) <= len(alike) / 3
        return False

    def _spot_check(self, frame: Frame, call: Call, actions: np.ndarray) -> None:
        rows, row = np.arange(len(frame)), frame.step * 7919 % len(frame)
        if not _differ(call(rows[row : row + 1]), actions[row : row + 1]).any():
            return
        some = np.roll(rows, -row)[: 2 * TRIES]
        alone, again = (np.concatenate([call(rows[k : k + 1]) for k in some]) for _ in range(2))
        if _differ(alone, again).any() or _differ(call(rows), actions).any():
            self._explain_change(call, row)
            return
        wrong = np.flatnonzero(_differ(alone, actions[some]))
        # Rounding differs with the size of a batch, and may break one state's tie between discrete actions.
        if len(np.unique(frame.states[some[wrong]], axis=0)) > (actions.dtype.kind != "f"):
            state, one = frame.states[some[wrong[0]]], wrong[0]
            raise PolicyError(
                f"The policy gives the state {state_text(state)} the action {state_text(alone[one])} alone, and "
                f"{state_text(actions[some[one]])} in a batch. It must treat each row of (n, d) on its own: give norm, "
                "max and any an axis=1. For a function f of one state, give lambda x: np.array([f(row) for row in x])."
            )

    def recall(self, frame: Frame, ask: Callable[[Frame], np.ndarray]) -> None:
        """Called before each step. From time to time, it asks the first question again."""
        self._calls += 1
        if self._calls == 1:
            first = frame.take(np.arange(min(len(frame), 4)))
            with rewound(self._sources()):
                before, actions = self._snapshots(), ask(first)
                self._first = (first, actions) if self._snapshots() == before else None
        elif self._first and (self._calls < 4 or self._calls % TRIES == 0) and not self.hidden_chance:
            first, actions = self._first
            if _differ(ask(first), actions).any():
                self._explain_change(lambda rows: ask(first.take(rows)), 0)

    def _explain_change(self, call: Call, row: int) -> None:
        """One state got two actions, with no draw from a known generator."""
        if changed := self._contents.differences(Contents.of(self.function)):
            raise PolicyError(
                f"The policy gives a state another action than before, and `{changed[0] or 'a default'}` in it has "
                "changed. One function acts in many episodes, so it must not remember its calls. Give an object with "
                "a method reset(), which is called before each episode; or for a clock, TimeVarying(f(states, step))."
            )
        self.hidden_chance = True
        batches = [call(np.full(4 * TRIES, row)) for _ in range(TRIES)]
        self.shares_a_coin = sum((batch == batch[0]).all() for batch in batches) > TRIES / 4


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """``(n,)`` booleans: by more than single precision explains."""
    if first.dtype.kind != "f":
        return (first != second).any(axis=1)
    return (np.abs(first - second) > 1e-4 + 1e-3 * np.abs(second)).any(axis=1)
