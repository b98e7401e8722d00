"""A finite Markov decision process with unsafe and goal states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from safegym.errors import ArgumentError, DataError
from safegym.mdp.by_action import expected_costs, stacked, transition_costs
from safegym.mdp.csv_file import read_mdp_arguments
from safegym.mdp.drn_file import read_drn
from safegym.mdp.grid import Grid
from safegym.mdp.matrices import as_matrix, entry_rows, unsafe_part, with_self_loops
from safegym.mdp.npz_file import STORED_MDP, read_npz, write_npz
from safegym.mdp.states import SUM_TOLERANCE, States
from safegym.mdp.storm import Constants, read_symbolic
from safegym.mdp.toy_text import read_env
from safegym.mdp.writing import saved_suffix, write_csv, write_drn
from safegym.storage import kinds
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
            sparse; or a list of A matrices ``(S, S)``, one for each action. ``(S, S)`` alone is a Markov chain. An
            empty row of a goal or an unsafe state becomes a self-loop.
        unsafe: The unsafe states, as indices, names or ``(S,)`` booleans.
        goal: The goal states, in the same forms.
        cost: ``(S, A)``, ``(S,)`` or a number; by default 1 a step. Or the cost of each transition, in a form of P's
            or as ``(A, S, S)``. Costs add up until a goal, or a state that no action leaves and that is not a trap.
        initial: The start: a state, or ``(S,)`` probabilities.
        terminal: States that no action leaves and where the episode is over, so that they are not ``traps``.
        unsafe_transitions: ``(state, action, next state)`` triples, ``(state, action)`` pairs, booleans shaped like
            P, or the unsafe part of P's probabilities.
        unsafe_reward: A step of the environment with at most this reward took an unsafe transition.
        available: ``(S, A)`` booleans, where states differ in their actions. The other rows of P are ignored, and
            may be left out.
        state_names: S distinct names, which arguments and printed results can use in place of indices.
        action_names: A names; by default the indices.
        grid: The map of a gridworld, on which results are drawn.
        notes: Remarks that are printed with every result.

    Attributes:
        choices: Sparse ``(C, S)``: the rows of P for the C available actions, each divided by its sum.
        choice_rows: ``(C,)``: the row ``s * A + a`` of each choice, ascending.
        unsafe: ``(S,)`` booleans.
        goal: ``(S,)`` booleans.
        terminal: ``(S,)`` booleans.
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
        terminal: Any = (),
        unsafe_transitions: Any = None,
        unsafe_reward: float | None = None,
        available: ArrayLike | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        grid: Grid | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        n_choices = int(np.count_nonzero(available)) if available is not None and np.ndim(available) == 2 else None
        by_action = stacked(P, "P")
        matrix = as_matrix(P if by_action is None else by_action, "P", rows=n_choices)
        self.n_states: int = matrix.shape[1]
        self.n_actions: int = matrix.shape[0] // self.n_states
        if available is not None and matrix.shape[0] == n_choices:  # P has only the available rows
            self.n_actions = np.shape(available)[1]
        self.states = States(self.n_states, state_names)
        self.action_names = tuple(map(str, range(self.n_actions)) if action_names is None else action_names)
        if len(self.action_names) != self.n_actions:
            raise DataError(f"There are {self.n_actions} actions and {len(self.action_names)} names. Give one each.")
        self.unsafe = self.states.mask(unsafe, "unsafe")
        self.goal = self.states.mask(goal, "goal")
        if (both := np.flatnonzero(self.unsafe & self.goal)).size:
            raise DataError(f"State {self.states.listing(both)} is both unsafe and a goal. Take it out of one set.")
        self.available = self._available(True if available is None else available)
        if (without_action := np.flatnonzero(~self.available.any(axis=1))).size:
            raise DataError(
                f"State {self.states.listing(without_action)} has no available action. Give it one that stays put."
            )
        self.choice_rows = np.flatnonzero(self.available)
        self.unsafe_reward = unsafe_reward
        self.grid = grid
        self.notes = tuple(notes)
        self.initial = None if initial is None else self._distribution(initial)
        self.source: Any = None
        """The ``Outcomes`` of the toy-text environment that it was read from, which hold its rewards."""

        self.choices = self._with_self_loops(matrix)
        unsafe_moves = None if unsafe_transitions is None else unsafe_part(unsafe_transitions, self._padded())
        self.unsafe_transitions = unsafe_moves if unsafe_moves is not None and unsafe_moves.nnz else None
        """The unsafe part of ``P``, or ``None``."""
        totals = self._checked_row_sums()
        self.choices.data /= np.repeat(totals, np.diff(self.choices.indptr))
        if (part := self.unsafe_transitions) is not None:
            row_totals = np.ones(self.available.size)
            row_totals[self.choice_rows] = totals
            part.data /= np.repeat(row_totals, np.diff(part.indptr))

        self._cost = None
        if cost is not None:
            actions_first = True if by_action is not None else False if np.ndim(P) == 3 else None
            if (costs := transition_costs(cost, self.n_states, self.n_actions, actions_first)) is not None:
                cost = expected_costs(costs, self.choices, self.choice_rows)
            self._cost = self.per_action(cost, "cost")
        self.terminal = self.states.mask(terminal, "terminal")
        if self.terminal.any() and (left := np.flatnonzero(self.terminal & ~self.ends)).size:
            raise DataError(f"State {self.states.listing(left)} is terminal, but can be left. Make it stay put.")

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
            terminal=grid.holds("#GH"),
            action_names=grid.moves,
            grid=grid,
        )

    @classmethod
    def from_csv(cls, path: PathLike, *, unsafe: Any = None, goal: Any = None, initial: Any = None) -> MDP:
        """Read a table with one transition a row.

        States and actions are names, even where they are numbers. A state has the actions that the file lists for it.
        Repeated rows add up, and a cost is that of its transition.

        Args:
            path: A CSV or Parquet file with the columns state, action, next state, probability and, optionally, cost.
                It may have the further columns that ``save`` writes.
            unsafe: The names of the unsafe states, in place of any that the file marks.
            goal: Likewise, the names of the goal states.
            initial: The start; by default the file's own, or else the state of the first row.

        Returns:
            The model. Its ``notes`` list the ignored columns and the rows that were renormalised.

        Raises:
            DataError: If a column is missing or a row is wrong. The message gives the line.
            LimitError: If there are too many pairs of a state and an action.
        """
        return MDP(**read_mdp_arguments(path, unsafe, goal, initial))

    @classmethod
    def from_prism(
        cls,
        path: PathLike,
        *,
        constants: Constants = None,
        unsafe: str | None = None,
        goal: str | None = None,
        cost: str | None = None,
    ) -> MDP:
        """Build a DTMC or an MDP that is written in the PRISM language. It needs stormpy, from the extra ``storm``.

        Goals end the episode, and nothing beyond them is explored. So do unsafe states, unless ``cost`` is given.

        Args:
            path: The model's file.
            constants: Values for its undefined constants, as a dict or as text such as ``"N=3,p=0.5"``.
            unsafe: The unsafe states: an expression, which may hold labels in double quotes, as ``'"lost" | x>3'``.
            goal: The goal states, in the same form. A state that is both counts as unsafe.
            cost: The name of a reward structure, or ``""`` for one with no name. By default each step costs 1.

        Returns:
            The model, whose states are named by their variables, as ``x=2 & done=false``. Its initial states are
            equally likely, and any other deadlock is a trap.

        Raises:
            DataError: If stormpy is missing, the model is wrong or of another type, a constant has no value, or a
                label, a variable or a reward structure is unknown.
            LimitError: If there are too many pairs of a state and an action.
        """
        return MDP(**read_symbolic(path, kinds.PRISM, constants, unsafe, goal, cost))

    @classmethod
    def from_jani(
        cls,
        path: PathLike,
        *,
        constants: Constants = None,
        unsafe: str | None = None,
        goal: str | None = None,
        cost: str | None = None,
    ) -> MDP:
        """Build a DTMC or an MDP from a JANI file, as ``from_prism`` does. The file's properties are not read.

        Args:
            path: The model's file.
            constants: Values for its undefined constants, as a dict or as text such as ``"N=3,p=0.5"``.
            unsafe: The unsafe states: an expression in PRISM's syntax. Transient Boolean variables are the labels.
            goal: The goal states, in the same form. A state that is both counts as unsafe.
            cost: The name of a transient numeric variable. By default each step costs 1.

        Returns:
            The model.

        Raises:
            DataError: As ``from_prism`` does.
            LimitError: If there are too many pairs of a state and an action.
        """
        return MDP(**read_symbolic(path, kinds.JANI, constants, unsafe, goal, cost))

    @classmethod
    def load(
        cls, path: PathLike, *, unsafe: Any = None, goal: Any = None, initial: Any = None, cost: str | None = None
    ) -> MDP:
        """Read a model that ``save`` wrote, a DRN file of Storm's, or a table as for ``from_csv``.

        Args:
            path: A ``.drn``, ``.npz`` or ``.csv`` file.
            unsafe: The unsafe states, in place of the file's own. For a DRN file they may be labels, and are by default
                those with the label ``unsafe``.
            goal: Likewise, with the label ``goal``.
            initial: The start, in place of the file's own.
            cost: In a DRN file, the name of a reward structure. By default it is ``cost``, or else 1 a step.

        Returns:
            The model.

        Raises:
            DataError: If the file is missing, damaged, of another kind or of a newer version.
            ArgumentError: If ``cost`` is given, and the file is not DRN.
            LimitError: If it is too large.
        """
        kind = kinds.kind_of(path, "model")
        if kind in (kinds.PRISM, kinds.JANI):
            raise kinds.unsupported(path, str(kind), "saved MDP", "it to MDP.from_prism or MDP.from_jani")
        if kind == kinds.DRN:
            mdp = MDP(**read_drn(path, unsafe, goal, cost))
            return mdp if initial is None else mdp.replace(initial=initial)
        if cost is not None:
            raise ArgumentError(f"cost names a reward structure, and {path} is not a DRN file. Leave it out.")
        if kind != f"a {STORED_MDP.name}" and Path(path).suffix.lower() != ".npz":
            return cls.from_csv(path, unsafe=unsafe, goal=goal, initial=initial)
        arguments, source = read_npz(path)
        given = {"unsafe": unsafe, "goal": goal, "initial": initial}
        mdp = MDP(**arguments)
        mdp.source = source
        changes = {key: states for key, states in given.items() if states is not None}
        return mdp.replace(**changes) if changes else mdp

    def save(self, path: PathLike) -> None:
        """Write the model, atomically, so that ``load`` gives it back.

        Args:
            path: Its suffix decides the format: ``.drn`` for Storm, ``.csv`` or ``.npz``. Only ``.npz`` also keeps the
                drawing of a map and the rewards of an environment.

        Raises:
            ArgumentError: If the suffix is another.
            DataError: If the file cannot be written, or its format cannot hold the model. DRN has no unsafe
                transitions.
        """
        suffix = saved_suffix(path)
        if suffix == ".npz":
            write_npz(path, self._arguments(), self.source)
        elif suffix == ".drn":
            write_drn(path, self)
        else:
            write_csv(path, self)

    def replace(
        self,
        *,
        P: Any = _UNCHANGED,
        unsafe: Any = _UNCHANGED,
        goal: Any = _UNCHANGED,
        cost: ArrayLike | None = _UNCHANGED,
        initial: Any = _UNCHANGED,
        terminal: Any = _UNCHANGED,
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
        given = {key: value for key, value in locals().items() if key != "self" and value is not _UNCHANGED}
        arguments: dict[str, Any] = {**self._arguments(), "terminal": (), **given}
        if "available" in given and "P" not in given:
            arguments["P"] = self.P
        changed = MDP(**arguments)
        if "terminal" not in given and self.terminal.any() and changed.n_states == self.n_states:
            changed.terminal = self.terminal & changed.ends
        changed.source = self.source if P is _UNCHANGED else None
        return changed

    @cached_property
    def P(self) -> sparse.csr_array:
        """Sparse ``(S * A, S)``, with row ``s * A + a``. An unavailable action stays put, for a simulator's sake."""
        return self._padded()

    @cached_property
    def cost(self) -> np.ndarray:
        """``(S, A)``: the expected cost of each action."""
        return np.ones(self.available.shape) if self._cost is None else self._cost

    @cached_property
    def first_choice(self) -> np.ndarray:
        """``(S + 1,)``: the first row of each state in ``choices``, and then the number of rows."""
        return np.searchsorted(self.choice_rows, np.arange(self.n_states + 1) * self.n_actions)

    @cached_property
    def safe_transitions(self) -> sparse.csr_array:
        """``P`` without its unsafe transitions."""
        return self.P if self.unsafe_transitions is None else as_matrix(self.P - self.unsafe_transitions, "P")

    @cached_property
    def transition_risk(self) -> np.ndarray:
        """``(S * A,)``: the probability of taking an unsafe transition."""
        part = self.unsafe_transitions
        return np.zeros(self.available.size) if part is None else part @ np.ones(self.n_states)

    @cached_property
    def ends(self) -> np.ndarray:
        """``(S,)`` booleans: the goals, and the states that no action leaves, unless they can still turn unsafe."""
        choices = self.choices
        state = self.choice_rows // self.n_actions
        is_self_loop = (np.diff(choices.indptr) == 1) & (choices.indices[choices.indptr[:-1]] == state)
        if self.unsafe_transitions is not None:
            is_self_loop &= (self.transition_risk[self.choice_rows] == 0) | self.unsafe[state]
        return self.goal | np.logical_and.reduceat(is_self_loop, self.first_choice[:-1])

    @cached_property
    def traps(self) -> np.ndarray:
        """``(S,)`` booleans: the states whose cost is infinite, because no action leaves them and none is free.

        Goals, unsafe states and terminal states are never traps.
        """
        return self.traps_under(self.cost)

    def traps_under(self, cost: np.ndarray) -> np.ndarray:
        """``traps``, for other ``(S, A)`` costs."""
        traps = self.ends & ~self.goal & ~self.unsafe & ~self.terminal
        traps[traps] = ((cost[traps] != 0) | ~self.available[traps]).all(axis=1)
        return traps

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

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that give this model."""
        return {
            "P": self.choices,
            "unsafe": self.unsafe,
            "goal": self.goal,
            "cost": self._cost,
            "initial": self.initial,
            "terminal": self.terminal,
            "unsafe_transitions": self.unsafe_transitions,
            "unsafe_reward": self.unsafe_reward,
            "available": self.available,
            "state_names": self.states.names,
            "action_names": self.action_names,
            "grid": self.grid,
            "notes": self.notes,
        }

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

    def _available(self, available: ArrayLike) -> np.ndarray:
        """``(S, A)`` booleans. A mask is copied as it is, since floats would take eight times its memory."""
        shape = self.n_states, self.n_actions
        if isinstance(available, np.ndarray) and available.dtype == bool and available.shape == shape:
            return available.copy()
        return self.per_action(available, "available") > 0

    def _with_self_loops(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """The rows of the available actions, with a self-loop in each empty row of a goal or an unsafe state."""
        if matrix.shape[0] > len(self.choice_rows):
            matrix = matrix[self.choice_rows]
        empty = np.flatnonzero(np.diff(matrix.indptr) == 0)
        state = self.choice_rows[empty] // self.n_actions
        needs_loop = (self.unsafe | self.goal)[state]
        return with_self_loops(matrix, empty[needs_loop], state[needs_loop])

    def _padded(self) -> sparse.csr_array:
        """``choices`` as ``(S * A, S)``, with a self-loop for each unavailable action."""
        choices = self.choices
        if self.available.all():
            return choices
        indptr = np.zeros(self.available.size + 1, np.int32)
        indptr[self.choice_rows + 1] = np.diff(choices.indptr)
        np.cumsum(indptr, out=indptr)
        spread = sparse.csr_array((choices.data, choices.indices, indptr), shape=(self.available.size, self.n_states))
        unavailable = np.flatnonzero(~self.available)
        return with_self_loops(spread, unavailable, unavailable // self.n_actions)

    def _checked_row_sums(self) -> np.ndarray:
        """``(C,)`` sums of the rows of ``choices``. Raises ``DataError`` unless each is nearly a distribution."""
        choices = self.choices
        if (wrong := np.flatnonzero(~((choices.data > 0) & np.isfinite(choices.data)))).size:
            row = self.choice_rows[entry_rows(choices)[wrong[0]]]
            value = choices.data[wrong[0]]
            raise DataError(
                f"Row {row} of P ({self._row(row)}) has the {'negative ' * bool(value < 0)}probability {value:.6g} "
                f"for next state {self.states.name(choices.indices[wrong[0]])}. Give numbers from 0 to 1."
            )
        totals = choices @ np.ones(self.n_states)
        if (wrong := np.flatnonzero(np.abs(totals - 1) > SUM_TOLERANCE)).size:
            row = self.choice_rows[wrong[0]]
            raise DataError(
                f"Row {row} of P ({self._row(row)}) sums to {totals[wrong[0]]:.9g}, not to 1. Correct it; "
                "if the state lacks that action, say so with available=."
            )
        return totals
