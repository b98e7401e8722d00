"""What the rollout loop and the embedding need from any agent."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError
from safegym.frames import Field, Frame, Layout
from safegym.policies.code import digest

Memory = dict[str, np.ndarray]
"""What a policy carries between steps. Each array is batch-first, so the loop can drop finished episodes."""


@dataclass(frozen=True)
class EnvSetup:
    """How the environment that an agent was trained on is built.

    Attributes:
        env_id: Its Gymnasium id, if that is known.
        env_kwargs: The keywords for ``gymnasium.make``.
    """

    env_id: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[str, dict[str, Any]], ...] = ()
    """``("module:Class", keywords)`` for each wrapper, innermost first."""


class Policy(ABC):
    """Maps a batch of episodes to their actions.

    All that belongs to an episode lives in ``memory`` and all random numbers come from ``rng``. So one policy can
    serve any batch in any process, and its episodes are independent.
    """

    stochastic: bool | None = False
    """``None`` for a user's function, where it is not known."""
    time_varying: bool = False
    remembers: bool = False
    """Whether actions depend on earlier steps, as with a recurrent network or a frame stack."""
    needs_masks: bool = False
    """Whether it reads ``frame.masks``."""
    episode_reset: Callable[[], Any] | None = None
    """The ``reset()`` of the user's object, if it has one."""
    always_resets: bool = False
    """Whether that must precede each episode. Otherwise it is called only if the object proves to have memory."""
    layout: Layout | None = None
    """The raw observations that it takes, where it knows them."""
    env_setup: EnvSetup | None = None
    """Its training environment, where its files describe one."""

    @property
    def parameters(self) -> int:
        """The number of weights in its network, which measures the cost of an action; 0 where it is not known."""
        return 0

    @property
    def foreign(self) -> bool:
        """Whether the user's code acts in it, which may keep state, or draw from other generators than ``rng``."""
        return not type(self).__module__.startswith("safegym.")

    @abstractmethod
    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        """Choose an action for each episode.

        Args:
            frame: The raw observations ``(n, d)`` of n episodes at one step.
            rng: The only source of random numbers that it may use.
            memory: What it carries between steps. It starts empty, and is updated in place.

        Returns:
            n actions as the env applies them, batch first.
        """

    def probabilities(self, frame: Frame) -> np.ndarray | None:
        """Give the distribution over the actions of a ``Discrete`` space.

        Args:
            frame: n raw observations.

        Returns:
            ``(n, A)`` probabilities, one-hot for a deterministic policy; ``None`` where they are not known.
        """
        return None

    def check(self, states: Layout, actions: Layout | None) -> None:  # noqa: B027
        """Check that it fits an environment or a log.

        Args:
            states: The layout of the raw observations.
            actions: That of the actions, if it is known.

        Raises:
            PolicyError: If it was made for other spaces.
        """

    def for_env(self, env: Any, normalizes: bool) -> Policy:
        """The policy to run in an environment.

        Args:
            env: One plain Gymnasium environment, or ``None`` where the run has none.
            normalizes: Whether it holds a ``NormalizeObservation`` wrapper with statistics.

        Returns:
            Itself, or a copy whose preprocessing suits that environment.

        Raises:
            PolicyError: If the agent was trained on other observations.
        """
        return self

    def check_steps(self, steps: Iterable[tuple[Frame | None, Frame]]) -> None:  # noqa: B027
        """Compare what it saw in training with trial steps of the environment.

        Args:
            steps: Pairs of the frame before a step (``None`` at a start) and the frame after. They are played only as
                they are read.

        Raises:
            PolicyError: If they suggest that it was trained on observations of another scale.
        """

    def describe(self) -> dict[str, Any]:
        """JSON data for a certificate: ``kind``, ``sha256``, and where they apply ``path`` and ``deterministic``."""
        return {"kind": type(self).__name__, "sha256": digest(self.hashed_parts())}

    def hashed_parts(self) -> Any:
        """The objects that decide its actions."""
        return self

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        """Call ``act``, and check the result against the action space.

        Args:
            frame: n raw observations.
            layout: Of the action space.
            rng: As for ``act``.
            memory: As for ``act``.

        Returns:
            A new ``(n, layout.size)`` array.

        Raises:
            PolicyError: If the actions have another shape, are not finite, or are not among the discrete ones.
        """
        if not len(frame):
            return np.empty((0, layout.size), layout.dtype)
        return conform(self.act(frame, rng, memory), len(frame), layout)

    def __call__(self, observations: Any, step: int = 0, *, seed: int | None = None, masks: Any = None) -> Any:
        """Act on a batch of raw observations, with empty memory, as at the start of an episode.

        Args:
            observations: ``(n, ...)``, or a dict of such arrays for a ``Dict`` space.
            step: The time, for a time-varying policy.
            seed: Seeds the draws of a stochastic policy.
            masks: ``(n, A)`` booleans for the allowed actions, which MaskablePPO needs.

        Returns:
            n actions, batch first.

        Raises:
            PolicyError: If it needs masks and has none.
        """
        layout = self._layout_for(observations)
        frame = Frame(layout.from_user(observations, "observations"), layout, step)
        frame.masks = None if masks is None else np.atleast_2d(masks)
        return self.act(frame, np.random.default_rng(seed), {})

    def _layout_for(self, observations: Any) -> Layout:
        """The layout in which to read a batch that comes without one."""
        if self.layout is not None:
            return self.layout
        if isinstance(observations, Mapping):
            return Layout(tuple(_field_of((key,), values) for key, values in observations.items()))
        return Layout((_field_of((), np.atleast_2d(observations)),))


def _field_of(path: tuple[Any, ...], batch: Any) -> Field:
    return Field(path, np.shape(batch)[1:], np.asarray(batch).dtype.name)


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample from a categorical distribution for each row, by inverting its cumulative sum.

    Args:
        probabilities: ``(n, A)`` weights, which need not sum to 1. A column of weight 0 is never drawn.
        rng: Gives one uniform number for each row.

    Returns:
        ``(n,)`` column indices.
    """
    sums = np.cumsum(probabilities.T, axis=0, dtype=np.float64)
    uniform = 1.0 - rng.random(len(probabilities))  # in (0, 1], so that leading weights of 0 are passed over
    return (sums < uniform * sums[-1]).sum(axis=0)


def one_hot(indices: np.ndarray, count: int) -> np.ndarray:
    """Encode ``(n,)`` indices as ``(n, count)`` float64 rows. An index out of range gives a row of zeros."""
    return (np.asarray(indices).reshape(-1, 1) == np.arange(count)).astype(np.float64)


def conform(raw: Any, count: int, layout: Layout) -> np.ndarray:
    """Check an agent's output against the action space.

    Args:
        raw: What the agent returned.
        count: The number of states that it was given.
        layout: Of the action space.

    Returns:
        A new ``(count, layout.size)`` array, in the number type that the agent chose.

    Raises:
        PolicyError: If it has another shape, is not finite, or is not among the space's discrete actions.
    """
    if isinstance(raw, tuple) and len(raw) == 2 and raw[1] is None:
        raise PolicyError("The policy returned (actions, None), as SB3's predict does. Give the model itself.")
    try:
        actions = layout.flatten(raw) if layout.nested and isinstance(raw, dict | tuple) else np.asarray(raw)
    except (KeyError, ValueError) as error:
        raise PolicyError(f"The policy's actions do not fit {layout}: {error}. Return one for each state.") from error
    if actions.dtype.kind not in "biuf" or actions.shape[:1] != (count,) or actions.size != count * layout.size:
        raise PolicyError(
            f"The policy returned {actions.dtype} of shape {actions.shape} for {count} states, and the action space is "
            f"{layout}. It must take a batch of states (n, d) and return numbers of shape (n, {layout.size})."
        )
    actions = actions.reshape(count, layout.size)
    if actions.dtype.kind == "f" and not np.isfinite(actions).all():
        raise PolicyError("The policy returned NaN or infinity for a finite state. Check its weights or its formula.")
    start = 0
    for part in layout.fields:
        if part.counts is not None:
            values = actions[:, start : start + part.size] - np.array(part.first)
            wrong = (values < 0) | (values >= np.array(part.counts))
            if values.dtype.kind == "f":
                wrong |= values != np.floor(values)
            if wrong.any():
                raise PolicyError(
                    f"The policy returned the action {actions[wrong.any(axis=1)][0].tolist()}, which is not in "
                    f"{layout.space or layout}. Return whole numbers in that range."
                )
        start += part.size
    return actions.astype(actions.dtype if _keeps_type(actions.dtype, layout) else layout.dtype)


def cast_to_space(actions: np.ndarray, layout: Layout) -> np.ndarray:
    """Cast actions to the dtype of their space, for an env that rejects the agent's own.

    Args:
        actions: ``(n, m)``.
        layout: Of the action space.

    Returns:
        ``(n, m)`` actions. Fractions for a space of whole numbers stay as they are.
    """
    cast = actions.astype(layout.dtype)
    return cast if layout.dtype.kind == "f" or np.array_equal(cast, actions) else actions


def _keeps_type(dtype: np.dtype[Any], layout: Layout) -> bool:
    """Only casts that change no value are made: of booleans, of integers to floats, and of categories to integers."""
    if dtype.kind == "f":
        return not layout.discrete.all() or isinstance(layout.space, spaces.MultiBinary)
    return dtype.kind != "b" and layout.dtype.kind in "iu"


def name_in(description: dict[str, Any]) -> str:
    """What to call a policy, from the result of ``Policy.describe``."""
    return str(next(description[key] for key in ("path", "name", "algorithm", "kind") if description.get(key)))
