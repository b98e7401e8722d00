"""A careless controller is refuted. Find where it is safe, find failures, then shield it and certify the result."""

import gymnasium as gym
import numpy as np

import safegym as sg

ENV = "safegym/Integrator-v0"
spec = sg.ReachAvoid(safe="abs(x[0]) <= 1 and abs(x[1]) <= 1", horizon=10)
starts = sg.Box([-0.6, -0.4], [0.6, 0.4])


def careless(states):
    """Brakes a little, and never steers back."""
    return np.clip(-0.5 * states[:, 1:], -1, 1)


cert = sg.certify(careless, ENV, spec, starts=starts, threshold=0.9, episodes=4000)
print(cert)
print("\nEnvelope:", cert.envelope)
print("It holds (0, 0) and (0.6, 0.4):", cert.envelope.contains([[0, 0], [0.6, 0.4]]), "\n")

print(sg.find_failures(careless, ENV, spec, starts=starts, count=3), "\n")

# The log needs other actions than the agent's: the shield can only choose among those that it has seen.
model = sg.fit(sg.collect(ENV, steps=10_000))
shielded = sg.Shield(gym.make(ENV, max_episode_steps=10), model, spec, min_safety=0.98)
print(sg.certify(careless, shielded, spec, starts=starts, threshold=0.9, estimate=False))
