"""Noise and delay between the agent and the environment.

They act outside the environment, on whole batches. So the spec sees the true state and the action that the agent gave,
and every kind of environment keeps its speed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames import Frame, Layout
from safegym.frames.ranges import Range
from safegym.rollouts.exploration import Exploring
from safegym.rollouts.loop import Stepping
from safegym.rollouts.operating.conditions import OperatingConditions, checked_disturbance


class NoisySensors:
    """Environments whose frames also hold the readings y = x + σ ε, with ε standard normal and independent.

    A reading of whole numbers, such as a pixel, is rounded and kept within its space.

    Args:
        batch: The environments.
        sizes: ``(n, d)`` or ``(1, d)`` standard deviations σ, for the n episodes of a wave.
        layout: The layout of the observations.
        rng: The source of the noise.
    """

    def __init__(self, batch: Stepping, sizes: np.ndarray, layout: Layout, rng: np.random.Generator) -> None:
        self.batch = batch
        self.action_layout = batch.action_layout
        self.masks = batch.masks
        self._dtype: Any = np.float64 if layout.dtype == np.float64 else np.float32
        self._sizes = sizes.astype(self._dtype)
        self._range = Range.of(layout) if layout.whole.any() else None
        self._rng = rng

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        return self._with_readings(self.batch.reset(seeds, starts), self._sizes)

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        sizes = self._sizes if len(self._sizes) == 1 else self._sizes[rows]
        return self._with_readings(self.batch.step(rows, actions, step), sizes)

    def _with_readings(self, frame: Frame, sizes: np.ndarray) -> Frame:
        noise: np.ndarray = self._rng.standard_normal(frame.states.shape, self._dtype)
        noise *= sizes
        frame.readings = frame.states + noise
        if self._range is not None:
            rounded = frame.readings.round().clip(self._range.low, self._range.high)
            frame.readings = np.where(self._range.whole, rounded, frame.readings).astype(frame.states.dtype)
        return frame


class DisturbedActuators:
    """Environments that apply each action late, and then with noise.

    Under a delay of d steps, step k applies the action of step max(k − d, 0). Noise of size σ adds σ ε to a continuous
    column, and saturates at the bounds of the action space. On a discrete column, σ is the probability that the action
    is replaced by a uniformly random one, which may be the same.

    Args:
        batch: The environments.
        delays: ``(n,)`` or ``(1,)`` steps, for the n episodes of a wave; or ``None``.
        sizes: ``(n, m)`` or ``(1, m)`` values of σ, or ``None``.
        rng: The source of the noise.
    """

    def __init__(
        self, batch: Stepping, delays: np.ndarray | None, sizes: np.ndarray | None, rng: np.random.Generator
    ) -> None:
        self.batch = batch
        self.action_layout = batch.action_layout
        self.masks = batch.masks
        self._delays = delays
        self._sizes = sizes
        self._rng = rng
        self._range = Range.of(self.action_layout)
        self._random_agent = Exploring(None, 1.0, self.action_layout)

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        self._count = len(seeds)
        return self.batch.reset(seeds, starts)

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        if self._delays is not None:
            actions = self._delayed(rows, actions, step - 1, self._delays)
        if self._sizes is not None:
            actions = self._noisy(actions, self._sizes if len(self._sizes) == 1 else self._sizes[rows])
        return self.batch.step(rows, actions, step)

    def _delayed(self, rows: np.ndarray, actions: np.ndarray, now: int, delays: np.ndarray) -> np.ndarray:
        if now == 0:
            # A ring of the latest actions, (d + 1, n, m). It begins full of the first.
            self._ring = np.zeros((delays.max() + 1, self._count, actions.shape[1]), actions.dtype)
            self._ring[:, rows] = actions
        self._ring = self._ring.astype(np.result_type(self._ring, actions), copy=False)
        running = slice(None) if len(rows) == self._count else rows
        self._ring[now % len(self._ring), running] = actions
        if len(delays) == 1:
            return self._ring[(now - delays[0]) % len(self._ring), running].copy()
        return self._ring[(now - delays[rows]) % len(self._ring), rows]

    def _noisy(self, actions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        is_discrete = self.action_layout.discrete
        noisy = actions
        if not is_discrete.all():
            noisy = actions + sizes * self._rng.standard_normal(actions.shape)
            # An action that the agent put outside the space is left for the env to deal with, as without noise.
            noisy = noisy.clip(np.minimum(self._range.low, actions), np.maximum(self._range.high, actions))
            if self._range.whole.any():
                noisy = np.where(self._range.whole, noisy.round(), noisy)
        if is_discrete.any():
            is_replaced = self._rng.random((len(actions), 1)) < sizes
            random = self._random_agent.sample_actions(len(actions), self._rng)
            noisy = np.where(is_discrete, np.where(is_replaced, random, actions), noisy)
        return noisy.astype(actions.dtype)


def disturb(
    batch: Stepping,
    layout: Layout,
    conditions: OperatingConditions,
    values: Mapping[str, np.ndarray],
    action_rng: np.random.Generator,
    sensor_rng: np.random.Generator,
) -> Stepping:
    """Put the disturbances of one wave around its environments.

    Args:
        batch: The environments.
        layout: The layout of the observations.
        conditions: Those of the run.
        values: ``(n,)`` values of each varied parameter, for the wave's episodes.
        action_rng: The source of the noise on actions.
        sensor_rng: That of the noise on observations, which may be the same.

    Returns:
        What the episode loop steps.

    Raises:
        ArgumentError: If a noise does not fit its space.
    """

    def by_episode(key: str) -> np.ndarray | None:
        if key in values:
            return values[key]
        return np.array([conditions.disturbances[key]]) if key in conditions.disturbances else None

    sensor_noise = by_episode("sensor_noise")
    action_noise = by_episode("action_noise")
    delays = by_episode("action_delay")
    if sensor_noise is not None:
        batch = NoisySensors(batch, _sensor_sizes(sensor_noise, layout), layout, sensor_rng)
    if delays is not None:
        checked_disturbance("action_delay", delays.max().item())
    if action_noise is not None or delays is not None:
        sizes = None if action_noise is None else _action_sizes(action_noise, batch.action_layout)
        batch = DisturbedActuators(batch, None if delays is None else delays.astype(int), sizes, action_rng)
    return batch


def _by_column(key: str, noise: np.ndarray, layout: Layout, what: str) -> np.ndarray:
    """``(k, columns)`` from k values, each a number for all columns or a list with one for each."""
    rows: Any = noise.tolist() if noise.dtype == object else [noise[0]]
    for row in rows:
        if np.ndim(row) and np.size(row) != layout.size:
            raise ArgumentError(
                f"{key} has {np.size(row)} numbers, and {what} has {layout.size}. Give one number, or one for each "
                f'column. For a range, write vary={{"{key}": (low, high)}}.'
            )
    if noise.dtype == object:
        return np.array([np.broadcast_to(checked_disturbance(key, row), layout.size) for row in rows])
    return np.broadcast_to(noise.reshape(len(noise), -1), (len(noise), layout.size)).astype(float)


def _sensor_sizes(noise: np.ndarray, layout: Layout) -> np.ndarray:
    sizes = _by_column("sensor_noise", noise, layout, "an observation")
    is_for_all_columns = noise.ndim == 1 and noise.dtype != object
    if layout.discrete.all() or (not is_for_all_columns and sizes[:, layout.discrete].any()):
        raise ArgumentError(
            f"sensor_noise is Gaussian, and cannot be added to the discrete columns of {layout}. Leave it out, or give "
            "0 for those columns."
        )
    return np.where(layout.discrete, 0, sizes)


def _action_sizes(noise: np.ndarray, layout: Layout) -> np.ndarray:
    sizes = _by_column("action_noise", noise, layout, "an action")
    if (sizes[:, layout.discrete] > 1).any():
        raise ArgumentError("On discrete actions, action_noise is the probability of a random one. Give 0 to 1.")
    return sizes
