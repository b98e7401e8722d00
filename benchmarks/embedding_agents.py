"""The embedding's mean over the starts against fresh episodes, for trained agents and `not terminated`.

python -m benchmarks.embedding_agents [--quick] [cartpole] [lander]
"""

from __future__ import annotations

import argparse
from importlib import util

import numpy as np

import safegym as sg
from benchmarks.embedding_systems import table
from safegym.policies import as_policy


def checkpoints(env, steps, count, **settings):
    """A PPO model after each of ``count`` stretches of training."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    model = PPO("MlpPolicy", make_vec_env(env, 8, seed=0), seed=0, batch_size=256, n_epochs=5, **settings)
    for _ in range(count):
        yield model.learn(steps, reset_num_timesteps=False)


def cartpole():
    horizons = {1: 100, 4: 75, 7: 150, 8: 150}
    for number, model in enumerate(checkpoints("CartPole-v1", 2048, 8, n_steps=256), 1):
        if number in horizons:
            yield "CartPole-v1", f"PPO, {model.num_timesteps:,} steps", as_policy(model), horizons[number], 4000


def land(x):
    """Tilts toward the pad, brakes along a cone, and cuts the side engines on the ground."""
    down = x[:, 6:].any(axis=1)
    turn = np.where(down, 0, 0.5 * (np.clip(0.5 * x[:, 0] + x[:, 2], -0.4, 0.4) - x[:, 4]) - x[:, 5])
    brake = 0.5 * (np.where(down, 0, 0.55 * np.abs(x[:, 0]) - x[:, 1]) - x[:, 3])
    return np.select([brake > np.maximum(np.abs(turn), 0.05), turn < -0.05, turn > 0.05], [2, 3, 1], 0)


def lander():
    if not util.find_spec("Box2D"):
        print("Box2D is not installed, so LunarLander is skipped.\n")
        return
    settings = {"n_steps": 512, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01, "learning_rate": 1e-3}
    *_, model = checkpoints("LunarLander-v3", 32_768, 2, **settings)
    name = f"PPO, {model.num_timesteps:,} steps"
    yield "LunarLander-v3", name, as_policy(model), 400, 1000
    yield "LunarLander-v3", f"{name}, sampled", as_policy(model, deterministic=False), 100, 2000
    yield "LunarLander-v3", "a formula that lands", land, 200, 1000


def row(env, name, policy, horizon, episodes, seeds, size):
    fresh = sg.collect(env, policy, horizon * episodes, episode_length=horizon, seed=100)
    ends = np.array([(rows[0], rows[-1]) for rows in fresh.episodes()[:-1]])
    starts, truth = fresh.states[ends[:, 0]], 1 - fresh.terminated[ends[:, 1]].mean()
    results = []
    for seed in seeds:
        log = sg.collect(env, policy, size, episode_length=horizon, seed=seed)
        safety = sg.fit(log, seed=seed).evaluate(policy, sg.ReachAvoid("not terminated", horizon=horizon))
        results.append((safety(starts).mean(), *np.mean(safety.interval(starts), axis=1)))
    values, low, high = np.transpose(results)
    estimates, interval = ", ".join(f"{value:.3f}" for value in values), f"{low.mean():.2f} to {high.mean():.2f}"
    return env, name, str(horizon), f"{truth:.3f} ({len(starts):,})", estimates, np.abs(values - truth).mean(), interval


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("parts", nargs="*", help="cartpole, lander")
    options = parser.parse_args()
    parts, rows = {"cartpole": cartpole, "lander": lander}, []
    for part in options.parts or (["cartpole"] if options.quick else parts):
        for *case, episodes in parts[part]():
            rows.append(row(*case, *((300, [0], 10_000) if options.quick else (episodes, [0, 1], 50_000))))
    table(["Environment", "Agent", "N", "Fresh (episodes)", "Estimates", "Error", "Mean interval"], rows)


if __name__ == "__main__":
    main()
