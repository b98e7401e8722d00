"""Public agents beside their ONNX exports: python -m benchmarks.deployed ZOO [--quick].

ZOO is a clone of DLR-RM/rl-trained-agents. Each agent is exported in the form of SB3's guide, with a fixed batch of 1
and with any batch, and quantised to int8. No code from its files runs. The LunarLander agent needs Box2D.
"""

import argparse
import json
import logging
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

import safegym as sg
from safegym.policies.sb3.records import Name
from safegym.policies.sb3.saved import SavedAgent, locate
from safegym.policies.sb3.torch_rebuild import state_dict, torch_actor

EPISODES = 500
LOOP_EPISODES = 30
AGREEMENT_EPISODES = 200
TOLERANCE = 0.05
SWING_UP = sg.ReachAvoid(target="x[0] > 0.99 and abs(x[2]) < 1", horizon=40)
AGENTS = {  # each spec is one that the agent meets only some of the time, so that equal counts show something
    "a2c/CartPole-v1": ("CartPole-v1", sg.ReachAvoid("abs(x[2]) < 0.1", horizon=100)),
    "ppo/Acrobot-v1": ("Acrobot-v1", sg.ReachAvoid(target="terminated", horizon=80)),
    "dqn/MountainCar-v0": ("MountainCar-v0", sg.ReachAvoid(target="terminated", horizon=105)),
    "qrdqn/LunarLander-v2": ("LunarLander-v3", sg.ReachAvoid("abs(x[4]) < 0.2", horizon=60)),
    "ppo/Pendulum-v1": ("Pendulum-v1", SWING_UP),
    "trpo/Pendulum-v1": ("Pendulum-v1", SWING_UP),
    "sac/Pendulum-v1": ("Pendulum-v1", SWING_UP),
    "ddpg/Pendulum-v1": ("Pendulum-v1", SWING_UP),
    "a2c/Pendulum-v1": ("Pendulum-v1", SWING_UP),
}


class Deterministic(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


def torch_policy(path):
    """SB3's own policy object, built without unpickling anything."""
    with zipfile.ZipFile(path) as archive:
        saved = SavedAgent(path, json.loads(archive.read("data")), archive.read("policy.pth"), False)
    spec, _, _ = saved.network()
    return torch_actor(
        spec, Name(spec.policy_class), dict(spec.keywords), state_dict(saved.weights, False), path
    ).policy


def export(policy, folder):
    """The paths of the exports with a batch of 1, with any batch, and in int8."""
    example = (torch.zeros(1, *policy.observation_space.shape),)
    fixed, dynamic, int8 = (folder / f"{name}.onnx" for name in ("fixed", "dynamic", "int8"))
    for path, axes in ((fixed, None), (dynamic, {"input": {0: "n"}})):
        torch.onnx.export(
            Deterministic(policy).eval(), example, path, input_names=["input"], dynamic_axes=axes, dynamo=False
        )
    quantize_dynamic(dynamic, int8)
    return fixed, dynamic, int8


def certified(agent, env, spec, episodes):
    """The successes, and episodes a second, with the checks of the run and after a run that warms it up."""
    sg.certify(agent, env, spec, episodes=16, estimate=False, n_jobs=1)
    began = time.process_time()
    cert = sg.certify(agent, env, spec, episodes=episodes, estimate=False, n_jobs=1)
    return cert.successes, episodes / (time.process_time() - began), cert.table()["step"].to_list()


def plain_loop(path, zipped, env_id, lengths, squashed):
    """Episodes a second of one env and one session, for episodes as long as safegym's, with no spec to judge."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    env = gym.make(env_id)
    space = env.action_space
    began = time.process_time()
    for seed, length in enumerate(lengths):
        observation, _ = env.reset(seed=seed)
        for _ in range(length):
            for normalize in zipped.steps:
                observation = normalize({None: observation}, {})[None]
            action = session.run(None, {"input": observation[None]})[0][0]
            if isinstance(space, gym.spaces.Box):
                action = action * space.high if squashed else np.clip(action, space.low, space.high)
            observation = env.step(action)[0]
    return len(lengths) / (time.process_time() - began)


def row(zoo, name, folder, scale):
    env, spec = AGENTS[name]
    path = locate(zoo / f"{name}_1")
    zipped = sg.load_policy(path)
    policy = torch_policy(path)
    files = export(policy, folder)
    statistics = zipped.describe()["options"]["vecnormalize"]
    rule = "rescale" if policy.squash_output else None
    fixed, dynamic, int8 = (sg.load_policy(file, statistics, actions=rule) for file in files)
    runs = [certified(agent, env, spec, EPISODES // scale) for agent in (zipped, dynamic, fixed, int8)]
    loop = plain_loop(files[0], zipped, env, runs[0][2][:LOOP_EPISODES], policy.squash_output)
    options = {"tolerance": TOLERANCE, "horizon": spec.horizon, "episodes": AGREEMENT_EPISODES // scale, "n_jobs": 1}
    found = sg.agreement(zipped, int8, env, **options)
    return [
        name,
        "yes" if zipped.steps else "no",
        *(str(successes) for successes, _, _ in runs),
        *(f"{rate:,.0f}" for _, rate, _ in runs[:3]),
        f"{loop:,.0f}",
        f"{max(found.a.mean, found.b.mean):.3f} (≤ {np.ceil(found.upper * 1000) / 1000:.3f})",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    headings = ["Agent", "Normalised", "Successes: zip", "ONNX", "Batch of 1", "int8"]
    headings += ["Episodes/s: zip", "ONNX", "Batch of 1", "Plain loop", "Steps where int8 differs"]
    print(f"| {' | '.join(headings)} |\n|---|---|{'--:|' * (len(headings) - 2)}")
    for name in AGENTS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(row(arguments.zoo, name, Path(folder), 10 if arguments.quick else 1))} |", flush=True)


if __name__ == "__main__":
    main()
