"""The agents and envs of the certificates beside this file, which release 0.2.0 wrote. They hash it: do not edit it."""

import gymnasium as gym
import numpy as np

import safegym as sg

SPEC = sg.ReachAvoid("abs(x[0]) <= 1", horizon=8)
SIMULATOR = {}


def brake(states):
    return -0.5 * states.sum(axis=1)


def noisy(states):
    return brake(states) + np.random.normal(0, 0.5, len(states)) * np.random.random(len(states))


def coin(states):
    return np.full(len(states), np.random.choice([-0.2, 0.2]))


def late_coin(states):
    return coin(states) if (np.abs(states) > 0.9).any() else np.zeros(len(states))


class Integrating:
    def reset(self):
        self.total = 0.0

    def __call__(self, states):
        self.total += states[0, 0]
        return -0.2 * states.sum(axis=1) - 0.1 * self.total


class Annealed:
    sigma = 1.0

    def __call__(self, states):
        self.sigma *= 0.98
        return np.random.normal(0, self.sigma, states.shape) - states


class Drift(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (1,), np.float64)
    action_space = gym.spaces.Box(-9, 9, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.8, 0.8, 1)
        return self.x.copy(), {}

    def step(self, action):
        self.x = self.x + action + self.np_random.normal(0, self.noise())
        return self.x.copy(), 0.0, False, False, {}

    def noise(self):
        return 0.4


class Calm(Drift):
    def noise(self):
        return 0.01


class Stormy(Drift):
    day = 0

    def reset(self, **options):
        self.day += 1
        return super().reset(**options)

    def noise(self):
        return 9.0 if self.day % 97 == 0 else 0.4


class Client(Drift):
    def reset(self, **options):
        SIMULATOR["x"], info = super().reset(**options)
        return SIMULATOR["x"], info

    def step(self, action):
        self.x = SIMULATOR["x"]
        result = super().step(action)
        SIMULATOR["x"] = self.x
        return result


def runs():
    """By the name of its certificate: the agent, and the env where the file cannot name it."""
    return {
        "noisy": (noisy, "safegym/Integrator-v0"),
        "coin": (coin, Drift),
        "late-coin": (late_coin, Drift),
        "reset": (Integrating(), "safegym/Integrator-v0"),
        "carried": (brake, Stormy),
        "shared": (brake, Client),
        "false": (Annealed(), Calm),
    }
