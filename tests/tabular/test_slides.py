"""The values that the slides print, and the places where their methods go wrong."""

import numpy as np
import pytest

import safegym as sg
from safegym import tabular
from safegym.tabular import MDP

PROXY = tabular.ProxySet(["4", "5", "6", "7"], lower=[0.3, 0.15, 0.5, 0.35], upper=[0.7, 0.5, 0.8, 0.7])


def exactly(value):
    return pytest.approx(value, abs=1e-9)


def test_dirichlet_problem():
    mdp = MDP.from_env("safegym/Dirichlet-v0")
    expected = exactly([2 / 21, 1 / 6, 1, 0, 0])
    assert tabular.safety_function(mdp) == expected
    assert tabular.green_kernel(mdp) @ tabular.one_step_risk(mdp) + mdp.unsafe == expected
    assert tabular.iterate_safety(mdp, steps=200, start=0.77) == expected
    assert tabular.iterate_safety(mdp, steps=2)[:2] == exactly([0.04, 0.14])


def test_green_kernel_and_resolvent_are_the_inverses():
    mdp = MDP.from_env("safegym/Dirichlet-v0")
    P = mdp.P.toarray()
    green = tabular.green_kernel(mdp)
    expected = np.zeros((5, 5))
    expected[:2, :2] = np.linalg.inv(np.eye(2) - P[:2, :2])
    assert green.matrix() == exactly(expected)
    assert mdp.initial @ green == exactly(expected[0])
    assert tabular.resolvent(mdp, discount=0.9).matrix() == exactly(np.linalg.inv(np.eye(5) - 0.9 * P))
    cost = np.append(np.linalg.solve(np.eye(3) - P[:3, :3], np.ones(3)), [0, 0])
    assert tabular.green_kernel(mdp, taboo=~mdp.ends) @ np.ones(5) == exactly(cost)
    assert tabular.expected_cost(mdp) == exactly(cost)


def test_a_policy_that_stays_for_ever_has_no_risk_and_no_finite_cost():
    mdp = MDP([[0, 1, 0, 0], [1, 0, 0, 0], [0.5, 0, 0, 0.5], [0, 0, 0, 1]], unsafe=[3])
    assert tabular.safety_function(mdp).tolist() == [0, 0, 0.5, 1]
    assert tabular.evaluate(mdp).odds.never.tolist() == [1, 1, 0.5, 0]
    assert tabular.expected_cost(mdp).tolist() == [np.inf, np.inf, np.inf, 0]
    assert tabular.green_kernel(mdp) @ tabular.one_step_risk(mdp) == exactly([0, 0, 0.5, 0])
    with pytest.raises(sg.SafeGymError, match="for ever"):
        tabular.green_kernel(mdp) @ np.ones(4)


def test_point_strong_and_weak_p_safety():
    safety = tabular.p_safety(MDP.from_env("safegym/Dirichlet-v0"), p=0.14)
    assert safety.states.tolist() == [True, False, False, True, True]
    assert safety.point("1") and not safety.point(1)
    assert not safety.strong([0, 1])
    assert safety.weak([0.5, 0.5, 0, 0, 0])  # (2/21 + 1/6) / 2 = 0.131
    assert not safety.weak([0.1, 0.9, 0, 0, 0])


def test_barrier_of_the_random_walk():
    mdp = MDP.from_env("safegym/RandomWalk-v0")
    x, y = np.mgrid[-10:11, -10:11].reshape(2, -1)
    ring = (x**2 + y**2 >= 25) & (x**2 + y**2 <= 100)
    h = 100.0 - x**2 - y**2
    assert tabular.check_barrier(mdp, None, h, states=ring).bound == exactly(75 / 99)
    risk = tabular.iterate_safety(mdp, steps=5_000)
    best = tabular.best_barrier(mdp, states=ring)
    assert best.bound == exactly(risk[ring].max())
    assert tabular.check_barrier(mdp, None, best.values, states=ring).bound == exactly(best.bound)
    with pytest.raises(sg.SafeGymError, match="must not rise"):
        tabular.check_barrier(mdp, None, h**2, states=ring)
    with pytest.raises(sg.SafeGymError, match="0 or more"):
        tabular.check_barrier(mdp, None, h - 10, states=ring)


def test_proxy_set_table():
    mdp = MDP.from_env("safegym/ProxySet-v0")
    assert tabular.safety_function(mdp, "uniform")[:3] == exactly([0.48125, 0.4, 0.5625])
    check = tabular.verify_proxy(mdp, "uniform", PROXY)
    assert check
    assert check.upper[:3] == exactly([0.675, 0.6, 0.75])
    assert check.lower[:3] == exactly([0.325, 0.225, 0.425])
    assert tabular.repelling_policy(mdp, PROXY)[3:7].tolist() == [[0, 1]] * 4


def test_a_wrong_proxy_set_is_told_why():
    mdp = MDP.from_env("safegym/ProxySet-v0")
    check = tabular.verify_proxy(mdp, "uniform", tabular.ProxySet(["4", "5", "6"], 0.4, 0.6, repelling=[1, 0, 1]))
    assert not check
    assert [problem.rpartition(": ")[2] for problem in check.problems] == ["7.", "5.", "6.", "5."]


def test_td0_learns_the_slides_table():
    bounds = tabular.td0_bounds("safegym/ProxySet-v0", "uniform", PROXY, episodes=50_000)
    assert bounds.td_upper[:3] == pytest.approx([0.675, 0.6, 0.75], abs=0.004)
    assert bounds.td_lower[:3] == pytest.approx([0.325, 0.225, 0.425], abs=0.004)
    assert (bounds.upper[:3] > [0.675, 0.6, 0.75]).all() and (bounds.upper[:3] < [0.69, 0.615, 0.765]).all()
    assert (bounds.lower[:3] < [0.325, 0.225, 0.425]).all()
    plain = tabular.td0_bounds("safegym/ProxySet-v0", "uniform", episodes=50_000)
    assert plain.td_lower[:3] == pytest.approx([0.48125, 0.4, 0.5625], abs=0.01)


def test_haviv_the_best_action_depends_on_the_start():
    mdp = MDP.from_env("safegym/Haviv-v0")
    assert tabular.safety_function(mdp, [0] * 5)[:2] == exactly([0.125, 0.05])
    assert tabular.safety_function(mdp, [1] * 5)[:2] == exactly([0.15, 0.1])
    assert tabular.p_safety(mdp, [0] * 5, p=0.125).point("x")
    assert tabular.solve_constrained(mdp, 0.125, "x").policy[1] == exactly([1, 0])
    assert tabular.solve_constrained(mdp, 0.125, "y").policy[1] == exactly([0, 1])
    with pytest.raises(tabular.InfeasibleError, match=r"least possible is 0\.125"):
        tabular.solve_constrained(mdp, 0.12)


def test_the_optimum_needs_one_bit_of_memory():
    mdp = MDP.from_env("safegym/MDP-v0")
    result = tabular.solve_constrained(mdp, max_risk=0.25)
    assert (result.cost, result.risk) == exactly((6, 0.25))
    assert result.policy[0] == exactly([0.5, 0.5]) and result.recovery[0] == exactly([1, 0])
    assert tabular.expected_cost(mdp, result)[0] == exactly(6)
    before, after, first_hit, last_hit = result.measures
    assert before[0] == exactly([0.5, 0.5]) and after[0] == exactly([0.5, 0])
    assert first_hit == exactly([0, 0.25, 0.75]) and last_hit == exactly([0, 0, 1])

    slides = result.policy.copy()
    slides[0] = (before + after)[0] / (before + after)[0].sum()
    assert tabular.safety_function(mdp, slides)[0] == exactly(1 / 3)
    assert tabular.expected_cost(mdp, result.policy)[0] == exactly(22 / 3)
