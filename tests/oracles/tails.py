"""Distributions on [0, 1] whose lowest share has a mean in closed form."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from scipy import stats

from safegym.stats.tails import stage_of


@dataclass(frozen=True)
class Atoms:
    """``values`` are in rising order."""

    values: tuple
    probabilities: tuple

    def draw(self, rng, size):
        return rng.choice(self.values, size, p=self.probabilities)

    def lowest(self, tail):
        left = tail
        total = 0.0
        for value, probability in zip(self.values, self.probabilities, strict=True):
            taken = min(probability, left)
            total += taken * value
            left -= taken
        return total / tail


@dataclass(frozen=True)
class Beta:
    """A beta distribution, except that the outcome is 0 with probability ``crash``."""

    a: float
    b: float
    crash: float = 0.0

    def draw(self, rng, size):
        return rng.beta(self.a, self.b, size) * (rng.random(size) >= self.crash)

    def lowest(self, tail):
        """E[X; X <= q] = a / (a + b) I_q(a + 1, b), for the incomplete beta function I."""
        quantile = stats.beta.ppf(max(tail - self.crash, 0) / (1 - self.crash), self.a, self.b)
        partial = self.a / (self.a + self.b) * stats.beta.cdf(quantile, self.a + 1, self.b)
        return (1 - self.crash) * partial / tail


DISTRIBUTIONS = {
    "Uniform": Beta(1, 1),
    "Beta(8, 2)": Beta(8, 2),
    "Beta(400, 100)": Beta(400, 100),
    "The same, and 0 in 0.2%": Beta(400, 100, 0.002),
    "Always 1": Atoms((1.0,), (1.0,)),
    "1, and 0 in 1%": Atoms((0.0, 1.0), (0.01, 0.99)),
    "1, and 0 in 3%": Atoms((0.0, 1.0), (0.03, 0.97)),
    "0.2, 0.6, 0.9 in 2%, 8%, 90%": Atoms((0.2, 0.6, 0.9), (0.02, 0.08, 0.9)),
}


def staged(sample):
    """The ``(k,)`` values and ``(stages, k)`` counts that the bounds take."""
    values, columns = np.unique(sample, return_inverse=True)
    stages = stage_of(np.arange(len(sample)))
    counts = np.zeros((stages[-1] + 1, len(values)))
    np.add.at(counts, (stages, columns), 1)
    return values, counts


class Payout(gym.Env):
    """Each step's reward is ``low`` plus a uniform draw of up to ``width``. It ends as ``ending`` says, if at all."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, low=0.0, width=0.0, ending=None):
        self.low = low
        self.width = width
        self.ending = ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1), {}

    def step(self, action):
        reward = self.low + self.width * self.np_random.random()
        state = np.full(1, np.nan if self.ending == "diverged" else 0.0)
        return state, reward, self.ending == "terminated", self.ending == "truncated", {}


gym.register("Payout-v0", Payout)
