"""The checked arrays of a log. File readers and writers work on these; ``Transitions`` adds the user's methods."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from safegym.frames import Layout
from safegym.transitions import checks

Batch = ArrayLike | Mapping[str, Any]
"""An array with a row for each transition, or a dict of such arrays for a ``Dict`` space."""
BEFORE_PREFIX = "info_before/"
"""In the argument ``info`` and in files, the prefix of the keys that go to ``Transitions.info_before``."""


class TransitionArrays:
    """The data of a log, checked on construction. ``Transitions`` describes the arguments and attributes."""

    def __init__(
        self,
        states: Batch,
        actions: Batch | None,
        next_states: Batch,
        *,
        rewards: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        episode: ArrayLike | None = None,
        info: Mapping[str, ArrayLike] | None = None,
        names: Sequence[str] = (),
        layout: Layout | None = None,
        action_layout: Layout | None = None,
        partial: Iterable[int] = (),
        continued: Iterable[int] = (),
        notes: Iterable[str] = (),
        copy: bool = True,
    ) -> None:
        self.states, layout = checks.flat_rows(states, "states", layout, copy=copy)
        self.layout = checks.with_names(layout, names)
        count = len(self.states)
        next_states, _ = checks.flat_rows(next_states, "next_states", layout, copy=copy)
        self.next_states = checks.same_length(next_states, "next_states", count)

        self.actions: np.ndarray | None = None
        self.action_layout: Layout | None = None
        if actions is not None:
            actions, self.action_layout = checks.flat_rows(actions, "actions", action_layout, copy=copy)
            self.actions = checks.same_length(actions, "actions", count)

        self.rewards: np.ndarray | None = None
        if rewards is not None:
            rewards = checks.numeric_array(rewards, "rewards", copy=False)
            self.rewards = checks.one_per_row(rewards, "rewards", count).astype(float)
        self.terminated = checks.flags(terminated, "terminated", count)
        self.truncated = checks.flags(truncated, "truncated", count)
        self.episode = None if episode is None else checks.episode_numbers(episode, count)

        given = checks.info_columns({} if info is None else info, count, copy=copy)
        self.info = {key: values for key, values in given.items() if not key.startswith(BEFORE_PREFIX)}
        self.info_before = {
            key.removeprefix(BEFORE_PREFIX): given[key] for key in given if key.startswith(BEFORE_PREFIX)
        }
        self.continued = tuple(sorted({int(number) for number in continued}))
        self.partial = tuple(sorted({int(number) for number in (*partial, *self.continued)}))
        self.notes = tuple(dict.fromkeys(map(str, notes)))
        self.diverged = checks.not_finite(self.next_states)
        self._check_finite()

    def _check_finite(self) -> None:
        names = self.layout.names
        remedy = " If the system diverged there, mark the row terminated: it then counts as a failure."
        checks.raise_if_not_finite(checks.not_finite(self.states), self.states, "states", names)
        checks.raise_if_not_finite(self.diverged & ~self.terminated, self.next_states, "next_states", names, remedy)
        if self.actions is not None:
            checks.raise_if_not_finite(checks.not_finite(self.actions), self.actions, "actions")
        if self.rewards is not None:
            checks.raise_if_not_finite(np.isnan(self.rewards) & ~self.diverged, self.rewards, "rewards")

    def __len__(self) -> int:
        return len(self.states)

    def columns(self) -> dict[str, np.ndarray]:
        """The arrays that the log has, apart from ``info``, by the name of their argument."""
        names = "states", "actions", "next_states", "rewards", "terminated", "truncated", "episode"
        return {name: values for name in names if (values := getattr(self, name)) is not None}

    def info_columns(self) -> dict[str, np.ndarray]:
        """``info`` and ``info_before`` together, as the argument ``info`` takes them."""
        return self.info | {BEFORE_PREFIX + key: values for key, values in self.info_before.items()}

    @classmethod
    def from_columns(
        cls,
        columns: Mapping[str, Any],
        *,
        info: Mapping[str, ArrayLike] | None = None,
        names: Sequence[str] = (),
        layout: Layout | None = None,
        action_layout: Layout | None = None,
        partial: Iterable[int] = (),
        continued: Iterable[int] = (),
        notes: Iterable[str] = (),
    ) -> Self:
        """Build a log from a dict of arrays, which it takes over without copying. The inverse of ``columns``.

        The keyword arguments and the errors are those of the constructor.

        Args:
            columns: ``states`` and ``next_states`` ``(n, d)``; optionally ``actions`` ``(n, m)``, and ``rewards``,
                ``terminated``, ``truncated`` and ``episode`` ``(n,)``.
        """
        arrays: dict[str, Any] = {"actions": None, **columns}
        return cls(
            **arrays,
            info=info,
            names=names,
            layout=layout,
            action_layout=action_layout,
            partial=partial,
            continued=continued,
            notes=notes,
            copy=False,
        )

    @classmethod
    def from_arrays(cls, arrays: TransitionArrays) -> Self:
        """Wrap what a file reader returned. The arrays are shared, and are not checked a second time."""
        log = cls.__new__(cls)
        vars(log).update(vars(arrays))
        return log
