"""Estimates on Gymnasium's own dynamics with noise on the actions, from the log of an exploring policy.

python -m benchmarks.embedding_gymnasium [--quick] [TASK ...]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from importlib import util

import gymnasium
import numpy as np

import safegym as sg
from benchmarks.embedding import scores
from benchmarks.embedding_systems import table

STARTS = 30
PATHS = 800
"""Episodes from each start. The truth so has a standard error of up to 0.018."""
EXPLORE = 0.2


@dataclass(frozen=True)
class Task:
    """``noise`` is the chance that a discrete action is replaced, or the spread that is added to a continuous one."""

    env: str
    policy: Callable
    noise: float
    horizon: int
    reach: bool
    """Whether termination is the goal. Otherwise it is the failure."""

    @property
    def spec(self):
        if self.reach:
            return sg.ReachAvoid("True", "terminated", self.horizon)
        return sg.ReachAvoid("not terminated", horizon=self.horizon)

    def episode(self, env, seed, explore, rng):
        """The steps from the start with this seed. They hold the commanded action, not the noisy one."""
        space = env.action_space
        discrete = isinstance(space, gymnasium.spaces.Discrete)
        state = env.reset(seed=seed)[0]
        for _ in range(self.horizon):
            action = self.policy(state[None])[0]
            if rng.random() < explore:
                action = rng.integers(space.n) if discrete else rng.uniform(space.low, space.high)
            if discrete:
                applied = rng.integers(space.n) if rng.random() < self.noise else action
            else:
                applied = np.clip(action + self.noise * rng.normal(size=space.shape), space.low, space.high)
            after, _, terminated, *_ = env.step(applied)
            yield state, np.atleast_1d(action), after, terminated
            if terminated:
                return
            state = after

    def starts_and_truth(self):
        env = gymnasium.make(self.env).unwrapped
        rng = np.random.default_rng(0)
        starts = np.array([env.reset(seed=seed)[0] for seed in range(STARTS)])
        ended = [[list(self.episode(env, seed, 0, rng))[-1][3] for _ in range(PATHS)] for seed in range(STARTS)]
        return starts, (np.array(ended) == self.reach).mean(axis=1)

    def log(self, size, seed):
        env = gymnasium.make(self.env).unwrapped
        rng = np.random.default_rng([seed, 1])
        rows = []
        while len(rows) < size:
            number = len(rows)
            rows += [(*step, number) for step in self.episode(env, int(rng.integers(STARTS, 2**31)), EXPLORE, rng)]
        *steps, terminated, episode = map(np.array, zip(*rows[:size], strict=True))
        return sg.Transitions(*steps, terminated=terminated, episode=episode)


def _balance_two(x):
    angles = np.arctan2(x[:, 1:3], x[:, 3:5])
    return np.clip(-np.hstack([x[:, :1], angles, x[:, 5:8]]) @ [[0.08], [0.5], [4.2], [0.15], [0.45], [0.6]], -1, 1)


TASKS = {
    "acrobot": Task("Acrobot-v1", lambda x: np.where(x[:, 5] > 0, 2, 0), 0.2, 110, reach=True),
    "mountain-car": Task("MountainCar-v0", lambda x: np.where(x[:, 1] >= 0, 2, 0), 0.2, 150, reach=True),
    "pendulum": Task("InvertedPendulum-v5", lambda x: np.clip(x @ [[0.3], [5], [0.4], [0.8]], -3, 3), 0.65, 100, False),
    "double-pendulum": Task("InvertedDoublePendulum-v5", _balance_two, 0.25, 60, reach=False),
    "hopper": Task("Hopper-v5", lambda x: np.clip(-x[:, 2:5] - 0.1 * x[:, 8:11], -1, 1), 0.33, 100, reach=False),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed, not five")
    parser.add_argument("tasks", nargs="*", help=f"any of: {', '.join(TASKS)}")
    options = parser.parse_args()
    rows = []
    for name in options.tasks or TASKS:
        task = TASKS[name]
        if task.env.endswith("v5") and not util.find_spec("mujoco"):
            print(f"MuJoCo is not installed, so {task.env} is skipped.\n")
            continue
        starts, truth = task.starts_and_truth()
        for size in (5000, 50_000):
            models = (sg.fit(task.log(size, seed), seed=seed) for seed in range(1 if options.quick else 5))
            results = [scores(model.evaluate(task.policy, task.spec), starts, truth) for model in models]
            rows.append((task.env, truth.mean(), f"{size:,}", *np.mean(results, axis=0)))
    table(["Environment", "Mean truth", "Transitions", "Error", "Intervals that hold", "Median width", "Unknown"], rows)


if __name__ == "__main__":
    main()
