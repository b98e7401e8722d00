"""The best action values on a product, and the policy that attains them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames import Frame, Layout
from safegym.policies import Policy
from safegym.policies.controllers import Controller, Scheduled
from safegym.policies.policy import one_hot
from safegym.policies.tables import TablePolicy, describe_tables
from safegym.specs import Monitor, Outcome, Specification
from safegym.storage.closures import HoldsClosures
from safegym.tabular.product.construction import OUTCOMES, Product
from safegym.tabular.product.nodes import NodeIndex, with_width
from safegym.tabular.product.recursion import optimal_values

TIE = 1e-14
"""Of the actions within this fraction of the best value, the first is taken, so that rounding does not choose."""


def locate(nodes: NodeIndex, layer: np.ndarray, states: np.ndarray, memory: np.ndarray) -> np.ndarray:
    """The places of episodes in a layer.

    An environment that departs from the model, if only by rounding its rewards, can lead to a node that the layer
    lacks. The node of the same state with the nearest memory then stands for it.

    Args:
        nodes: Those of the product.
        layer: The nodes of one step, ascending.
        states: ``(n,)``.
        memory: ``(n, w)``.

    Returns:
        ``(n,)`` indices into the layer; -1 where it has no node of that state.
    """
    if not len(layer):
        return np.full(len(states), -1)
    numbers = nodes.find(states, memory)
    places = np.minimum(layer.searchsorted(numbers), len(layer) - 1)
    is_missing = layer[places] != numbers
    places[is_missing] = -1
    for state in np.unique(states[is_missing]):
        candidates = np.flatnonzero(nodes.states[layer] == state)
        if not len(candidates):
            continue
        known = np.nan_to_num(nodes.memory(layer[candidates]))
        rows = np.flatnonzero(is_missing & (states == state))
        for row, wanted in zip(rows, np.nan_to_num(with_width(memory[rows], known.shape[1])), strict=True):
            places[row] = candidates[np.abs(known - wanted).sum(axis=1).argmin()]
    return places


@dataclass(frozen=True, eq=False, repr=False)
class ActionValues(HoldsClosures):
    """Q*_k(x, memory, a): the probability of success for an open episode that takes an action, and then the best.

    Attributes:
        monitor: The spec's, whose memory a call takes.
        first: ``(S, A)``: the values at step 0 of an episode that starts in each state. Where the start decides the
            spec, they are 1 for a success and otherwise 0.
    """

    monitor: Monitor
    first: np.ndarray
    _nodes: NodeIndex
    _layers: Sequence[np.ndarray]
    _values: Sequence[np.ndarray]

    @classmethod
    def of(cls, product: Product, later: np.ndarray | None = None) -> ActionValues:
        """Compute the values by backward recursion.

        Args:
            product: One whose starts are all the states.
            later: ``(A,)`` booleans: the actions that later steps may take; by default, all.

        Raises:
            LimitError: If there are too many values to keep.
        """
        values = [layer_values for _, layer_values in optimal_values(product, later)][::-1]
        decided_values = np.zeros((OUTCOMES, product.dynamics.n_actions))
        decided_values[Outcome.SUCCESS] = 1
        first = np.vstack([decided_values, *values[:1]])[product.start_columns]
        return cls(product.monitor, first, product.nodes, product.layers, values)

    def __call__(self, states: Any, memory: np.ndarray, step: int) -> np.ndarray:
        """Look up the action values of a batch of open episodes.

        Args:
            states: ``(n,)`` indices.
            memory: ``(n, w)``: the monitor's, after it has read those states.
            step: The number of steps taken, below the horizon.

        Returns:
            ``(n, A)`` probabilities, which are 0 in a state that the model cannot reach with the verdict open.

        Raises:
            ArgumentError: If ``step`` is out of range.
        """
        if not 0 <= step < len(self._layers):
            raise ArgumentError(f"step is {step}. Give one from 0 to below the horizon, {len(self._layers)}.")
        states = np.ravel(states).astype(np.int64)
        if not self.monitor.width and len(self._layers[step]):  # with no memory, the nodes are the states
            return self._values[step][states]
        places = locate(self._nodes, self._layers[step], states, memory)
        values = np.zeros((len(places), self.first.shape[1]))
        values[places >= 0] = self._values[step][places[places >= 0]]
        return values

    def __repr__(self) -> str:
        return f"ActionValues({len(self._layers):,} steps, {len(self._nodes):,} pairs of a state and a memory)"


def best_actions(product: Product) -> list[np.ndarray]:
    """For each step, the ``(n,)`` actions that make success likeliest in the nodes of its layer."""
    available = product.dynamics.available
    dtype = np.min_scalar_type(product.dynamics.n_actions)
    actions = []
    for step, values in optimal_values(product):
        is_best = values >= values.max(axis=1, keepdims=True) * (1 - TIE)
        is_best &= available[product.nodes.states[product.layers[step]]]
        actions.append(is_best.argmax(axis=1).astype(dtype))
    return actions[::-1]


def first_actions(product: Product, actions: Sequence[np.ndarray]) -> np.ndarray:
    """``(S,)``: the action at step 0 from each state; where that decides the spec, the first that the state has."""
    first = product.dynamics.available.argmax(axis=1)
    is_open = product.start_columns >= OUTCOMES
    if is_open.any():
        first[is_open] = actions[0][product.start_columns[is_open] - OUTCOMES]
    return first


def policy_of(product: Product, spec: Specification, actions: Sequence[np.ndarray]) -> Policy:
    """The agent that takes these actions.

    Args:
        product: That of the spec, with all the states as its starts.
        spec: If it has no memory, the agent is a table for each step.
        actions: As from ``best_actions``.
    """
    if spec.has_memory or not actions:
        return MonitorPolicy(product, spec, actions)
    return Scheduled(np.eye(product.dynamics.n_actions, dtype=np.uint8)[np.array(actions)])


class MonitorPolicy(HoldsClosures, Controller):
    """Runs a spec's monitor, and acts on the step, the state and the monitor's memory.

    Its memory is a flag for whether the spec is decided, and then the monitor's. Once the spec is decided, it takes in
    each state the action with which it would begin there. The arguments are those of ``policy_of``.
    """

    time_varying = True

    def __init__(self, product: Product, spec: Specification, actions: Sequence[np.ndarray]) -> None:
        self.width = 1 + product.monitor.width
        self.layout = product.dynamics.layout
        self._named_layout = product.dynamics.layout
        self._spec = spec
        self._monitor = product.monitor
        self._nodes = product.nodes
        self._layers = product.layers
        self._actions = actions
        self._first = TablePolicy(np.eye(product.dynamics.n_actions)[first_actions(product, actions)])

    def update(self, memory: np.ndarray, frame: Frame) -> np.ndarray:
        updated = np.zeros((len(frame), self.width))
        updated[:, 0] = 1
        rows = np.flatnonzero(memory[:, 0] == 0)
        if len(rows):
            reading = self._monitor.advance(memory[rows, 1:], replace(frame.take(rows), layout=self._named_layout))
            is_open = reading.outcome == Outcome.OPEN
            updated[rows[is_open], 0] = 0
            updated[rows[is_open], 1:] = with_width(reading.memory[is_open], self.width - 1)
        return updated

    def update_varies_before(self, step: int) -> bool:
        return self._spec.time_varying or self._spec.horizon < step

    def choose(self, states: np.ndarray, memory: np.ndarray, step: int) -> np.ndarray:
        table = self._first.probabilities(Frame(states[:, None], self._named_layout))
        rows = np.flatnonzero(memory[:, 0] == 0)
        if len(rows) and step < len(self._layers):
            places = locate(self._nodes, self._layers[step], states[rows], memory[rows, 1:])
            is_known = places >= 0
            table[rows[is_known]] = one_hot(self._actions[step][places[is_known]], table.shape[1])
        return table

    def check(self, states: Layout, actions: Layout | None) -> None:
        self._first.check(states, actions)

    def describe(self) -> dict[str, Any]:
        spec = np.frombuffer(str(self._spec).encode(), np.uint8)
        tables = self._first.table, self._nodes.states, self._nodes.memories, *self._actions
        return describe_tables("table with a monitor's memory", self, spec, *tables)
