"""The thesis's integrator: its log, its two problems, and its truth by dynamic programming on a grid."""

from __future__ import annotations

import numpy as np
from scipy import signal
from scipy.interpolate import RegularGridInterpolator
from scipy.special import factorial, ndtr

import safegym as sg

SPECS = {
    "terminal": sg.ReachAvoid(sg.Box(-1, 1), sg.Box(-1, 1), 3, "terminal"),
    "first": sg.ReachAvoid(sg.Box(-1, 1), sg.Box(-0.5, 0.5), 3, "first"),
}
GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 101)] * 2, indexing="ij"), axis=-1).reshape(-1, 2)
NOISES = {
    "gaussian": lambda w: ndtr(w / 0.1),
    "beta": lambda w: np.clip(w, 0, 1) ** 2 * (3 - 2 * np.clip(w, 0, 1)),
    "exponential": lambda w: -np.expm1(-0.5 * np.maximum(w, 0)),
}
"""The distribution function of each column's noise."""
A, B = np.array([[1, 0.25], [0, 1]]), np.array([0.25**2 / 2, 0.25])
CELL = 0.01


def no_input(states):
    return np.zeros((len(states), 1))


def thesis_log(size=1024, seed=0, policy=no_input, **arguments):
    """One transition from each of ``size`` states drawn from [-1.1, 1.1]^n. ``policy=None`` acts at random."""
    starts = sg.Box(-1.1, 1.1)
    return sg.collect(
        "safegym/Integrator-v0", policy, size, seed=seed, starts=starts, episode_length=1, env_kwargs=arguments
    )


def gridded(states, hitting="terminal", noise="gaussian", inputs=(0.0,), horizon=3, policy=None):
    """V_0 of the double integrator under the best of the ``inputs``, or under ``policy(states, step)``.

    Cells 0.01 wide tile the safe set and the target exactly, and the noise's mass in each cell is exact.
    """
    centres, wide = np.arange(-1 + CELL / 2, 1, CELL), np.arange(-2 + CELL / 2, 2, CELL)
    cells = np.stack(np.meshgrid(centres, centres, indexing="ij"), axis=-1).reshape(-1, 2)
    offsets = centres - wide[:, None]
    masses = NOISES[noise](offsets + CELL / 2) - NOISES[noise](offsets - CELL / 2)

    def reached(points):
        return (np.abs(points).max(axis=1) <= 0.5) & (hitting == "first")

    values = np.ones(len(cells)) if hitting == "terminal" else reached(cells).astype(float)
    for step in reversed(range(horizon)):
        expected = RegularGridInterpolator((wide, wide), masses @ values.reshape(len(centres), -1) @ masses.T)
        points = cells if step else np.asarray(states, float)
        options = inputs if policy is None else [np.reshape(policy(points, step), (-1, 1))]
        values = np.maximum(np.max([expected(points @ A.T + u * B) for u in options], axis=0), reached(points))
    return values * (np.abs(points).max(axis=1) <= 1)


def wide_states(dim, count=20):
    """States whose truth runs from about 0.1 to 1: a few columns lie ever closer to the edge, and the rest at 0."""
    rng, states = np.random.default_rng(3), np.zeros((count, dim))
    for state, size in zip(states, np.linspace(0.3, 0.88, count), strict=True):
        columns = rng.choice(dim, min(5, dim), replace=False)
        state[columns] = size * rng.choice([-1, 1], len(columns))
    return states


def wide_truth(states, paths=2000):
    """Terminal hitting, by simulating the columns that can fail: those up to 8 before one that is not 0.

    A column that starts at 0 with its 8 successors has a standard deviation under 0.19. Its chance to leave is
    Gaussian and tiny, and is added for each step by the union bound.
    """
    rng, taylor, truth = np.random.default_rng(4), 0.25 ** np.arange(9) / factorial(np.arange(9)), []
    response, variance, elsewhere = np.ones(1), 0.0, 0.0
    for _ in range(3):
        variance += 0.01 * response @ response
        response, elsewhere = np.convolve(response, taylor), elsewhere + 2 * ndtr(-1 / variance**0.5)
    for state in states:
        near = (
            np.flatnonzero(signal.convolve(state != 0, np.ones(17), "same") > 0.5) if len(state) > 17 else slice(None)
        )
        x, safe = np.tile(state[near], (paths, 1)), np.ones(paths, bool)
        for _ in range(3):
            padded = np.pad(x, ((0, 0), (0, 8)))
            x = sum(c * padded[:, k : k + x.shape[1]] for k, c in enumerate(taylor)) + 0.1 * rng.normal(size=x.shape)
            safe &= np.abs(x).max(axis=1) <= 1
        truth.append(safe.mean() * (1 - elsewhere * (len(state) - x.shape[1])))
    return np.array(truth)
