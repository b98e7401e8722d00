"""Use safegym's environments from the Gymnasium registry. The prefix of the id imports the package."""

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env

env = gym.make("safegym:safegym/CWH-v0")
state, info = env.reset(seed=0, options={"state": [-0.5, -0.75, 0, 0]})
state, reward, terminated, truncated, info = env.step(env.action_space.sample())
print("One step:", state, info)

vector = gym.make_vec("safegym:safegym/Integrator-v0", num_envs=1000, dim=3, noise="beta")
print("A native vector env:", vector.reset(seed=0)[0].shape)

print("For SB3:", make_vec_env("safegym:safegym/Gridworld-v0", n_envs=4, seed=0).reset())
