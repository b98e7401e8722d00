"""Stochastic mode: SB3's distribution, with every episode on its own."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from torch import nn

from safegym.errors import PolicyError
from safegym.policies import as_policy, load_policy
from tests.policies.agents import CHOICE, TORQUE, VECTOR, Noise, act, constant, frame_of, make, saved

COUNT = 3000
BOTH_PATHS = pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU], ids=["numpy", "torch"])


def one_state(count=COUNT):
    frame = frame_of(VECTOR, 1)[0].take(np.zeros(count, int))
    return frame, frame.states


@pytest.mark.parametrize(
    ("name", "actions", "keywords", "settings"),
    [
        ("PPO", CHOICE, {}, {}),
        ("PPO", spaces.MultiDiscrete([2, 4]), {}, {}),
        ("PPO", spaces.MultiBinary(3), {}, {}),
        ("PPO", TORQUE, {"log_std_init": -1}, {}),
        ("PPO", TORQUE, {"activation_fn": nn.GELU}, {}),
        ("PPO", TORQUE, {"log_std_init": -1}, {"use_sde": True}),
        ("PPO", TORQUE, {"log_std_init": -1, "activation_fn": nn.GELU}, {"use_sde": True}),
        ("A2C", TORQUE, {"log_std_init": 1, "use_expln": True, "full_std": False}, {"use_sde": True}),
        ("SAC", TORQUE, {}, {}),
        ("TQC", TORQUE, {"log_std_init": -1}, {"use_sde": True}),
        ("CrossQ", TORQUE, {"log_std_init": -1}, {"use_sde": True}),
    ],
)
def test_samples_follow_sb3s_distribution(name, actions, keywords, settings, tmp_path):
    model = make(name, Noise(VECTOR, actions), policy_kwargs=keywords, **settings)
    frame, observations = one_state()
    policies = as_policy(model, deterministic=False), load_policy(saved(model, tmp_path), deterministic=False)
    if settings:
        model.policy.reset_noise(COUNT)
    theirs = model.predict(observations)[0].reshape(COUNT, -1)
    for policy in policies:
        ours = act(policy, frame)
        assert policy.stochastic
        assert not policy.describe()["deterministic"]
        assert np.array_equal(ours, act(policy, frame))
        assert not np.array_equal(ours, act(policy, frame, seed=1))
        assert stats.ks_2samp(ours.reshape(COUNT, -1), theirs, method="asymp").pvalue.min() > 1e-4


@BOTH_PATHS
def test_gsde_noise_belongs_to_its_episode(activation):
    keywords = {"log_std_init": -3, "activation_fn": activation}
    model = make("PPO", Noise(VECTOR, spaces.Box(-99, 99, (2,))), policy_kwargs=keywords, use_sde=True)
    policy = as_policy(model, deterministic=False)
    frame = one_state(6)[0]
    memory = {}
    first = act(policy, frame, memory)
    assert len(np.unique(first, axis=0)) == 6
    for rows in (np.array([1, 4, 5]), np.array([3])):  # the batch shrinks as episodes end
        later = act(policy, frame.take(rows), {key: value[rows] for key, value in memory.items()}, seed=9)
        np.testing.assert_allclose(later, first[rows], atol=1e-6)


@pytest.mark.parametrize("name", ["DQN", "QRDQN"])
def test_each_episode_flips_its_own_exploration_coin(name, tmp_path):
    model = make(name, Noise())
    model.exploration_rate = 0.3
    frame, observations = one_state()
    greedy = model.predict(observations[0], deterministic=True)[0]
    expected = 0.1 + 0.7 * (np.arange(3) == greedy)
    for agent in (model, saved(model, tmp_path)):
        policy = as_policy(agent, deterministic=False)
        np.testing.assert_allclose(policy.probabilities(frame)[0], expected)
        assert stats.chisquare(np.bincount(act(policy, frame)), COUNT * expected).pvalue > 1e-4
        assert (act(as_policy(agent), frame) == greedy).all()


def test_a_deterministic_algorithm_stays_so():
    policy = as_policy(make("TD3", Noise(VECTOR, TORQUE)), deterministic=False)
    assert policy.stochastic is False
    assert np.ptp(act(policy, one_state(9)[0]), axis=0).max() < 1e-6


@BOTH_PATHS
def test_probabilities(activation):
    model = constant(make("PPO", Noise(), policy_kwargs={"activation_fn": activation}), np.log([0.2, 0.7, 0.1]))
    frame, _ = frame_of(VECTOR, 2)
    loaded = as_policy(model)
    np.testing.assert_array_equal(loaded.probabilities(frame), [[0, 1, 0]] * 2)
    np.testing.assert_allclose(as_policy(loaded, deterministic=False).probabilities(frame), [[0.2, 0.7, 0.1]] * 2, 1e-6)
    assert loaded.deterministic


def test_probabilities_are_unknown_for_memory_and_for_boxes():
    frame, _ = frame_of(VECTOR, 2)
    assert as_policy(make("RecurrentPPO", Noise())).probabilities(frame) is None
    assert as_policy(make("PPO", Noise(VECTOR, TORQUE))).probabilities(frame) is None


@BOTH_PATHS
@pytest.mark.parametrize("actions", [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
def test_masks(actions, activation, tmp_path):
    env = Noise(VECTOR, actions)
    model = make("MaskablePPO", env, policy_kwargs={"activation_fn": activation})
    frame, observations = frame_of(VECTOR, 200)
    policy = load_policy(saved(model, tmp_path))
    assert policy.needs_masks
    with pytest.raises(PolicyError, match="action_masks"):
        act(policy, frame)
    frame.masks = np.random.default_rng(0).random((200, len(env.action_masks()))) < 0.6
    expected, _ = model.predict(observations, deterministic=True, action_masks=frame.masks)
    assert not np.array_equal(expected, model.predict(observations, deterministic=True)[0])
    np.testing.assert_array_equal(act(policy, frame), expected)
    if isinstance(actions, spaces.Discrete):
        frame.masks[:, 2] = True
        sampler = as_policy(model, deterministic=False)
        assert frame.masks[np.arange(200), act(sampler, frame)].all()
        with torch.no_grad():
            theirs = model.policy.get_distribution(torch.tensor(observations), frame.masks).distribution.probs
        np.testing.assert_allclose(sampler.probabilities(frame), theirs, atol=1e-6)
