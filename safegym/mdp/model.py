"""A finite Markov decision process with unsafe and goal states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from safegym.errors import ArgumentError, DataError
from safegym.mdp.csv_file import read_mdp_arguments
from safegym.mdp.grid import Grid
from safegym.mdp.matrices import as_matrix, entry_rows, unsafe_part
from safegym.mdp.states import SUM_TOLERANCE, States
from safegym.mdp.toy_text import read_env
from safegym.storage.files import PathLike


class _Unchanged:
    """The default of each argument of ``MDP.replace``, since ``None`` is a value that several of them can take."""

    def __repr__(self) -> str:
        return "<unchanged>"


_UNCHANGED: Any = _Unchanged()


class MDP:
    """A finite Markov decision process with S states and A actions, some of whose states are unsafe or goals.

    An *unsafe event* is being in an unsafe state, or taking an unsafe transition.

    Args:
        P: The transition probabilities: dense ``(S, A, S)``, or ``(S * A, S)`` with row ``s * A + a``, which may be
            sparse. ``(S, S)`` is a Markov chain. An empty row of a goal or an unsafe state becomes a self-loop.
        unsafe: The unsafe states, as indices, names or ``(S,)`` booleans.
        goal: The goal states, in the same forms.
        cost: ``(S, A)``, ``(S,)`` or a number; by default 1 a step. Costs add up until the episode reaches a goal, or
            a state that no action leaves.
        initial: The start: a state, or ``(S,)`` probabilities.
        unsafe_transitions: ``(state, action, next state)`` triples, ``(state, action)`` pairs, booleans shaped like
            P, or the unsafe part of P's probabilities.
        unsafe_reward: A step of the environment with at most this reward took an unsafe transition.
        available: ``(S, A)`` booleans, where states differ in their actions. The other rows of P are ignored.
        state_names: S distinct names, which arguments and printed results can use in place of indices.
        action_names: A names; by default the indices.
        grid: The map of a gridworld, on which results are drawn.
        notes: Remarks that are printed with every result.

    Attributes:
        P: Sparse ``(S * A, S)``, with each row divided by its sum.
        unsafe: ``(S,)`` booleans.
        goal: ``(S,)`` booleans.
        cost: ``(S, A)``.
        initial: ``(S,)`` probabilities, or ``None``.

    Raises:
        DataError: If a shape does not fit, a row of P is not a distribution, or a state is both unsafe and a goal.
        LimitError: If P is too large.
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
        self.unsafe = self.states.mask(unsafe, "unsafe")
        self.goal = self.states.mask(goal, "goal")
        if (both := np.flatnonzero(self.unsafe & self.goal)).size:
            raise DataError(f"State {self.states.listing(both)} is both unsafe and a goal. Take it out of one set.")
        self.available = self.per_action(True if available is None else available, "available") > 0
        if (without_action := np.flatnonzero(~self.available.any(axis=1))).size:
            raise DataError(
                f"State {self.states.listing(without_action)} has no available action. Give it one that stays put."
            )
        self.cost = self.per_action(1.0 if cost is None else cost, "cost")
        self.unsafe_reward = unsafe_reward
        self.grid = grid
        self.notes = tuple(notes)
        self.initial = None if initial is None else self._distribution(initial)
        self.source: Any = None
        """The ``Outcomes`` of the toy-text environment that it was read from, which hold its rewards."""

        self.P = self._with_self_loops(matrix)
        unsafe_moves = None if unsafe_transitions is None else unsafe_part(unsafe_transitions, self.P)
        self.unsafe_transitions = unsafe_moves if unsafe_moves is not None and unsafe_moves.nnz else None
        """The unsafe part of ``P``, or ``None``."""
        totals = self._checked_row_sums()
        for part in (self.P, self.unsafe_transitions):
            if part is not None:
                part.data /= np.repeat(totals, np.diff(part.indptr))

    @classmethod
    def from_env(
        cls,
        env: Any,
        *,
        unsafe: Any = None,
        goal: Any = None,
        unsafe_reward: float | None = None,
        rewards: bool = False,
        env_kwargs: Mapping[str, Any] | None = None,
    ) -> MDP:
        """Read the MDP of one of safegym's finite environments, or of one that has Gymnasium's toy-text table ``P``.

        The environment's time limit is no part of the MDP.

        Args:
            env: An environment or its id.
            unsafe: The unsafe states, in place of the environment's own.
            goal: The goal states, in place of the environment's own.
            unsafe_reward: A transition whose reward is at most this is unsafe.
            rewards: Take minus the expected reward as the cost. Otherwise the cost is that of a safegym environment,
                or 1 a step.
            env_kwargs: Passed to ``gymnasium.make`` if ``env`` is an id.

        Returns:
            The model, in which the states that end an episode are absorbing.

        Raises:
            EnvError: If the environment publishes no table, a wrapper may change its transitions, or nothing says
                which states are unsafe or goals.
        """
        table = read_env(
            env, unsafe=unsafe, goal=goal, unsafe_reward=unsafe_reward, rewards=rewards, env_kwargs=env_kwargs
        )
        if table.own_mdp is not None:
            return table.own_mdp.replace(**table.arguments) if table.arguments else table.own_mdp
        mdp = MDP(**table.arguments)
        mdp.source = table.outcomes
        return mdp

    @classmethod
    def from_map(cls, source: str | Sequence[str] | PathLike, *, slip: float = 0.15) -> MDP:
        """Build a gridworld from a text map.

        Args:
            source: The map's text, its rows, or its file. ``Grid`` lists the symbols.
            slip: The probability that a move goes in one of the three other directions.

        Returns:
            A model with one state for each cell. Holes and hazards are unsafe, and each S cell is an equally likely
            start.

        Raises:
            DataError: If the map cannot be read, has an unknown symbol, or has rows of different lengths.
        """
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
        """Read a table with one transition a row.

        States and actions are names, even where they are numbers. A state has the actions that the file lists for it.
        Repeated rows add up, and a cost is that of its transition.

        Args:
            path: A CSV or Parquet file with the columns state, action, next state, probability and, optionally, cost.
            unsafe: The names of the unsafe states.
            goal: The names of the goal states.
            initial: The start; by default the state of the first row.

        Returns:
            The model. Its ``notes`` list the ignored columns and the rows that were renormalised.

        Raises:
            DataError: If a column is missing or a row is wrong. The message gives the line.
            LimitError: If there are too many pairs of a state and an action.
        """
        return MDP(**read_mdp_arguments(path, unsafe, goal, initial))

    def replace(
        self,
        *,
        P: Any = _UNCHANGED,
        unsafe: Any = _UNCHANGED,
        goal: Any = _UNCHANGED,
        cost: ArrayLike | None = _UNCHANGED,
        initial: Any = _UNCHANGED,
        unsafe_transitions: Any = _UNCHANGED,
        unsafe_reward: float | None = _UNCHANGED,
        available: ArrayLike | None = _UNCHANGED,
        state_names: Sequence[str] | None = _UNCHANGED,
        action_names: Sequence[str] | None = _UNCHANGED,
        grid: Grid | None = _UNCHANGED,
        notes: Sequence[str] = _UNCHANGED,
    ) -> MDP:
        """Copy the model with some of the constructor's arguments changed. ``MDP`` describes each of them.

        Returns:
            A new model. With a new ``P``, it no longer holds the rewards of the environment that it was read from.

        Raises:
            DataError: If the changes do not fit the rest of the model.
        """

        def given_or(given: Any, current: Any) -> Any:
            return current if given is _UNCHANGED else given

        changed = MDP(
            given_or(P, self.P),
            given_or(unsafe, self.unsafe),
            given_or(goal, self.goal),
            given_or(cost, self.cost),
            given_or(initial, self.initial),
            unsafe_transitions=given_or(unsafe_transitions, self.unsafe_transitions),
            unsafe_reward=given_or(unsafe_reward, self.unsafe_reward),
            available=given_or(available, self.available),
            state_names=given_or(state_names, self.states.names),
            action_names=given_or(action_names, self.action_names),
            grid=given_or(grid, self.grid),
            notes=given_or(notes, self.notes),
        )
        changed.source = self.source if P is _UNCHANGED else None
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
        shape = self.cost.shape
        first_successor = self.P.indices[self.P.indptr[:-1]].reshape(shape)
        has_one_successor = np.diff(self.P.indptr).reshape(shape) == 1
        is_self_loop = has_one_successor & (first_successor == np.arange(self.n_states)[:, None])
        is_self_loop &= (self.transition_risk.reshape(shape) == 0) | self.unsafe[:, None]
        return self.goal | (is_self_loop | ~self.available).all(axis=1)

    def start(self, initial: Any = None) -> np.ndarray:
        """Resolve the start distribution of a question.

        Args:
            initial: A state, several equally likely states, or ``(S,)`` probabilities; by default the model's own
                start.

        Returns:
            ``(S,)`` probabilities.

        Raises:
            ArgumentError: If neither the call nor the model gives a start.
            DataError: If ``initial`` is not a distribution over the states.
        """
        if initial is not None:
            return self._distribution(initial)
        if self.initial is None:
            raise ArgumentError("The model has no start. Give a state as initial=, or as --start in a command.")
        return self.initial

    def per_action(self, values: ArrayLike, what: str) -> np.ndarray:
        """Broadcast numbers to one for each state and action.

        Args:
            values: ``(S, A)``, ``(S * A,)``, ``(S,)`` or a number.
            what: The argument's name, for messages.

        Returns:
            A new ``(S, A)`` array of floats.

        Raises:
            DataError: If the shape does not fit, or a value is not finite.
        """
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

    def _with_self_loops(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """Add a self-loop to each empty row of a goal or an unsafe state, and to each unavailable action.

        A simulator can then take any action in any state.
        """
        allowed = self.available.ravel()
        needs_loop = ~allowed | ((np.diff(matrix.indptr) == 0) & np.repeat(self.unsafe | self.goal, self.n_actions))
        if not needs_loop.any():
            return matrix
        matrix.data[~allowed[entry_rows(matrix)]] = 0
        rows = np.flatnonzero(needs_loop)
        loops = sparse.csr_array((np.ones(len(rows)), (rows, rows // self.n_actions)), shape=matrix.shape)
        return as_matrix(matrix + loops, "P")

    def _checked_row_sums(self) -> np.ndarray:
        """``(S * A,)`` sums of the rows of P. Raises ``DataError`` unless each row is nearly a distribution."""
        P = self.P
        if (wrong := np.flatnonzero(~((P.data > 0) & np.isfinite(P.data)))).size:
            row = entry_rows(P)[wrong[0]]
            value = P.data[wrong[0]]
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
