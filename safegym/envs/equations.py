"""A system that the user gives by its equations: x' = f(x, u) + w."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from safegym.envs.single import SystemEnv
from safegym.envs.starts import Starts
from safegym.envs.system import Step, System
from safegym.errors import ArgumentError, EnvError
from safegym.frames import Layout
from safegym.policies.code import digest
from safegym.specs import Box, ReachAvoid

_NOISE_FORMS = "Give a list with an entry for each state column: a SciPy distribution such as norm(0, 0.1), or None."


class Equations(System):
    """The step x' = f(x, u) + w. ``prove`` bounds it, and ``certify`` and the others simulate it.

    An episode never terminates, and the agent sees the whole state.

    Example:
        >>> Equations(lambda x, u: x + 0.1 * u, noise=[norm(0, 0.05)], actions=Box([-1], [1]))

    Args:
        function: f, from states ``(n, d)`` and actions ``(n, m)`` to ``(n, d)``, written in NumPy.
        noise: For each of the d columns, an independent SciPy distribution of one number, or ``None``.
        actions: The ``Box`` to which actions are clipped; or the number of discrete actions, which f gets as ``(n, 1)``
            integers from 0. Gymnasium's ``Box`` and ``Discrete`` serve too.
        names: A name for each state column, which conditions can use.
        reward: For training: from the next states and the actions to ``(n,)`` rewards. By default they are 0.

    Raises:
        EnvError: If an argument is not of these forms.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        noise: Sequence[Any],
        actions: Box | spaces.Box | spaces.Discrete | int,
        *,
        names: Sequence[str] = (),
        reward: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        if not callable(function):
            raise EnvError(f"{function!r:.60} is not a function. Give f(x, u), from states and actions to next states.")
        if not isinstance(noise, list | tuple) or not noise:
            raise EnvError(f"noise is {noise!r:.60}. {_NOISE_FORMS}")
        for distribution in noise:
            _check_distribution(distribution)
        if names and (isinstance(names, str) or len(set(names)) != len(noise) or len(names) != len(noise)):
            raise EnvError(f"names is {names!r:.60}. Give {len(noise)} different names, one for each entry of noise.")
        self.function = function
        self.noise = tuple(noise)
        self.reward = reward
        self.size = len(noise)
        self.state_names = tuple(names)
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.size,), np.float64)
        self.action_space, self._limits = _action_space(actions)
        self.own_starts: Starts | None = None

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", "f")
        return f"Equations({name if name.isidentifier() else 'f'}, {self.size} state column{'s' * (self.size > 1)})"

    def env(self, starts: Any = None, *, max_episode_steps: int | None = None) -> gymnasium.Env[Any, Any]:
        """The same equations as a Gymnasium environment.

        Args:
            starts: A state, a list of states, a ``Box``, or a function ``(count, rng) -> states``.
            max_episode_steps: Truncates each episode, as training needs.

        Raises:
            ArgumentError: If there are no starts, or they are not of these forms.
        """
        if starts is None:
            raise ArgumentError("Equations have no starts of their own. Give starts=, such as safegym.Box(low, high).")
        started = copy.copy(self)
        started.own_starts = Starts.of(starts, Layout.of(self.observation_space))
        env = SystemEnv(started)
        return env if max_episode_steps is None else gymnasium.wrappers.TimeLimit(env, max_episode_steps)

    def mean(self, states: Any, actions: Any) -> Any:
        """``(n, d)`` f(x, u), for ``(n, d)`` states and ``(n, m)`` actions that are not yet clipped.

        Raises:
            EnvError: If f returns another shape.
        """
        inputs = actions.astype(int) if self._limits is None else np.clip(actions.astype(float), *self._limits)
        result = self.function(states.copy(), inputs)
        if np.shape(result) != states.shape:
            raise EnvError(
                f"The equations returned the shape {np.shape(result)} for states {states.shape} and actions "
                f"{inputs.shape}. Return that of the states, as with np.stack([a, b], axis=1)."
            )
        return result

    def starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        assert self.own_starts is not None
        return self.admit(self.own_starts.draw(count, rng), count)

    def step(self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator) -> Step:
        following = np.array(self.mean(states, actions), float)
        # Inverting the distribution takes one uniform number for each draw, which lets a search steer it.
        quantiles = rng.random(states.shape).clip(2.0**-54)
        for column, distribution in enumerate(self.noise):
            if distribution is not None:
                following[:, column] += _inverse_cdf(distribution)(quantiles[:, column])
        reward = np.zeros(len(states)) if self.reward is None else self.reward(following.copy(), actions)
        never = np.zeros(len(states), bool)
        return Step(following, np.asarray(reward, float).reshape(len(states)), never, self.start_info(following))

    def render(self, state: np.ndarray) -> np.ndarray:
        raise EnvError("Equations have no picture. Leave out gif=, and plot the episode's states.")

    @property
    def keywords(self) -> tuple[str, ...]:
        return ()

    def code_hash(self) -> str:
        return str(digest((self.function, self.reward)))

    def default_spec(self) -> ReachAvoid:
        return self.adapted_spec()

    def adapted_spec(self, **changes: Any) -> ReachAvoid:
        if not changes.keys() & {"safe", "target"}:
            raise ArgumentError("Equations have no spec of their own. Give ReachAvoid(safe, target, horizon).")
        return ReachAvoid(**changes)


def _inverse_cdf(distribution: Any) -> Callable[[Any], Any]:
    return getattr(distribution, "ppf", None) or distribution.icdf


def _check_distribution(distribution: Any) -> None:
    if distribution is None:
        return
    try:
        median = np.asarray(_inverse_cdf(distribution)(0.5))
    except (AttributeError, TypeError) as error:
        raise EnvError(f"noise holds {distribution!r:.60}, which is no distribution. {_NOISE_FORMS}") from error
    if median.ndim or not np.isfinite(median):
        raise EnvError(
            f"noise holds a distribution with several or invalid parameters, as a scale of 0. {_NOISE_FORMS}"
        )


def _action_space(actions: Any) -> tuple[spaces.Space[Any], tuple[np.ndarray, np.ndarray] | None]:
    """The space, and for a box its limits in float64."""
    if isinstance(actions, Box | spaces.Box):
        low, high = (np.ravel(limit).astype(float) for limit in (actions.low, actions.high))
        return spaces.Box(low.astype(np.float32), high.astype(np.float32)), (low, high)
    if isinstance(actions, spaces.Discrete) and actions.start == 0:
        return actions, None
    if isinstance(actions, int | np.integer) and actions > 0:
        return spaces.Discrete(int(actions)), None
    raise EnvError(f"actions is {actions!r:.60}. Give safegym.Box(low, high), or the number of discrete actions.")
