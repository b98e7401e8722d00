"""Linear systems with additive noise: the base of the integrator and CWH environments."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from scipy import sparse

from safegym.envs.equations import Equations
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
        varied_constants: The constants that ``with_columns`` has made columns. ``A``, ``B`` and the sets stay nominal.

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
    varied_constants: frozenset[str] = frozenset()

    def __init__(self, size: int, inputs: int, max_input: float) -> None:
        self.size = size
        self.max_input = max_input
        LinearSystem.check_constants(self)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = spaces.Box(-max_input, max_input, (inputs,), np.float32)

    def check_constants(self) -> None:
        """Raise ``EnvError`` if a constant is out of range. Each is a number, or an ``(n, 1)`` column."""
        if not np.all(np.greater(self.max_input, 0)):
            raise EnvError(f"max_input is {np.min(self.max_input)}. Give a positive number; inf removes the limit.")

    def with_columns(self, columns: Mapping[str, np.ndarray]) -> Self:
        """Each batched constant is an attribute of the same name, which every formula broadcasts over the rows."""
        varied = copy.copy(self)
        vars(varied).update(columns, varied_constants=frozenset(columns))
        varied.check_constants()
        return varied

    def drift(self, states: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """``(n, d)``: A x + B u, for ``(n, d)`` states and ``(n, m)`` inputs that are already saturated."""
        return (self.A @ states.T + self.B @ inputs.T).T

    def is_safe(self, states: np.ndarray) -> np.ndarray:
        """``(n,)`` booleans: which of ``(n, d)`` states are in the safe set."""
        return self.safe.contains(states)

    @abstractmethod
    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample ``(count, d)`` independent values of w from ``rng``."""

    @abstractmethod
    def distributions(self) -> list[Any]:
        """The SciPy distribution of each column of w, which ``noise`` samples; ``None`` where it is 0."""

    def equations(self) -> Equations:
        """The same ``drift`` and noise, as ``prove`` takes them."""
        dense = copy.copy(self)
        dense.A = sparse.csr_array(self.A).toarray()
        limits = np.full(self.B.shape[1], self.max_input)
        return Equations(dense.drift, self.distributions(), Box(-limits, limits), names=self.state_names)

    @abstractmethod
    def distance(self, states: np.ndarray) -> np.ndarray:
        """``(n,)`` distances of ``(n, d)`` states from the goal, scaled to be about 1 at an initial state."""

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(*self.start_box.bounds(self.size), (count, self.size))

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Step:
        inputs = np.clip(actions.astype(float), -self.max_input, self.max_input)
        states = self.noise(len(states), rng) + self.drift(states, inputs)
        info = self.start_info(states)
        reward = info["is_success"] - info["cost"] - self.distance(states)
        return Step(states, reward, np.zeros(len(states), bool), info)

    def start_info(self, states: np.ndarray) -> dict[str, np.ndarray]:
        arrived = self.target.contains(states)
        return {"cost": (~(arrived | self.is_safe(states))).astype(float), "is_success": arrived}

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
