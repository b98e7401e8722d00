"""The least or the highest probability of reaching a target: by components first, and the rest as a shortest path."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from safegym.errors import LimitError
from safegym.tabular.numerics.choices import TINY, Choices
from safegym.tabular.numerics.components import bound_reachability
from safegym.tabular.numerics.graph import attractor, sure_to_exit
from safegym.tabular.numerics.linear import expected_total
from safegym.tabular.numerics.proof import ProvedOptimum
from safegym.tabular.numerics.shortest_path import ShortestPath

MAX_SMALL_STATES = 600
"""A model up to this size is solved as a whole."""
_GIANT_COMPONENT = 1 / 4
"""The search for components is given up at one with this share of the states, if its values are likely to differ."""


def reach_probability(
    moves: Choices,
    inside: np.ndarray,
    target: np.ndarray,
    *,
    exit_value: float = 0.0,
    maximize: bool = False,
    decompose: bool = True,
) -> ProvedOptimum:
    """The optimal probability that the first state outside a set is a target.

    Args:
        moves: An MDP or a chain on n states, with a row for each state inside.
        inside: ``(n,)`` booleans: the set.
        target: ``(n,)`` booleans, of states outside it.
        exit_value: 1 if an exit counts as a target, and otherwise 0.
        maximize: Seek the target, rather than avoid it.
        decompose: ``False`` if the states are known to form one large component, as those of a map do.

    Returns:
        The ``(n,)`` rows of an optimal policy, which mean nothing outside the set; the ``(n,)`` probabilities, which
        are 0 exactly where the true ones are; and their error bound.
    """
    if not inside.any():
        return ProvedOptimum(moves.first[:-1], target.astype(float), 0.0)
    bounds = None
    if decompose and moves.size > MAX_SMALL_STATES:
        has_both_ends = 0 < np.count_nonzero(target) < moves.size - np.count_nonzero(inside)
        giant = _GIANT_COMPONENT * moves.size if has_both_ends else moves.size
        bounds = bound_reachability(moves, inside, target, exit_value, maximize, int(giant))
    if bounds is None:
        policy = moves.first[:-1].astype(np.int64)
        values = target.astype(float)
        width = 0.0
        is_open = inside
    else:
        values, width, policy, n_open = bounds
        if not n_open:
            return ProvedOptimum(policy, values, width)
        is_open = values > 1
        values[is_open] = 0

    # The open states form a smaller problem, in which a move to a solved state is an exit with that state's value.
    hit = moves.mean(values) + exit_value * moves.exit
    if bounds is not None:  # a product with a small value may underflow
        hit = np.maximum(hit, np.minimum(TINY, moves.mean(values > 0)))
    if not maximize and np.array_equal(moves.owner, np.arange(moves.size)):  # a chain
        total, error = expected_total(moves, is_open, hit)
        return ProvedOptimum(policy, np.minimum(values + total, 1), width + error)
    rest, rows = moves.within(is_open)
    miss = moves.mean(np.where(is_open, 0, 1 - values)) + (1 - exit_value) * moves.exit
    best = (_highest if maximize else _least)(rest, hit[rows], miss[rows])
    policy[is_open] = rows[best.policy]
    values[is_open] = np.minimum(best.values, 1)
    return ProvedOptimum(policy, values, width + best.error)


def _least(choices: Choices, hit: np.ndarray, miss: np.ndarray) -> ProvedOptimum:
    """Minimise the probability of a hit. Each row exits with a ``hit`` or a ``miss``, at these probabilities."""
    # The graph alone separates the states where every policy may hit from those where one never does.
    exposed = attractor(choices, hit > 0, every=True)
    avoiding_rows = np.flatnonzero(~exposed.rows & ~exposed.states[choices.owner])
    to_safety = miss + choices.mean(~exposed.states)
    policy, values, error = _minimize(choices, exposed.states, True, hit, to_safety, cycles=False)
    policy[choices.owner[avoiding_rows]] = avoiding_rows
    return ProvedOptimum(policy, np.where(exposed.states, np.maximum(values, TINY), 0), error)


def _highest(choices: Choices, hit: np.ndarray, miss: np.ndarray) -> ProvedOptimum:
    """Maximise the probability of a hit, by minimising that of a miss over the policies that exit.

    A policy that never exits does not hit either, so leaving those out loses nothing.
    """
    otherwise = choices.first[:-1]
    # ``sure`` states can hit with probability 1, and ``possible`` ones with a probability over 0.
    sure_rows, sure_policy = sure_to_exit(choices, miss == 0)
    sure = sure_policy >= 0
    if choices.is_local or choices.size <= MAX_SMALL_STATES:  # the way that the graph picks may be very slow
        with suppress(LimitError):
            sure_policy = _minimize(choices, sure, sure_rows, np.ones(len(hit)), hit, check=False).policy
    possible = sure if sure.all() else attractor(choices, hit > 0).states
    if (possible == sure).all():
        return ProvedOptimum(np.where(sure, sure_policy, otherwise), sure.astype(float), 0.0)
    step_miss = miss + choices.mean(~possible)
    step_hit = hit + choices.mean(sure)
    policy, missed, error = _minimize(choices, possible & ~sure, True, step_miss, step_hit)
    values = np.where(possible, np.maximum(1 - missed, TINY), 0)
    policy = np.where(possible, policy, otherwise)
    return ProvedOptimum(np.where(sure, sure_policy, policy), values, error)


def _minimize(
    choices: Choices,
    states: np.ndarray,
    allowed: np.ndarray | bool,
    cost: np.ndarray,
    preferred: np.ndarray,
    check: bool = True,
    cycles: bool = True,
) -> ProvedOptimum:
    """Solve ``ShortestPath`` on a mask of states with the allowed rows. The other states get row 0 and value 0."""
    policy = np.zeros(len(states), np.int64)
    values = np.zeros(len(states))
    if not states.any():
        return ProvedOptimum(policy, values, 0.0)
    rows = np.arange(len(cost))
    if not (states.all() and np.all(allowed)):
        choices, rows = choices.within(states, allowed)
    best = ShortestPath(choices, preferred[rows], cycles=cycles).minimize(cost[rows], check=check)
    policy[states] = rows[best.policy]
    values[states] = best.values
    return ProvedOptimum(policy, values, best.error)
