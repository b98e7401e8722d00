"""Every algorithm and space, live and from its zip, against SB3's own ``predict``."""

import copy
import random
import subprocess
import sys
from collections import OrderedDict

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from safegym.errors import PolicyError
from safegym.frames import Layout
from safegym.policies import as_policy, load_policy
from safegym.policies.sb3.torch_actor import TorchActor
from tests.policies.agents import CHOICE, IMAGE, TORQUE, VECTOR, Noise, act, assert_same_actions, frame_of, make, saved


def assert_acts_as(model, env, folder, *, in_numpy, count=200):
    frame, observations = frame_of(env.observation_space, count)
    policies = as_policy(model), load_policy(saved(model, folder))
    expected, _ = model.predict(observations, deterministic=True)
    for policy in policies:
        if policy.needs_masks:
            frame.masks = np.tile(env.action_masks(), (count, 1))
        policy.check(frame.layout, Layout.of(env.action_space))
        assert_same_actions(act(policy, frame), expected)
        assert_same_actions(act(cloudpickle.loads(cloudpickle.dumps(policy)), frame), expected)
        assert_same_actions(policy(observations, masks=frame.masks), expected)
        assert isinstance(policy.actor, TorchActor) != in_numpy
        assert policy.describe()["algorithm"] == type(model).__name__
        assert act(policy, frame.take(np.arange(0))).shape == (0, *env.action_space.shape)
    assert policies[0].describe()["sha256"] == policies[1].describe()["sha256"]


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        *((name, CHOICE) for name in ["PPO", "A2C", "TRPO", "DQN", "QRDQN", "ARS", "MaskablePPO", "RecurrentPPO"]),
        *((name, TORQUE) for name in ["PPO", "A2C", "TRPO", "SAC", "TD3", "DDPG", "TQC", "CrossQ", "ARS"]),
    ],
)
def test_algorithm(name, actions, tmp_path):
    env = Noise(VECTOR, actions)
    assert_acts_as(make(name, env), env, tmp_path, in_numpy=name not in ("RecurrentPPO", "CrossQ"))


@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_her_loads_without_an_env(name, tmp_path):
    env = BitFlippingEnv(4, continuous=name == "SAC", max_steps=4)
    model = make(name, env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer)
    assert_acts_as(model, env, tmp_path, in_numpy=True)


MIXED = spaces.Dict(OrderedDict(z=VECTOR, cell=spaces.Discrete(5), a=spaces.MultiBinary(3)))


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Discrete(16), spaces.Discrete(2)),
        (spaces.MultiDiscrete([3, 5]), spaces.MultiDiscrete([2, 4, 3])),
        (spaces.MultiBinary([2, 3]), spaces.MultiBinary(4)),
        (spaces.Box(-9, 9, (2, 3), np.float64), spaces.Box(-1, 1, (2, 2))),
        (spaces.Box(0, 9, (3,), np.int64), TORQUE),
        (MIXED, TORQUE),
        (IMAGE, TORQUE),
    ],
)
def test_spaces(observations, actions, tmp_path):
    env = Noise(observations, actions)
    model = make("PPO", env, "MultiInputPolicy" if observations is MIXED else None)
    assert_acts_as(model, env, tmp_path, in_numpy=True, count=40)


@pytest.mark.parametrize(
    ("name", "policy", "observations", "keywords"),
    [
        ("PPO", "CnnPolicy", IMAGE, {"features_dim": 8}),
        ("PPO", "CnnPolicy", spaces.Box(0, 255, (1, 36, 36), np.uint8), {"features_dim": 8}),
        ("SAC", "MultiInputPolicy", spaces.Dict(camera=IMAGE, speed=VECTOR), {"cnn_output_dim": 8}),
    ],
)
def test_images(name, policy, observations, keywords, tmp_path):
    env = Noise(observations, TORQUE)
    model = make(name, env, policy, policy_kwargs={"features_extractor_kwargs": keywords})
    assert_acts_as(model, env, tmp_path, in_numpy=False, count=8)


@pytest.mark.parametrize(
    ("name", "policy", "keywords", "settings", "in_numpy"),
    [
        *(("PPO", None, {"activation_fn": cls}, {}, True) for cls in [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SiLU]),
        *(("PPO", None, {"activation_fn": cls}, {}, False) for cls in [nn.GELU, nn.PReLU]),
        ("PPO", None, {"net_arch": []}, {}, True),
        ("PPO", None, {"net_arch": {"pi": [4] * 6, "vf": [3]}, "share_features_extractor": False}, {}, True),
        ("PPO", None, {"squash_output": True}, {"use_sde": True}, True),
        ("SAC", None, {"clip_mean": 0.3}, {"use_sde": True}, True),
        ("TD3", None, {"activation_fn": nn.Tanh, "optimizer_class": torch.optim.SGD}, {}, True),
        ("ARS", "LinearPolicy", {}, {}, True),
        ("ARS", None, {"squash_output": False, "with_bias": False}, {}, True),
    ],
)
def test_network_options(name, policy, keywords, settings, in_numpy, tmp_path):
    env = Noise(VECTOR, TORQUE)
    model = make(name, env, policy, policy_kwargs=keywords, **settings)
    assert_acts_as(model, env, tmp_path, in_numpy=in_numpy)


def test_batches_larger_than_one_pass(tmp_path):
    assert_acts_as(make("PPO", Noise(VECTOR, TORQUE)), Noise(VECTOR, TORQUE), tmp_path, in_numpy=True, count=1100)


def test_actions_are_clipped_as_the_env_gets_them():
    model = make("PPO", Noise(VECTOR, TORQUE), gain=3)
    frame, observations = frame_of(VECTOR, 100)
    unclipped = model.policy(torch.tensor(observations), deterministic=True)[0].detach().numpy()
    assert (unclipped > TORQUE.high).any()
    assert_same_actions(act(as_policy(model), frame), unclipped.clip(TORQUE.low, TORQUE.high))


def test_a_bare_policy_and_a_bound_predict():
    model = make("PPO", Noise())
    frame, observations = frame_of(VECTOR, 100)
    for agent in (model.policy, model.predict, model.policy.predict):
        assert_same_actions(act(as_policy(agent), frame), model.predict(observations, deterministic=True)[0])


def guarded(predict):
    """Overrides the action in a corner that random probes do not reach."""

    def predict_with_guard(observation, *args, **kwargs):
        actions, state = predict(observation, *args, **kwargs)
        return np.where(observation[:, 0] == 4.25, 2, actions % 2), state

    return predict_with_guard


class GuardedPolicy(ActorCriticPolicy):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return guarded(super().predict)(observation, state, episode_start, deterministic)


class GuardedPPO(PPO):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return guarded(super().predict)(observation, state, episode_start, deterministic)


@pytest.mark.parametrize("where", ["policy class", "algorithm class", "model", "hook"])
def test_the_users_own_code_in_a_live_model_decides(where):
    model = make("PPO", Noise(), GuardedPolicy if where == "policy class" else None)
    with torch.no_grad():
        model.policy.action_net.bias[2] = -100
    if where == "algorithm class":
        model.__class__ = GuardedPPO
    elif where == "model":
        model.predict = guarded(model.predict)
    elif where == "hook":
        corner = {}
        model.policy.features_extractor.register_forward_hook(lambda _, x, y: corner.update(at=y[:, :1] == 4.25))
        model.policy.action_net.register_forward_hook(lambda _, x, y: y + 200 * corner["at"] * torch.eye(3)[2])
    actions = as_policy(model)([[4.25, 0, 0, 0], [4.0, 0, 0, 0]])
    assert actions[0] == 2
    assert actions[1] != 2


def test_a_swapped_layer_is_not_missed():
    model = make("PPO", Noise(VECTOR, TORQUE), policy_kwargs={"activation_fn": nn.ReLU})
    model.policy.mlp_extractor.policy_net[1] = nn.Tanh()
    frame, observations = frame_of(VECTOR, 50)
    assert_same_actions(act(as_policy(model), frame), model.predict(observations, deterministic=True)[0])


@pytest.mark.parametrize("name", ["SAC", "CrossQ"])
def test_the_model_and_the_callers_generators_are_left_alone(name, tmp_path):
    model = make(name, Noise(VECTOR, TORQUE), use_sde=True)
    path = saved(model, tmp_path)
    model.policy.set_training_mode(True)
    frame, _ = frame_of(VECTOR, 5)
    weights = copy.deepcopy(model.policy.state_dict())
    noise = model.actor.action_dist.exploration_mat

    def generators():
        return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().numpy().tobytes()

    before = generators()
    for agent in (model, path):
        act(as_policy(agent, deterministic=False), frame)
    assert generators() == before
    assert model.policy.training
    assert model.actor.optimizer is not None
    assert model.actor.action_dist.exploration_mat is noise
    assert all(torch.equal(value, weights[key]) for key, value in model.policy.state_dict().items())


@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU])
def test_later_training_does_not_change_a_policy(activation):
    model = make("PPO", Noise(VECTOR, TORQUE), policy_kwargs={"activation_fn": activation})
    frame, observations = frame_of(VECTOR, 20)
    policy = as_policy(model)
    expected = model.predict(observations, deterministic=True)[0]
    model.learn(8)
    assert_same_actions(act(policy, frame), expected)
    assert policy.describe()["sha256"] != as_policy(model).describe()["sha256"]


def test_nan_weights_are_refused(tmp_path):
    model = make("DQN", Noise())
    with torch.no_grad():
        model.q_net.q_net[0].weight[0, 0] = np.nan
    for agent in (model, saved(model, tmp_path)):
        with pytest.raises(PolicyError, match="NaN"):
            as_policy(agent)


def test_an_mlp_loads_and_runs_without_torch(tmp_path):
    model = make("PPO", Noise())
    (tmp_path / "live.pkl").write_bytes(cloudpickle.dumps(as_policy(model)))
    saved(model, tmp_path)
    observations = frame_of(VECTOR, 30)[1]
    script = f"""
import pickle, sys, safegym
for policy in safegym.load_policy("agent"), pickle.load(open("live.pkl", "rb")):
    assert policy({observations.tolist()}).tolist() == {model.predict(observations, deterministic=True)[0].tolist()}
assert not {{"torch", "stable_baselines3"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
