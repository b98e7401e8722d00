"""Small environments whose probabilities have a closed form."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def idle(states):
    return np.zeros(len(states), int)


class Hazard(gym.Env):
    """Observes (steps so far, 1 if it has crashed). Each step crashes with probability ``risk`` and terminates."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, risk=0.0, crash_at=None, finish_at=None, pause=0.0):
        self.risk, self.crash_at, self.finish_at, self.pause = risk, crash_at, finish_at, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(2), {}

    def draw(self):
        return self.np_random.random()

    def step(self, action):
        self.time += 1
        if self.pause:
            time.sleep(self.pause)
        crashed = bool(self.draw() < self.risk or self.time == self.crash_at or action == 1)
        info = {"cost": 0.7 if crashed else 0}
        return np.array([self.time, crashed], float), 1.0, crashed or self.time == self.finish_at, False, info


class PrivateHazard(Hazard):
    def __init__(self, **options):
        super().__init__(**options)
        self.private = np.random.default_rng(1)

    def draw(self):
        return self.private.random()


class TableHazard(Hazard):
    """Its chance is a table drawn in advance, so that there is no generator to find."""

    def __init__(self, **options):
        super().__init__(**options)
        self.table, self.used = np.random.default_rng(1).random(100_000), 0

    def draw(self):
        self.used += 1
        return self.table[self.used]


class GlobalHazard(Hazard):
    def __init__(self, **options):
        super().__init__(**options)
        np.random.seed(0)

    def draw(self):
        return np.random.random()


class HalfDie(Hazard):
    """Half of the episodes crash at step 1, and the others never do."""

    def draw(self):
        return 0 if self.time == 1 and self.np_random.random() < 0.5 else 1


class Mortal(Hazard):
    """Kills the process of a worker that steps it, once."""

    def __init__(self, marker, **options):
        super().__init__(**options)
        self.marker, self.home = marker, os.getpid()

    def reset(self, *, seed=None, options=None):
        if os.getpid() != self.home and seed % 50 == 0 and not Path(self.marker).exists():
            Path(self.marker).touch()
            os._exit(1)
        return super().reset(seed=seed)


class Walk(gym.Env):
    """x' = x + u + Normal(0, 0.1^2), from a uniform start. It changes one array in place."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x, {"x": self.x[0]}

    def step(self, action):
        self.x += action + self.np_random.normal(0, 0.1)
        return self.x, 0.0, False, False, {"x": self.x[0]}


gym.register("Hazard-v0", Hazard, max_episode_steps=5)


class CountingHazard(Hazard):
    """Carries a count that decides nothing from one episode to the next."""

    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


def echo(states):
    """Its action is the last column of the state."""
    return states[:, -1:]


class Scripted(gym.Env):
    """Shows the given states in turn. ``ends`` names the flag that the last one raises, if any."""

    action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, rows, ends=None):
        self.rows = np.array(rows, float).reshape(len(rows), -1)
        self.ends = ends
        self.observation_space = spaces.Box(-np.inf, np.inf, self.rows.shape[1:], np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = SimpleNamespace(time=0)
        return self._show(), {}

    def step(self, action):
        self.clock.time += 1
        ending = self.ends if self.clock.time == len(self.rows) - 1 else None
        return self._show(), 0.0, ending == "terminated", ending == "truncated", {}

    def _show(self):
        self.row = self.rows[self.clock.time]
        self.mode = "high" if self.row[0] > 1 else "low"
        return self.row.copy()
