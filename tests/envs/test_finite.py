"""Finite MDPs as environments, against their transition tables and exact solutions."""

import gymnasium as gym
import numpy as np
import pytest

import safegym as sg
from safegym import tabular
from safegym.tabular import MDP
from tests.envs.toy_text import slippery_cliff
from tests.oracles.tabular import holey_grid


def test_steps_follow_the_table():
    rng = np.random.default_rng(0)
    P = rng.dirichlet(np.ones(11), (11, 2)) * (rng.random((11, 2, 11)) < 0.8)
    P /= P.sum(axis=2, keepdims=True)
    env = gym.make_vec("safegym/MDP-v0", 100_000, mdp=MDP(P, [3], [4], np.arange(22).reshape(11, 2)))
    env.reset(seed=0, options={"state": 2})
    states, reward, terminated, _, info = env.step(np.ones(100_000, int))
    assert np.bincount(states, minlength=11) / 100_000 == pytest.approx(P[2, 1], abs=0.006)
    assert P[2, 1, states].min() > 0
    assert (info["cost"] == (states == 3)).all() and (info["is_success"] == (states == 4)).all()
    assert (terminated == (states == 4)).all() and (info["step_cost"] == 5).all()
    assert reward == pytest.approx((states == 4) * 1.0 - (states == 3) - 0.05)


@pytest.mark.parametrize(
    "make",
    [
        lambda: MDP.from_env(slippery_cliff()),
        lambda: holey_grid(18, holes=0.12),
        lambda: MDP.from_map(["~" * 30, "S" + "." * 28 + "G", "." * 30]),
    ],
)
def test_the_default_spec_has_the_computed_probability(make):
    mdp = make()
    policy = tabular.reach_avoid(mdp).policy * 0.9 + 0.025
    truth = tabular.reach_avoid(mdp, policy, 1_000).probability @ mdp.initial
    cert = sg.certify(
        policy, "safegym/MDP-v0", env_kwargs={"mdp": mdp}, episodes=4_000, confidence=0.999, estimate=False
    )
    assert 0.02 < cert.lower < truth < cert.upper < 0.98


def test_the_picture_shows_the_agent():
    env = gym.make("safegym/Gridworld-v0", map="S.\nHG", render_mode="rgb_array")
    env.reset(seed=0)
    first = env.render()
    env.reset(options={"state": 1})
    half = first.shape[1] // 2
    assert (env.render()[:half, half:] == first[:half, :half]).all() and (env.render() != first).any()


@pytest.mark.parametrize(("keywords", "cause"), [({"map": "..G"}, "no start"), ({"slip": 2}, "slip")])
def test_a_bad_gridworld_is_refused(keywords, cause):
    with pytest.raises(sg.SafeGymError, match=cause):
        gym.make("safegym/Gridworld-v0", **keywords)
