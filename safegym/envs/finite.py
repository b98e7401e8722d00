"""A finite MDP as a system."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse

from safegym.arguments import probability
from safegym.envs.system import Step, System
from safegym.errors import EnvError
from safegym.mdp import MDP, Grid
from safegym.mdp.matrices import entry_rows
from safegym.mdp.toy_text import Outcomes
from safegym.specs import ReachAvoid
from safegym.storage.files import PathLike

STEP_COST_WEIGHT = 0.01
"""The reward that is lost for each unit of the MDP's cost."""
MAX_LISTED_STATES = 24
"""A default spec lists the unsafe or goal states if there are at most this many, and otherwise reads ``info``."""
_IMAGE_PIXELS = 384
"""The longer side of a rendered image is at most this, unless a cell would be under two pixels wide."""
_MAX_WALK_RADIUS = 1_000
_COLOURS = {
    "floor": (238, 238, 232),
    "wall": (70, 70, 78),
    "unsafe": (205, 75, 60),
    "goal": (70, 165, 95),
    "agent": (40, 90, 200),
}


class FiniteSystem(System):
    """Samples x' ~ P(· | x, u) from a finite MDP. The observation is the index of the state.

    An episode starts from the MDP's ``initial`` distribution, or in state 0 if it has none. It terminates at a goal or
    in an absorbing state. An action that is not available in a state leaves the state unchanged.

    The reward is 1 on reaching a goal, minus 1 for each unsafe event, minus 0.01 times the MDP's cost. In ``info``,
    ``cost`` is 1 on an unsafe event, ``is_success`` marks a goal, and ``step_cost`` is the MDP's cost.

    Args:
        mdp: An MDP with known transition probabilities.
    """

    state_names = ("state",)

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.observation_space = spaces.Discrete(mdp.n_states)
        self.action_space = spaces.Discrete(mdp.n_actions)

    @cached_property
    def outcomes(self) -> Outcomes:
        """Every transition of positive probability, sorted by its row ``state * n_actions + action``."""
        mdp = self.mdp
        # Where transitions themselves can be unsafe, column S + j means "to state j, by an unsafe transition".
        if mdp.unsafe_transitions is None:
            matrix = mdp.P.tocsr()
        else:
            matrix = sparse.hstack([mdp.safe_transitions, mdp.unsafe_transitions]).tocsr()
        row = entry_rows(matrix)
        state = row // mdp.n_actions
        unsafe_transition, next_state = np.divmod(matrix.indices.astype(np.int64), mdp.n_states)
        from_terminal = mdp.ends[state]  # only an episode that starts in a terminal state takes such a step
        next_state = np.where(from_terminal, state, next_state)
        unsafe = ((unsafe_transition > 0) & ~from_terminal) | mdp.unsafe[next_state]
        goal = mdp.goal[next_state]
        step_cost = np.where(from_terminal, 0.0, mdp.cost.ravel()[row])
        info = {"cost": unsafe * 1.0, "is_success": goal, "step_cost": step_cost}
        reward = goal - info["cost"] - STEP_COST_WEIGHT * step_cost
        initial = mdp.start(0 if mdp.initial is None else None)
        return Outcomes(row, next_state, matrix.data, reward, mdp.ends[next_state], initial, info)

    @cached_property
    def _draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tables for inverse-CDF sampling.

        Returns:
            The ``(S * A + 1,)`` index of each row's first outcome, each outcome's cumulative probability within its
            row, and the ``(S,)`` cumulative initial distribution.
        """
        table = self.outcomes
        first = table.row.searchsorted(np.arange(self.mdp.P.shape[0] + 1))
        # Accumulate within each row. One cumsum over all rows would lose small probabilities to rounding.
        cdf = table.probability.copy()
        rows = np.arange(len(first) - 1)
        position = 1
        while (rows := rows[first[rows] + position < first[rows + 1]]).size:
            cdf[first[rows] + position] += cdf[first[rows] + position - 1]
            position += 1
        cdf[first[1:] - 1] = np.inf  # a row's last outcome takes whatever rounding leaves over
        assert table.initial is not None
        return first, cdf, np.cumsum(table.initial)

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        _, _, initial_cdf = self._draws
        return initial_cdf.searchsorted(rng.random((count, 1)) * initial_cdf[-1], "right")

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Step:
        action = actions[:, 0].astype(np.intp)
        invalid = (action != actions[:, 0]) | (action < 0) | (action >= self.mdp.n_actions)
        if invalid.any():
            raise EnvError(f"The action {actions[invalid][0, 0]} is not in {self.action_space}. Give one that is.")
        first, cdf, _ = self._draws
        row = states[:, 0] * self.mdp.n_actions + action
        uniform = rng.random(len(states))
        # A binary search in all rows at once, for the first outcome whose cumulative probability exceeds the draw.
        low = first[row]
        high = first[row + 1] - 1
        for _ in range(int((high - low).max(initial=0)).bit_length()):
            middle = (low + high) >> 1
            beyond = uniform >= cdf[middle]
            low = np.where(beyond, middle + 1, low)
            high = np.where(beyond, high, middle)
        table = self.outcomes
        info = {key: values[low] for key, values in table.info.items()}
        return Step(table.next_state[low, None], table.reward[low], table.terminated[low], info)

    def default_spec(self) -> ReachAvoid:
        """Reach a goal with no unsafe event; with no goal, have no unsafe event."""
        mdp = self.mdp
        unsafe = np.flatnonzero(mdp.unsafe)
        goal = np.flatnonzero(mdp.goal)
        clauses = [f"state not in {unsafe.tolist()}"] if 0 < len(unsafe) <= MAX_LISTED_STATES else []
        if not clauses or mdp.unsafe_transitions is not None:
            clauses.append('info["cost"] == 0')
        safe: Any = " and ".join(clauses)
        if len(unsafe) > MAX_LISTED_STATES and (mdp.unsafe & ~mdp.ends).any():
            # An episode that starts in an unsafe state must fail, and the info of a reset reports no cost.
            safe = ReachAvoid(safe, horizon=0).safe & self._outside_unsafe
        if not goal.size:
            return ReachAvoid(safe, **self.entry.spec, on_termination="success")
        target = f"state in {goal.tolist()}" if len(goal) <= MAX_LISTED_STATES else 'info["is_success"]'
        return ReachAvoid(safe, target, **self.entry.spec)

    def _outside_unsafe(self, states: np.ndarray) -> np.ndarray:
        return ~self.mdp.unsafe[np.clip(states[:, 0].astype(np.intp), 0, self.mdp.n_states - 1)]

    def render(self, state: np.ndarray) -> np.ndarray:
        """One square a state: on the map if there is one, and otherwise in reading order."""
        mdp = self.mdp
        side = int(np.ceil(np.sqrt(self.mdp.n_states)))
        height, width = mdp.grid.shape if mdp.grid else (math.ceil(mdp.n_states / side), side)
        cells = np.full((height * width, 3), _COLOURS["wall"], np.uint8)
        floor = ~mdp.grid.holds("#") if mdp.grid else np.ones(mdp.n_states, bool)
        for name, mask in (("floor", floor), ("unsafe", mdp.unsafe), ("goal", mdp.goal)):
            cells[np.flatnonzero(mask)] = _COLOURS[name]
        cell_pixels = max(1, _IMAGE_PIXELS // 2 // max(height, width)) * 2  # an even number
        image = cells.reshape(height, width, 3).repeat(cell_pixels, axis=0).repeat(cell_pixels, axis=1)
        # The agent is a square of half a cell's width, in the middle of its cell.
        row, column = divmod(int(state[0]), width)
        top = cell_pixels * row + cell_pixels // 4
        left = cell_pixels * column + cell_pixels // 4
        image[top : top + cell_pixels // 2, left : left + cell_pixels // 2] = _COLOURS["agent"]
        return image


class GridSystem(FiniteSystem):
    """A slippery grid, whose ``slip`` can differ between the episodes of a batch."""

    batched_constants = ("slip",)

    @cached_property
    def _firm_ground(self) -> FiniteSystem:
        assert self.mdp.grid is not None
        return FiniteSystem(MDP.from_map(self.mdp.grid.rows, slip=0))

    def with_columns(self, columns: Mapping[str, np.ndarray]) -> System:
        return _Slipping(self._firm_ground, columns["slip"])


class _Slipping(System):
    """A grid with no slip, on which each of n episodes turns its move with a probability of its own.

    Args:
        grid: The system with no slip.
        slip: ``(n, 1)`` probabilities.
    """

    def __init__(self, grid: FiniteSystem, slip: np.ndarray) -> None:
        self.grid = grid
        self.slip = slip
        probability("slip", float(slip.min()))
        probability("slip", float(slip.max()))

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.grid.starts(count, rng)

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Step:
        thirds = 3 * rng.random(actions.shape)
        turns = (thirds < self.slip).astype(int) + (thirds < 2 * self.slip) + (thirds < 3 * self.slip)
        return self.grid.step(states, (actions + turns) % 4, rng)

    def render(self, state: np.ndarray) -> np.ndarray:
        return self.grid.render(state)


def table(
    mdp: MDP | PathLike | None = None,
    transitions: Sequence[Sequence[Any]] = (),
    states: Sequence[str] = (),
    actions: Sequence[str] = (),
    labels: Mapping[str, Any] | None = None,
) -> FiniteSystem:
    """The system of an MDP that is given as an object, or as a list of transitions.

    Args:
        mdp: A ready MDP, or the path of a saved one. If it is given, the other arguments are ignored.
        transitions: Rows of (state, action, next state, probability), by name. The action ``"*"`` stands for every
            action. A state with no row is absorbing.
        states: The names of the states, in the order of their indices.
        actions: The names of the actions, likewise.
        labels: Further keyword arguments of ``MDP``, such as ``unsafe``, ``goal`` and ``initial``.

    Raises:
        EnvError: If ``mdp`` is not an ``MDP``.
    """
    if mdp is None:
        P = np.zeros((len(states), len(actions), len(states)))
        for state, action, target, weight in transitions:
            which = slice(None) if action == "*" else actions.index(action)
            P[states.index(state), which, states.index(target)] += weight
        absorbing = np.flatnonzero(~P.any(axis=(1, 2)))
        P[absorbing, :, absorbing] = 1
        mdp = MDP(P, state_names=states, action_names=actions, **(labels or {}))
    if isinstance(mdp, str | os.PathLike):
        mdp = MDP.load(mdp)
    if not isinstance(mdp, MDP):
        raise EnvError(f"mdp is {mdp!r:.60}. Give a safegym.tabular.MDP with known probabilities.")
    return FiniteSystem(mdp)


def gridworld(map: str | Sequence[str], slip: float) -> FiniteSystem:
    """The system of a slippery grid.

    Args:
        map: The text of the map, its rows, or the path of its file, as for ``MDP.from_map``.
        slip: The probability that a move goes in one of the three other directions.

    Raises:
        EnvError: If the map has no start cell.
    """
    mdp = MDP.from_map(map, slip=slip)
    if mdp.initial is None:
        raise EnvError("The map has no start. Mark at least one cell with S.")
    return GridSystem(mdp)


def random_walk(radius: int, unsafe_radius: float, start_radius: float) -> FiniteSystem:
    """The simple random walk on the integer lattice: each step goes to one of four neighbours with probability 1/4.

    The walk fails on an inner disc, and succeeds on the rim of an outer one. The rim consists of the cells from which a
    step could leave the outer disc, so the walk never overshoots. The state of (x, y) is the index of its cell in the
    square from ``-radius`` to ``radius``.

    Args:
        radius: The radius of the outer disc, a whole number of at most 1,000.
        unsafe_radius: The radius of the inner disc.
        start_radius: The walk starts uniformly among the cells inside the rim that are at least this far from the
            centre.

    Raises:
        EnvError: Unless ``0 <= unsafe_radius < start_radius <= radius - 1``.
    """
    if not (isinstance(radius, int) and 0 <= unsafe_radius < start_radius <= radius - 1 < _MAX_WALK_RADIUS):
        raise EnvError("Give 0 <= unsafe_radius < start_radius < radius, with a whole radius of at most 1,000.")
    x, y = np.abs(np.mgrid[-radius : radius + 1, -radius : radius + 1])
    distance = np.hypot(x, y)
    rim = np.maximum(np.hypot(x + 1, y), np.hypot(x, y + 1)) > radius
    rings = [distance > radius, rim, distance <= unsafe_radius, distance < start_radius]
    letters = np.select(rings, ["#", "G", "H", "."], "S")  # wall, goal, hole, floor; and otherwise a start
    grid = Grid(tuple(map("".join, letters)))
    # With a slip of 3/4, all four moves are the uniform step. Keep the first of them as the only action.
    walk = grid.transitions(0.75)[::4]
    return FiniteSystem(
        MDP(
            walk,
            grid.holds("H"),
            grid.holds("G"),
            initial=grid.holds("S"),
            terminal=grid.holds("#"),
            action_names=["step"],
            grid=grid,
        )
    )
