"""The tables that finite environments publish."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from scipy import sparse

from safegym.errors import EnvError
from safegym.frames.layers import changing_wrapper
from safegym.mdp.grid import Grid
from safegym.mdp.model import MDP

_LEARN = "Learn a model from samples instead, with tabular.learn or tabular.td0_bounds."
_TAXI_MOVES = "south", "north", "east", "west", "pickup", "dropoff"


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Each thing that a step can return, as ``(n,)`` arrays. ``row`` is ``state * A + action``, ascending."""

    row: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    initial: np.ndarray | None
    info: Mapping[str, np.ndarray] = field(default_factory=dict)


def read_outcomes(base: Any) -> Outcomes:
    """From ``P[state][action]``, a list of (probability, next state, reward, terminated)."""
    name = type(base).__name__
    spaces = base.observation_space, base.action_space
    if not hasattr(base, "P") or not all(isinstance(s, gymnasium.spaces.Discrete) and s.start == 0 for s in spaces):
        raise EnvError(f"{name} publishes no transition table P over Discrete states and actions. {_LEARN}")
    if getattr(base, "fickle_passenger", False):
        raise EnvError(f"A fickle passenger changes the destination, which Taxi's table does not show. {_LEARN}")
    size, actions = (int(space.n) for space in spaces)
    try:
        entries = [(s * actions + a, *entry) for s in range(size) for a in range(actions) for entry in base.P[s][a]]
        row, probability, target, reward, terminated = np.array([e for e in entries if e[1] != 0], float).T
        if not ((target >= 0) & (target < size)).all():
            raise ValueError("a next state is out of range")
    except (LookupError, TypeError, ValueError) as error:
        raise EnvError(
            f"{name}.P is not a toy-text table: {error!r}. P[state][action] must list (probability, next state, "
            "reward, terminated)."
        ) from None
    initial = getattr(base, "initial_state_distrib", None)
    return Outcomes(row.astype(int), target.astype(int), probability, reward, terminated > 0, initial)


def read_env(
    env: Any,
    *,
    unsafe: Any = None,
    goal: Any = None,
    unsafe_reward: float | None = None,
    rewards: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
) -> MDP:
    """The MDP of an environment or its id. The time limit is no part of it.

    ``unsafe`` and ``goal`` replace the environment's own sets. A transition whose reward is at most ``unsafe_reward``
    is unsafe. The cost is 1 a step, or our environment's own; with ``rewards``, it is minus the expected reward.
    """
    if isinstance(env, str):
        try:
            env = gymnasium.make(env, **(env_kwargs or {}))
        except (gymnasium.error.Error, ImportError, TypeError, KeyError) as error:
            raise EnvError(f"Cannot make the environment {env}: {error}. Check its name and arguments.") from error
    if not isinstance(env, gymnasium.Env):
        raise EnvError(f"{env!r:.80} is not an environment. Give an id, or one Gymnasium env.")
    if wrapper := changing_wrapper(env):
        raise EnvError(
            f"The environment is under {wrapper}, which may change its transitions. If it does not, pass "
            f"env.unwrapped. {_LEARN}"
        )
    base: Any = env.unwrapped
    own = getattr(getattr(base, "system", None), "mdp", None)
    table = read_outcomes(base) if own is None else base.system.outcomes
    shape = int(base.observation_space.n), int(base.action_space.n)
    given = {key: states for key, states in (("unsafe", unsafe), ("goal", goal)) if states is not None}
    if rewards:
        given["cost"] = -np.bincount(table.row, table.probability * table.reward, shape[0] * shape[1])
    if own is not None and unsafe_reward is None:
        return own.replace(**given) if given else own

    ends = _ends(table, shape)
    live = ~ends[table.row // shape[1]]

    def matrix(kept: np.ndarray) -> sparse.csr_array:
        entries = table.probability[kept], (table.row[kept], table.next_state[kept])
        return sparse.csr_array(entries, shape=(shape[0] * shape[1], shape[0]))

    known = _stock_labels(base, ends) if own is None else {"unsafe": own.unsafe, "goal": own.goal, "cost": own.cost}
    stock_reward = known.pop("unsafe_reward", None)
    unsafe_reward = stock_reward if unsafe_reward is None else unsafe_reward
    if not known and unsafe is None and goal is None and unsafe_reward is None:
        raise EnvError(f"{type(base).__name__} does not say which states are unsafe or goals. Give unsafe= and goal=.")
    loops = sparse.kron(sparse.diags_array(ends * 1.0), np.ones((shape[1], 1)), format="csr")
    hazard = None if unsafe_reward is None else matrix(live & (table.reward <= unsafe_reward))
    known |= {"initial": table.initial, "unsafe_transitions": hazard, "unsafe_reward": unsafe_reward}
    mdp = MDP(matrix(live) + loops, **known | given)
    mdp.source = table
    return mdp


def _ends(table: Outcomes, shape: tuple[int, int]) -> np.ndarray:
    """The states where an episode ends. Their own rows are never played, whatever they hold."""
    from scipy.sparse.csgraph import breadth_first_order

    size, source = shape[0], table.row // shape[1]
    ends = np.bincount(table.next_state[table.terminated], minlength=size) > 0
    starts = np.flatnonzero(~ends if table.initial is None else table.initial)
    going = ~table.terminated & ~ends[source]
    edges = np.append(source[going], np.full(len(starts), size)), np.append(table.next_state[going], starts)
    graph = sparse.csr_array((np.ones(len(edges[0])), edges), shape=(size + 1, size + 1))
    entered = np.zeros(size + 1, bool)
    entered[breadth_first_order(graph, size, return_predecessors=False)] = True
    leaves = np.bincount(source[table.next_state != source], minlength=size) > 0
    if (mixed := np.flatnonzero(entered[:size] & ends & leaves)).size:
        raise EnvError(f"In state {mixed[0]}, some episodes end and others go on, which no MDP state can do. {_LEARN}")
    return ends


def _stock_labels(base: Any, ends: np.ndarray) -> dict[str, Any]:
    families = {kind.__name__ for kind in type(base).__mro__ if kind.__module__.startswith("gymnasium.envs.toy_text")}
    if "FrozenLakeEnv" in families:
        grid = Grid(tuple(b"".join(row).decode().replace("F", ".") for row in base.desc))
        return {"unsafe": grid.holds("H"), "goal": grid.holds("G"), "grid": grid, "action_names": grid.moves}
    if "CliffWalkingEnv" in families:
        cells = np.where(ends, "G", np.where(base._cliff.ravel(), "C", "."))
        cells[base.start_state_index] = "S"
        grid = Grid(tuple(map("".join, cells.reshape(base.shape))), ("up", "right", "down", "left"))
        return {"goal": ends, "unsafe_reward": -100, "grid": grid, "action_names": grid.moves}
    return {"goal": ends, "action_names": _TAXI_MOVES} if "TaxiEnv" in families else {}
