"""Finitely many states and actions: the embedding under the kernel that is 1 for equal pairs, and 0 otherwise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from safegym.embedding.learning.columns import Columns


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Distinct rows, which can be looked up."""

    rows: np.ndarray
    """``(M, d)``, in the order of their keys."""

    @classmethod
    def of(cls, rows: np.ndarray) -> Catalogue:
        return cls(rows[np.unique(_keys(rows), return_index=True)[1]])

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, rows: np.ndarray) -> np.ndarray:
        """``(n,)`` indices; M for a row that is not there."""
        known, keys = _keys(self.rows), _keys(rows)
        places = known.searchsorted(keys).clip(max=len(known) - 1)
        return np.where(known[places] == keys, places, len(known))

    def locate(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.find(states)[None], np.ones((1, len(states)), np.float32)


def _keys(rows: np.ndarray) -> np.ndarray:
    """One sortable value a row. Fractions compare in single precision, as an env may have rounded them so."""
    whole = rows % 1 == 0
    values = np.where(whole, rows, np.where(whole, 0, rows).astype(np.float32)).astype(float, order="C") + 0.0
    if values.shape[1] <= 1:
        return values.sum(axis=1)
    return values.view(f"V{values.itemsize * values.shape[1]}")[:, 0]


@dataclass(frozen=True, eq=False)
class Counts:
    """The logged rows of each pair of a state and an action. Pair s K + a has ``rows[starts[p] : starts[p + 1]]``."""

    states: Columns
    actions: Columns
    nodes: Catalogue
    choices: Catalogue
    rows: np.ndarray
    starts: np.ndarray
    successors: np.ndarray
    """The node that each of ``rows`` reached."""

    @classmethod
    def fit(cls, columns: tuple[Columns, Columns], before: np.ndarray, taken: np.ndarray, after: np.ndarray) -> Counts:
        """The arrays are batch-first."""
        after = np.where(np.isfinite(after), after, before)
        nodes, choices = Catalogue.of(np.vstack([before, after])), Catalogue.of(taken)
        pairs = nodes.find(before) * len(choices) + choices.find(taken)
        successors = nodes.find(after)
        rows = np.lexsort((successors, pairs))
        starts = np.append(0, np.bincount(pairs, minlength=len(nodes) * len(choices)).cumsum())
        return cls(*columns, nodes, choices, rows, starts, successors[rows])

    def step(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray, members: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        node, choice = self.nodes.find(states.T), self.choices.find(actions.T)
        known = (node < len(self.nodes)) & (choice < len(self.choices))
        pairs = np.where(known, node * len(self.choices) + choice, 0)
        first, count = self.starts[pairs], self.starts[pairs + 1] - self.starts[pairs]
        # A member's bootstrap sample is fixed by hashing its number with each place in the pair's rows.
        places = (uniforms * count[:, None]).astype(np.intp)
        member = np.broadcast_to(members, len(pairs))[:, None]
        hashed = np.sin(12.9898 * (first[:, None] + places) + 78.233 * member) * 43758.5453 % 1
        places = np.where(member > 0, (hashed * count[:, None]).astype(np.intp), places) + first[:, None]
        after = self.nodes.rows[self.successors.take(places.ravel(), mode="clip")]
        return after.T.astype(states.dtype, order="C"), known & (count > 0)

    def __str__(self) -> str:
        return f"counts of {len(self.nodes):,} states and {len(self.choices):,} actions"
