"""Finitely many states and actions: the embedding under the kernel that is 1 for equal pairs, and 0 otherwise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.columns import Columns


@dataclass(frozen=True, eq=False)
class RowIndex:
    """Numbers M distinct rows, such as the states of a finite system, and looks rows up by value."""

    rows: np.ndarray
    """``(M, d)``, in the order of their keys."""

    @classmethod
    def of(cls, rows: np.ndarray) -> RowIndex:
        """Index the distinct ones among ``(n, d)`` rows."""
        return cls(rows[np.unique(_keys(rows), return_index=True)[1]])

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, rows: np.ndarray) -> np.ndarray:
        """Look up rows by value.

        Args:
            rows: ``(n, d)`` rows.

        Returns:
            ``(n,)`` indices into ``self.rows``; M for a row that is not there.
        """
        known = _keys(self.rows)
        keys = _keys(rows)
        positions = known.searchsorted(keys).clip(max=len(known) - 1)
        return np.where(known[positions] == keys, positions, len(known))

    def locate(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As a ``NodeSet``: each state is exactly one node, with weight 1."""
        return self.find(states)[None], np.ones((1, len(states)), np.float32)


def _keys(rows: np.ndarray) -> np.ndarray:
    """One sortable value a row. Fractions compare in single precision, as an env may have rounded them so."""
    whole = rows % 1 == 0
    fractions = np.where(whole, 0, rows).astype(np.float32)
    values = np.where(whole, rows, fractions).astype(float, order="C") + 0.0  # adding 0 turns -0.0 into 0.0
    if values.shape[1] <= 1:
        return values.sum(axis=1)
    # Each row's bytes become one opaque value.
    return values.view(f"V{values.itemsize * values.shape[1]}")[:, 0]


@dataclass(frozen=True, eq=False)
class Counts:
    """The empirical transition model of a finite system: a step repeats a logged step from the same (x, u).

    With K actions, the pair of state s and action a has the number p = s K + a.

    Attributes:
        states: The columns of the states.
        actions: The columns of the actions.
        nodes: The distinct states.
        choices: The K distinct actions.
        rows: The log's row numbers, sorted by pair.
        starts: Pair p has ``rows[starts[p] : starts[p + 1]]``.
        successors: The node that each of ``rows`` reached.
    """

    states: Columns
    actions: Columns
    nodes: RowIndex
    choices: RowIndex
    rows: np.ndarray
    starts: np.ndarray
    successors: np.ndarray

    @classmethod
    def fit(cls, columns: tuple[Columns, Columns], before: np.ndarray, taken: np.ndarray, after: np.ndarray) -> Counts:
        """Group a log by pair. Unlike elsewhere in this package, the arrays are batch-first.

        Args:
            columns: The columns of the states and of the actions.
            before: ``(n, d)`` states.
            taken: ``(n, m)`` actions.
            after: ``(n, d)`` next states. A value that is not finite is replaced by the state's.
        """
        after = np.where(np.isfinite(after), after, before)
        nodes = RowIndex.of(np.vstack([before, after]))
        choices = RowIndex.of(taken)
        pairs = nodes.find(before) * len(choices) + choices.find(taken)
        successors = nodes.find(after)
        rows = np.lexsort((successors, pairs))
        starts = np.append(0, np.bincount(pairs, minlength=len(nodes) * len(choices)).cumsum())
        return cls(*columns, nodes, choices, rows, starts, successors[rows])

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, member_ids: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """See ``StepModel.step``. A pair that the log lacks is not covered."""
        node = self.nodes.find(states.T)
        choice = self.choices.find(actions.T)
        known = (node < len(self.nodes)) & (choice < len(self.choices))
        pairs = np.where(known, node * len(self.choices) + choice, 0)
        first = self.starts[pairs]
        count = self.starts[pairs + 1] - self.starts[pairs]
        # Each other member has a bootstrap sample of the pair's rows. It is not stored: a hash of the member and the
        # position, the fractional part of a scaled sine, gives a fixed number in [0, 1). The constants are arbitrary.
        positions = (uniforms * count[:, None]).astype(np.intp)
        member = np.broadcast_to(member_ids, len(pairs))[:, None]
        hashed = np.sin(12.9898 * (first[:, None] + positions) + 78.233 * member) * 43758.5453 % 1
        positions = np.where(member > 0, (hashed * count[:, None]).astype(np.intp), positions) + first[:, None]
        after = self.nodes.rows[self.successors.take(positions.ravel(), mode="clip")]
        return after.T.astype(states.dtype, order="C"), known & (count > 0)

    def __str__(self) -> str:
        return f"counts of {len(self.nodes):,} states and {len(self.choices):,} actions"
