"""With stop=True, learn returns the model that was certified, whoever ignores the request to stop."""

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.callbacks import BaseCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import safegym as sg
from tests.policies.agents import make

SURE = sg.ReachAvoid("not terminated", horizon=2)  # no policy drops the pole so soon
BUDGET = 2000


def stopper(every, **options):
    return sg.CertifyCallback("CartPole-v1", SURE, every=every, threshold=0.8, stop=True, n_jobs=1, **options)


class Deaf(BaseCallback):
    """Passes on only the steps, and drops the answer."""

    def __init__(self, child):
        super().__init__()
        self.child = child

    def _init_callback(self):
        self.child.init_callback(self.model)

    def _on_step(self):
        self.child.on_step()
        return True


class Counting(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


def assert_is_the_certified_model(model, callback):
    step, cert = callback.certificates[-1]
    assert cert.certified
    assert model.num_timesteps == step
    assert sg.as_policy(model).describe()["sha256"] == cert.run.agent["sha256"]


@pytest.mark.parametrize("name", ["ARS", "PPO", "DQN"])
@pytest.mark.parametrize(
    "nest",
    [lambda child: child, Deaf, lambda child: [EveryNTimesteps(1, Deaf(child))]],
    ids=["alone", "deaf parent", "nested"],
)
def test_the_model_is_the_certified_one(name, nest):
    env = Counting(gym.make("CartPole-v1"))
    model = make(name, VecNormalize(make_vec_env(lambda: env)), steps=0)
    callback = stopper(16)  # the last step of a rollout, which an update follows
    model.learn(BUDGET, nest(callback))
    assert_is_the_certified_model(model, callback)
    assert model.num_timesteps == 16
    assert env.steps < (BUDGET / 4 if name == "ARS" else 18)


def test_ars_with_workers():
    model = make("ARS", "CartPole-v1", steps=0)
    callback = stopper(10)
    workers = AsyncEval([lambda: make_vec_env("CartPole-v1")], model.policy, start_method="fork")
    model.learn(BUDGET, callback, async_eval=workers)
    assert_is_the_certified_model(model, callback)
    assert model._n_updates == 1
    np.testing.assert_array_equal(model.weights, model.policy.parameters_to_vector())


@pytest.mark.parametrize("name", ["ARS", "PPO"])
def test_a_second_learn_shares_alpha_with_the_first(name):
    model = make(name, "CartPole-v1", steps=0)
    callback = stopper(20)
    parent = Deaf(callback)
    for _ in range(2):
        model.learn(BUDGET, parent, reset_num_timesteps=False)
        assert_is_the_certified_model(model, callback)
    assert [step for step, _ in callback.certificates] == [20, 40]
    assert [1 - cert.confidence for _, cert in callback.certificates] == pytest.approx([0.05 / 2, 0.05 / 6])


def test_gymnasiums_statistics_are_kept_with_the_model(tmp_path):
    model = make("ARS", gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), steps=0)
    callback = stopper(20, save_to=tmp_path)
    model.learn(BUDGET, callback)
    assert_is_the_certified_model(model, callback)
    assert callback.best.run.agent["normalized"]
    assert sg.verify(tmp_path / "certificate.json")
