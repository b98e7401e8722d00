"""The product of a finite MDP with a monitor, unrolled over the steps of an episode.

The monitor's next memory follows from its last one and the transition, so the process on (state, memory) is again an
MDP, in which a spec is met by reaching the outcome SUCCESS. Only the nodes that an episode can reach are built.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from safegym.errors import LimitError
from safegym.specs import Monitor, Outcome, Reading
from safegym.tabular.product.dynamics import FiniteDynamics, ranges
from safegym.tabular.product.nodes import NodeIndex

OUTCOMES = len(Outcome)
"""A *target* below this is the outcome that ends an episode; any other is ``OUTCOMES`` plus the number of a node."""
_BATCH = 2**21
"""The numbers of memory that the monitor advances in one call."""
_OVERHEAD = 8
"""A transition costs about as much time as this many numbers of memory."""
_SMALLEST_BATCH = 1_000
"""A call of the monitor costs about as much time as this many transitions."""


class Limits(NamedTuple):
    """The largest product that is built for a monitor with memory.

    Attributes:
        nodes: Distinct pairs of a state and a memory.
        monitoring: The transitions that the monitor reads, times 8 more than the width of its memory.
        entries: The nodes of each step times the actions, summed over the steps.
        work: The transitions of each step, summed over the steps.
    """

    nodes: int = 1_000_000
    monitoring: int = 2**28
    entries: int = 2**27
    work: int = 2**32


LIMITS = Limits()


class Product:
    """The nodes that an open episode can be in at each step, and the transitions between them.

    Args:
        dynamics: The MDP.
        monitor: Judges its episodes.
        horizon: The step at which the monitor decides every episode.
        has_memory: Whether the monitor has memory. Without it, every state is a node of every step.
        time_varying: Whether the monitor depends on the number of a step before the last.
        starts: ``(n,)`` states in which an episode may begin; by default, all.
        time_limit: The step at which episodes are truncated.
        limits: Past these, it raises ``LimitError``.

    Attributes:
        steps: The most transitions of an episode.
        layers: For each step before the last, its nodes in ascending order. Equal layers may be one array.
        start_columns: ``(n,)``: where each start leads, numbered as the columns of a transition matrix into layer 0.
    """

    def __init__(
        self,
        dynamics: FiniteDynamics,
        monitor: Monitor,
        horizon: int,
        *,
        has_memory: bool,
        time_varying: bool,
        starts: np.ndarray | None = None,
        time_limit: float = np.inf,
        limits: Limits = LIMITS,
    ) -> None:
        self.dynamics = dynamics
        self.monitor = monitor
        self.steps = int(min(horizon, time_limit))
        self.nodes = NodeIndex(dynamics.n_states)
        self._horizon = horizon
        self._time_varying = time_varying
        self._limits: Limits | None = limits if has_memory else None
        self._monitored = 0
        self._known = np.zeros(0, np.int32)
        """The targets of the nodes that have been expanded, which hold at any step but the last."""
        self._known_count = 0
        self._offsets = np.zeros(0, np.int64)
        """Where the targets of each node begin in ``_known``, or -1."""

        every_state = np.arange(dynamics.n_states)
        if not has_memory:
            self.nodes.add(every_state, monitor.blank(len(every_state)))
        self.start_columns = self._number(monitor.start(dynamics.starts(every_state if starts is None else starts)))
        first = np.arange(len(self.nodes))
        self.layers = self._unroll(first, limits) if has_memory else [first] * self.steps
        self._limits = None  # every node is known, and later calls only read the same transitions again

    @property
    def entries(self) -> int:
        """The number of action values over all steps."""
        return sum(map(len, self.layers)) * self.dynamics.n_actions

    def transitions(self, steps: Iterable[int]) -> Iterator[tuple[int, sparse.csr_array]]:
        """For each step, the probabilities of what follows it.

        A matrix has the row ``place * A + action`` for each place in the step's layer. Its columns are the values of
        ``Outcome``, and then the places in the next layer. Steps in a row with the same transitions share one matrix.
        """
        last_key = None
        for step in steps:
            is_last = step == self.steps - 1
            following = np.zeros(0, np.int64) if is_last else self.layers[step + 1]
            varies = is_last or (self._time_varying and len(self.layers[step]) > 0)
            key = step if varies else (id(self.layers[step]), id(following))
            if key != last_key:
                matrix = self._matrix(step, following)
                last_key = key
            yield step, matrix

    def _unroll(self, layer: np.ndarray, limits: Limits) -> list[np.ndarray]:
        """The layers from the first. One that holds all its successors also serves as the next."""
        layers = [layer] if self.steps else []
        entries = 0
        work = 0
        while len(layers) < self.steps:
            targets = self._targets(layer, len(layers) - 1)
            is_reached = np.zeros(OUTCOMES + len(self.nodes), bool)
            is_reached[targets] = True
            reached = np.flatnonzero(is_reached[OUTCOMES:])
            is_closed = np.count_nonzero(is_reached[OUTCOMES + layer]) == len(reached)  # it holds all its successors
            if not is_closed or not len(reached):
                layer = reached
            serves_later_steps = is_closed and not (self._time_varying and len(layer))
            repeats = self.steps - len(layers) if serves_later_steps else 1
            layers += [layer] * repeats
            entries += repeats * len(layer) * self.dynamics.n_actions
            if entries > limits.entries:
                raise too_large(f"{limits.entries:,} action values over its steps")
            work += repeats * int(self.dynamics.degree[self.nodes.states[layer]].sum())
            if work > limits.work:
                raise too_large(f"{limits.work:,} transitions over its steps")
        self._charge(self.nodes.states[layer])  # the last step's
        return layers

    def _matrix(self, step: int, following: np.ndarray) -> sparse.csr_array:
        """The transition matrix of a step, as ``transitions`` describes it. ``following`` is the next layer."""
        layer = self.layers[step]
        states = self.nodes.states[layer]
        targets = self._targets(layer, step)
        columns = np.arange(OUTCOMES + len(self.nodes), dtype=np.int32)
        columns[OUTCOMES + following] = OUTCOMES + np.arange(len(following))
        probabilities = self.dynamics.outcomes.probability[self.dynamics.leaving(states)]
        row_starts = np.append(0, self.dynamics.counts[states].cumsum())
        shape = len(row_starts) - 1, OUTCOMES + len(following)
        return sparse.csr_array((probabilities, columns[targets], row_starts), shape=shape)

    def _targets(self, layer: np.ndarray, step: int) -> np.ndarray:
        """The target of each outcome that leaves these nodes at this step."""
        if self._time_varying or step == self.steps - 1:
            return self._expand(layer, step)
        self._offsets = np.append(self._offsets, np.full(len(self.nodes) - len(self._offsets), -1))
        degree = self.dynamics.degree[self.nodes.states[layer]]
        is_new = self._offsets[layer] < 0
        if is_new.any():
            self._offsets[layer[is_new]] = self._known_count + degree[is_new].cumsum() - degree[is_new]
            self._keep(self._expand(layer[is_new], step))
        return self._known[ranges(self._offsets[layer], degree)]

    def _keep(self, targets: np.ndarray) -> None:
        """Append targets to ``_known``, whose capacity doubles as needed."""
        end = self._known_count + len(targets)
        if end > len(self._known):
            self._known = np.resize(self._known, max(end, 2 * len(self._known)))
        self._known[self._known_count : end] = targets
        self._known_count = end

    def _expand(self, nodes: np.ndarray, step: int) -> np.ndarray:
        """As ``_targets``, by running the monitor."""
        states = self.nodes.states[nodes]
        self._charge(states)
        indices = self.dynamics.leaving(states)
        sources = np.repeat(nodes, self.dynamics.degree[states])
        truncated = step + 1 == self.steps < self._horizon
        targets = np.empty(len(indices), np.int32)
        size = max(_BATCH // (_OVERHEAD + self.monitor.width), 1)
        for first in range(0, len(indices), size):
            batch = slice(first, first + size)
            frame = self.dynamics.arrivals(indices[batch], step + 1, truncated)
            targets[batch] = self._number(self.monitor.advance(self.nodes.memory(sources[batch]), frame))
        return targets

    def _charge(self, states: np.ndarray) -> None:
        """Count the transitions that leave these states against the limit, before the monitor reads them."""
        cost = _OVERHEAD + self.monitor.width
        self._monitored += max(int(self.dynamics.degree[states].sum()), _SMALLEST_BATCH) * cost
        if self._limits is not None and self._monitored > self._limits.monitoring:
            raise too_large(f"{self._limits.monitoring // cost:,} transitions")

    def _number(self, reading: Reading) -> np.ndarray:
        """``(n,)`` targets. The nodes of open rows are added."""
        targets = reading.outcome.astype(np.int64)
        rows = np.flatnonzero(reading.outcome == Outcome.OPEN)
        targets[rows] = OUTCOMES + self.nodes.add(reading.frame.states[rows, 0], reading.memory[rows])
        if self._limits is not None and len(self.nodes) > self._limits.nodes:
            raise too_large(f"{self._limits.nodes:,} pairs of a state and a memory")
        return targets


def too_large(limit: str) -> LimitError:
    """The error for a product that is past the limit which this text names."""
    return LimitError(
        f"The product of the model with the spec's monitor is past the limit of {limit}. Shorten the horizon or the "
        "windows, or let total(...) add fewer distinct values. safegym.certify has no such limit."
    )
