"""Train a PPO agent with plain SB3, certify it, and keep the evidence."""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import safegym as sg

torch.set_num_threads(1)
model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8, seed=0), n_steps=128, batch_size=128, seed=0, device="cpu")
model.learn(8000).save("agent.zip")

spec = sg.ReachAvoid(safe="not terminated and abs(cart_position) <= 1", horizon=50)
certificate = sg.certify("agent.zip", "CartPole-v1", spec, threshold=0.9)
print(certificate)

certificate.save("certificate.json")
print(sg.verify("certificate.json"))
