import gymnasium as gym
import numpy as np
import pytest

import safegym as sg
from safegym import tabular
from safegym.tabular import MDP


@pytest.mark.parametrize(
    ("env", "horizon", "value"),
    [
        ("FrozenLake-v1", 0, 0),
        ("FrozenLake-v1", 5, 0),
        ("FrozenLake-v1", 6, 1 / 243),
        ("FrozenLake-v1", 100, 0.7441902878),
        ("FrozenLake-v1", None, 14 / 17),
        ("FrozenLake8x8-v1", 100, 0.6407192703),
        ("FrozenLake8x8-v1", 200, 0.9132201502),
        ("FrozenLake8x8-v1", None, 1),
    ],
)
def test_frozen_lake(env, horizon, value):
    mdp = MDP.from_env(gym.make(env))
    best = tabular.reach_avoid(mdp, horizon=horizon)
    assert best.probability[0] == pytest.approx(value, abs=1e-10)
    for policy in (best, best.policy):
        assert tabular.reach_avoid(mdp, policy, horizon).probability == pytest.approx(best.probability, abs=1e-10)
    assert sum(best.odds[:3]) == pytest.approx(1, abs=1e-10)


def test_the_safest_policy_may_never_end_and_says_so():
    safest = tabular.safest_policy(MDP.from_env("FrozenLake-v1"))
    assert safest.risk[0] == 0
    assert "goal 0, unsafe 0, never ending 1" in repr(safest)
    assert "↑ ↑ ↑ ↑" in repr(safest)


def test_among_the_safest_the_likeliest_to_reach_the_goal():
    P = np.zeros((4, 3, 4))
    P[0, 0, [1, 2]] = (0.1, 0.9)
    P[0, 1, [1, 3]] = (0.1, 0.9)
    P[0, 2, [1, 3]] = (0.2, 0.8)
    P[2, :, 2] = 1
    safest = tabular.safest_policy(MDP(P, unsafe=[1], goal=[3]))
    assert (safest.actions[0], safest.risk[0]) == (1, pytest.approx(0.1))


def test_a_function_and_an_sb3_agent_are_tabular_policies():
    from stable_baselines3 import PPO

    mdp = MDP.from_env("FrozenLake-v1")
    agent = PPO("MlpPolicy", "FrozenLake-v1", seed=0, device="cpu")
    actions = agent.predict(np.arange(16), deterministic=True)[0]
    expected = tabular.safety_function(mdp, actions)
    assert tabular.safety_function(mdp, agent) == pytest.approx(expected)
    assert tabular.safety_function(mdp, lambda states: actions[states[:, 0]]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (None, "Give a policy"),
        (np.zeros(15), "15 rows"),
        (np.full((16, 4), 0.3), "sum to 1"),
        (lambda states: np.random.randint(4, size=len(states)), "at random"),
        (sg.TimeVarying(lambda states, step: np.zeros(len(states))), "depends on the step"),
    ],
)
def test_a_policy_that_is_no_table_is_refused(policy, cause):
    with pytest.raises(sg.SafeGymError, match=cause):
        tabular.safety_function(MDP.from_env("FrozenLake-v1"), policy)


def test_an_action_that_a_state_lacks_is_never_taken():
    P = np.zeros((3, 2, 3))
    P[0, 0, 1:] = 0.5
    mdp = MDP(P, [1], [2], initial=0, available=[[True, False], [True, True], [True, True]])
    assert tabular.safest_policy(mdp).risk[0] == 0.5
    assert tabular.reach_avoid(mdp, horizon=3).policy[:, 0, 1].sum() == 0
    with pytest.raises(sg.SafeGymError, match="lacks it"):
        tabular.safety_function(mdp, np.full((3, 2), 0.5))


@pytest.mark.parametrize(("unsafe", "goal", "risk"), [([], [], [0, 0]), ([0], [1], [1, 0]), ([1], [], [1, 1])])
def test_models_with_nothing_to_decide(unsafe, goal, risk):
    mdp = MDP([[0, 1], [0, 1]], unsafe, goal, initial=1)
    assert tabular.safety_function(mdp).tolist() == tabular.safest_policy(mdp).risk.tolist() == risk
    assert tabular.reach_avoid(mdp).probability[1] == len(goal)
    assert tabular.solve_constrained(mdp.replace(terminal=mdp.ends), 1).cost == 0
