import gymnasium as gym
import numpy as np
import pytest
from matplotlib.figure import Figure

import safegym as sg
from safegym import tabular
from safegym.tabular import MDP, ProxySet
from tests.envs.toy_text import slippery_cliff

LAKE = {"is_slippery": False}
SHORE = [1, 3, 4, 6, 8, 9, 10, 13]
"""The cells beside a hole of the 4 x 4 lake."""


class Watched(gym.Wrapper):
    seen: set = set()

    def step(self, action):
        result = self.env.step(action)
        self.seen.add(int(result[0]))
        return result


def test_the_bounds_cover_at_their_confidence():
    truth = tabular.safety_function(MDP.from_env("safegym/ProxySet-v0"), "uniform")
    runs = [
        tabular.td0_bounds("safegym/ProxySet-v0", "uniform", None, 300, seed, confidence=0.7) for seed in range(100)
    ]
    misses = sum(not ((run.lower <= truth) & (truth <= run.upper)).all() for run in runs)
    assert 0 < misses <= 30


@pytest.mark.parametrize("policy", ["uniform", lambda states: np.random.randint(4, size=len(states))])
def test_with_a_repelling_policy_no_episode_enters_the_unsafe_set(policy):
    Watched.seen = set()
    bounds = tabular.td0_bounds(Watched(gym.make("FrozenLake-v1", **LAKE)), policy, ProxySet(SHORE, 0.5, 1), 100)
    assert len(Watched.seen) > 2 and not Watched.seen & {5, 7, 11, 12}
    assert bounds.unsafe_episodes == 0
    assert bounds.lower[0] <= tabular.safety_function(MDP.from_env("FrozenLake-v1"), "uniform")[0] <= bounds.upper[0]


def test_where_no_repelling_policy_exists_it_says_why():
    proxy = ProxySet(SHORE, 0, 1)
    with pytest.raises(tabular.InfeasibleError, match="in state 6, every action can step into the unsafe set"):
        tabular.repelling_policy(MDP.from_env("FrozenLake-v1"), proxy)
    bounds = tabular.td0_bounds("FrozenLake-v1", "uniform", proxy, 50)
    assert "No repelling policy exists" in repr(bounds) and bounds.unsafe_episodes == 0
    with pytest.raises(sg.SafeGymError, match="can step into the unsafe set from state 1"):
        tabular.td0_bounds("FrozenLake-v1", "uniform", ProxySet([1], repelling=1), env_kwargs=LAKE)


def test_an_episode_that_bypasses_the_proxy_set_scores_one():
    bounds = tabular.td0_bounds("safegym/ProxySet-v0", [0] * 9, ProxySet(["4", "5"], 0.1, 0.2), 5_000)
    assert bounds.td_upper[[0, 2]] == pytest.approx([0.68, 1], abs=0.02)
    assert bounds.lower[2] > 0.99


def test_the_unvisited_and_the_cut_short_count_against_both_bounds():
    env = gym.make("safegym/ProxySet-v0", max_episode_steps=1)
    bounds = tabular.td0_bounds(env, "uniform", episodes=500)
    assert bounds.cut_short == 500
    assert bounds.lower[:7].tolist() == [0] * 7 and bounds.upper[:7].tolist() == [1] * 7
    assert (bounds.lower[7], bounds.upper[8]) == (1, 0)


def test_unsafe_transitions_are_learned():
    mdp = MDP.from_env(slippery_cliff())
    policy = tabular.safest_policy(mdp).policy * 0.9 + 0.025
    bounds = tabular.td0_bounds(slippery_cliff(), policy, None, 500)
    truth = tabular.safety_function(mdp, policy)
    assert ((bounds.lower <= truth) & (truth <= bounds.upper)).all()
    assert bounds.upper[36] - bounds.lower[36] < 0.2


def test_blackjack_has_no_table_and_tuples_for_states():
    """Always hitting loses every hand."""
    with pytest.raises(sg.SafeGymError, match="unsafe="):
        tabular.td0_bounds("Blackjack-v1", "uniform")
    bounds = tabular.td0_bounds("Blackjack-v1", np.ones(704, int), episodes=2_000, unsafe="reward < 0")
    assert bounds.unsafe_episodes == 2_000
    assert bounds.lower[np.ravel_multi_index((20, 10, 0), (32, 11, 2))] > 0.8


def test_the_seed_fixes_the_result_and_the_curve_ends_at_it():
    first, again = (tabular.td0_bounds("safegym/Gridworld-v0", "uniform", episodes=300, seed=3) for _ in range(2))
    assert first.to_dict() == again.to_dict()
    assert first.curve.episodes[-1] == 300 and first.curve.td_upper[-1].tolist() == first.td_upper.tolist()
    assert len(first.plot([24], Figure().subplots()).lines) == 2
