"""A finite Markov decision process with unsafe and goal states."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from safegym.errors import ArgumentError, DataError
from safegym.mdp.grid import Grid
from safegym.mdp.matrices import as_matrix, entry_rows, unsafe_part
from safegym.mdp.states import SUM_TOLERANCE, States
from safegym.storage.files import PathLike


class MDP:
    """S states and A actions. An *unsafe event* is being in an unsafe state, or taking an unsafe transition.

    Args:
        P: Dense ``(S, A, S)``, or ``(S * A, S)`` with row ``s * A + a``, which may be sparse. ``(S, S)`` is a Markov
            chain. An empty row of a goal or an unsafe state stays put.
        unsafe, goal: Indices, names or ``(S,)`` booleans.
        cost: ``(S, A)``, ``(S,)`` or a number; by default 1 a step. It runs until a goal, or a state that no action
            leaves.
        initial: A state, or ``(S,)`` probabilities.
        unsafe_transitions: ``(state, action, next state)`` triples, ``(state, action)`` pairs, booleans shaped like
            P, or the unsafe part of P's probabilities.
        unsafe_reward: A step of the environment with at most this reward took an unsafe transition.
        available: ``(S, A)`` booleans, where states differ in their actions. The other rows of P are ignored.

    ``P`` is kept as a sparse ``(S * A, S)`` matrix, and ``unsafe`` and ``goal`` as ``(S,)`` booleans.
    """

    def __init__(
        self,
        P: Any,
        unsafe: Any = (),
        goal: Any = (),
        cost: ArrayLike | None = None,
        initial: Any = None,
        *,
        unsafe_transitions: Any = None,
        unsafe_reward: float | None = None,
        available: ArrayLike | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        grid: Grid | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        matrix = as_matrix(P, "P")
        self.n_states: int = matrix.shape[1]
        self.n_actions: int = matrix.shape[0] // self.n_states
        self.states = States(self.n_states, state_names)
        self.action_names = tuple(map(str, range(self.n_actions)) if action_names is None else action_names)
        if len(self.action_names) != self.n_actions:
            raise DataError(f"There are {self.n_actions} actions and {len(self.action_names)} names. Give one each.")
        self.unsafe, self.goal = self.states.mask(unsafe, "unsafe"), self.states.mask(goal, "goal")
        if (both := np.flatnonzero(self.unsafe & self.goal)).size:
            raise DataError(f"State {self.states.listing(both)} is both unsafe and a goal. Take it out of one set.")
        self.available = self.per_action(True if available is None else available, "available") > 0
        if (bare := np.flatnonzero(~self.available.any(axis=1))).size:
            raise DataError(f"State {self.states.listing(bare)} has no available action. Give it one that stays put.")
        self.cost = self.per_action(1.0 if cost is None else cost, "cost")
        self.unsafe_reward, self.grid, self.notes = unsafe_reward, grid, tuple(notes)
        self.initial = None if initial is None else self._distribution(initial)
        self.source: Any = None
        """The ``Outcomes`` of the toy-text environment that it was read from, which hold its rewards."""

        self.P = self._completed(matrix)
        hazard = None if unsafe_transitions is None else unsafe_part(unsafe_transitions, self.P)
        self.unsafe_transitions = hazard if hazard is not None and hazard.nnz else None
        """The unsafe part of ``P``, or ``None``."""
        totals = self._totals()
        for part in (self.P, self.unsafe_transitions):
            if part is not None:
                part.data /= np.repeat(totals, np.diff(part.indptr))

    @classmethod
    def from_env(cls, env: Any, **options: Any) -> MDP:
        """The table of one of our finite environments, or of one that has Gymnasium's toy-text ``P``.

        The options are ``unsafe``, ``goal``, ``unsafe_reward``, ``rewards`` and ``env_kwargs``; see ``read_env``.
        """
        from safegym.mdp.toy_text import read_env  # each reader builds an MDP

        return read_env(env, **options)

    @classmethod
    def from_map(cls, source: str | Sequence[str] | PathLike, *, slip: float = 0.15) -> MDP:
        """A gridworld from a map: its text, its rows, or its file. See ``Grid``."""
        grid = Grid.read(source)
        starts = np.flatnonzero(grid.holds("S"))
        return cls(
            grid.transitions(slip),
            grid.holds("H~"),
            grid.holds("G"),
            initial=starts if starts.size else None,
            action_names=grid.moves,
            grid=grid,
        )

    @classmethod
    def from_csv(cls, path: PathLike, *, unsafe: Any = (), goal: Any = (), initial: Any = None) -> MDP:
        """From a file with the columns state, action, next state, probability and, optionally, cost."""
        from safegym.mdp.csv_file import read_csv

        return read_csv(path, unsafe, goal, initial)

    def replace(self, **changes: Any) -> MDP:
        """A copy with some of the constructor's arguments changed."""
        names = "P", "unsafe", "goal", "cost", "initial", "unsafe_transitions", "unsafe_reward", "available"
        kept = {name: getattr(self, name) for name in (*names, "action_names", "grid", "notes")}
        kept["state_names"] = self.states.names
        changed = MDP(**kept | changes)
        changed.source = None if "P" in changes else self.source
        return changed

    @cached_property
    def safe_transitions(self) -> sparse.csr_array:
        """``P`` without its unsafe transitions."""
        return self.P if self.unsafe_transitions is None else as_matrix(self.P - self.unsafe_transitions, "P")

    @cached_property
    def transition_risk(self) -> np.ndarray:
        """``(S * A,)``: the probability of taking an unsafe transition."""
        part = self.unsafe_transitions
        return np.zeros(self.P.shape[0]) if part is None else part @ np.ones(self.n_states)

    @cached_property
    def ends(self) -> np.ndarray:
        """``(S,)`` booleans: the goals, and the states that no action leaves, unless they can still turn unsafe."""
        first = self.P.indices[self.P.indptr[:-1]].reshape(self.cost.shape)
        stays = (np.diff(self.P.indptr).reshape(first.shape) == 1) & (first == np.arange(self.n_states)[:, None])
        stays &= (self.transition_risk.reshape(first.shape) == 0) | self.unsafe[:, None]
        return self.goal | (stays | ~self.available).all(axis=1)

    def start(self, initial: Any = None) -> np.ndarray:
        """``(S,)``: the given start distribution, or else the model's own."""
        if initial is not None:
            return self._distribution(initial)
        if self.initial is None:
            raise ArgumentError("The model has no start. Give a state as initial=, or as --start in a command.")
        return self.initial

    def per_action(self, values: ArrayLike, what: str) -> np.ndarray:
        """``(S, A)`` floats, from those, ``(S,)`` or a number."""
        shape = self.n_states, self.n_actions
        try:
            array = np.asarray(values, float)
            if array.shape not in ((), shape[:1], shape, (shape[0], 1), (shape[0] * shape[1],)):
                raise ValueError(f"its shape is {array.shape}")
        except (TypeError, ValueError) as error:
            raise DataError(f"{what} does not fit the model: {error}. Give numbers of shape {shape}.") from None
        array = np.broadcast_to(array.reshape(shape[0], -1) if array.ndim else array, shape).copy()
        if (wrong := np.flatnonzero(~np.isfinite(array))).size:
            raise DataError(f"{what} is {array.flat[wrong[0]]} for {self._row(wrong[0])}. Give a finite number.")
        return array

    def __repr__(self) -> str:
        moves = "" if self.unsafe_transitions is None else f", {self.unsafe_transitions.nnz:,} unsafe transitions"
        return (
            f"MDP({self.n_states:,} states, {self.n_actions} actions, {self.unsafe.sum():,} unsafe, "
            f"{self.goal.sum():,} goal{moves})"
        )

    def _distribution(self, initial: Any) -> np.ndarray:
        start = self.states.distribution(initial)
        if self.grid is not None and self.grid.holds("#")[start > 0].all():
            raise DataError(
                f"The start, state {self.states.listing(np.flatnonzero(start))}, is a wall. Give a free cell."
            )
        return start

    def _row(self, row: int) -> str:
        state, action = divmod(int(row), self.n_actions)
        return f"state {self.states.name(state)}, action {self.action_names[action]}"

    def _completed(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """An action that is not available stays put, so that a simulator can take any action."""
        allowed = self.available.ravel()
        idle = ~allowed | ((np.diff(matrix.indptr) == 0) & np.repeat(self.unsafe | self.goal, self.n_actions))
        if not idle.any():
            return matrix
        matrix.data[~allowed[entry_rows(matrix)]] = 0
        rows = np.flatnonzero(idle)
        loops = sparse.csr_array((np.ones(len(rows)), (rows, rows // self.n_actions)), shape=matrix.shape)
        return as_matrix(matrix + loops, "P")

    def _totals(self) -> np.ndarray:
        P = self.P
        if (wrong := np.flatnonzero(~((P.data > 0) & np.isfinite(P.data)))).size:
            row, value = entry_rows(P)[wrong[0]], P.data[wrong[0]]
            raise DataError(
                f"Row {row} of P ({self._row(row)}) has the {'negative ' * bool(value < 0)}probability {value:.6g} "
                f"for next state {self.states.name(P.indices[wrong[0]])}. Give numbers from 0 to 1."
            )
        totals = P @ np.ones(self.n_states)
        if (wrong := np.flatnonzero(np.abs(totals - 1) > SUM_TOLERANCE)).size:
            raise DataError(
                f"Row {wrong[0]} of P ({self._row(wrong[0])}) sums to {totals[wrong[0]]:.9g}, not to 1. Correct it; "
                "if the state lacks that action, say so with available=."
            )
        return totals
