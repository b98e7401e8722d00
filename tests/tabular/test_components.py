"""Solving by strongly connected components, against exact fractions and closed forms; and when loops are compiled."""

import os
import subprocess
import sys
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from scipy import sparse

from safegym import tabular
from safegym.tabular.numerics import jit
from safegym.tabular.numerics.components import bound_reachability
from safegym.tabular.solvers import chains, reachability
from tests.oracles.tabular import Small, small_models

# Most weights are 0, so that there are several components, and end components among them.
sparse_models = small_models(weights=(0,) * 9 + (1, 1, 2, 7, 10**13, 10**200))


def as_stored(mdp):
    """The model whose probabilities are exactly the stored floats, over their sums."""
    P = mdp.P.toarray().reshape(mdp.n_states, mdp.n_actions, -1)
    return Small([[[Fraction(p) for p in row] for row in state] for state in P], None)


@settings(max_examples=100)
@given(sparse_models)
def test_the_bounds_hold_the_optimum_and_the_policy_with_no_tolerance(model):
    mdp = model.mdp()
    exact = as_stored(mdp)
    for maximize, target in ((False, exact.unsafe), (True, exact.goal)):
        is_target = np.arange(exact.size) == target
        bounds = bound_reachability(chains.available_choices(mdp), chains.taboo(mdp), is_target, 0.0, maximize, 99)
        by_policy = [exact.first(policy, target) for policy in exact.policies(exact.unsafe)]
        own = exact.first(np.eye(exact.actions)[bounds.policy % exact.actions], target)
        for state in np.flatnonzero(bounds.upper <= 1):
            optimum = (max if maximize else min)(values[state] for values in by_policy)
            upper = Fraction(bounds.upper[state])
            assert (upper == 0) == (optimum == 0)
            for value in (optimum, own[state]):
                assert upper - Fraction(bounds.width) <= value <= upper


@given(small_models(weights=(0,) * 9 + (1, 1, 2, 7, 10**6)))
def test_solved_and_open_states_together_give_the_optimum(model):
    odds = [(model.first(p, model.unsafe), model.first(p, model.goal)) for p in model.policies(model.unsafe)]
    least = [min(column) for column in zip(*(risk for risk, _ in odds), strict=True)]
    among_safest = np.max([np.array(goal, float) for risk, goal in odds if risk == least], axis=0)
    highest = np.max([np.array(goal, float) for _, goal in odds], axis=0)
    with mock.patch.object(reachability, "MAX_SMALL_STATES", 0):
        safest = tabular.safest_policy(model.mdp())
        best = tabular.reach_avoid(model.mdp())
        found = safest.risk, safest.odds.unsafe, safest.odds.goal, best.probability, best.odds.goal
    for values, expected in zip(found, (least, least, among_safest, highest, highest), strict=True):
        assert values == pytest.approx(np.array(expected, float), abs=1e-8)


def test_a_long_ladder_of_cycles_keeps_the_digits_of_tiny_probabilities():
    """Each rung is a cycle of two states, from which the next rung is reached with probability 1/3."""
    rungs = 700
    top = np.arange(rungs) * 2
    rows = np.concatenate([top, top, top + 1, top + 1])
    columns = np.concatenate([top + 1, np.full(rungs, 2 * rungs + 1), top, top + 2])
    P = sparse.csr_array((np.full(4 * rungs, 0.5), (rows, columns)), shape=(2 * rungs + 2,) * 2)
    risk = tabular.safety_function(tabular.MDP(P, [2 * rungs], [2 * rungs + 1]))[top]
    assert risk[100:] == pytest.approx(3.0 ** -np.arange(rungs - 100, 0, -1), rel=1e-8, abs=0)
    assert risk.min() > 0  # although 3^-700 underflows


def test_a_long_line_with_unavailable_actions_and_unsafe_transitions():
    """A step fails with probability 1e-6, or 1e-5 by the only action of an odd state."""
    length = 20_000
    states = np.arange(length)
    P = sparse.csr_array((np.ones(2 * length), (np.arange(2 * length), np.repeat(states + 1, 2))))
    P.resize(2 * length + 2, length + 1)
    failing = sparse.diags_array(np.tile([1e-5, 1e-6], length + 1)) @ P
    available = np.ones((length + 1, 2), bool)
    available[1::2, 1] = False
    failing = sparse.diags_array(available.ravel() * 1.0) @ failing
    mdp = tabular.MDP(P, goal=[length], unsafe_transitions=failing, available=available)
    survival = np.exp(length / 2 * (np.log1p(-1e-5) + np.log1p(-1e-6)))
    assert tabular.safest_policy(mdp).risk[0] == pytest.approx(1 - survival, abs=1e-10)
    best = tabular.reach_avoid(mdp)
    assert best.probability[0] == pytest.approx(survival, abs=1e-10)
    assert (best.actions[:length] == 1 - states % 2).all()


@pytest.mark.parametrize("goal", [0, 465, 899])
def test_the_sure_way_across_a_lattice_that_is_no_map_is_not_slow(goal):
    grid = tabular.MDP.from_map(["S" + "." * 29, *["." * 30] * 29])
    mdp = tabular.MDP(grid.P, goal=[goal])
    best = tabular.reach_avoid(mdp)
    assert (best.probability == 1).all()
    assert tabular.expected_cost(mdp, best).max() < 3 * 58  # the longest distance is 58 moves


def test_a_map_of_ten_thousand_cells_needs_no_compiler(tmp_path):
    code = """
import sys
from safegym import tabular
mdp = tabular.MDP.from_map(["H" + "." * 98 + "G"] * 100)
print(round(tabular.safety_function(mdp, "uniform")[33], 8), "numba" in sys.modules)
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    printed = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["0.66666667", "False"]  # the gambler's ruin


def test_a_loop_is_compiled_where_numba_has_no_folder_for_its_cache():
    assert jit.compile_loop(eval("lambda x: x + 1"))(1) == 2  # it has no source file, and so no folder
