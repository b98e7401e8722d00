"""Policies for finite state spaces, written as arrays."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Frame, Layout
from safegym.policies.policy import Memory, Policy, draw, one_hot

ROW_TOLERANCE = 1e-5
"""How far from 1 a row of probabilities may sum, which allows for float32 rounding. Rows are then rescaled."""


class ArrayPolicy(Policy):
    """A policy that arrays define."""

    path: str | None = None
    """The file that it was read from, where ``verify`` finds it again."""


class TablePolicy(ArrayPolicy):
    """A policy for a finite state space. States and actions count from the first value of their ``Discrete`` space.

    Args:
        table: ``(S,)`` action indices, or ``(S, A)`` probabilities, which are always sampled.

    Raises:
        PolicyError: If it has another shape, an entry is no index, or a row is no distribution.
    """

    def __init__(self, table: Any) -> None:
        self.table = _checked(table)
        self.layout = Layout.of(spaces.Discrete(len(self.table)))
        self.stochastic = self.table.ndim == 2 and bool((np.count_nonzero(self.table, axis=1) > 1).any())
        self._action_count = self.table.shape[1] if self.table.ndim == 2 else int(self.table.max()) + 1
        self._first_action = 0

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        rows = self._rows(frame)
        return self._first_action + (rows if self.table.ndim == 1 else draw(rows, rng))

    def probabilities(self, frame: Frame) -> np.ndarray:
        rows = self._rows(frame)
        return one_hot(rows, self._action_count) if self.table.ndim == 1 else rows

    def check(self, states: Layout, actions: Layout | None) -> None:
        state_counts = states.fields[0].counts  # a log without a space has none
        if not _is_one_category(states) or (state_counts and state_counts != (len(self.table),)):
            raise PolicyError(
                f"The table has {len(self.table)} rows, and the observations are {states}. A table needs a Discrete "
                "observation space and one row for each state; for other spaces, give a function."
            )
        if actions is None:
            return
        (count, *_) = actions.fields[0].counts or (self._action_count,)
        fits = count == self._action_count if self.table.ndim == 2 else count >= self.table.max() + 1
        if not _is_one_category(actions) or not fits:
            raise PolicyError(
                f"The table is for {self._action_count} actions, and the action space is {actions}. Give an action "
                "index for each state (S,), or a probability for each state and action (S, A)."
            )
        self._action_count = count
        self._first_action = _first_value(actions)  # the table alone may not show these

    def describe(self) -> dict[str, Any]:
        return describe_tables("table", self, self.table)

    def _rows(self, frame: Frame) -> np.ndarray:
        values = frame.states[:, 0] - _first_value(frame.layout)
        wrong = ~((values >= 0) & (values < len(self.table)) & (values == np.floor(values)))
        if wrong.any():
            raise PolicyError(
                f"The table has {len(self.table)} rows, and none for the state {frame.states[wrong][0, 0]}. "
                "Give one row for each state."
            )
        return self.table[values.astype(np.intp)]


def describe_tables(kind: str, policy: ArrayPolicy, *arrays: np.ndarray) -> dict[str, Any]:
    """Describe a policy that arrays define, for its ``describe`` method.

    Args:
        kind: The name of its kind.
        policy: Says whether it is stochastic, and its file.
        *arrays: Their shapes and bytes are hashed.

    Returns:
        JSON data with ``kind``, ``sha256``, ``deterministic`` and, if it has a file, ``path``.
    """
    text = b"".join(repr(array.shape).encode() + array.tobytes() for array in arrays)
    description = {"kind": kind, "sha256": hashlib.sha256(text).hexdigest(), "deterministic": not policy.stochastic}
    return description | ({"path": policy.path} if policy.path else {})


def _first_value(layout: Layout) -> int:
    return (layout.fields[0].first or (0,))[0]


def _is_one_category(layout: Layout) -> bool:
    """One category; a log without a space may hold it as a plain number."""
    return layout.size == 1 and (layout.space is None or bool(layout.discrete[0]))


def _checked(table: Any) -> np.ndarray:
    form = "Give an action for each state (S,), or a probability for each state and action (S, A)."
    try:
        array = np.array(table, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise PolicyError(f"The table is not an array of numbers: {error}. {form}") from error
    if array.ndim not in (1, 2) or not array.size:
        raise PolicyError(f"The table has shape {array.shape}. {form}")
    if array.ndim == 1:
        wrong = ~(np.isfinite(array) & (array >= 0) & (array == np.floor(array)))
        if wrong.any():
            raise PolicyError(f"The action for state {wrong.argmax()} is {array[wrong][0]}, not an index. {form}")
        return array.astype(np.int64)
    totals = array.sum(axis=1, keepdims=True)
    wrong = ~((array >= 0).all(axis=1) & (np.abs(totals[:, 0] - 1) <= ROW_TOLERANCE))
    if wrong.any():
        raise PolicyError(
            f"Row {wrong.argmax()} of the table is {array[wrong][0]}, which is not a set of probabilities that "
            "sum to 1. For a table of Q-values, give table.argmax(axis=1)."
        )
    return array / totals
