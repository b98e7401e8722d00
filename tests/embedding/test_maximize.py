"""The maximal policy, and finite systems."""

import pickle

import gymnasium
import numpy as np
import pytest

import safegym as sg
from benchmarks.embedding_integrator import GRID, SPECS, gridded, thesis_log
from tests.oracles.walks import walk_log, walk_truth

INPUTS = np.linspace(-1, 1, 5)


@pytest.mark.parametrize("hitting", SPECS)
def test_it_is_close_to_dynamic_programming(hitting):
    best = sg.fit(thesis_log(policy=None)).maximize(SPECS[hitting], actions=INPUTS)
    states = GRID[::23]
    achieved = gridded(states, hitting, policy=pickle.loads(pickle.dumps(best.policy)))
    assert (gridded(states, hitting, inputs=INPUTS) - achieved).max() < 0.03
    assert np.abs(best.safety(states) - achieved).mean() < 0.02
    assert np.abs(best.action_values(states).max(axis=1) - achieved).mean() < 0.02


def test_the_value_of_any_action():
    best = sg.fit(walk_log(20_000)).maximize(sg.ReachAvoid(sg.Box(-1, 1), horizon=30), actions=[-0.1, 0.1])
    for action in (-0.3, 0.0, 0.25):
        truth = walk_truth([0.8], 20, lambda x, step, u=action: -0.1 * np.sign(x) if step else u)
        assert best.action_values([0.8], 10, [action])[0] == pytest.approx(truth, abs=0.03)
    assert best.action_values([[0.0], [3.0]], 0, [9.0]).tolist() == [[0], [0]]


def test_three_columns_and_certify():
    arguments = {"dim": 3}
    spec = sg.ReachAvoid(sg.Box(-1, 1), horizon=3)
    best = sg.fit(thesis_log(3000, policy=None, **arguments)).maximize(spec, actions=[-1, 0, 1])

    def success(policy):
        result = sg.certify(policy, "safegym/Integrator-v0", spec, episodes=4000, estimate=False, env_kwargs=arguments)
        return (result.lower + result.upper) / 2

    starts = np.random.default_rng(0).uniform(-1, 1, (4000, 3))
    achieved = success(best.policy)
    assert achieved > success(lambda x: np.clip(-x @ [[0.5], [1.5], [2.0]], -1, 1)) - 0.01
    assert achieved > success(lambda x: 0 * x[:, :1]) + 0.05
    assert best.action_values(starts).max(axis=1).mean() == pytest.approx(achieved, abs=0.03)


@pytest.fixture(scope="module")
def lake():
    """A log in which each outcome of each pair comes exactly as often as Gymnasium's table says."""
    table = gymnasium.make("FrozenLake-v1").unwrapped.P
    rows = [(s, a, t, r, end) for s in table for a in table[s] for _, t, r, end in table[s][a] if len(table[s][a]) > 1]
    states, actions, after, rewards, ends = np.array(rows * 300, int).T
    return sg.fit(sg.Transitions(states, actions, after, rewards=rewards, terminated=ends))


@pytest.mark.parametrize(("horizon", "published"), [(5, 0), (6, 1 / 243), (100, 0.7441902878)])
def test_frozen_lake_is_exact(lake, horizon, published):
    best = lake.maximize(sg.ReachAvoid("x[0] >= 0", "reward > 0", horizon))
    assert best.safety([0]) == pytest.approx([published], abs=1e-5)
    assert best.action_values([0]).max() == pytest.approx(published, abs=1e-5)
    low, high = best.safety.interval([0])
    assert low <= published <= high < low + 0.25


@pytest.mark.parametrize("policy", [np.full((16, 4), 0.25), lambda x: np.random.randint(4, size=len(x))])
def test_a_random_policy_on_the_lake(lake, policy):
    """From the cell beside the goal, three of four actions reach it with probability 1/3."""
    assert lake.evaluate(policy, sg.ReachAvoid("x[0] >= 0", "x[0] == 15", 1))([14]) == pytest.approx([0.25], abs=0.005)


def test_pairs_that_the_log_lacks_are_unknown():
    model = sg.fit(sg.Transitions([0] * 20 + [1] * 20, [0] * 40, [0, 1] * 10 + [1] * 20))
    spec = sg.ReachAvoid("x[0] >= 0", horizon=2)
    safety = model.evaluate(lambda x: x, spec)
    assert safety([[0], [1], [2]]).tolist() == [0.5, 0, 0]
    assert safety.unknown([[0], [1], [2]]).tolist() == [0.5, 1, 1]


def test_the_hash_of_the_policy_stays_as_it_is_used():
    log = sg.collect("CartPole-v1", None, 500)
    spec = sg.ReachAvoid("not terminated", horizon=1)
    best = sg.fit(log).maximize(spec)
    cert = sg.certify(best.policy, "CartPole-v1", spec, episodes=10, estimate=False)
    best.safety.interval(log.states[:3])
    assert sg.verify(cert)
    other = sg.fit(log.take(slice(400))).maximize(spec)
    assert not sg.verify(cert, agent=other.policy).agent
