"""Systems with known equations, on which the embedding is measured. Truth comes from simulating them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import safegym as sg


@dataclass(frozen=True)
class System:
    """``step(x, u, rng)`` and ``policy(x)`` work on batches. ``safe`` and ``target`` give booleans."""

    step: Callable
    policy: Callable
    random_actions: Callable
    safe: Callable
    starts: Callable
    horizon: int
    target: Callable | None = None

    @property
    def spec(self):
        return sg.ReachAvoid(self.safe, self.target, self.horizon)

    def truth(self, starts, paths=2000, policy=None, seed=1):
        """The share of simulated episodes that succeed from each start. It uses none of safegym."""
        rng, wins = np.random.default_rng(seed), np.zeros(len(starts))
        x, owner = np.repeat(starts, paths, axis=0), np.repeat(np.arange(len(starts)), paths)
        for step in range(self.horizon + 1):
            going = self.safe(x)
            won = going & (self.target(x) if self.target else step == self.horizon)
            wins += np.bincount(owner[won], minlength=len(starts))
            x, owner = x[going & ~won], owner[going & ~won]
            x = self.step(x, (policy or self.policy)(x), rng)
        return wins / paths

    def log(self, size, seed, explore=0.3, length=None):
        """Episodes of the policy, with a share of random actions. Each ends at a failure or after ``length`` steps."""
        rng = np.random.default_rng(seed)
        length = length or self.horizon
        steps, episodes = [], 0
        while sum(len(step[0]) for step in steps) < size:
            x = self.starts(max(8, size // length), rng)
            number, episodes = episodes + np.arange(len(x)), episodes + len(x)
            for _ in range(length):
                u = np.where(rng.random((len(x), 1)) < explore, self.random_actions(len(x), rng), self.policy(x))
                after = self.step(x, u, rng)
                steps.append((x, u, after, number))
                x, number = after[self.safe(after)], number[self.safe(after)]
        x, u, after, number = map(np.concatenate, zip(*steps, strict=True))
        rows = np.argsort(number, kind="stable")[:size]
        return sg.Transitions(x[rows], u[rows], after[rows], episode=number[rows])


def _box(low, high):
    return lambda count, rng: rng.uniform(low, high, (count, len(low)))


def _around_zero(*radius):
    return _box(-np.array(radius), np.array(radius))


def _cart_pole(x, u, rng):
    position, speed, angle, spin = x.T
    push = (np.where(u[:, 0] > 0.5, 10.0, -10.0) + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * np.cos(angle) ** 2 / 1.1))
    slide = push - 0.05 * turn * np.cos(angle) / 1.1
    noise = rng.normal(size=(2, len(x)))
    speeds = speed + 0.02 * slide + 0.03 * noise[0], spin + 0.02 * turn + 0.2 * noise[1]
    return np.column_stack([position + 0.02 * speed, speeds[0], angle + 0.02 * spin, speeds[1]])


def _pendulum(x, u, rng):
    angle, spin = x.T
    kick = 0.7 * rng.choice([-1, 0, 1], len(x), p=[0.015, 0.97, 0.015])
    noise = (0.08 + 0.12 * np.abs(spin)) * rng.normal(size=len(x))
    spin = spin + 0.05 * (15 * np.sin(angle) + 3 * u[:, 0]) + noise + kick
    return np.column_stack([angle + 0.05 * spin, spin])


def _ball(x, u, rng):
    speed = x[:, 1] + 0.1 * (u[:, 0] - 2) + 0.08 * rng.normal(size=len(x))
    height = x[:, 0] + 0.1 * speed
    return np.where(
        height[:, None] < -1, np.column_stack([-2 - height, -0.9 * speed]), np.column_stack([height, speed])
    )


def _reactor(x, u, rng):
    """Pressure in pascals and concentration in mol/l, with skewed bursts of heat."""
    pressure, fuel = (x[:, 0] - 5e5) / 1e4, x[:, 1] / 1e-4
    burn = 0.08 * fuel * np.exp(0.6 * pressure)
    pressure = pressure + burn - 0.08 * pressure - 0.12 * u[:, 0] / 50 + 0.09 * (rng.exponential(size=len(x)) - 1)
    fuel = fuel + 0.1 * (1.8 - fuel) - burn + 0.03 * rng.normal(size=len(x))
    return np.column_stack([5e5 + 1e4 * pressure, 1e-4 * fuel])


def _boat(x, u, rng):
    """Position and heading in a current that is strongest in midstream."""
    east, _, heading = x.T
    noise = rng.normal(size=(3, len(x))) * [[0.02], [0.03], [0.12]]
    current = 0.05 * np.exp(-4 * east**2)
    moves = [0.08 * np.cos(heading), 0.08 * np.sin(heading) + current, 0.25 * u[:, 0]]
    return x + (moves + noise).T


def _steer(x):
    return np.clip(2 * (np.arctan2(-x[:, 1], 1.3 - x[:, 0]) - x[:, 2]), -1, 1)[:, None]


def _heater(x, u, rng):
    """Temperature, a door that opens and shuts by chance, and a constant setting. Three levels of heating."""
    warmth, door, setting = x.T
    heat = np.array([0.0, 0.5, 0.7])[u[:, 0].astype(int)]
    warmth = warmth + heat - (0.03 + 0.055 * door) * (warmth - 8) + 0.2 * rng.normal(size=len(x))
    flip = rng.random(len(x)) < np.where(door > 0, 0.2, 0.04)
    return np.column_stack([warmth, np.abs(door - flip), setting])


def _glider(x, u, rng):
    """Height, climb rate and a gust that persists. Drag is quadratic, lift saturates, and gusts have heavy tails."""
    height, climb, gust = x.T
    lift = 3 * np.tanh(u[:, 0] / 0.2) - 0.25 * (climb - gust) * np.abs(climb - gust)
    gusty = 0.9 * gust + 0.75 * rng.standard_t(4, len(x))
    return np.column_stack([height + 0.2 * climb, climb + 0.2 * (lift + 0.3 * gust), gusty])


def _quadrotor(x, u, rng):
    """Position, tilt and their rates in a plane. The two rotors' noise pushes along an axis that tilts."""
    thrusts = 4.9 * (1 + np.clip(u + 0.3 * rng.normal(size=u.shape), -1, 1))
    lift = thrusts.sum(axis=1)
    pushes = [-lift * np.sin(x[:, 2]), lift * np.cos(x[:, 2]) - 9.8, 6 * (thrusts[:, 1] - thrusts[:, 0])]
    rates = x[:, 3:] + 0.05 * np.transpose(pushes)
    return np.hstack([x[:, :3] + 0.05 * rates, rates])


def _hover(x):
    climb = -0.6 * x[:, 1] - 0.4 * x[:, 4]
    turn = 0.5 * (0.2 * x[:, 0] + 0.25 * x[:, 3] - x[:, 2]) - 0.08 * x[:, 5]
    return np.clip(np.column_stack([climb - turn, climb + turn]), -1, 1)


QUADROTOR = System(
    _quadrotor,
    _hover,
    _around_zero(1.0, 1.0),
    lambda x: (np.abs(x[:, :2]) <= 0.8).all(axis=1) & (np.abs(x[:, 2]) <= 1.0),
    _around_zero(0.6, 0.6, 0.5, 1.0, 1.0, 1.0),
    60,
)

SYSTEMS = {
    "cart-pole": System(
        _cart_pole,
        lambda x: (x @ [0.06, 0.2, 2.5, 0.45] > 0).astype(int)[:, None],
        lambda count, rng: rng.integers(2, size=(count, 1)),
        lambda x: (np.abs(x[:, 0]) <= 2.4) & (np.abs(x[:, 2]) <= 0.2095),
        _around_zero(1.9, 0.9, 0.12, 0.9),
        200,
    ),
    "pendulum": System(
        _pendulum,
        lambda x: np.clip(-9 * x[:, :1] - 1.5 * x[:, 1:], -2, 2),
        _around_zero(2.0),
        lambda x: np.abs(x[:, 0]) <= 0.6,
        _around_zero(0.35, 1.2),
        100,
    ),
    "ball": System(
        _ball,
        lambda x: np.where(x[:, 1:] > 0, 0.4, -0.2),
        _around_zero(1.0),
        lambda x: x[:, 0] <= 0.95,
        _around_zero(0.9, 1.5),
        60,
    ),
    "reactor": System(
        _reactor,
        lambda x: np.clip(35 + 20 * (x[:, :1] - 5e5) / 1e4, 0, 60),
        _box([0.0], [100.0]),
        lambda x: x[:, 0] <= 5.06e5,
        _box([4.9e5, 0.5e-4], [5.05e5, 2e-4]),
        80,
    ),
    "boat": System(
        _boat,
        _steer,
        _around_zero(1.0),
        lambda x: (np.hypot(x[:, 0] - 0.2, x[:, 1] - 0.45) > 0.2) & (np.abs(x[:, 1]) < 1.2) & (x[:, 0] < 1.3),
        _box([-1.2, -0.8, -1.0], [-0.6, 0.8, 1.0]),
        40,
        lambda x: np.hypot(x[:, 0] - 1.1, x[:, 1]) < 0.2,
    ),
    "heater": System(
        _heater,
        lambda x: (x[:, :1] < 21).astype(int) + (x[:, :1] < 19.5),
        lambda count, rng: rng.integers(3, size=(count, 1)),
        lambda x: (x[:, 0] >= 17.5) & (x[:, 0] <= 23),
        lambda count, rng: np.column_stack([rng.uniform(17.6, 23, count), rng.integers(2, size=count), [21] * count]),
        100,
    ),
    "glider": System(
        _glider,
        lambda x: np.clip(-0.03 * (x[:, :1] - 1200) - 0.08 * x[:, 1:2], -0.3, 0.3),
        _around_zero(0.3),
        lambda x: np.abs(x[:, 0] - 1200) <= 8,
        _box([1193, -3, -2], [1207, 3, 2]),
        120,
    ),
}


def table(header, rows):
    """Print a Markdown table."""
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:.3f}" for cell in row), "|", flush=True)
    print()
