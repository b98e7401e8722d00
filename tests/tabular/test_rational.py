"""Small random models, with probabilities down to 1e-13, against exact rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safegym import tabular
from tests.oracles.tabular import cheapest, small_models


def close(values, exact):
    return np.asarray(values) == pytest.approx(np.array(exact, float), abs=1e-8, rel=1e-8)


@given(small_models(), st.integers(0, 99))
def test_a_policy_has_its_exact_odds_and_cost(model, seed):
    table = np.random.default_rng(seed).choice([0.0, 0.25, 1.0], (model.size, 1))
    table = np.hstack([table, 1 - table]) if model.actions == 2 else np.ones((model.size, 1))
    unsafe = model.first(table, model.unsafe)
    goal = model.first(table, model.goal)
    mdp = model.mdp()
    assert close(tabular.safety_function(mdp, table), unsafe)
    odds = tabular.evaluate(mdp, table).odds
    assert close(odds.goal, goal)
    assert close(odds.never, [1 - u - g for u, g in zip(unsafe, goal, strict=True)])
    low, high = tabular.safety_bounds(mdp, table)
    assert all(lo - 1e-15 <= exact <= hi + 1e-15 for lo, exact, hi in zip(low, unsafe, high, strict=True))
    cost = model.cost_from_start(table, table)
    assert close(tabular.expected_cost(mdp, table)[0], np.inf if cost is None else cost)


@given(small_models())
def test_the_safest_and_the_likeliest_policy_are_optimal(model):
    odds = [(model.first(p, model.unsafe), model.first(p, model.goal)) for p in model.policies(model.unsafe)]
    least = [min(column) for column in zip(*(risk for risk, _ in odds), strict=True)]
    safest = tabular.safest_policy(model.mdp())
    assert close(safest.risk, least)
    assert close(model.first(safest.policy, model.unsafe), least)
    among_safest = np.max([np.array(goal, float) for risk, goal in odds if risk == least], axis=0)
    assert (np.array(model.first(safest.policy, model.goal), float) >= among_safest - 1e-8).all()

    highest = np.max([np.array(goal, float) for _, goal in odds], axis=0)
    best = tabular.reach_avoid(model.mdp())
    assert close(best.probability, highest)
    assert close(np.array(model.first(best.policy, model.goal), float), highest)


@given(small_models(most=5, weights=(0, 0, 0, 1, 1, 2, 7, 1000)), st.sampled_from([0, 0.001, 0.125, 0.3, 0.5, 0.9, 1]))
def test_the_constrained_policy_is_optimal_and_achieves_what_it_reports(model, limit):
    corners = model.corners()
    best = cheapest(corners, Fraction(str(limit)))
    if best is None:
        with pytest.raises(tabular.InfeasibleError) as caught:
            tabular.solve_constrained(model.mdp(), limit)
        assert not corners or close(caught.value.least_risk, min(corners)[0])
        return
    result = tabular.solve_constrained(model.mdp(), limit)
    assert close(result.cost, best)
    assert result.risk <= limit
    assert close(result.risk, model.first(result.policy, model.unsafe)[0])
    assert close(result.cost, model.cost_from_start(result.policy, result.recovery))
