"""The least expected cost to exit, over the policies that are sure to exit."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from safegym.tabular.numerics.approximate import Stalled
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import end_components, head_for
from safegym.tabular.numerics.iteration import Unbounded, polish
from safegym.tabular.numerics.proof import Proved, prove, prove_in_decimals


class ShortestPath:
    """Solves one system for one cost after another, each time from the last policy.

    Every state must be able to exit. ``preferred`` weighs the rows that the first policy heads for. Without
    ``cycles``, every policy is known to exit.
    """

    def __init__(self, choices: Choices, preferred: np.ndarray, *, cycles: bool = True) -> None:
        self.choices, self._preferred, self._cycles = choices, preferred, cycles
        self._free: np.ndarray | None = None
        self._policy: np.ndarray
        self._values: np.ndarray

    def minimize(self, cost: np.ndarray, *, check: bool = True) -> Proved:
        """The best row and the least cost of each state. Without ``check``, the error may be infinite."""
        if not self.choices.size:
            return Proved(np.zeros(0, np.int64), np.zeros(0), 0.0)
        self._merge((cost == 0) & self._cycles)
        if len(self._rows) < len(cost) and (np.delete(cost, self._rows) < 0).any():
            raise Unbounded
        merged, own = self._merged, cost[self._rows]
        signed = bool(((own < 0) & (merged.exit == 0)).any())
        found = None
        with suppress(Stalled):
            self._policy, self._values = polish(merged, own, self._policy, self._values, signed=signed)
            found = Proved(self._policy, self._values, np.inf)
        if found and signed and check and (level := self._level_cycles(cost)):
            return level
        if found and check:
            try:
                found = prove(merged, own, self._policy, self._values)
            except Stalled:
                found = None
        self._policy, self._values, error = found or prove_in_decimals(merged, own, self._policy)
        return Proved(self._unmerged_policy(), self._values[self._label], error)

    def _merge(self, free: np.ndarray) -> None:
        """Make one state of each set that can be roamed for free, since no proof holds around a free cycle."""
        if self._free is not None and np.array_equal(free, self._free):
            return
        choices, self._free = self.choices, free
        self._label, self._inner = end_components(choices, free)
        self._merged, self._rows = choices, np.arange(len(free))
        if self._inner.any():
            self._rows = np.argsort(self._label[choices.owner], kind="stable")
            self._merged = choices.select(self._rows, self._label)
        moves = (np.diff(self._merged.indptr) > 0) | (self._merged.exit > 0)
        if not moves.all():
            self._merged = self._merged.select(np.flatnonzero(moves), np.arange(self._merged.size))
            self._rows = self._rows[moves]
        self._policy = head_for(self._merged, self._preferred[self._rows])
        if (self._policy < 0).any():
            self._policy = np.where(self._policy < 0, head_for(self._merged, self._merged.exit), self._policy)
        self._values = np.zeros(self._merged.size)

    def _unmerged_policy(self) -> np.ndarray:
        """Within a merged set, walk for free to the state whose row was chosen."""
        chosen = self._rows[self._policy]
        if not self._inner.any():
            return chosen
        doors = np.zeros(len(self._inner))
        doors[chosen] = 1
        return head_for(self.choices, doors, self._inner | (doors > 0))

    def _level_cycles(self, cost: np.ndarray) -> Proved | None:
        """Costs of both signs may cancel around a cycle. Measured from the values, such a cycle is free."""
        values = self._values[self._label]
        advantage = self.choices.advantage(cost, [values])[0]
        level = end_components(self.choices, np.abs(advantage) <= 1e-12 * max(1, np.abs(values).max()))[1]
        if not (level & (cost != 0)).any():
            return None
        advantage[level] = 0
        rest = ShortestPath(self.choices, self._preferred)
        rest._merge(level)
        policy = polish(rest._merged, advantage[rest._rows], rest._policy, rest._values)[0]
        rest._policy, correction, error = prove_in_decimals(rest._merged, advantage[rest._rows], policy)
        return Proved(rest._unmerged_policy(), values + correction[rest._label], error)
