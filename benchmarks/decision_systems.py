"""The environments on which the envelope, the search and the shield are measured."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import safegym as sg
from benchmarks.embedding_systems import SYSTEMS, System

UNIT = Box(-1, 1, (1,), float)
TORQUE = Box(-2, 2, (1,), float)
ACTIONS = {"cart-pole": Discrete(2), "pendulum": TORQUE, "ball": UNIT, "boat": UNIT}


def _states(system):
    return Box(-np.inf, np.inf, system.starts(1, np.random.default_rng(0)).shape[1:], float)


class Many(gym.vector.VectorEnv):
    """A system as a vector env whose starts can be set."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, system, actions, count):
        self.equations, self.num_envs = system, count
        self.single_observation_space, self.single_action_space = _states(system), actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.equations.starts(self.num_envs, self.np_random)
        if options:
            self.x[:] = options["state"]
        return self.x, {}

    def step(self, actions):
        with np.errstate(all="ignore"):  # rows whose episodes have ended run on
            self.x = self.equations.step(self.x, np.reshape(actions, (-1, 1)), self.np_random)
        never = np.zeros(self.num_envs, bool)
        return self.x, np.zeros(self.num_envs), never, never, {}


class One(gym.Env):
    """A system as a plain env."""

    def __init__(self, system, actions):
        self.equations, self.observation_space, self.action_space = system, _states(system), actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.equations.starts(1, self.np_random)
        return self.x[0], {}

    def step(self, action):
        self.x = self.equations.step(self.x, np.reshape(action, (1, 1)), self.np_random)
        return self.x[0], 0.0, False, False, {}


def _within(*radius):
    return lambda count, rng: rng.uniform(-1, 1, (count, len(radius))) * radius


def _idle(x):
    return np.zeros((len(x), 1))


def _calm_pendulum(x, u, rng):
    spin = x[:, 1] + 0.05 * (15 * np.sin(x[:, 0]) + 3 * u[:, 0]) + 0.03 * rng.normal(size=len(x))
    return np.column_stack([x[:, 0] + 0.05 * spin, spin])


def _chain(x, u, rng):
    """Eight decaying states, of which the first four feed each other."""
    A = 0.85 * np.eye(8) + np.diag([0.25, -0.25, 0.25, 0, 0, 0, 0], 1)
    return x @ A.T + 0.01 * rng.normal(size=x.shape)


def _river(x, u, rng):
    """Position, and a steady sideways drift, in a winding current."""
    moves = np.column_stack([np.full(len(x), 0.1), 0.1 * x[:, 2] + 0.05 * np.sin(2 * x[:, 0]), np.zeros(len(x))])
    return x + moves + 0.001 * rng.normal(size=x.shape)


def _clear_of_the_rock(x):
    return np.hypot(x[:, 0] - 2, x[:, 1] - 0.3) > 0.008


_CALM = replace(SYSTEMS["pendulum"], step=_calm_pendulum)
RARE = {
    "calm pendulum, uniform starts": replace(_CALM, starts=_within(0.24, 0.7)),
    "calm pendulum, normal starts": replace(_CALM, starts=lambda count, rng: rng.normal(0, (0.09, 0.3), (count, 2))),
    "linear, 8 states": System(_chain, _idle, None, lambda x: np.abs(x[:, 0]) < 2.1, _within(*[1] * 8), 40),
    "river with a small rock": System(_river, _idle, None, _clear_of_the_rock, _within(0.5, 1, 0.2), 30),
    "ball, failing by noise": replace(SYSTEMS["ball"], policy=_idle, starts=_within(0.55, 0.9)),
}


@dataclass(frozen=True)
class Guarded:
    """An env to shield. Policies take a batch of states; ``model`` takes a seed."""

    env: Callable
    model: Callable
    spec: sg.ReachAvoid
    safe: Callable
    careless: Callable
    options: dict | None = None
    """Of ``reset``."""


def _on_system(name, starts, safe, careless):
    system = SYSTEMS[name]
    env = partial(One, replace(system, starts=starts), ACTIONS[name])
    return Guarded(env, lambda seed: sg.fit(system.log(20_000, seed)), system.spec, safe, careless)


def _on_id(name, *rest, **keywords):
    return Guarded(
        partial(gym.make, name, **keywords), lambda seed: sg.fit(sg.collect(name, steps=20_000, seed=seed)), *rest
    )


def guarded():
    grid = gym.make("safegym/Gridworld-v0", slip=0.06)
    mdp, spec = sg.tabular.MDP.from_env(grid), grid.unwrapped.system.adapted_spec(horizon=60)
    cheap = sg.tabular.solve_constrained(mdp, max_risk=0.02).policy.argmax(axis=1)
    return {
        "gridworld, exact": Guarded(lambda: grid, lambda seed: mdp, spec, lambda x: cheap[x], lambda x: 0 * x + 2),
        "integrator": _on_id(
            "safegym/Integrator-v0",
            sg.ReachAvoid(sg.Box([-1, -1], [1, 1]), horizon=30),
            lambda x: np.clip(-x[:, :1] - 1.5 * x[:, 1:], -1, 1),
            lambda x: _idle(x) + 0.5,
            {"state": [0.3, -0.2]},
            max_episode_steps=30,
        ),
        "ball": _on_system("ball", _within(0.5, 0.7), _idle, lambda x: np.sign(x[:, 1:])),
        "pendulum": _on_system("pendulum", _within(0.1, 0.3), lambda x: np.clip(x @ [[-25], [-6]], -2, 2), _idle),
        "CartPole-v1": _on_id(
            "CartPole-v1",
            sg.ReachAvoid("not terminated", horizon=200),
            SYSTEMS["cart-pole"].policy,
            lambda x: np.ones((len(x), 1), int),
        ),
    }


class NoisyActions(gym.ActionWrapper):
    """Replaces a share of the actions by random ones."""

    def __init__(self, env, share):
        super().__init__(env)
        self.share = share

    def action(self, action):
        if self.np_random.random() >= self.share:
            return action
        return self.np_random.integers(self.action_space.n)


def _noisy(name, share):
    return NoisyActions(gym.make(name), share)


def _pump(column):
    """Push along the velocity in this column."""
    return lambda x: np.where(x[:, column] > 0, 2, 0)


def _swing_up(x):
    """Pump energy into Gymnasium's pendulum, and balance it near the top."""
    angle = np.arctan2(x[:, 1], x[:, 0])
    energy = x[:, 2] ** 2 / 2 + 15 * (x[:, 0] - 1)
    torque = np.where(x[:, 0] > 0.9, -12 * angle - 2.5 * x[:, 2], -energy * x[:, 2])
    return torque.clip(-2, 2)[:, None]


def _land(x):
    from gymnasium.envs.box2d.lunar_lander import heuristic

    discrete = SimpleNamespace(unwrapped=SimpleNamespace(continuous=False))
    return np.array([heuristic(discrete, state) for state in x])


def _own_log(env, agent, spec):
    """An agent that works, and a model of 20,000 of its own steps, a fifth of them random."""

    def model(seed):
        return sg.fit(sg.collect(env, agent, steps=20_000, explore=0.2, seed=seed, n_jobs=1))

    return Guarded(env, model, spec, agent, agent)


def working():
    """Agents on Gymnasium's dynamics that a shield could spoil."""
    always = "x[0] > -100"
    cases = {
        "MountainCar-v0": _own_log(
            partial(_noisy, "MountainCar-v0", 0.2), _pump(1), sg.ReachAvoid(always, "x[0] >= 0.5", 170)
        ),
        "CartPole-v1": _own_log(
            partial(_noisy, "CartPole-v1", 0.3),
            SYSTEMS["cart-pole"].policy,
            sg.ReachAvoid("not terminated", horizon=200),
        ),
        "Acrobot-v1": _own_log(partial(_noisy, "Acrobot-v1", 0.1), _pump(5), sg.ReachAvoid(always, "terminated", 120)),
        "Pendulum-v1": _own_log(
            partial(gym.make, "Pendulum-v1"), _swing_up, sg.ReachAvoid(always, "x[0] > 0.95 and abs(x[2]) < 1", 100)
        ),
    }
    if find_spec("Box2D"):
        landing = sg.ReachAvoid("reward > -100", "terminated and reward == 100", 1000)
        cases["LunarLander-v3"] = _own_log(partial(gym.make, "LunarLander-v3", enable_wind=True), _land, landing)
    return cases
