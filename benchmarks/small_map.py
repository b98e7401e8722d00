"""The map that certify gives on the small systems, against simulated truth: python -m benchmarks.small_map."""

import sys
import time

import gymnasium as gym
import numpy as np

import safegym as sg
from benchmarks.embedding import scores, starts_and_truth
from benchmarks.embedding_systems import SYSTEMS

EPISODES = 400
SEEDS = 1 if "--quick" in sys.argv else 3


class SystemEnv(gym.Env):
    def __init__(self, name):
        self.name = name
        system = SYSTEMS[name]
        rng = np.random.default_rng(0)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, system.starts(1, rng)[0].shape, np.float64)
        self.action_space = gym.spaces.Box(-np.inf, np.inf, system.random_actions(1, rng)[0].shape, np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = SYSTEMS[self.name].starts(1, self.np_random)
        return self.state[0], {}

    def step(self, action):
        self.state = SYSTEMS[self.name].step(self.state, np.reshape(action, (1, -1)), self.np_random)
        return self.state[0], 0.0, False, False, {}


def main():
    print("| System | Error | Intervals that hold | Median width | `certify`, s |")
    print("|---|--:|--:|--:|--:|")
    for name, system in SYSTEMS.items():
        results = []
        for seed in range(SEEDS):
            began = time.process_time()
            cert = sg.certify(system.policy, SystemEnv(name), system.spec, episodes=EPISODES, seed=seed, n_jobs=1)
            seconds = time.process_time() - began
            results.append([*scores(cert.safety, *starts_and_truth(system))[:3], seconds])
        error, held, width, seconds = np.mean(results, axis=0)
        print(f"| {name} | {error:.3f} | {held:.3f} | {width:.3f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
