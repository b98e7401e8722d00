import gymnasium as gym
import numpy as np
import pytest

import safegym as sg
from safegym import tabular
from safegym.policies import as_policy
from safegym.tabular import MDP
from tests.envs.toy_text import CLIFF_WALKING, TAXI, needs_fickle_taxi, slippery_cliff

LAKE = sg.ReachAvoid("not terminated or reward > 0", "reward > 0", 100)


def test_the_published_value_of_the_lake_in_episodes_and_exactly():
    best = tabular.reach_avoid(MDP.from_env("FrozenLake-v1"), horizon=100)
    exact = tabular.exact_success(gym.make("FrozenLake-v1"), best.as_policy(), LAKE)
    assert exact == pytest.approx((0.7441902878,) * 2, abs=1e-10)
    cert = sg.certify(best, "FrozenLake-v1", LAKE, episodes=1_500, confidence=0.999, estimate=False)
    assert cert.lower < 0.7441902878 < cert.upper
    assert "0.7441" in str(cert) or "0.7442" in str(cert)


def test_undecided_episodes_open_a_gap():
    """Each step of the walk is safe, and the time limit falls before the horizon."""
    policy = as_policy(np.zeros(5, int))
    spec = sg.ReachAvoid("state != 3", horizon=5)
    assert tabular.exact_success(gym.make("safegym/Haviv-v0"), policy, spec) == pytest.approx((0, 0.875))
    env = gym.make("safegym/Haviv-v0")
    decided = spec.replace(on_termination="success")
    assert tabular.exact_success(env, policy, decided) == pytest.approx((0.875, 0.875))
    assert tabular.exact_success(env, policy, decided, starts=np.array([[1], [3]])) == pytest.approx((0.475, 0.475))
    assert tabular.exact_success(gym.make("safegym/Haviv-v0", max_episode_steps=1), policy, decided) == (0, 1)


def test_where_it_does_not_apply():
    lake = gym.make("FrozenLake-v1")
    table = as_policy(np.zeros(16, int))
    assert tabular.exact_success(gym.wrappers.TransformAction(lake, lambda a: 3 - a, None), table, LAKE) is None
    assert tabular.exact_success(lake, as_policy(lambda states: states[:, 0] % 4), LAKE) is None
    assert tabular.exact_success(lake, table, sg.Spec("always(env.s < 9)", horizon=5)) is None


@needs_fickle_taxi
def test_it_does_not_apply_to_a_taxi_whose_table_is_untrue():
    fickle = gym.make(TAXI, fickle_passenger=True)
    assert tabular.exact_success(fickle, as_policy(np.zeros(500, int)), LAKE) is None


def test_a_constrained_policy_runs_with_its_recovery():
    result = tabular.solve_constrained(MDP.from_env("safegym/MDP-v0"), 0.25)
    log = sg.collect("safegym/MDP-v0", result, steps=60_000)
    cost, unsafe = (np.bincount(log.episode, log.info[key])[:-1] for key in ("step_cost", "cost"))
    assert cost.mean() == pytest.approx(6, abs=0.1)
    assert (unsafe > 0).mean() == pytest.approx(0.25, abs=0.01)
    # Within 3 steps: the goal at once, or by the unsafe state and then the recovery's equal probability.
    spec = sg.ReachAvoid("state >= 0", "state == 2", 3)
    assert tabular.exact_success(gym.make("safegym/MDP-v0"), result.as_policy(), spec) == pytest.approx((0.875,) * 2)


def test_a_fall_off_the_cliff_starts_the_recovery_and_a_bump_does_not():
    from safegym.policies.controllers import Switching
    from safegym.tabular.results import unsafe_events

    mdp = MDP.from_env(slippery_cliff())
    down = np.eye(4)[[2] * 48]
    left = np.eye(4)[[3] * 48]
    log = sg.collect(slippery_cliff(), Switching(unsafe_events(mdp), down, left), steps=400, episode_length=4)
    for rows in log.episodes():
        fell = np.cumsum(log.rewards[rows] == -100)
        assert log.actions[rows, 0].tolist() == [2, *np.where(fell[:-1], 3, 2)]


def test_action_values():
    spec = sg.ReachAvoid("state not in (5, 7, 11, 12)", "state == 15", 100)
    values = tabular.action_values(MDP.from_env("FrozenLake-v1"), spec)
    assert values.shape == (100, 16, 4)
    assert values[0, 0].max() == pytest.approx(0.7441902878, abs=1e-10)
    assert values[94, 0].max() == pytest.approx(1 / 243)
    assert values[99, 14] == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3])


def test_action_values_read_the_rewards_of_the_models_own_environment():
    values = tabular.action_values(MDP.from_env(CLIFF_WALKING), sg.ReachAvoid("reward > -100", horizon=3))
    assert values[0, 36].tolist() == [1, 0, 1, 1]
