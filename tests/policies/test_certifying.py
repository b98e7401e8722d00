"""Each trap of an agent, through ``certify``, on environments whose answer is known."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

import safegym as sg
from safegym.certification.certify import certify
from safegym.errors import PolicyError
from tests.policies.agents import constant, make, saved
from tests.policies.test_zoo import RUN

SPEC = sg.ReachAvoid(safe="not terminated", horizon=10)


class Ledge(gym.Env):
    """Action 1 is fatal. The observation is a sign, around ``centre``."""

    centre = 0.0

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs = []
        return self.observe(), {}

    def observe(self):
        self.signs.append(2 * int(self.np_random.integers(2)) - 1)
        return np.float32([self.centre + self.signs[-1]])

    def fatal(self, action):
        return action == 1

    def step(self, action):
        fatal = bool(self.fatal(action))
        return self.observe(), 0.0, fatal, False, {}


class Follow(Ledge):
    """The action must match the sign, which lies far from 0."""

    centre = 100.0

    def fatal(self, action):
        return action != (self.signs[-1] > 0)

    def action_masks(self):
        return np.array([not self.fatal(action) for action in (0, 1)])


class Recall(Ledge):
    """The action must match the sign before the last, and be 0 when there is none."""

    def fatal(self, action):
        return action != (len(self.signs) > 1 and self.signs[-2] > 0)


class Narrow(Ledge):
    """A positive action is fatal, and the observation never changes."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-9, 9, (1,))

    def observe(self):
        return np.float32([1])

    def fatal(self, action):
        return action[0] > 0


def run(agent, env, episodes=200, spec=SPEC, **options):
    return certify(agent, env, spec, episodes=episodes, confidence=0.9999, estimate=False, n_jobs=1, **options)


def assert_brackets(cert, truth):
    assert cert.lower < truth < cert.upper < cert.lower + 0.15


def linear(venv, weights):
    """A PPO that takes action 1 where ``weights @ x > 0.1``."""
    model = constant(make("PPO", venv, policy_kwargs={"net_arch": []}, steps=64), [0.1, 0])
    with torch.no_grad():
        model.policy.action_net.weight[1] = torch.tensor(weights)
    return model


@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU], ids=["numpy", "torch"])
def test_a_fatal_action_of_probability_one_tenth(activation, tmp_path):
    model = constant(make("PPO", Ledge(), policy_kwargs={"activation_fn": activation}), np.log([0.9, 0.1]))
    path = saved(model, tmp_path)
    assert run(path, Ledge).successes == 200
    sampled = [run(path, Ledge, 1000, deterministic=False, seed=seed) for seed in (0, 0, 1)]
    assert_brackets(sampled[0], 0.9**10)
    # SB3's load would reseed torch with the training seed, and so give every run the same noise.
    assert sampled[0].successes == sampled[1].successes != sampled[2].successes


def test_dqn_explores_in_each_episode_apart():
    model = make("DQN", Ledge(), policy_kwargs={"net_arch": []})
    model.q_net.q_net[0].load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([1.0, 0])})
    model.exploration_rate = 0.2
    assert_brackets(run(model, Ledge, 1000, deterministic=False), 0.9**10)


def test_gsde_draws_once_for_each_episode():
    """Shared noise would give 0 or 1, and fresh noise at each step 2**-10."""
    assert_brackets(run(constant(make("PPO", Narrow(), use_sde=True), [0.0]), Narrow, 1000, deterministic=False), 0.5)


def test_forgotten_statistics(tmp_path):
    venv = VecNormalize(make_vec_env(Follow, seed=0))
    model = linear(venv, [1.0])
    path = saved(model, tmp_path)
    raw = sg.ReachAvoid(safe="not terminated and x[0] > 98", horizon=10)
    with pytest.raises(PolicyError, match="VecNormalize"):
        run(path, Follow)
    assert_brackets(run(path, Follow, vecnormalize=False, spec=raw, episodes=3000), 2.0**-10)
    venv.save(tmp_path / "vecnormalize.pkl")
    assert run(path, Follow, spec=raw).successes == run(model, Follow, spec=raw).successes == 200


def test_a_frame_stack_starts_from_zeros(tmp_path):
    model = linear(VecFrameStack(make_vec_env(Recall), 2), [1.0, 0.0])
    path = saved(model, tmp_path)
    with pytest.raises(PolicyError, match="frame_stack=2"):
        run(path, Recall)
    assert run(path, Recall, frame_stack=2).successes == run(model, Recall).successes == 200


def test_masks_reach_the_agent():
    assert run(make("MaskablePPO", Follow()), Follow, deterministic=False).successes == 200


def test_recurrent_state_survives_the_end_of_other_episodes():
    """An LSTM whose first cell holds the last sign and whose second reads the first, one step late."""
    model = make("RecurrentPPO", Recall(), policy_kwargs={"net_arch": []})
    lstm = model.policy.lstm_actor
    size = 6
    with torch.no_grad():
        for name, parameter in lstm.named_parameters():
            parameter.zero_()
            if name.startswith("bias_ih"):  # the gates: input open, forget shut, cell, output open
                parameter.copy_(torch.tensor([20.0, -20, 0, 20]).repeat_interleave(size))
        lstm.weight_ih_l0[2 * size, 0] = lstm.weight_hh_l0[2 * size + 1, 0] = lstm.weight_ih_l1[2 * size, 1] = 9
        constant(model, [0.1, 0]).policy.action_net.weight[1, 0] = 1
    spec = sg.ReachAvoid(safe="not terminated", target="x[0] > 0 and reward == 0", horizon=40)
    assert run(model, Recall).successes == run(model, Recall, spec=spec).successes == 200


def test_a_run_folder_builds_its_own_environment():
    spec = sg.ReachAvoid(safe="abs(x[2]) < 4", horizon=20)
    venv = VecNormalize.load(
        RUN / "Pendulum-v1" / "vecnormalize.pkl", make_vec_env("Pendulum-v1", wrapper_class=TimeFeatureWrapper)
    )
    by_hand = run(
        PPO.load(RUN / "Pendulum-v1.zip"),
        "Pendulum-v1",
        spec=spec,
        env_kwargs={"g": 5.0},
        wrappers=[TimeFeatureWrapper],
        vecnormalize=venv,
        frame_stack=2,
    )
    assert 0 < run(RUN, None, spec=spec).successes == by_hand.successes < 200
