"""What the thesis's two systems share: x' = A x + B u + w, with a safe set and a target."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.envs.system import Step, System
from safegym.errors import EnvError
from safegym.specs import Box, Set

_PIXELS = 240
_UNSAFE, _SAFE, _TARGET, _AGENT = (244, 214, 208), (250, 250, 250), (190, 226, 198), (30, 70, 150)


class LinearSystem(System):
    """Inputs saturate at the bounds of the action space.

    An episode never terminates, so any safe set can be asked about. ``cost`` is 1 for a step that ends in
    neither the safe set nor the target, and ``is_success`` says whether it ends in the target.
    """

    A: Any
    B: np.ndarray
    safe: Set
    target: Set
    start_box: Box
    variances: np.ndarray | None
    """Of the noise, where it is Gaussian with mean zero."""
    view: Box
    """The part of the plane of the first two columns that ``render`` shows."""

    def __init__(self, size: int, inputs: int, max_input: float) -> None:
        if not max_input > 0:
            raise EnvError(f"max_input is {max_input!r}. Give a positive number; inf removes the limit.")
        self.size, self.max_input = size, max_input
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = spaces.Box(-max_input, max_input, (inputs,), np.float32)

    @abstractmethod
    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def distance(self, states: np.ndarray) -> np.ndarray:
        """``(n,)`` how far from the goal each state is, about 1 at a start."""

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(*self.start_box.bounds(self.size), (count, self.size))

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Step:
        inputs = np.clip(actions.astype(float), -self.max_input, self.max_input)
        states = self.noise(len(states), rng) + (self.A @ states.T + self.B @ inputs.T).T
        info = self.start_info(states)
        reward = info["is_success"] - info["cost"] - self.distance(states)
        return Step(states, reward, np.zeros(len(states), bool), info)

    def start_info(self, states: np.ndarray) -> dict[str, np.ndarray]:
        arrived = self.target.contains(states)
        return {"cost": (~(arrived | self.safe.contains(states))).astype(float), "is_success": arrived}

    def render(self, state: np.ndarray) -> np.ndarray:
        """The sets in the plane of the first two columns, with the other columns at zero, and the state."""
        low, high = self.view.bounds(2)
        across, up = np.meshgrid(np.linspace(low[0], high[0], _PIXELS), np.linspace(high[1], low[1], _PIXELS))
        plane = np.zeros((_PIXELS**2, min(self.size, 4)))
        plane[:, :2] = np.column_stack([across.ravel(), up.ravel()])[:, : self.size]
        image = np.full((_PIXELS**2, 3), _UNSAFE, np.uint8)
        image[self.safe.contains(plane)] = _SAFE
        image[self.target.contains(plane)] = _TARGET
        here = np.clip(np.append(state, 0)[:2], low, high)
        image[np.hypot(across - here[0], up - here[1]).ravel() < (high[0] - low[0]) / 60] = _AGENT
        return image.reshape(_PIXELS, _PIXELS, 3)
