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
    """How the environment that an agent was trained on is built."""

    env_id: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[str, dict[str, Any]], ...] = ()
    """``("module:Class", keywords)`` for each wrapper, innermost first."""


class Policy(ABC):
    """Maps a batch of episodes to their actions.

    All that belongs to an episode lives in ``memory`` and all chance comes from ``rng``. So one policy can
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
        """Actions as the env applies them, batch first. ``memory`` starts empty and is updated in place."""

    def probabilities(self, frame: Frame) -> np.ndarray | None:
        """``(n, A)`` chances of each ``Discrete`` action, one-hot when deterministic; ``None`` where not known."""
        return None

    def check(self, states: Layout, actions: Layout | None) -> None:  # noqa: B027
        """Raise ``PolicyError`` if it was made for other spaces."""

    def for_env(self, env: Any, normalizes: bool) -> Policy:
        """The policy to run in an environment.

        Args:
            env: One plain Gymnasium environment, or ``None`` where the run has none.
            normalizes: Whether it holds a ``NormalizeObservation`` wrapper with statistics.

        Raises:
            PolicyError: If the agent was trained on other observations.
        """
        return self

    def check_steps(self, steps: Iterable[tuple[Frame | None, Frame]]) -> None:  # noqa: B027
        """Raise ``PolicyError`` if the first steps of a run show that it was trained on observations of another scale.

        A step is the frame before (``None`` at a start) and the frame after.
        """

    def describe(self) -> dict[str, Any]:
        """JSON data for a certificate: ``kind``, ``sha256``, and where they apply ``path`` and ``deterministic``."""
        return {"kind": type(self).__name__, "sha256": digest(self.hashed_parts())}

    def hashed_parts(self) -> Any:
        """The objects that decide its actions."""
        return self

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        """What ``act`` gives, checked against the action space, as a new ``(n, layout.size)`` array."""
        if not len(frame):
            return np.empty((0, layout.size), layout.dtype)
        return conform(self.act(frame, rng, memory), len(frame), layout)

    def __call__(self, observations: Any, step: int = 0, *, seed: int | None = None, masks: Any = None) -> Any:
        """Actions for a batch of raw observations, each taken as the first of its episode."""
        layout = self._layout_for(observations)
        frame = Frame(layout.from_user(observations, "observations"), layout, step)
        frame.masks = None if masks is None else np.atleast_2d(masks)
        return self.act(frame, np.random.default_rng(seed), {})

    def _layout_for(self, observations: Any) -> Layout:
        """The layout in which to read a batch that comes without one."""
        if self.layout is not None:
            return self.layout
        parts = observations.items() if isinstance(observations, Mapping) else [(None, np.atleast_2d(observations))]
        return Layout(
            tuple(Field(() if key is None else (key,), np.shape(x)[1:], np.asarray(x).dtype.name) for key, x in parts)
        )


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One column index for each row of ``(n, A)`` weights; a column of weight 0 is never drawn."""
    sums = np.cumsum(probabilities.T, axis=0, dtype=np.float64)
    return (sums < (1.0 - rng.random(len(probabilities))) * sums[-1]).sum(axis=0)


def one_hot(indices: np.ndarray, count: int) -> np.ndarray:
    """``(n,)`` indices to ``(n, count)`` rows."""
    return (np.asarray(indices).reshape(-1, 1) == np.arange(count)).astype(np.float64)


def conform(raw: Any, count: int, layout: Layout) -> np.ndarray:
    """An agent's output as a new ``(count, layout.size)`` array, in the number type that the agent chose.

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
    """``(n, m)`` actions in the space's own type. Fractions for a space of whole numbers stay as they are."""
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
