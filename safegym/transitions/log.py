"""A log of transitions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.errors import DataError
from safegym.frames import Frame, InfoColumns, Layout


class Transitions:
    """n transitions: ``states`` and ``next_states`` ``(n, d)``, ``actions`` ``(n, m)`` or ``None``.

    ``rewards`` and ``episode`` are ``(n,)`` or ``None``; ``terminated`` and ``truncated`` are ``(n,)`` booleans.
    ``info`` maps a key to its values, batch first; a nested key is ``"outer/inner"`` and NaN marks a step without it.
    The rows of one episode are in order of time.
    """

    def __init__(
        self,
        states: ArrayLike,
        actions: ArrayLike | None,
        next_states: ArrayLike,
        *,
        rewards: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        episode: ArrayLike | None = None,
        info: Mapping[str, ArrayLike] | None = None,
        names: Sequence[str] = (),
        layout: Layout | None = None,
        action_layout: Layout | None = None,
    ) -> None:
        def rows(values: ArrayLike) -> np.ndarray:
            array = np.asarray(values)
            return array.reshape(len(array), -1)

        if not len(np.asarray(states)):
            raise DataError("The log is empty. Collect at least one transition.")
        self.states, self.next_states = rows(states), rows(next_states)
        self.actions = None if actions is None else rows(actions)
        self.rewards = None if rewards is None else np.asarray(rewards, float)
        self.terminated = np.zeros(len(self), bool) if terminated is None else np.asarray(terminated, bool)
        self.truncated = np.zeros(len(self), bool) if truncated is None else np.asarray(truncated, bool)
        self.episode = None if episode is None else np.asarray(episode)
        self.info = {key: np.asarray(values) for key, values in (info or {}).items()}
        self.layout = layout or Layout.plain(self.states.shape[1], self.states.dtype, names)
        if action_layout is None and self.actions is not None:
            action_layout = Layout.plain(self.actions.shape[1], self.actions.dtype)
        self.action_layout = action_layout

    def __len__(self) -> int:
        return len(self.states)

    def arrivals(self, rows: np.ndarray, step: int = 1) -> Frame:
        """The next states of the rows with these indices, with what their steps returned."""
        columns: dict[str, Any] = dict(self.info)
        for key, values in self.info.items():
            if values.dtype.kind == "f" and values.ndim == 1:
                columns[f"_{key}"] = ~np.isnan(values)
        reward = None if self.rewards is None else self.rewards[rows]
        ends = self.terminated[rows], self.truncated[rows]
        return Frame(self.next_states[rows], self.layout, step, reward, *ends, InfoColumns(columns, rows))
