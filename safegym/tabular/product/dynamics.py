"""All that a monitor can see of a finite environment, as frames."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.envs.finite import FiniteSystem
from safegym.frames import Frame, InfoColumns, Layout
from safegym.mdp import MDP
from safegym.mdp.toy_text import Outcomes
from safegym.specs import Specification


@dataclass(frozen=True, eq=False)
class FiniteDynamics:
    """The transitions of a finite environment.

    Attributes:
        outcomes: Each result that a step can have.
        available: ``(S, A)`` booleans: the actions that each state has.
        start_info: ``(S,)`` values that a reset to each state puts in ``info``, by key.
    """

    outcomes: Outcomes
    available: np.ndarray
    start_info: Mapping[str, np.ndarray]

    @classmethod
    def of_system(cls, system: FiniteSystem) -> FiniteDynamics:
        """The transitions of one of safegym's own finite environments, with their rewards and ``info``."""
        states = np.arange(system.mdp.n_states)[:, None]
        return cls(system.outcomes, system.mdp.available, system.start_info(states))

    @classmethod
    def of_model(cls, mdp: MDP, spec: Specification) -> FiniteDynamics:
        """Those of ``safegym/MDP-v0``; if the spec reads ``reward``, of the env that the model was read from."""
        if mdp.source is not None and "reward" in spec.reads:
            return cls(mdp.source, mdp.available, {})
        return cls.of_system(FiniteSystem(mdp))

    @property
    def n_states(self) -> int:
        return int(self.available.shape[0])

    @property
    def n_actions(self) -> int:
        return int(self.available.shape[1])

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(spaces.Discrete(self.n_states), FiniteSystem.state_names)

    @cached_property
    def action_layout(self) -> Layout:
        return Layout.of(spaces.Discrete(self.n_actions))

    @cached_property
    def counts(self) -> np.ndarray:
        """``(S, A)``: the number of outcomes of each state and action."""
        return np.bincount(self.outcomes.row, minlength=self.available.size).reshape(self.available.shape)

    @cached_property
    def degree(self) -> np.ndarray:
        """``(S,)``: the number of outcomes of each state, over all its actions."""
        return self.counts.sum(axis=1)

    @cached_property
    def _first(self) -> np.ndarray:
        """``(S,)``: where the outcomes of each state begin."""
        return self.degree.cumsum() - self.degree

    def leaving(self, states: np.ndarray) -> np.ndarray:
        """The indices of the outcomes of ``(n,)`` states, by state and then by action."""
        return ranges(self._first[states], self.degree[states])

    def likeliest(self, states: np.ndarray, actions: np.ndarray, next_states: np.ndarray) -> np.ndarray:
        """``(n,)``: the likeliest outcome of each action that leads to the next state; if none does, of them all."""
        table = self.outcomes
        counts = self.counts[states, actions]
        indices = ranges(table.row.searchsorted(states * self.n_actions + actions), counts)
        episode = np.repeat(np.arange(len(states)), counts)
        fits = table.next_state[indices] == next_states[episode]
        return indices[np.lexsort([table.probability[indices], fits, episode])[counts.cumsum() - 1]]

    def starts(self, states: np.ndarray) -> Frame:
        """The frame of x_0 for ``(n,)`` states."""
        return Frame(states[:, None], self.layout, info=InfoColumns(self.start_info, states))

    def arrivals(self, indices: np.ndarray, step: int, truncated: bool) -> Frame:
        """The frame on arrival by some outcomes.

        Args:
            indices: ``(n,)``, into ``outcomes``.
            step: The number of the step that arrives.
            truncated: Whether a time limit ends the episodes there.
        """
        table = self.outcomes
        return Frame(
            table.next_state[indices, None],
            self.layout,
            step,
            table.reward[indices],
            table.terminated[indices],
            np.full(len(indices), truncated),
            InfoColumns(table.info, indices),
            table.row[indices, None] % self.n_actions,
        )

    def encode(self) -> dict[str, Any]:
        """JSON data, which ``decode`` reads."""
        table = self.outcomes
        return {
            "row": table.row.tolist(),
            "next_state": table.next_state.tolist(),
            "probability": table.probability.tolist(),
            "reward": table.reward.tolist(),
            "terminated": table.terminated.tolist(),
            "info": {key: values.tolist() for key, values in table.info.items()},
            "available": self.available.tolist(),
            "start_info": {key: values.tolist() for key, values in self.start_info.items()},
        }

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> FiniteDynamics:
        """The inverse of ``encode``. It raises ``ValueError`` if the arrays do not fit together."""
        table = Outcomes(
            np.array(data["row"], np.int64),
            np.array(data["next_state"], np.int64),
            np.array(data["probability"], float),
            np.array(data["reward"], float),
            np.array(data["terminated"], bool),
            None,
            {key: np.array(values) for key, values in data["info"].items()},
        )
        start_info = {key: np.array(values) for key, values in data["start_info"].items()}
        available = np.array(data["available"], bool)
        columns = table.next_state, table.probability, table.reward, table.terminated, *table.info.values()
        if available.ndim != 2 or any(column.shape != table.row.shape for column in columns):
            raise ValueError("the transitions differ in length")
        if (np.diff(table.row) < 0).any() or not np.isin(table.next_state, np.arange(len(available))).all():
            raise ValueError("the transitions are out of order or out of range")
        totals = np.bincount(table.row, table.probability)
        if len(totals) != available.size or not np.allclose(totals, 1):
            raise ValueError("the probabilities do not sum to 1")
        return cls(table, available, start_info)


def ranges(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of ``arange(first, first + length)`` over two ``(n,)`` arrays."""
    indices = np.repeat(firsts - (lengths.cumsum() - lengths), lengths)
    indices += np.arange(len(indices))
    return indices
