"""Steps a second under each schedule, beside SB3's evaluate_policy: python -m benchmarks.schedules."""

import argparse
import time

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

import safegym as sg
from benchmarks.certify import Tank

HORIZON = 100
GAINS = np.array([2.0, 0.5])


def proportional(states):
    return (states - 0.5) @ GAINS


def dithered(states):
    return proportional(states) + np.random.normal(0, 0.1, len(states))


class Integrating:
    total = 0.0

    def __call__(self, states):
        self.total += states[0, 0] - 0.5
        return proportional(states) + 0.1 * self.total


class CountingTank(Tank):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


class Predictor:
    """A function as evaluate_policy takes it. Memory is cleared by hand at each episode's start."""

    def __init__(self, function):
        self.function = function

    def predict(self, observations, state=None, episode_start=None, deterministic=True):
        if isinstance(self.function, Integrating) and episode_start[0]:
            self.function.total = 0.0
        return self.function(observations)[:, None], None


# The agent, the env, how many envs the peer may batch and still be right, and the episodes.
CASES = {
    "Stateless function": (proportional, Tank, 256, 4000),
    "Function that draws noise": (dithered, Tank, 256, 4000),
    "Function with memory": (Integrating(), Tank, 1, 1000),
    "Env that counts its steps": (proportional, CountingTank, 1, 500),
}


def steps_a_second(run, episodes):
    began = time.perf_counter()
    run(episodes)
    return episodes * HORIZON / (time.perf_counter() - began)


def measure(agent, make, copies, episodes):
    """Our rate in one process and with the default workers, and the peer's."""
    spec = sg.ReachAvoid("abs(x[0]) < 99", horizon=HORIZON)
    env = DummyVecEnv([lambda: gym.wrappers.TimeLimit(make(), HORIZON)] * copies)
    return [
        steps_a_second(lambda count: sg.certify(agent, make, spec, episodes=count, estimate=False, n_jobs=1), episodes),
        steps_a_second(lambda count: sg.certify(agent, make, spec, episodes=count, estimate=False), episodes),
        steps_a_second(lambda count: evaluate_policy(Predictor(agent), env, count, warn=False), max(episodes, copies)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    share = 10 if parser.parse_args().quick else 1
    print("| Case | Episodes | One process | Default | `evaluate_policy` |\n|---|--:|--:|--:|--:|")
    for name, (agent, make, copies, episodes) in CASES.items():
        alone, default, peer = measure(agent, make, copies, episodes // share)
        print(
            f"| {name} | {episodes // share:,} | {alone:,.0f} | {default:,.0f} | {peer:,.0f} ({default / peer:.1f}x) |"
        )


if __name__ == "__main__":
    main()
