"""Tiny agents made by the real libraries, and SB3's own way of running them."""

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces

from safegym.frames import Frame, Layout

VECTOR = spaces.Box(-5, 5, (4,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
TORQUE = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.5]))
CHOICE = spaces.Discrete(3)

_ON = {"n_steps": 8, "batch_size": 8}
_OFF = {"buffer_size": 64, "learning_starts": 6, "batch_size": 4}
SETTINGS = {
    "PPO": {**_ON, "n_epochs": 1},
    "MaskablePPO": {**_ON, "n_epochs": 1},
    "RecurrentPPO": {**_ON, "n_epochs": 1},
    "TRPO": {**_ON, "n_critic_updates": 1},
    "A2C": {"n_steps": 8},
    "ARS": {"n_delta": 2},
    **dict.fromkeys(["DQN", "QRDQN", "SAC", "TD3", "DDPG", "TQC", "CrossQ"], _OFF),
}


class Noise(gym.Env):
    """Observations drawn from the space, whatever the action."""

    def __init__(self, observations=VECTOR, actions=CHOICE):
        self.observation_space = observations
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), self.np_random.random(), False, self.steps >= 7, {}

    def action_masks(self):
        return np.ones(sum(Layout.of(self.action_space).fields[0].counts), bool)


def make(name, env, policy=None, *, steps=8, gain=1.0, policy_kwargs=None, **settings):
    """A barely trained model, with new random weights so that its actions vary with the state."""
    algorithm = getattr(sb3, name, None) or getattr(sb3_contrib, name)
    keywords = {"net_arch": [8, 8], **(policy_kwargs or {})}
    if policy == "LinearPolicy":
        del keywords["net_arch"]
    if name == "RecurrentPPO":
        keywords |= {"lstm_hidden_size": 6, "n_lstm_layers": 2}
    policy = policy or ("MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy")
    model = algorithm(policy, env, **{"seed": 0, **SETTINGS[name], **settings}, policy_kwargs=keywords)
    if steps:
        model.learn(steps)
    with torch.no_grad():
        for key, parameter in model.policy.named_parameters():
            noise = torch.randn_like(parameter)
            if "weight" in key and parameter.ndim > 1:  # rows that sum to 0 ignore what all states have in common
                parameter.copy_(gain * (noise - noise.flatten(1).mean(1).view(-1, *[1] * (noise.ndim - 1))))
                parameter /= parameter[0].numel() ** 0.5
            else:
                parameter += 0.03 * noise - parameter * ("bias" in key)
    return model


def constant(model, biases):
    """Make a PPO's logits or means the same in every state."""
    with torch.no_grad():
        model.policy.action_net.weight.zero_()
        model.policy.action_net.bias.copy_(torch.as_tensor(biases))
    return model


def saved(model, folder, name="agent"):
    model.save(folder / name)
    return folder / f"{name}.zip"


def frame_of(space, count, seed=0):
    """Sampled observations, as a frame and as SB3 takes them."""
    space.seed(seed)
    layout = Layout.of(space)
    states = layout.stack([space.sample() for _ in range(count)])
    return Frame(states, layout), layout.unflatten(states)


def act(policy, frame, memory=None, seed=0):
    return policy.act(frame, np.random.default_rng(seed), {} if memory is None else memory)


def assert_same_actions(ours, theirs):
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, atol=2e-5)
    assert len(np.unique(theirs, axis=0)) > 1, "an agent with one action shows nothing"


def assert_follows(policy, model, venv, steps=6):
    """On the raw observations of a run through the VecEnv's wrappers, it acts as SB3 does on the wrapped ones."""
    base = venv.unwrapped
    layout = Layout.of(base.envs[0].observation_space)
    policy.check(layout, Layout.of(base.action_space))
    observations = venv.reset()
    state = None
    memory = {}
    ours = []
    theirs = []
    for _ in range(steps):
        ours.append(act(policy, Frame(layout.flatten(base._obs_from_buf()), layout), memory))
        actions, state = model.predict(observations, state, deterministic=True)
        theirs.append(actions)
        observations, *_ = venv.step(actions)
    assert_same_actions(np.concatenate(ours), np.concatenate(theirs))
