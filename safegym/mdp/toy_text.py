"""The tables that finite environments publish."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from scipy import sparse

from safegym.errors import EnvError
from safegym.frames.layers import changing_wrapper
from safegym.mdp.grid import Grid

_LEARN = "Learn a model from samples instead, with tabular.learn or tabular.td0_bounds."
_TAXI_MOVES = "south", "north", "east", "west", "pickup", "dropoff"
_CLIFF_REWARD = -100
"""What CliffWalking pays for a fall, after which the episode goes on from the start."""


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Every result that a step of a finite environment can have, as ``(n,)`` arrays.

    Attributes:
        row: ``state * A + action``, ascending.
        next_state: Where the step leads.
        probability: That of this outcome, given the state and the action.
        reward: What the step pays.
        terminated: Whether it ends the episode.
        initial: The ``(S,)`` start distribution, if it is known.
        info: The values that the step puts in ``info``, by key.
    """

    row: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    initial: np.ndarray | None
    info: Mapping[str, np.ndarray] = field(default_factory=dict)


class EnvTable(NamedTuple):
    """What ``MDP.from_env`` builds its model from.

    Attributes:
        arguments: Keyword arguments of ``MDP``; or, with ``own_mdp``, the changes to make to that.
        outcomes: The environment's transitions, with their rewards.
        own_mdp: The ``MDP`` that a safegym environment holds, if its transitions serve as they are.
    """

    arguments: dict[str, Any]
    outcomes: Outcomes
    own_mdp: Any = None


def read_outcomes(base: Any) -> Outcomes:
    """Read a toy-text table.

    Args:
        base: An unwrapped environment, whose ``P[state][action]`` lists (probability, next state, reward, terminated).

    Returns:
        The outcomes whose probability is not 0.

    Raises:
        EnvError: If there is no such table, or it does not describe the environment.
    """
    name = type(base).__name__
    spaces = base.observation_space, base.action_space
    if not hasattr(base, "P") or not all(isinstance(s, gymnasium.spaces.Discrete) and s.start == 0 for s in spaces):
        raise EnvError(f"{name} publishes no transition table P over Discrete states and actions. {_LEARN}")
    if getattr(base, "fickle_passenger", False):
        raise EnvError(f"A fickle passenger changes the destination, which Taxi's table does not show. {_LEARN}")
    n_states = int(base.observation_space.n)
    n_actions = int(base.action_space.n)
    try:
        entries = [
            (state * n_actions + action, *entry)
            for state in range(n_states)
            for action in range(n_actions)
            for entry in base.P[state][action]
        ]
        possible = [entry for entry in entries if entry[1] != 0]
        row, probability, target, reward, terminated = np.array(possible, float).T
        if not ((target >= 0) & (target < n_states)).all():
            raise ValueError("a next state is out of range")
    except (LookupError, TypeError, ValueError) as error:
        raise EnvError(
            f"{name}.P is not a toy-text table: {error!r}. P[state][action] must list (probability, next state, "
            "reward, terminated)."
        ) from None
    initial = getattr(base, "initial_state_distrib", None)
    return Outcomes(row.astype(int), target.astype(int), probability, reward, terminated > 0, initial)


def _unwrapped(env: Any, env_kwargs: Mapping[str, Any] | None) -> Any:
    """The innermost environment of an instance or an id, unless a wrapper may change its transitions."""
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
    return env.unwrapped


def read_env(
    env: Any,
    *,
    unsafe: Any,
    goal: Any,
    unsafe_reward: float | None,
    rewards: bool,
    env_kwargs: Mapping[str, Any] | None,
) -> EnvTable:
    """Read an environment's transitions and labels. ``MDP.from_env`` describes the arguments and the errors."""
    base = _unwrapped(env, env_kwargs)
    own_mdp = getattr(getattr(base, "system", None), "mdp", None)
    outcomes = read_outcomes(base) if own_mdp is None else base.system.outcomes
    n_states = int(base.observation_space.n)
    n_actions = int(base.action_space.n)
    overrides = {key: states for key, states in (("unsafe", unsafe), ("goal", goal)) if states is not None}
    if rewards:
        overrides["cost"] = -np.bincount(outcomes.row, outcomes.probability * outcomes.reward, n_states * n_actions)
    if own_mdp is not None and unsafe_reward is None:
        return EnvTable(overrides, outcomes, own_mdp)

    terminal = _terminal_states(outcomes, n_states, n_actions)
    is_played = ~terminal[outcomes.row // n_actions]

    def matrix(kept: np.ndarray) -> sparse.csr_array:
        entries = outcomes.probability[kept], (outcomes.row[kept], outcomes.next_state[kept])
        return sparse.csr_array(entries, shape=(n_states * n_actions, n_states))

    if own_mdp is None:
        arguments = _toy_text_labels(base, terminal)
    else:
        arguments = {"unsafe": own_mdp.unsafe, "goal": own_mdp.goal, "cost": own_mdp.cost}
    default_unsafe_reward = arguments.pop("unsafe_reward", None)
    if unsafe_reward is None:
        unsafe_reward = default_unsafe_reward
    if not arguments and unsafe is None and goal is None and unsafe_reward is None:
        raise EnvError(f"{type(base).__name__} does not say which states are unsafe or goals. Give unsafe= and goal=.")
    self_loops = sparse.kron(sparse.diags_array(terminal * 1.0), np.ones((n_actions, 1)), format="csr")
    arguments["P"] = matrix(is_played) + self_loops
    arguments["initial"] = outcomes.initial
    arguments["terminal"] = terminal if own_mdp is None else own_mdp.terminal
    if unsafe_reward is not None:
        arguments["unsafe_reward"] = unsafe_reward
        arguments["unsafe_transitions"] = matrix(is_played & (outcomes.reward <= unsafe_reward))
    return EnvTable(arguments | overrides, outcomes)


def _terminal_states(outcomes: Outcomes, n_states: int, n_actions: int) -> np.ndarray:
    """``(S,)`` booleans: the states where an episode ends. Their own rows are never played, whatever they hold.

    Raises:
        EnvError: If an episode can also enter such a state without terminating, and leave it again.
    """
    from scipy.sparse.csgraph import breadth_first_order

    source = outcomes.row // n_actions
    terminal = np.bincount(outcomes.next_state[outcomes.terminated], minlength=n_states) > 0
    starts = np.flatnonzero(~terminal if outcomes.initial is None else outcomes.initial)
    continues = ~outcomes.terminated & ~terminal[source]
    root = n_states  # an extra node with an edge to each start, so that one search covers them all
    tails = np.append(source[continues], np.full(len(starts), root))
    heads = np.append(outcomes.next_state[continues], starts)
    graph = sparse.csr_array((np.ones(len(tails)), (tails, heads)), shape=(n_states + 1, n_states + 1))
    entered = np.zeros(n_states + 1, bool)
    entered[breadth_first_order(graph, root, return_predecessors=False)] = True
    can_leave = np.bincount(source[outcomes.next_state != source], minlength=n_states) > 0
    if (mixed := np.flatnonzero(entered[:n_states] & terminal & can_leave)).size:
        raise EnvError(f"In state {mixed[0]}, some episodes end and others go on, which no MDP state can do. {_LEARN}")
    return terminal


def _toy_text_labels(base: Any, ends: np.ndarray) -> dict[str, Any]:
    """The arguments of ``MDP`` that label Gymnasium's own environments and their subclasses; none for others."""
    families = {kind.__name__ for kind in type(base).__mro__ if kind.__module__.startswith("gymnasium.envs.toy_text")}
    if "FrozenLakeEnv" in families:
        grid = Grid(tuple(b"".join(row).decode().replace("F", ".") for row in base.desc))
        return {"unsafe": grid.holds("H"), "goal": grid.holds("G"), "grid": grid, "action_names": grid.moves}
    if "CliffWalkingEnv" in families:
        cells = np.where(ends, "G", np.where(base._cliff.ravel(), "C", "."))
        cells[base.start_state_index] = "S"
        grid = Grid(tuple(map("".join, cells.reshape(base.shape))), ("up", "right", "down", "left"))
        return {"goal": ends, "unsafe_reward": _CLIFF_REWARD, "grid": grid, "action_names": grid.moves}
    return {"goal": ends, "action_names": _TAXI_MOVES} if "TaxiEnv" in families else {}
