"""Rank three checkpoints of a PPO agent by safety, from one log and with no new episodes. Then check the order."""

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import safegym as sg

ENV = "CartPole-v1"
spec = sg.ReachAvoid(safe="not terminated", horizon=150)

torch.set_num_threads(1)
agent = PPO("MlpPolicy", make_vec_env(ENV, 8, seed=0), n_steps=256, batch_size=256, n_epochs=5, seed=0)
checkpoints = []
for steps in (4096, 10_240, 6144):
    agent.learn(steps, reset_num_timesteps=False)
    checkpoints.append(f"ppo_{agent.num_timesteps}.zip")
    agent.save(checkpoints[-1])

# One log serves every checkpoint. Its random actions show what the actions that this agent avoids would do.
log = sg.collect(ENV, checkpoints[1], steps=30_000, explore=0.3)
model = sg.fit(log)
env = gymnasium.make(ENV)
starts = np.array([env.reset(seed=seed)[0] for seed in range(500)])

estimates, simulated = {}, {}
for path in checkpoints:
    safety = model.evaluate(path, spec, quick=True)
    unknown = safety.unknown(starts).mean()
    if unknown > 0.5:
        raise SystemExit(f"The log cannot answer for {path}: {unknown:.0%} of the probability leaves what it covers.")
    estimates[path] = safety(starts).mean()
    low, high = np.mean(safety.interval(starts), axis=1)
    check = sg.certify(path, ENV, spec, episodes=2000, estimate=False)
    simulated[path] = (check.lower + check.upper) / 2
    print(f"{path}: estimate {estimates[path]:.2f} ({low:.2f} to {high:.2f}), episodes {simulated[path]:.2f}")

ranking = sorted(checkpoints, key=estimates.get, reverse=True)
print("Safest first:", ", ".join(ranking))
assert ranking == sorted(checkpoints, key=simulated.get, reverse=True), "the episodes give another order"
print("The episodes confirm this order.")
