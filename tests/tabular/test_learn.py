from itertools import permutations, product

import gymnasium as gym
import numpy as np
import pytest

import safegym as sg
from safegym import tabular
from safegym.tabular import MDP
from safegym.tabular.interval_mdp.intervals import confidence_sequence, unseen_mass
from tests.envs.toy_text import CLIFF_WALKING

FIELD = ["S.......", "........", "H..H....", ".....H..", "........", "........", ".H.H....", "....H..G"]


def test_an_interval_holds_at_all_times_at_its_confidence():
    hits = (np.random.default_rng(0).random((1_000, 300)) < 0.2).cumsum(axis=1)
    low, high = confidence_sequence(hits.ravel(), np.tile(np.arange(1, 301), 1_000), 0.1)
    assert 0.01 < ((low > 0.2) | (high < 0.2)).reshape(hits.shape).any(axis=1).mean() <= 0.1


def test_the_unseen_mass_is_covered():
    rng = np.random.default_rng(0)
    probabilities = np.append(0.98, np.full(200, 1e-4))
    seen = rng.multinomial(400, probabilities, 500) > 0
    assert (~seen @ probabilities <= unseen_mass(seen.sum(axis=1), np.full(500, 400), 201, 0.05)).mean() >= 0.95


@pytest.mark.parametrize("support", [True, None])
def test_the_bounds_cover_at_their_confidence(support):
    mdp = MDP.from_env("safegym/ProxySet-v0")
    truth = tabular.safety_function(mdp, "uniform")
    covered = 0
    for seed in range(20):
        model = tabular.learn("safegym/ProxySet-v0", 1_000, seed=seed, support=support, confidence=0.8)
        low, high = tabular.safety_bounds(model, "uniform")
        covered += ((low <= truth) & (truth <= high)).all() and high[0] - low[0] < 0.9
    assert covered >= 16


def test_the_bound_is_the_worst_corner_of_the_intervals():
    model = tabular.learn("safegym/Dirichlet-v0", 2_000, support=True)
    low = model.lower.toarray()
    high = model.upper.toarray()

    def corners(row):
        for order in permutations(np.flatnonzero(high[row])):
            probabilities = low[row].copy()
            for target in order:
                probabilities[target] += min(1 - probabilities.sum(), high[row, target] - low[row, target])
            yield probabilities

    rows = (np.array(pair) for pair in product(corners(0), corners(1)))
    risks = [np.linalg.solve(np.eye(2) - P[:, :2], P[:, 2])[0] for P in rows]
    assert [bound[0] for bound in tabular.safety_bounds(model)] == pytest.approx([min(risks), max(risks)], abs=2e-6)


def test_a_useful_certificate_on_a_slippery_grid():
    mdp = MDP.from_map(FIELD)
    assert 0.007 < tabular.safest_policy(mdp).risk[0] < 0.013
    model = tabular.learn(gym.make("safegym/Gridworld-v0", map=FIELD), 500_000, support=mdp.P.toarray() > 0)
    assert model.steps == 500_000
    for result in (tabular.solve_constrained(model, 0.05), tabular.safest_policy(model)):
        truth = tabular.evaluate(mdp, result.policy).odds
        assert truth.unsafe[0] <= result.odds.unsafe[0] <= 0.05
        assert truth.goal[0] >= result.odds.goal[0] >= 0.9499
    for horizon in (None, 25):
        best = tabular.reach_avoid(model, horizon=horizon)
        assert 0.3 < best.probability[0] <= tabular.reach_avoid(mdp, best.policy, horizon).probability[0]
    with pytest.raises(tabular.InfeasibleError, match="best bound"):
        tabular.solve_constrained(model, 0.005)


def test_an_untried_action_counts_against_safety():
    log = sg.Transitions(np.zeros(500, int), np.ones(500, int), np.full(500, 2))
    model = tabular.learn(log, unsafe=[1], goal=[2])
    assert model.counts[0].tolist() == [0, 500]
    assert [bound[0] for bound in tabular.safety_bounds(model, [0, 0, 0])] == [0, 1]
    assert 0.005 < tabular.safest_policy(model).risk[0] < 0.05


def test_from_a_saved_log(tmp_path):
    mdp = MDP.from_env("safegym/Haviv-v0")
    sg.collect("safegym/Haviv-v0", steps=30_000).save(tmp_path / "log.npz")
    for told in ({}, {"unsafe": [3], "goal": [4]}, {"support": mdp}):
        model = tabular.learn(tmp_path / "log.npz", **told)
        low, high = tabular.safety_bounds(model, [0] * 5)
        assert 0.08 < low[0] < 0.125 < high[0] < 0.18
        assert model.initial[0] == 1
    assert model.P.toarray()[:6] == pytest.approx(mdp.P.toarray()[:6], abs=0.02)
    with pytest.raises(sg.SafeGymError, match="support rules out"):
        tabular.learn(tmp_path / "log.npz", unsafe=[3], goal=[4], support=np.tile(np.eye(5)[4], (5, 2, 1)))


def test_the_cliff_is_learned_as_transitions():
    model = tabular.learn(CLIFF_WALKING, 6_000, support=True)
    result = tabular.solve_constrained(model, 0)
    assert (result.cost, result.risk) == (pytest.approx(13), 0)
    assert tabular.safety_function(model, np.ones(48, int))[36] == 1


def test_min_goal_is_certified_too():
    model = tabular.learn("safegym/Haviv-v0", 60_000, support=True)
    mdp = MDP.from_env("safegym/Haviv-v0")
    result = tabular.solve_constrained(model, 0.5, min_goal=0.85)
    assert 0.85 <= result.odds.goal[0] <= tabular.reach_avoid(mdp, result.policy).probability[0]
    assert result.cost < 9.9


def test_what_needs_a_known_model_refuses_a_learned_one():
    with pytest.raises(sg.SafeGymError, match="known probabilities"):
        tabular.green_kernel(tabular.learn("safegym/Dirichlet-v0", 100))
    with pytest.raises(sg.SafeGymError, match="not discrete"):
        tabular.learn("CartPole-v1", 100)


def test_a_bound_from_sampled_starts_allows_for_a_start_that_was_missed():
    """From state 1 every episode fails. With 2% of starts there, 60 episodes miss it three times in ten."""
    rng = np.random.default_rng(0)
    covered = 0
    support = np.zeros((4, 1, 4))
    support[[0, 1, 2, 3], 0, [3, 2, 2, 3]] = 1
    for _ in range(40):
        starts = (rng.random(60) < 0.02).astype(int)
        log = sg.Transitions(starts, 0 * starts, 3 - starts, terminated=np.ones(60, bool))
        model = tabular.learn(log, unsafe=[2], goal=[3], support=support)
        covered += not tabular.p_safety(model, "uniform", p=0.019).weak()
        assert tabular.p_safety(model, "uniform", p=0.3).weak()
        assert tabular.p_safety(model, "uniform", p=0.001).weak(0)
    assert covered >= 38


def test_a_log_need_not_visit_the_unsafe_state():
    model = tabular.learn(sg.Transitions([0, 1], [0, 0], [1, 2]), unsafe=[5], goal=[2])
    assert model.unsafe.nonzero()[0].tolist() == [5]
