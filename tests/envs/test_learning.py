"""The rewards lead to the specs. That of CWH is checked in ``test_examples.py``, which trains on it anyway."""

import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import safegym as sg


@pytest.mark.parametrize(
    ("name", "steps", "gain"),
    [("safegym/Integrator-v0", 4096, 0.05), ("safegym/Gridworld-v0", 12_000, 0.5)],
)
def test_the_reward_teaches_ppo_to_meet_the_spec(name, steps, gain):
    env = make_vec_env(name, 8, seed=0)
    model = PPO("MlpPolicy", env, n_steps=256, batch_size=128, seed=0)
    before = sg.certify(model, name, episodes=2000, estimate=False).upper
    assert sg.certify(model.learn(steps), name, episodes=2000, estimate=False).lower > before + gain
