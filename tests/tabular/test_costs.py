"""Traps, and falls on purpose."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.optimize import linprog

import safegym as sg
from safegym import tabular
from safegym.mdp import MDP


def fork(trap_cost=(1, 1), cycle=False, **options):
    """From state 0, action 0 costs 1 and leads to the closed set {1} or {1, 2}; action 1 costs 5 and is a goal."""
    P = np.zeros((5, 2, 5))
    P[0, 0, 1] = P[0, 1, 3] = P[1, :, 1 + cycle] = P[2, :, 1] = 1
    return MDP(P, [4], [3], [[1, 5], trap_cost, [1, 1], [0, 0], [0, 0]], 0, **options)


@pytest.mark.parametrize("cycle", [False, True])
def test_a_costly_closed_set_is_avoided(cycle):
    mdp = fork(cycle=cycle)
    assert tabular.solve_constrained(mdp, max_risk=0).cost == pytest.approx(5)
    assert tabular.frontier(mdp).cost == pytest.approx([5])
    assert tabular.expected_cost(mdp, [0] * 5)[:2].tolist() == [np.inf] * 2
    for support in (True, False):
        learned = tabular.learn("safegym/MDP-v0", 2_000, env_kwargs={"mdp": mdp}, support=support, seed=0)
        assert tabular.solve_constrained(learned, max_risk=0.9).cost == pytest.approx(5)


def test_a_free_or_terminal_state_is_still_an_end():
    for mdp in (fork((0, 0)), fork((0, 1)), fork(terminal=[1]), fork(terminal=[1]).replace(P=fork().P)):
        assert tabular.solve_constrained(mdp, max_risk=0).cost == pytest.approx(1)
    assert not MDP.from_env("FrozenLake-v1", unsafe=[5]).traps.any()
    assert not MDP.from_map("S.#HG").replace(unsafe=()).traps.any()
    with pytest.raises(sg.SafeGymError, match="terminal, but can be left"):
        fork(terminal=[0])


def test_a_trap_exhausts_a_budget():
    assert tabular.solve_constrained(fork((0, 0)), max_risk=0, budgets=[(1, 100)]).cost == pytest.approx(5)


def test_a_trap_that_cannot_be_avoided_is_named():
    with pytest.raises(tabular.InfeasibleError, match=r"No action leaves state 1.*terminal"):
        tabular.solve_constrained(fork(), initial=2)


@pytest.mark.parametrize(("terminated", "cost"), [(False, 5), (True, 1)])
def test_a_log_tells_a_trap_from_a_termination(terminated, cost):
    log = sg.Transitions([0, 0] * 20, [0, 1] * 20, [1, 3] * 20, terminated=[terminated, True] * 20)
    support = fork().P.toarray() > 0
    learned = tabular.learn(log, unsafe=[4], goal=[3], support=support, cost=fork().cost)
    assert tabular.solve_constrained(learned, 0.5, initial=0).cost == pytest.approx(cost)


def least_cost(mdp, max_risk, unsafe_cost, banned):
    """The LP over occupation measures, by HiGHS, without the ``(S, A)`` banned actions."""
    P = mdp.P.toarray()
    live = ~(mdp.goal | mdp.unsafe | mdp.grid.holds("#"))
    risk = P @ mdp.unsafe
    flow = (np.kron(np.eye(mdp.n_states), np.ones(4)) - P.T)[live]
    bounds = [(0, None if allowed else 0) for allowed in (live[:, None] & ~banned).ravel()]
    return linprog(1 + unsafe_cost * risk, [risk], [max_risk], flow, mdp.initial[live], bounds).fun


@pytest.mark.parametrize(("rows", "max_risk"), [("H.S.......G", 0.3), ("..H.....\nS.......\n......HG", 0.2)])
def test_the_unsafe_cost_at_which_falling_stops(rows, max_risk):
    mdp = MDP.from_map(rows, slip=0.1)
    result = tabular.solve_constrained(mdp, max_risk)
    into_hole = (mdp.P @ mdp.unsafe).reshape(-1, 4) > 0.5
    assert result.falls.probability == pytest.approx(0.9 * result.measures.before[into_hole].sum())

    def gain_of_falling(price):
        return least_cost(mdp, max_risk, price, into_hole) - least_cost(mdp, max_risk, price, into_hole & False)

    threshold = result.falls.unsafe_cost
    assert gain_of_falling(threshold * 0.999) > 1e-6
    assert gain_of_falling(threshold * 1.001) == pytest.approx(0, abs=1e-8)
    assert tabular.solve_constrained(mdp, max_risk, unsafe_cost=threshold * 1.001).falls is None
    assert "on purpose" in str(result)
    assert result.to_dict()["falls"]["unsafe_cost"] == threshold


def test_the_page_and_a_learned_result_say_so(tmp_path):
    mdp = MDP.from_map("HS....G", slip=0)
    result = tabular.solve_constrained(mdp, max_risk=0.5)
    sg.write_report(result, tmp_path / "page.html")
    assert "That stops at an unsafe_cost above 4." in (tmp_path / "page.html").read_text()  # 5 steps against 1
    learned = tabular.learn(gym.make("safegym/MDP-v0", mdp=mdp), 2_000, support=True, seed=0)
    assert tabular.solve_constrained(learned, max_risk=0.5).falls.unsafe_cost == pytest.approx(4)


def test_a_gamble_is_no_fall():
    P = np.zeros((3, 2, 3))
    P[0] = [0, 0.5, 0.5], [0, 0, 1]
    result = tabular.solve_constrained(MDP(P, [1], [2], [[1, 10], [0, 0], [0, 0]], 0), max_risk=0.25)
    assert result.falls is None
    assert "on purpose" not in str(result)
