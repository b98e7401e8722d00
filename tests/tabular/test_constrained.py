import numpy as np
import pytest
from matplotlib.figure import Figure

from safegym import tabular
from safegym.tabular import MDP
from tests.envs.toy_text import CLIFF_WALKING
from tests.oracles.tabular import holey_grid, plain_lp, random_model


@pytest.mark.parametrize("make", [lambda: holey_grid(9, 2, 0.1), lambda: holey_grid(22, 3), lambda: random_model(500)])
def test_the_optimum_is_the_lps(make):
    mdp = make()
    limit = tabular.safest_policy(mdp).risk @ mdp.initial + 0.03
    result = tabular.solve_constrained(mdp, limit)
    assert result.cost == pytest.approx(plain_lp(mdp, limit).fun, rel=2e-6)
    assert tabular.safety_function(mdp, result.policy) @ mdp.initial == pytest.approx(limit, abs=1e-10)
    assert result.policy.sum(axis=1) == pytest.approx(1)
    assert (result.measures.before * mdp.cost).sum() == pytest.approx(result.cost)
    assert result.measures.first_hit @ mdp.unsafe == pytest.approx(result.risk)


def test_a_limit_at_the_least_risk_is_met():
    mdp = holey_grid(15, 1, 0.06)
    least = tabular.safest_policy(mdp).risk[0]
    assert tabular.solve_constrained(mdp, least).risk == pytest.approx(least, abs=1e-9)
    with pytest.raises(tabular.InfeasibleError) as caught:
        tabular.solve_constrained(mdp, least * 0.999)
    assert caught.value.least_risk == pytest.approx(least, abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_several_constraints(seed):
    mdp = random_model(150, seed)
    rng = np.random.default_rng(seed)
    fuel = rng.random((2, *mdp.cost.shape))
    limit = tabular.safest_policy(mdp).risk[-1] + 0.15
    free = tabular.solve_constrained(mdp, limit)
    budgets = [(each, 0.9 * (free.measures.before * each).sum()) for each in fuel]
    result = tabular.solve_constrained(mdp, limit, budgets=budgets)
    assert free.cost < result.cost == pytest.approx(plain_lp(mdp, limit, budgets=budgets).fun, rel=1e-6)
    assert all((result.measures.before * each).sum() <= most + 1e-8 for each, most in budgets)
    with pytest.raises(tabular.InfeasibleError, match="together"):
        tabular.solve_constrained(mdp, limit, budgets=[(fuel[0], 1e-3)])


def test_an_impossible_budget_beside_a_goal_is_refused():
    """The nearest hole is two steps away and the goal is further, so no episode fits a budget of one step."""
    mdp = MDP.from_map(["S..~.", ".H...", "...H.", "~...G"])
    with pytest.raises(tabular.InfeasibleError, match="together"):
        tabular.solve_constrained(mdp, 0.3, min_goal=0.99, budgets=[(1.0, 1)])


def quitting():
    """Give up for free, gamble for 1, or walk for 10."""
    P = np.zeros((4, 3, 4))
    P[0, 0, 3] = 1
    P[0, 1, 1:3] = 0.5
    P[0, 2, 2] = 1
    P[3, :, 3] = 1
    return MDP(P, [1], [2], np.tile([0, 1, 10], (4, 1)), 0)


def test_min_goal_and_unsafe_cost():
    assert tabular.solve_constrained(quitting(), 0.1).cost == 0
    result = tabular.solve_constrained(quitting(), 0.1, min_goal=0.6)
    assert result.policy[0] == pytest.approx([0.3, 0.2, 0.5]) and result.cost == pytest.approx(5.2)
    assert tabular.solve_constrained(quitting(), 0.1, min_goal=0.6, unsafe_cost=4).cost == pytest.approx(5.6)
    assert tabular.solve_constrained(quitting(), 0.1, min_goal=0.6, unsafe_cost=100).risk == pytest.approx(0)
    assert tabular.solve_constrained(quitting(), 0, min_goal=1).cost == pytest.approx(10)


def cycle(there, back, start=0):
    """States 0 and 1 lead to each other, or for 5 to the goal. State 2 cannot reach them."""
    P = np.zeros((4, 2, 4))
    P[0, 0, 1] = P[1, 0, 0] = P[:2, 1, 3] = P[2, :, 3] = 1
    return MDP(P, [], [3], [[there, 5], [back, 5], [1, 2], [0, 0]], start)


def test_cycles():
    with pytest.raises(tabular.UnboundedError, match="negative cost"):
        tabular.solve_constrained(cycle(-2, 1), 0.1)
    unreached = tabular.solve_constrained(cycle(-2, 1, start=2), 0.1)
    assert unreached.cost == pytest.approx(1) and unreached.policy.sum(axis=1).tolist() == [1] * 4
    assert tabular.solve_constrained(cycle(0, 0), 0.1).cost == pytest.approx(5)
    assert tabular.solve_constrained(cycle(-1, 1), 0.1).cost == pytest.approx(4)
    assert tabular.solve_constrained(cycle(-1, 3), 0.1).cost == pytest.approx(4)


def test_no_policy_ends():
    with pytest.raises(tabular.InfeasibleError, match="sure to end"):
        tabular.solve_constrained(MDP([[0, 1], [1, 0]], initial=0), 1)


def test_a_tiny_risk_is_not_zero():
    P = np.zeros((3, 2, 3))
    P[0, 0, 1:] = (1e-20, 1)
    P[0, 1, 2] = 1
    mdp = MDP(P, [1], [2], np.tile([1, 2], (3, 1)), 0)
    assert tabular.solve_constrained(mdp, 0).cost == 2
    assert tabular.solve_constrained(mdp, 5e-21).cost == pytest.approx(1.5)


def test_the_cliff_is_a_transition():
    mdp = MDP.from_env(CLIFF_WALKING)
    assert tabular.solve_constrained(mdp, 0).cost == pytest.approx(13)
    assert tabular.safety_function(mdp, np.ones(48, int))[36] == 1


def test_the_frontier_is_the_least_cost_for_every_limit():
    mdp = MDP.from_env("FrozenLake8x8-v1")
    curve = tabular.frontier(mdp, points=400)
    assert curve.complete and curve.risk[0] == 0
    for limit in (0, 0.003, 0.2, 0.77, 1):
        assert np.interp(limit, curve.risk, curve.cost) == pytest.approx(plain_lp(mdp, limit).fun, rel=1e-6)
    assert tabular.frontier(mdp, points=3).cost[0] == pytest.approx(curve.cost[0])
    assert curve.plot(Figure().subplots()).lines[0].get_xdata().tolist() == curve.risk.tolist()


@pytest.mark.parametrize("limit", [0.3, 1.0])
def test_rounding_does_not_break_a_tie_at_the_limit(limit):
    """Every action has the same risk, reached through loops that round differently."""
    stay = np.random.default_rng(0).random(40)
    P = np.zeros((4, 40, 4))
    P[0, :, 3] = stay
    P[0, :, 1] = (1 - stay) * limit
    P[0, :, 2] = (1 - stay) * (1 - limit)
    P[3, :, 0] = 1
    for cheapest in range(0, 40, 4):
        cost = np.zeros((4, 40))
        cost[0] = np.arange(40) != cheapest
        assert tabular.solve_constrained(MDP(P, [1], [2], cost, 0), limit).cost == 0
