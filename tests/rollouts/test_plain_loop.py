"""``certify`` against a plain SB3 loop, episode by episode, over random spaces, wrappers and kinds of agent."""

import zlib
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces, wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

import safegym as sg

HORIZON = 6
OBSERVATION_SPACES = [
    spaces.Box(-9, 9, (3,), np.float32),
    spaces.Box(-9, 9, (2, 2), np.float64),
    spaces.Dict(a=spaces.Box(-9, 9, (2,), np.float32), b=spaces.Box(-9, 9, (1,), np.float64)),
]
ACTION_SPACES = [
    spaces.Discrete(3),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(2),
    spaces.Box(-1, 1, (2,), np.float32),
    spaces.Box(-1, 1, (1,), np.float64),
    spaces.Box(-1, 1, (2,), np.float16),
    spaces.Box(-3, 3, (1,), np.int64),
]


class Mixer(gym.Env):
    """Every digit of an action moves it. Its first state is its seed, so a plain loop can play any episode again."""

    def __init__(self, observations, actions):
        self.observation_space = observations
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed = seed or 0
        self.x = self.np_random.uniform(-1, 1, spaces.flatdim(self.observation_space))
        return self.observe(), {"seed": self.seed}

    def step(self, action):
        push = np.sum(action, dtype=float) + 0.1 * (np.asarray(action).dtype.kind == "f")
        self.x = 0.5 * self.x + 0.3 * np.sin(push + np.arange(len(self.x))) + self.np_random.normal(0, 0.1, len(self.x))
        return self.observe(), float(self.x[0]), bool(self.x[0] > 0.55), False, {"seed": self.seed}

    def observe(self):
        return spaces.unflatten(self.observation_space, self.x)


def frozen_normalizer(env):
    env = wrappers.NormalizeObservation(env)
    env.obs_rms.mean += 0.2
    env.obs_rms.var *= 0.3
    env.update_running_mean = False
    return env


WRAPPERS = {
    "sticky": partial(wrappers.StickyAction, repeat_action_probability=0.3),
    "stack": partial(wrappers.FrameStackObservation, stack_size=2),
    "time": wrappers.TimeAwareObservation,
    "time feature": TimeFeatureWrapper,
    "normalize": frozen_normalizer,
    "delay": partial(wrappers.DelayObservation, delay=1),
}


class Smoother:
    """An agent with memory: it acts on the mean of what it has seen."""

    def __init__(self, model):
        self.model = model
        self.seen = []

    def __call__(self, observations):
        self.seen.append(observations)
        return self.model.predict(np.mean(self.seen, axis=0), deterministic=True)[0]


def plain_episode(make, act, seed):
    """Its length, whether it terminated, and its return, by SB3's own vector env."""
    env = DummyVecEnv([make])
    env.seed(seed)
    observations = env.reset()
    total = 0.0
    for step in range(1, HORIZON + 1):
        observations, reward, _, infos = env.step(act(observations))
        total += reward[0]
        if "terminal_observation" in infos[0] and not infos[0]["TimeLimit.truncated"]:
            return step, True, total
    return HORIZON, False, total


@settings(max_examples=25)
@given(
    observations=st.sampled_from(OBSERVATION_SPACES),
    actions=st.sampled_from(ACTION_SPACES),
    names=st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=2, unique=True),
    kind=st.sampled_from(["model", "zip", "function", "memory"]),
    form=st.sampled_from(["id", "instance", "function", "vec env"]),
)
def test_each_episode_is_that_of_a_plain_loop(tmp_path_factory, observations, actions, names, kind, form):
    spec = gym.envs.registration.EnvSpec("Mixer-v0", partial(Mixer, observations, actions), max_episode_steps=HORIZON)
    is_dict = isinstance(observations, spaces.Dict)
    chosen = [WRAPPERS[name] for name in names if not is_dict or name in ("sticky", "delay")]
    if chosen and not is_dict:
        chosen = [layer for wrapper in chosen for layer in (wrappers.FlattenObservation, wrapper)]

    def make():
        env = gym.make(spec, disable_env_checker=True)
        for wrapper in chosen:
            env = wrapper(env)
        return env

    model = PPO("MultiInputPolicy" if is_dict else "MlpPolicy", make(), policy_kwargs={"net_arch": [8]}, seed=0)
    with torch.no_grad():
        model.policy.action_net.weight *= 200

    def predict(batch):
        return model.predict(batch, deterministic=True)[0]

    agent = {"model": model, "function": predict, "memory": predict if is_dict else Smoother(model)}.get(kind)
    if kind == "zip":
        model.save(agent := tmp_path_factory.getbasetemp() / "plain_loop.zip")
    env = {"id": spec, "instance": make(), "function": make, "vec env": DummyVecEnv([make] * 3)}[form]
    options = {"wrappers": chosen} if form == "id" else {}
    question = sg.ReachAvoid('not terminated and info["seed"] >= 0', horizon=HORIZON)
    cert = sg.certify(agent, env, question, episodes=12, estimate=False, n_jobs=1, **options)
    log = sg.collect(env, agent, steps=40, n_jobs=1, **options)

    def fresh_agent():
        if isinstance(agent, Smoother):
            return Smoother(model)
        return predict

    for rows in log.episodes()[:-1]:
        length, terminated, total = plain_episode(make, fresh_agent(), int(log.info["seed"][rows[0]]))
        assert (len(rows), log.terminated[rows[-1]]) == (length, terminated)
        assert np.isclose(log.rewards[rows].sum(), total, atol=1e-3)
    sequence = np.random.SeedSequence(0, spawn_key=(zlib.crc32(b"certify"), 0, 1))
    seeds = np.random.default_rng(sequence).integers(2**31, size=12).tolist()
    plain = [plain_episode(make, fresh_agent(), seed) for seed in seeds]
    assert [(failure.episode, failure.step) for failure in cert.counterexamples] == [
        (number, length) for number, (length, terminated, _) in enumerate(plain) if terminated
    ]
