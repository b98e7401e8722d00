"""An SB3 agent as a ``Policy``: its input steps, its actor and its mode."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.arguments import whole_number
from safegym.errors import ArgumentError, PolicyError
from safegym.frames import Field, Frame, Layout
from safegym.policies.policy import EnvSetup, Memory, Policy, one_hot
from safegym.policies.sb3.actor import Actor
from safegym.policies.sb3.fit import check_actions, check_observations, raw_layout
from safegym.policies.sb3.inputs import Parts, Stack, Step, channels_first, oriented, parts_of, shapes_of
from safegym.policies.sb3.trace import Trace


@dataclass(frozen=True)
class Options:
    """The user's choices; ``load_policy`` describes them."""

    deterministic: bool = True
    vecnormalize: Any = None
    trust: bool = False
    frame_stack: int | None = None

    def __post_init__(self) -> None:
        if self.frame_stack is not None:
            whole_number("frame_stack", self.frame_stack)
        for name in ("deterministic", "trust"):  # the text "false" would count as true
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise ArgumentError(f"{name} is {getattr(self, name)!r}. Give True or False.")

    def stack(self, space: spaces.Space[Any]) -> Stack | None:
        return Stack.behind(space, int(self.frame_stack)) if self.frame_stack and self.frame_stack > 1 else None


@dataclass(eq=False, repr=False)
class SB3Policy(Policy):
    """Takes raw observations and gives the actions of SB3's ``predict``, with each episode on its own."""

    actor: Actor
    observation_space: spaces.Space[Any]
    """What the network takes, after ``steps``."""
    action_space: spaces.Space[Any]
    steps: tuple[Step, ...]
    deterministic: bool
    algorithm: str
    digest: bytes
    """Of the network."""
    exploration: float = 0.0
    """DQN's chance of a uniformly random action, when sampling."""
    origin: dict[str, Any] = field(default_factory=dict)
    """For a saved agent: its ``path``, and the ``options`` that load it again."""
    env_setup: EnvSetup | None = None
    trace: Trace | None = None
    """Kept where no statistics were given or found, in case some were forgotten."""

    def __post_init__(self) -> None:
        self.layout = self._layout = raw_layout(self.observation_space, self.steps)
        self.remembers = self.actor.recurrent or any(isinstance(step, Stack) for step in self.steps)
        self.needs_masks = self.actor.masked
        self.stochastic = not self.deterministic and (self.exploration > 0 or self.actor.samples)

    def __repr__(self) -> str:
        path = f" from {self.origin['path']}" if self.origin else ""
        return f"<{self.algorithm} policy{path}, {'deterministic' if self.deterministic else 'stochastic'}>"

    def sampled(self) -> SB3Policy:
        """The same agent in stochastic mode."""
        return replace(self, deterministic=False)

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        if not len(frame):
            return np.empty((0, *(self.action_space.shape or ())), self.action_space.dtype)
        parts, masks = self._inputs(frame, memory), self._masks(frame)
        actions = self.actor.act(parts, masks, None if self.deterministic else rng, memory)
        if self.exploration and not self.deterministic and isinstance(self.action_space, spaces.Discrete):
            # One coin for each episode, where SB3 flips one for the whole batch.
            uniform = self.action_space.start + rng.integers(self.action_space.n, size=len(frame))
            actions = np.where(rng.random(len(frame)) < self.exploration, uniform, actions)
        return actions

    def probabilities(self, frame: Frame) -> np.ndarray | None:
        if not isinstance(self.action_space, spaces.Discrete) or self.remembers:
            return None
        count = int(self.action_space.n)
        if not len(frame):
            return np.empty((0, count))
        parts, masks = self._inputs(frame, {}), self._masks(frame)
        if not self.deterministic and self.actor.samples is not False:
            return self.actor.probabilities(parts, masks)
        exploration = 0.0 if self.deterministic else self.exploration
        return (1 - exploration) * one_hot(self.actor.act(parts, masks, None, {}), count) + exploration / count

    def check(self, states: Layout, actions: Layout | None) -> None:
        check_observations(self._layout, states, stacked=any(isinstance(step, Stack) for step in self.steps))
        if actions is not None:
            check_actions(self.action_space, actions)

    def check_steps(self, steps: Iterable[tuple[Frame | None, Frame]]) -> None:
        if self.trace is not None and not self.steps:
            self.trace.require_raw_step(self.origin.get("path", "The model"), steps)

    def describe(self) -> dict[str, Any]:
        description: dict[str, Any] = {
            "kind": "sb3",
            "algorithm": self.algorithm,
            "sha256": hashlib.sha256(b"".join([self.digest, *(step.digest() for step in self.steps)])).hexdigest(),
            "deterministic": bool(self.deterministic),
            "normalized": not all(isinstance(step, Stack) for step in self.steps),
        }
        if self.origin:
            options = {**self.origin["options"], "deterministic": bool(self.deterministic)}
            description |= {"path": self.origin["path"], "options": options}
        return description

    @cached_property
    def _shapes(self) -> dict[Any, tuple[int, ...]]:
        return shapes_of(self.observation_space)

    def _inputs(self, frame: Frame, memory: Memory) -> Parts:
        # A log without a space holds plain rows, which have the agent's own structure.
        plain = not frame.layout.nested and len(frame.layout.fields[0].shape) <= 1
        parts = parts_of((self._layout if plain else frame.layout).unflatten(frame.states))
        for step in self.steps:
            parts = step(parts, memory)
        return {key: oriented(parts[key], shape) for key, shape in self._shapes.items()}

    def _masks(self, frame: Frame) -> np.ndarray | None:
        if not self.needs_masks:
            return None
        size = sum(Layout.of(self.action_space).fields[0].counts or ())
        if frame.masks is None or frame.masks.size != len(frame) * size:
            got = "none" if frame.masks is None else f"shape {frame.masks.shape} for {len(frame)} states"
            raise PolicyError(
                f"A {self.algorithm} agent needs a mask of {size} allowed actions with each state, and got {got}. "
                "Give the environment an action_masks() method, or call the policy with masks=."
            )
        return frame.masks.reshape(len(frame), size).astype(bool, copy=False)

    def _layout_for(self, observations: Any) -> Layout:
        """Its own layout, with images in the orientation that they come in."""
        given = parts_of(observations)

        def turned(part: Field) -> Field:
            if len(part.shape) != 3:
                return part
            shape = np.shape(given.get(part.path[0] if part.path else None))[-3:]  # type: ignore[arg-type]
            if len(shape) == 3 and part.shape not in (shape, channels_first(shape)):
                raise PolicyError(f"The images have shape {shape}. Give this agent images of shape {part.shape}.")
            return replace(part, shape=shape) if len(shape) == 3 else part

        return Layout(tuple(map(turned, self._layout.fields)))
