"""The whole way: a PPO agent docks a spacecraft, is refuted, and is certified once it is shielded."""

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import safegym as sg

ENV = "safegym/CWH-v0"  # it supplies its own spec: stay in the cone, and be docked after 5 steps

torch.set_num_threads(1)
training = VecNormalize(make_vec_env(ENV, 8, seed=1))
agent = PPO("MlpPolicy", training, n_steps=256, batch_size=128, policy_kwargs={"log_std_init": -2.5}, seed=1)
agent.learn(18_000)

bare = sg.certify(agent, ENV, threshold=0.95, episodes=4000)
print(bare)
print("Envelope:", bare.envelope)
sg.write_report(bare, "refuted.html")
print("refuted.html shows where it fails.\n")

# The log needs other actions than the agent's: the shield can only choose among those that it has seen.
model = sg.fit(sg.collect(ENV, agent, steps=10_000, explore=0.5))
shielded = sg.Shield(gym.make(ENV), model, min_safety=0.995)
print(sg.certify(agent, shielded, threshold=0.95, estimate=False))
