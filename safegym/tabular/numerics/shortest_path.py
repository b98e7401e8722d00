"""The least expected cost to exit, over the policies that are sure to exit."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from safegym.tabular.numerics.approximate import Stalled
from safegym.tabular.numerics.choices import Choices
from safegym.tabular.numerics.graph import end_components, policy_towards
from safegym.tabular.numerics.iteration import PRECISION, Unbounded, policy_iteration
from safegym.tabular.numerics.proof import ProvedOptimum, prove, prove_in_decimals

_ZERO_ADVANTAGE = 1e-12
"""An advantage within this fraction of the largest value counts as 0."""


class ShortestPath:
    """A stochastic shortest-path problem, solved for one cost after another, each time from the last policy.

    Args:
        choices: The MDP, in which every state must be able to exit.
        preferred: ``(rows,)`` weights on the rows that the first policy heads for.
        cycles: ``False`` if every policy is known to exit, which saves the search for cycles of zero cost.
    """

    def __init__(self, choices: Choices, preferred: np.ndarray, *, cycles: bool = True) -> None:
        self.choices = choices
        self._preferred = preferred
        self._cycles = cycles
        self._free: np.ndarray | None = None
        self._policy: np.ndarray
        self._values: np.ndarray

    def minimize(self, cost: np.ndarray, *, check: bool = True, precision: float = PRECISION) -> ProvedOptimum:
        """Solve the Bellman equation x(s) = min over the rows of s of c + Px, over the policies that exit.

        Args:
            cost: c, ``(rows,)``.
            check: Prove the optimum. Without it, the error may be infinite.
            precision: That of ``policy_iteration``.

        Returns:
            The best row and the least cost of each state, and the error bound.

        Raises:
            Unbounded: If a cycle has a negative cost.
            LimitError: If the optimum cannot be proved.
        """
        if not self.choices.size:
            return ProvedOptimum(np.zeros(0, np.int64), np.zeros(0), 0.0)
        self._merge((cost == 0) & self._cycles)
        # The rows that merging drops never leave their merged state, so a negative cost on one can repeat for ever.
        if len(self._rows) < len(cost) and (np.delete(cost, self._rows) < 0).any():
            raise Unbounded
        merged = self._merged
        merged_cost = cost[self._rows]
        signed = bool(((merged_cost < 0) & (merged.exit == 0)).any())
        found = None
        with suppress(Stalled):
            self._policy, self._values = policy_iteration(
                merged, merged_cost, self._policy, self._values, signed=signed, precision=precision
            )
            found = ProvedOptimum(self._policy, self._values, np.inf)
        if found and signed and check and (reshaped := self._solve_with_cancelling_cycles(cost)):
            return reshaped
        if found and check:
            try:
                found = prove(merged, merged_cost, self._policy, self._values)
            except Stalled:
                found = None
        self._policy, self._values, error = found or prove_in_decimals(merged, merged_cost, self._policy)
        return ProvedOptimum(self._unmerged_policy(), self._values[self._label], error)

    def _merge(self, free: np.ndarray) -> None:
        """Collapse each end component of the ``free`` rows into one state, since no proof holds around a free cycle.

        It sets ``_merged``, the smaller MDP; ``_rows``, the original index of each of its rows; ``_label``, the merged
        state of each state; ``_inner``, the mask of the free rows inside a component; and a first policy.
        """
        if self._free is not None and np.array_equal(free, self._free):
            return
        choices = self.choices
        self._free = free
        self._label, self._inner = end_components(choices, free)
        self._merged = choices
        self._rows = np.arange(len(free))
        if self._inner.any():
            self._rows = np.argsort(self._label[choices.owner], kind="stable")
            self._merged = choices.select(self._rows, self._label)
        can_leave = (np.diff(self._merged.indptr) > 0) | (self._merged.exit > 0)
        if not can_leave.all():
            self._merged = self._merged.select(np.flatnonzero(can_leave), np.arange(self._merged.size))
            self._rows = self._rows[can_leave]
        self._policy = policy_towards(self._merged, self._preferred[self._rows])
        if (self._policy < 0).any():
            self._policy = np.where(self._policy < 0, policy_towards(self._merged, self._merged.exit), self._policy)
        self._values = np.zeros(self._merged.size)

    def _unmerged_policy(self) -> np.ndarray:
        """Within a merged set, walk for free to the state whose row was chosen."""
        chosen = self._rows[self._policy]
        if not self._inner.any():
            return chosen
        is_chosen = np.zeros(len(self._inner))
        is_chosen[chosen] = 1
        return policy_towards(self.choices, is_chosen, self._inner | (is_chosen > 0))

    def _solve_with_cancelling_cycles(self, cost: np.ndarray) -> ProvedOptimum | None:
        """Solve the problem if costs of both signs cancel around a cycle, and otherwise return ``None``.

        With the advantages as costs, which is potential-based shaping by the values, each row of such a cycle is
        free, and the cycle can be merged like any other.
        """
        values = self._values[self._label]
        advantage = self.choices.advantage(cost, [values])[0]
        is_zero = np.abs(advantage) <= _ZERO_ADVANTAGE * max(1, np.abs(values).max())
        cycle_rows = end_components(self.choices, is_zero)[1]
        if not (cycle_rows & (cost != 0)).any():
            return None
        advantage[cycle_rows] = 0
        shaped = ShortestPath(self.choices, self._preferred)
        shaped._merge(cycle_rows)
        policy = policy_iteration(shaped._merged, advantage[shaped._rows], shaped._policy, shaped._values)[0]
        shaped._policy, correction, error = prove_in_decimals(shaped._merged, advantage[shaped._rows], policy)
        return ProvedOptimum(shaped._unmerged_policy(), values + correction[shaped._label], error)
