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
from safegym.tabular.interval_mdp.model import UNSEEN, LearnedMDP
from safegym.tabular.learning.counting import OutcomeCounter
from safegym.tabular.learning.problem import DiscreteProblem, NumberedTablePolicy, Numbering
from safegym.tabular.policies import uniform
from safegym.transitions import Transitions

ROUNDS = 24
"""Exploration is planned again this many times, unless the next two limits on a round's mean steps call for others."""
MIN_ROUND_STEPS = 500
MAX_ROUND_STEPS = 2_000_000
_MIN_EPISODE_LENGTH = 200
_STEPS_PER_SIDE = 6
"""An episode may take this many times √S steps, which is the side of a square grid of S states."""

# These steer the exploration. They decide how tight the bounds become, never whether they hold.
_PSEUDOCOUNT = 0.25
"""Added to the count of each known outcome, so that what the support allows has some weight before it is seen."""
_MIN_EXPLORING_EPSILON = 0.1
_EPSILON_HALVING_VISITS = 20
"""While exploring, the probability of a random action is 1 in a new state, and 1/2 after this many visits."""
_MAX_PRACTICE_EPSILON = 0.25
_PRACTICE_DISCOUNT_LOSS = 0.04
"""While practising, a goal loses about this fraction of its value over a whole episode, so shorter ways win ties."""
_TIE = 1e-12
"""Actions whose values are within this fraction of the best are taken equally often."""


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
    """Learn an MDP with a confidence interval on each transition probability.

    Exploring enters unsafe states, so use it on a simulator. The bounds assume that the observation is a Markov state,
    and that a given support is right.

    Args:
        source: A discrete environment or its id, a ``Transitions`` log, or a log's path.
        steps: How many steps to take in an environment. A log is used in full.
        seed: Fixes the exploration. ``None`` draws a new one.
        confidence: The probability that all the intervals hold together.
        unsafe: States, or a condition as in a spec, where the environment does not name them.
        goal: In the same forms.
        support: The possible next states, which makes the bounds far tighter: an MDP, an array shaped like P that is
            not 0 where a move is possible, or ``True`` for the pattern of the env's own table.
        cost: ``(S, A)``, or ``"rewards"`` for minus the mean reward. By default the env's own, or 1 a step.
        env_kwargs: Passed to ``gymnasium.make`` if ``source`` is an id.

    Returns:
        A model for ``safety_bounds``, ``evaluate``, ``safest_policy``, ``reach_avoid`` and ``solve_constrained``.

    Raises:
        ArgumentError: If nothing says what is unsafe.
        DataError: If a log is not discrete, or a transition is seen that the support rules out.
        EnvError: If the environment's spaces are not discrete.
        LimitError: If there are too many pairs of a state and an action.
    """
    confidence = level("confidence", confidence)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_a_log(source)):
        source = Transitions.load(source)
    if isinstance(source, Transitions):
        return _from_log(source, confidence, unsafe, goal, support, cost)
    if isinstance(source, MDP):
        raise ArgumentError('learn takes an env or a log. To simulate an MDP, give "safegym/MDP-v0" with env_kwargs.')
    steps_left = whole_number("steps", steps)
    opened = open_env(source, env_kwargs=env_kwargs)
    with closing(opened.batch):
        counter = OutcomeCounter(DiscreteProblem.of_env(opened, unsafe, goal), support, cost)
    problem = counter.problem
    model = counter.model(confidence)
    length = int(max(_MIN_EPISODE_LENGTH, _STEPS_PER_SIDE * np.sqrt(model.n_states)))
    rounds = max(min(ROUNDS, steps // MIN_ROUND_STEPS), 2, steps // MAX_ROUND_STEPS)
    for number, round_seed in enumerate(stream(seed, "learn").generate_state(rounds).tolist()):
        # The first third of the rounds explore, and every third one after that. The others practise.
        exploring = number < rounds // 3 or number % 3 == 1
        size = steps_left // (rounds - number)
        if exploring and number < rounds - 1:  # a third of an even share, which leaves most steps for practice
            size //= 3
        if not size:
            continue
        policy = NumberedTablePolicy(problem, _plan(model, length, exploring))
        log = collect(
            source,
            policy,
            size,
            seed=round_seed,
            episode_length=length,
            env_kwargs=env_kwargs,
            progress=False,
            n_jobs=1,
        )
        counter.add(log)
        steps_left -= size
        model = counter.model(confidence)
    return model


def _plan(model: LearnedMDP, length: int, exploring: bool) -> np.ndarray:
    """Plan the next round's ε-greedy policy, by value iteration on the counts.

    A pair of which nothing is known is taken to be the best there is.

    Args:
        model: What has been learned so far.
        length: The most steps of an episode.
        exploring: Seek the pairs tried least. Otherwise practise the way to a goal that looks safest, which narrows the
            intervals that a safe policy's bound rests on.

    Returns:
        ``(S, A)`` probabilities.
    """
    outcomes = model.outcomes
    shape = model.available.shape
    tries = model.counts.ravel()
    if not tries.any():
        return uniform(model)
    weights = (outcomes.times + _PSEUDOCOUNT) * (outcomes.next_state != UNSEEN)
    totals = np.bincount(outcomes.row, weights, len(tries))
    probabilities = weights / np.maximum(totals, _PSEUDOCOUNT)[outcomes.row]
    onward = probabilities * ~(outcomes.goal | outcomes.terminated)
    if exploring:
        reward = 1 / np.sqrt(tries + 1.0)  # a count-based exploration bonus
        discount = 1 - 2 / length  # looks half an episode ahead
        optimistic_value = length / 2  # the value of a reward of 1 at every step
        # A round follows one plan, which would circle on the first new pair. So act at random where little is known.
        visits = model.counts.sum(axis=1, keepdims=True)
        epsilon = np.maximum(_MIN_EXPLORING_EPSILON, _EPSILON_HALVING_VISITS / (_EPSILON_HALVING_VISITS + visits))
    else:
        reward = np.bincount(outcomes.row, probabilities * (outcomes.goal & ~outcomes.unsafe), len(tries))
        onward = onward * ~outcomes.unsafe
        discount = 1 - _PRACTICE_DISCOUNT_LOSS / length
        optimistic_value = 1.0
        # The bound also rests on the pairs beside the way. This gives about two random actions along a way of √S steps.
        epsilon = np.minimum(_MAX_PRACTICE_EPSILON, 2 / np.sqrt(shape[0]))
    matrix = sparse.csr_array(
        (onward, (outcomes.row, np.maximum(outcomes.next_state, 0))), shape=model.template.P.shape
    )
    values = np.zeros(shape[0])
    for _ in range(length):
        q_values = np.where(totals > 0, reward + discount * (matrix @ values), optimistic_value)
        q_values = np.where(model.available, q_values.reshape(shape), -1)
        values = q_values.max(axis=1)
    best = q_values >= values[:, None] * (1 - _TIE)
    return (1 - epsilon) * best / best.sum(axis=1, keepdims=True) + epsilon * uniform(model)


def _is_a_log(text: str) -> bool:
    return os.path.isfile(text) or text.lower().endswith((".npz", ".csv"))


def _from_log(log: Transitions, confidence: float, unsafe: Any, goal: Any, support: Any, cost: Any) -> LearnedMDP:
    """``learn`` for a log, whose numbers of states and actions may have to be read off its values."""
    table = support if isinstance(support, MDP) else None
    if unsafe is None and table is None and {"cost", "is_success"} <= log.info.keys():  # as our envs write them
        unsafe = 'info["cost"] > 0'
        if goal is None:
            goal = 'info["is_success"]'
    sizes: tuple[int | None, int | None] = None, None
    if support is not None and not isinstance(support, bool):
        rows, size = (table.P if table else as_matrix(support, "support")).shape
        sizes = size, rows // size
    named = [_listed_states(given) for given in (unsafe, goal) if log.layout.size == 1]  # a safe log may lack them
    states, states_known = _numbering(
        log.layout, np.concatenate([log.states, log.next_states, *named]), sizes[0], "states"
    )
    actions = Numbering((1,), (0,))
    actions_known = True
    if log.actions is not None and log.action_layout is not None:
        actions, actions_known = _numbering(log.action_layout, log.actions, sizes[1], "actions")
    counter = OutcomeCounter(DiscreteProblem.of(log.layout, states, actions, table, unsafe, goal), support, cost)
    counter.add(log)
    if states_known and actions_known:
        return counter.model(confidence)
    # Sizes read off the samples are themselves random. So alpha is shared among the powers of 2 that they may be
    # under: b bits get 1 / (b (b + 1)) of it, which sums to 1 over all b.
    state_bits = states.size.bit_length()
    action_bits = actions.size.bit_length()
    share = 1 / (state_bits * (state_bits + 1) * action_bits * (action_bits + 1))
    return counter.model(confidence, share, size_factor=2)


def _listed_states(given: Any) -> np.ndarray:
    """``(k, 1)``: the states that ``unsafe=`` or ``goal=`` gives as whole numbers."""
    listed = given if isinstance(given, list | tuple | set | range | np.ndarray) else [given]
    return np.array([int(state) for state in listed if str(state).isdecimal()], int).reshape(-1, 1)


def _numbering(layout: Layout, values: np.ndarray, size: int | None, what: str) -> tuple[Numbering, bool]:
    """Number a log's states or actions: from its space, from a given size, or else from the largest value.

    Returns:
        The numbering, and whether its size is known rather than read off the samples.
    """
    if layout.discrete.all():
        return Numbering.of(layout, what), True
    if not ((values >= 0) & (values == np.floor(values)) & (values < 2**31)).all():
        raise DataError(f"The log's {what} are not whole numbers from 0 up. For continuous ones, use safegym.fit.")
    if size is not None and layout.size == 1:
        return Numbering((size,), (0,)), True
    return Numbering(tuple(int(top) + 1 for top in values.max(axis=0)), (0,) * layout.size), False
