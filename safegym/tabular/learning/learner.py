"""Learning a model with intervals, by exploring an environment or from a log."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
from scipy import sparse

from safegym.arguments import level, whole_number
from safegym.errors import ArgumentError, DataError
from safegym.frames import Layout
from safegym.mdp import MDP
from safegym.mdp.matrices import as_matrix
from safegym.rollouts import collect, open_env
from safegym.rollouts.seeds import stream
from safegym.tabular.learning.counting import Counter
from safegym.tabular.learning.model import UNSEEN, LearnedMDP
from safegym.tabular.learning.world import Numbered, Numbering, World
from safegym.tabular.policies import uniform
from safegym.transitions import Transitions

ROUNDS = 24
MAX_ROUND = 2_000_000


def learn(
    source: Any,
    steps: int = 200_000,
    *,
    seed: int | None = 0,
    confidence: float = 0.95,
    unsafe: Any = None,
    goal: Any = None,
    support: Any = None,
    cost: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> LearnedMDP:
    """An MDP with an interval on each probability, from ``steps`` steps of an environment, or from all of a log.

    Exploring enters unsafe states, so use it on a simulator.

    Args:
        source: An environment or its id, a ``Transitions`` log, or a log's path.
        unsafe, goal: States, or conditions as in a spec, where the environment does not name them.
        support: The possible next states, which makes the bounds far tighter: an MDP, an array shaped like P that is
            not 0 where a move is possible, or ``True`` for the pattern of the env's own table.
        cost: ``(S, A)``, or ``"rewards"`` for minus the mean reward. By default the env's own, or 1 a step.
    """
    confidence = level("confidence", confidence)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_a_log(source)):
        source = Transitions.load(source)
    if isinstance(source, Transitions):
        return _from_log(source, confidence, unsafe, goal, support, cost)
    if isinstance(source, MDP):
        raise ArgumentError('learn takes an env or a log. To simulate an MDP, give "safegym/MDP-v0" with env_kwargs.')
    left = whole_number("steps", steps)
    opened = open_env(source, env_kwargs=env_kwargs)
    with closing(opened.batch):
        counter = Counter(World.of_env(opened, unsafe, goal), support, cost)
    world, model = counter.world, counter.model(confidence)
    length = int(max(200, 6 * np.sqrt(model.n_states)))
    rounds = max(min(ROUNDS, steps // 500), 2, steps // MAX_ROUND)
    for number, word in enumerate(stream(seed, "learn").generate_state(rounds).tolist()):
        curious = number < rounds // 3 or number % 3 == 1
        if size := left if number == rounds - 1 else left // (rounds - number) // (3 if curious else 1):
            policy = Numbered(world, _plan(model, length, curious))
            options: dict[str, Any] = {
                "episode_length": length,
                "env_kwargs": env_kwargs,
                "progress": False,
                "n_jobs": 1,
            }
            counter.add(collect(source, policy, size, seed=word, **options))
            left, model = left - size, counter.model(confidence)
    return model


def _plan(model: LearnedMDP, length: int, curious: bool) -> np.ndarray:
    """A policy that seeks the pairs tried least, or else one that practises the way that looks safest.

    Practice narrows the intervals that a safe policy's bound rests on. What the support allows keeps a little
    weight until it is tried, and a pair of which nothing is known is taken to be the best there is.
    """
    outcomes, shape, tries = model.outcomes, model.available.shape, model.counts.ravel()
    if not tries.any():
        return uniform(model)
    weights = (outcomes.times + 0.25) * (outcomes.next_state != UNSEEN)
    totals = np.bincount(outcomes.row, weights, len(tries))
    chances = weights / np.maximum(totals, 0.25)[outcomes.row]
    onward = chances * ~(outcomes.goal | outcomes.terminated)
    if curious:
        reward, discount, highest = 1 / np.sqrt(tries + 1.0), 1 - 2 / length, length / 2
        # A round follows one plan, which would circle on the first new pair. So wander where little is known.
        noise = np.maximum(0.1, 20 / (20 + model.counts.sum(axis=1, keepdims=True)))
    else:
        reward = np.bincount(outcomes.row, chances * (outcomes.goal & ~outcomes.unsafe), len(tries))
        onward, discount, highest = onward * ~outcomes.unsafe, 1 - 0.04 / length, 1.0
        # The bound also rests on the pairs beside the way. A longer way can afford fewer strays.
        noise = np.minimum(0.25, 2 / np.sqrt(shape[0]))
    matrix = sparse.csr_array((onward, (outcomes.row, np.maximum(outcomes.next_state, 0))), shape=model.frame.P.shape)
    values = np.zeros(shape[0])
    for _ in range(length):
        options = np.where(totals > 0, reward + discount * (matrix @ values), highest)
        options = np.where(model.available, options.reshape(shape), -1)
        values = options.max(axis=1)
    best = options >= values[:, None] * (1 - 1e-12)
    return (1 - noise) * best / best.sum(axis=1, keepdims=True) + noise * uniform(model)


def _is_a_log(text: str) -> bool:
    return os.path.isfile(text) or text.lower().endswith((".npz", ".csv"))


def _from_log(log: Transitions, confidence: float, unsafe: Any, goal: Any, support: Any, cost: Any) -> LearnedMDP:
    table = support if isinstance(support, MDP) else None
    if unsafe is None and table is None and {"cost", "is_success"} <= log.info.keys():  # as our envs write them
        unsafe, goal = 'info["cost"] > 0', 'info["is_success"]' if goal is None else goal
    sizes: tuple[int | None, int | None] = None, None
    if support is not None and not isinstance(support, bool):
        rows, size = (table.P if table else as_matrix(support, "support")).shape
        sizes = size, rows // size
    named = [_listed_states(given) for given in (unsafe, goal) if log.layout.size == 1]  # a safe log may lack them
    states, told = _numbering(log.layout, np.concatenate([log.states, log.next_states, *named]), sizes[0], "states")
    actions, also_told = Numbering((1,), (0,)), True
    if log.actions is not None and log.action_layout is not None:
        actions, also_told = _numbering(log.action_layout, log.actions, sizes[1], "actions")
    counter = Counter(World.of(log.layout, states, actions, table, unsafe, goal), support, cost)
    counter.add(log)
    if told and also_told:
        return counter.model(confidence)
    # Sizes read off the samples are themselves random. So share the risk among the powers of 2 that they may be under.
    state_bits, action_bits = states.size.bit_length(), actions.size.bit_length()
    return counter.model(confidence, 1 / (state_bits * (state_bits + 1) * action_bits * (action_bits + 1)), 2)


def _listed_states(given: Any) -> np.ndarray:
    """``(k, 1)``: the whole numbers among them."""
    listed = given if isinstance(given, list | tuple | set | range | np.ndarray) else [given]
    return np.array([int(state) for state in listed if str(state).isdecimal()], int).reshape(-1, 1)


def _numbering(layout: Layout, values: np.ndarray, size: int | None, what: str) -> tuple[Numbering, bool]:
    """From the log's space, a given size, or else the largest value; and whether it was one of the first two."""
    if layout.discrete.all():
        return Numbering.of(layout, what), True
    if not ((values >= 0) & (values == np.floor(values)) & (values < 2**31)).all():
        raise DataError(f"The log's {what} are not whole numbers from 0 up. For continuous ones, use safegym.fit.")
    if size is not None and layout.size == 1:
        return Numbering((size,), (0,)), True
    return Numbering(tuple(int(top) + 1 for top in values.max(axis=0)), (0,) * layout.size), False
