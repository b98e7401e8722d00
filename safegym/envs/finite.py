"""A finite MDP as a system."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse

from safegym.envs.system import Step, System
from safegym.errors import EnvError
from safegym.mdp import MDP, Grid
from safegym.mdp.matrices import entry_rows
from safegym.mdp.toy_text import Outcomes
from safegym.specs import ReachAvoid

STEP_WEIGHT = 0.01
LISTED = 24
"""A default spec spells out sets of up to this many states."""
_COLOURS = {
    "floor": (238, 238, 232),
    "wall": (70, 70, 78),
    "unsafe": (205, 75, 60),
    "goal": (70, 165, 95),
    "agent": (40, 90, 200),
}


class FiniteSystem(System):
    """The observation is the state's index. An episode terminates at a goal, or in a state that no action leaves.

    Reward: 1 on reaching a goal, -1 for each unsafe event, and -0.01 times the MDP's cost.
    Info: ``cost`` is 1 on an unsafe event, ``is_success`` marks a goal, and ``step_cost`` is the MDP's cost.
    Start: the MDP's ``initial``; without one, state 0. An action that the state lacks stays put.
    """

    state_names = ("state",)

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.observation_space = spaces.Discrete(mdp.n_states)
        self.action_space = spaces.Discrete(mdp.n_actions)

    @cached_property
    def outcomes(self) -> Outcomes:
        mdp, size = self.mdp, self.mdp.n_states
        both = (
            mdp.P if mdp.unsafe_transitions is None else sparse.hstack([mdp.safe_transitions, mdp.unsafe_transitions])
        )
        both = both.tocsr()
        row, (fell, target) = entry_rows(both), np.divmod(both.indices.astype(np.int64), size)
        over = mdp.ends[row // mdp.n_actions]  # only an episode that starts there takes such a step
        target = np.where(over, row // mdp.n_actions, target)
        unsafe, goal = ((fell > 0) & ~over) | mdp.unsafe[target], mdp.goal[target]
        cost = np.where(over, 0.0, mdp.cost.ravel()[row])
        info = {"cost": unsafe * 1.0, "is_success": goal, "step_cost": cost}
        initial = mdp.start(0 if mdp.initial is None else None)
        return Outcomes(
            row, target, both.data, goal - info["cost"] - STEP_WEIGHT * cost, mdp.ends[target], initial, info
        )

    @cached_property
    def _draws(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where each row's outcomes begin, their running sums within the row, and the starts' running sums."""
        table = self.outcomes
        first = table.row.searchsorted(np.arange(self.mdp.P.shape[0] + 1))
        sums, rows, place = table.probability.copy(), np.arange(len(first) - 1), 1
        while (rows := rows[first[rows] + place < first[rows + 1]]).size:
            sums[first[rows] + place] += sums[first[rows] + place - 1]
            place += 1
        sums[first[1:] - 1] = np.inf
        assert table.initial is not None
        return first, sums, np.cumsum(table.initial)

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        sums = self._draws[2]
        return sums.searchsorted(rng.random((count, 1)) * sums[-1], "right")

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Step:
        action = actions[:, 0].astype(np.intp)
        if (wrong := (action != actions[:, 0]) | (action < 0) | (action >= self.mdp.n_actions)).any():
            raise EnvError(f"The action {actions[wrong][0, 0]} is not in {self.action_space}. Give one that is.")
        first, sums, _ = self._draws
        row, chance = states[:, 0] * self.mdp.n_actions + action, rng.random(len(states))
        low, high = first[row], first[row + 1] - 1
        for _ in range(int((high - low).max(initial=0)).bit_length()):
            middle = (low + high) >> 1
            beyond = chance >= sums[middle]
            low, high = np.where(beyond, middle + 1, low), np.where(beyond, high, middle)
        table = self.outcomes
        info = {key: values[low] for key, values in table.info.items()}
        return Step(table.next_state[low, None], table.reward[low], table.terminated[low], info)

    def default_spec(self) -> ReachAvoid:
        """Reach a goal with no unsafe event; with no goal, have no unsafe event."""
        mdp = self.mdp
        unsafe, goal = (np.flatnonzero(mask) for mask in (mdp.unsafe, mdp.goal))
        clauses = [f"state not in {unsafe.tolist()}"] if 0 < len(unsafe) <= LISTED else []
        if not clauses or mdp.unsafe_transitions is not None:
            clauses.append('info["cost"] == 0')
        safe: Any = " and ".join(clauses)
        if len(unsafe) > LISTED and (mdp.unsafe & ~mdp.ends).any():  # a start there must fail, and has no info
            safe = ReachAvoid(safe, horizon=0).safe & self._outside_unsafe
        if not goal.size:
            return ReachAvoid(safe, **self.entry.spec, on_termination="success")
        target = f"state in {goal.tolist()}" if len(goal) <= LISTED else 'info["is_success"]'
        return ReachAvoid(safe, target, **self.entry.spec)

    def _outside_unsafe(self, states: np.ndarray) -> np.ndarray:
        return ~self.mdp.unsafe[np.clip(states[:, 0].astype(np.intp), 0, self.mdp.n_states - 1)]

    def render(self, state: np.ndarray) -> np.ndarray:
        """One square a state: on the map if there is one, and otherwise in reading order."""
        mdp, side = self.mdp, int(np.ceil(np.sqrt(self.mdp.n_states)))
        height, width = mdp.grid.shape if mdp.grid else (-(-mdp.n_states // side), side)
        cells = np.full((height * width, 3), _COLOURS["wall"], np.uint8)
        open_ = ~mdp.grid.holds("#") if mdp.grid else np.ones(mdp.n_states, bool)
        for name, mask in (("floor", open_), ("unsafe", mdp.unsafe), ("goal", mdp.goal)):
            cells[np.flatnonzero(mask)] = _COLOURS[name]
        size = max(1, 192 // max(height, width)) * 2
        image = cells.reshape(height, width, 3).repeat(size, axis=0).repeat(size, axis=1)
        top, left = (size * place + size // 4 for place in divmod(int(state[0]), width))
        image[top : top + size - size // 2, left : left + size - size // 2] = _COLOURS["agent"]
        return image


def table(
    mdp: MDP | None = None,
    transitions: Sequence[Sequence[Any]] = (),
    states: Sequence[str] = (),
    actions: Sequence[str] = (),
    labels: Mapping[str, Any] | None = None,
) -> FiniteSystem:
    """The given ``mdp``, or else one from rows of (state, action, next state, probability) and names.

    The action ``"*"`` stands for every action, and a state with no row stays put. ``labels`` are keywords of ``MDP``.
    """
    if mdp is None:
        P = np.zeros((len(states), len(actions), len(states)))
        for state, action, target, probability in transitions:
            which = slice(None) if action == "*" else actions.index(action)
            P[states.index(state), which, states.index(target)] += probability
        idle = np.flatnonzero(~P.any(axis=(1, 2)))
        P[idle, :, idle] = 1
        mdp = MDP(P, state_names=states, action_names=actions, **(labels or {}))
    if not isinstance(mdp, MDP):
        raise EnvError(f"mdp is {mdp!r:.60}. Give a safegym.tabular.MDP with known probabilities.")
    return FiniteSystem(mdp)


def gridworld(map: str | Sequence[str], slip: float) -> FiniteSystem:
    """``map`` is its text, its rows or its file, and ``slip`` the chance of moving in another direction."""
    mdp = MDP.from_map(map, slip=slip)
    if mdp.initial is None:
        raise EnvError("The map has no start. Mark at least one cell with S.")
    return FiniteSystem(mdp)


def random_walk(radius: int, unsafe_radius: float, start_radius: float) -> FiniteSystem:
    """The simple walk on the plane's lattice, until it meets the rim of a disc or a smaller disc at its centre.

    The rim is the cells from which a step could leave the disc, so the walk never overshoots. It starts anywhere at
    least ``start_radius`` from the centre. The state of (x, y) is its cell in the square from -radius to radius.
    """
    if not (isinstance(radius, int) and 0 <= unsafe_radius < start_radius <= radius - 1 < 1_000):
        raise EnvError("Give 0 <= unsafe_radius < start_radius < radius, with a whole radius of at most 1,000.")
    x, y = np.abs(np.mgrid[-radius : radius + 1, -radius : radius + 1])
    distance, rim = np.hypot(x, y), np.maximum(np.hypot(x + 1, y), np.hypot(x, y + 1)) > radius
    rings = [distance > radius, rim, distance <= unsafe_radius, distance < start_radius]
    grid = Grid(tuple(map("".join, np.select(rings, ["#", "G", "H", "."], "S"))))
    walk = grid.transitions(0.75)[::4]
    return FiniteSystem(
        MDP(walk, grid.holds("H"), grid.holds("G"), initial=grid.holds("S"), action_names=["step"], grid=grid)
    )
