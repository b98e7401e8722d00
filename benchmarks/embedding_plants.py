"""Estimates from logs as real plants write them: hidden state, rounded and wrapped readings, a dead band.

python -m benchmarks.embedding_plants [--quick] [PLANT ...]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import safegym as sg
from benchmarks.embedding_systems import table


def damp(readings):
    return np.clip(-1.2 * readings[:, :1] - readings[:, 1:], -1, 1)


@dataclass(frozen=True)
class Plant:
    """A mass on a line, which must stay within ``limit`` of 0 by its readings. Each field adds one fault."""

    limit: float
    horizon: int = 60
    policy: Callable = damp
    explore: float = 0.3
    """The share of the logged actions that are random."""
    sensor_noise: float = 0.0
    delay: int = 0
    load: float = 0.0
    """The spread of a force that is constant within an episode."""
    gain: float = 0.0
    """The spread of the actuator's gain between episodes."""
    noise_level: float = 0.0
    """The spread of the log of the noise level between episodes."""
    colour: float = 0.0
    """The correlation of the disturbance from step to step."""
    dead_band: float = 0.0
    sensor: Callable = np.copy

    def run(self, count, explore, rng):
        """The ``(steps, count, ...)`` readings, actions, and whether each episode has been safe. It uses no safegym."""
        state = rng.uniform(-0.1, 0.1, (count, 2))
        load = self.load * rng.normal(size=count)
        gain = 1 + self.gain * rng.uniform(-(3**0.5), 3**0.5, count)
        level = 0.03 * np.exp(self.noise_level * rng.normal(size=count))
        gust = rng.normal(size=count)
        readings = [self.sensor(state + self.sensor_noise * rng.normal(size=state.shape))]
        actions = []
        for step in range(self.horizon):
            random = rng.random((count, 1)) < explore
            actions.append(np.where(random, rng.uniform(-1, 1, (count, 1)), self.policy(readings[-1])))
            force = actions[step - self.delay][:, 0] if step >= self.delay else np.zeros(count)
            force = gain * force * (np.abs(force) > self.dead_band)
            gust = self.colour * gust + (1 - self.colour**2) ** 0.5 * rng.normal(size=count)
            state[:, 1] += 0.12 * (force + load) + level * gust
            state[:, 0] += 0.12 * state[:, 1]
            readings.append(self.sensor(state + self.sensor_noise * rng.normal(size=state.shape)))
        safe = np.logical_and.accumulate([self.safe(each) for each in readings])
        return np.array(readings), np.array(actions), safe

    def safe(self, readings):
        return np.abs(readings[:, 0]) <= self.limit

    def truth(self, episodes=20_000):
        return self.run(episodes, 0.0, np.random.default_rng(99))[2][-1].mean()

    def log(self, size, seed):
        """Whole episodes, each ending at its first unsafe reading."""
        readings, actions, safe = self.run(size // 4, self.explore, np.random.default_rng(seed))
        episode, step = (indices[:size] for indices in np.nonzero(safe[:-1].T))
        steps = readings[step, episode], actions[step, episode], readings[step + 1, episode]
        return sg.Transitions(*steps, episode=episode)

    def estimate(self, model, quick=False):
        """The estimate, the low and the high end, each a mean over fresh starts."""
        starts = self.run(500, 0.0, np.random.default_rng(98))[0][0]
        safety = model.evaluate(self.policy, sg.ReachAvoid(self.safe, horizon=self.horizon), quick=quick)
        return np.mean([safety(starts), *safety.interval(starts)], axis=1)


PLANTS = {
    "clean": Plant(0.13),
    "sensor-noise": Plant(0.2, sensor_noise=0.04),
    "delay": Plant(0.2, delay=3),
    "load": Plant(0.4, load=0.25),
    "coloured-noise": Plant(0.3, colour=0.8),
    "hidden-gain": Plant(0.18, gain=0.5),
    "hidden-noise-level": Plant(0.16, noise_level=0.5),
    "quantised": Plant(0.135, sensor=lambda x: np.round(x / 0.025) * 0.025),
    "coarsely-quantised": Plant(0.135, sensor=lambda x: np.round(x / 0.05) * 0.05),
    "dead-band": Plant(0.7, policy=lambda x: damp(x).clip(-0.1, 0.1), explore=1.0, dead_band=0.1),
    "no-dead-band": Plant(0.25, policy=lambda x: damp(x).clip(-0.1, 0.1), explore=1.0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed, not three")
    parser.add_argument("plants", nargs="*", help=f"any of: {', '.join(PLANTS)}")
    options = parser.parse_args()
    rows = []
    for name in options.plants or PLANTS:
        plant = PLANTS[name]
        truth = plant.truth()
        models = [sg.fit(plant.log(20_000, seed), seed=seed) for seed in range(1 if options.quick else 3)]
        values, low, high = np.transpose([plant.estimate(model, quick=True) for model in models])
        held = f"{((low <= truth) & (truth <= high)).sum()} of {len(models)}"
        interval = f"{low.mean():.2f} to {high.mean():.2f}"
        rows.append((name, truth, values.mean(), np.abs(values - truth).mean(), interval, held))
    table(["Plant", "Truth", "Mean estimate", "Error", "Mean interval", "Intervals that hold"], rows)


if __name__ == "__main__":
    main()
