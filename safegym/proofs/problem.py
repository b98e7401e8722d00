"""The closed loop and the spec, in the form that the recursion takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.envs.equations import Equations
from safegym.errors import EnvError, PolicyError
from safegym.frames import Frame, Layout
from safegym.policies import Policy
from safegym.proofs.agents.traceable import traceable
from safegym.proofs.grid.cells import Grid, joined_faces
from safegym.proofs.grid.noise import Noise
from safegym.proofs.purity import pure_graph
from safegym.proofs.regions import Membership, Regions
from safegym.proofs.symbolic.graph import Graph, Unsupported
from safegym.proofs.symbolic.values import objects, wrapped
from safegym.specs import ReachAvoid

_SHARING_COLUMNS = 2
_SHARING_HORIZON = 4
"""With more columns, one grid cannot be fine wherever episodes go. With fewer steps, sharing saves little."""


class Problem:
    """Traces the agent, the equations and the sets, and refuses whatever it cannot bound.

    Args:
        policy: It has been checked against the equations' spaces.
        equations: The system.
        spec: What success means.
        examples: ``(n, d)`` states that span the part of the space where episodes go.

    Attributes:
        noises: For each column, or ``None``.
        shares_grids: Whether all steps after the first use the same grids.

    Raises:
        PolicyError: If the agent cannot be bounded. The message names the operation.
        EnvError: Likewise for the equations.
        SpecError: Likewise for a set.
    """

    def __init__(self, policy: Policy, equations: Equations, spec: ReachAvoid, examples: np.ndarray) -> None:
        self.spec = spec
        self.size = equations.size
        self.horizon = spec.horizon
        is_stationary = not (policy.time_varying or spec.time_varying)
        self.shares_grids = is_stationary and self.size <= _SHARING_COLUMNS and spec.horizon >= _SHARING_HORIZON
        self.examples = examples
        self.noises = [None if distribution is None else Noise(distribution) for distribution in equations.noise]
        self._policy = policy
        self._equations = equations
        self._layout = Layout.of(equations.observation_space, equations.state_names)
        self._action_layout = Layout.of(equations.action_space)
        self._regions = Regions(self._layout, examples)
        self._graphs: dict[int, Graph] = {}
        self._regions.check(spec.safe)
        if spec.target is not None:
            self._regions.check(spec.target)
        try:
            self._act = traceable(policy, self._layout)
        except Unsupported as error:
            raise PolicyError(f"The agent {error}") from error
        self.graph(0)

    def graph(self, step: int) -> Graph:
        """From the state at this step to the mean of the next."""
        step = step if self._policy.time_varying else 0
        if step not in self._graphs:
            self._graphs[step] = self._closed_loop(step)
        return self._graphs[step]

    def memberships(self, grid: Grid, step: int) -> tuple[Membership, Membership]:
        """Which cells are safe, and in which an episode ends in success if they are."""
        safe = self._regions.membership(self.spec.safe, grid, step)
        if (target := self.spec.target_at(step)) is not None:
            return safe, self._regions.membership(target, grid, step)
        has_survived = np.bool_(step == self.spec.horizon)
        return safe, Membership(has_survived, has_survived)

    def faces(self, step: int) -> list[np.ndarray]:
        """For each column, the edges that the grid of this step should have."""
        regions = [region for region in (self.spec.safe, self.spec.target_at(step)) if region is not None]
        return joined_faces([self._regions.faces(region, step) for region in regions], self.size)

    def _closed_loop(self, step: int) -> Graph:
        def traced_action(states: Any) -> Any:
            return wrapped(objects(self._act(states, step)).reshape(1, self._action_layout.size))

        def real_action(states: np.ndarray) -> np.ndarray:
            frame = Frame(states, self._layout, step)
            return self._policy.actions(frame, self._action_layout, np.random.default_rng(0), {})

        try:
            owner = self._policy.hashed_parts() if self._policy.foreign else None
            pure_graph(traced_action, real_action, owner, self.examples)
        except Unsupported as error:
            raise PolicyError(f"The agent {error}") from error
        try:
            return pure_graph(
                lambda states: self._traced_mean(states, traced_action(states)),
                lambda states: self._equations.mean(states, real_action(states)),
                self._equations.function,
                self.examples,
            )
        except Unsupported as error:
            raise EnvError(f"The function of the equations {error}") from error

    def _traced_mean(self, states: Any, actions: Any) -> Any:
        mean: Callable[[Any, Any], Any] = self._equations.mean
        space = self._equations.action_space
        if not isinstance(space, spaces.Discrete):
            return mean(states, actions)
        # Each action is traced as an ordinary integer, so that the equations may look it up in a table.
        result = mean(states, np.array([[0]]))
        for action in range(1, int(space.n)):
            result = np.where(actions == action, mean(states, np.array([[action]])), result)
        # An action outside the space would end a real episode with an error.
        return np.where((actions >= 0) & (actions < int(space.n)), result, np.nan)
