"""Linear systems with additive noise: the base of the integrator and CWH environments."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.envs.system import Step, System
from safegym.errors import EnvError
from safegym.specs import Box, Set

_PIXELS = 240
"""The width and height of a rendered image."""
_AGENT_RADII_PER_WIDTH = 60
"""The state is drawn as a disc whose radius is the image's width divided by this."""
_MAX_RENDERED_COLUMNS = 4
"""The sets are drawn from at most this many state columns: enough for CWH, and cheap for a long integrator."""
_UNSAFE_RGB = (244, 214, 208)
_SAFE_RGB = (250, 250, 250)
_TARGET_RGB = (190, 226, 198)
_AGENT_RGB = (30, 70, 150)


class LinearSystem(System):
    """x' = A x + B clip(u, -max_input, max_input) + w, with independent noise w (Thorpe 2019, sections 3.2 and 3.3).

    An episode never terminates, so a spec may use any safe set. ``info["cost"]`` is 1 if x' is in neither the safe set
    nor the target, and ``info["is_success"]`` says whether x' is in the target. The reward is ``is_success - cost -
    distance(x')``.

    Args:
        size: d, the dimension of the state.
        inputs: m, the dimension of the action.
        max_input: The bound on the magnitude of each input, or ``inf``.

    Attributes:
        A: ``(d, d)`` state matrix, dense or sparse.
        B: ``(d, m)`` input matrix.
        safe: The safe set of ``cost``.
        target: The target of ``is_success``.
        start_box: Initial states are uniform in this box.
        variances: ``(d,)`` variances of w if it is Gaussian with mean zero, and otherwise ``None``.
        view: The region that ``render`` shows, in the plane of the first two columns.

    Raises:
        EnvError: If ``max_input`` is not positive.
    """

    A: Any
    B: np.ndarray
    safe: Set
    target: Set
    start_box: Box
    variances: np.ndarray | None
    view: Box

    def __init__(self, size: int, inputs: int, max_input: float) -> None:
        if not max_input > 0:
            raise EnvError(f"max_input is {max_input!r}. Give a positive number; inf removes the limit.")
        self.size = size
        self.max_input = max_input
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = spaces.Box(-max_input, max_input, (inputs,), np.float32)

    @abstractmethod
    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample ``(count, d)`` independent values of w from ``rng``."""

    @abstractmethod
    def distance(self, states: np.ndarray) -> np.ndarray:
        """``(n,)`` distances of ``(n, d)`` states from the goal, scaled to be about 1 at an initial state."""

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
        grid_x, grid_y = np.meshgrid(np.linspace(low[0], high[0], _PIXELS), np.linspace(high[1], low[1], _PIXELS))
        plane = np.zeros((_PIXELS**2, min(self.size, _MAX_RENDERED_COLUMNS)))
        plane[:, :2] = np.column_stack([grid_x.ravel(), grid_y.ravel()])[:, : self.size]
        image = np.full((_PIXELS**2, 3), _UNSAFE_RGB, np.uint8)
        image[self.safe.contains(plane)] = _SAFE_RGB
        image[self.target.contains(plane)] = _TARGET_RGB
        position = np.clip(np.append(state, 0)[:2], low, high)
        radius = (high[0] - low[0]) / _AGENT_RADII_PER_WIDTH
        image[np.hypot(grid_x - position[0], grid_y - position[1]).ravel() < radius] = _AGENT_RGB
        return image.reshape(_PIXELS, _PIXELS, 3)
