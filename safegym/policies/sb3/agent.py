"""An SB3 agent as a ``Policy``: its input steps, its actor and its mode."""

from __future__ import annotations

import hashlib
import itertools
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
from safegym.policies.sb3.gym_trace import GymTrace, is_unbounded_float32
from safegym.policies.sb3.inputs import (
    GymNormalize,
    InputStep,
    Normalize,
    Parts,
    Stack,
    channels_first,
    oriented,
    parts_of,
    shapes_of,
)
from safegym.policies.sb3.space_checks import check_actions, check_observations, raw_layout
from safegym.policies.sb3.stacking import stack_for
from safegym.policies.sb3.trace import StepPair, Trace
from safegym.policies.sb3.training_env import TrainingNormalizer, steps_for_env

SPEC_ATTRIBUTE = "safegym_spec"
"""The attribute of a model, which its zip stores, that holds ``SB3Policy.spec_seen``."""


@dataclass(frozen=True)
class AgentOptions:
    """The options of ``load_policy``, which describes them."""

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


@dataclass(eq=False, repr=False)
class SB3Policy(Policy):
    """Takes raw observations and gives the actions of SB3's ``predict``, with each episode on its own."""

    actor: Actor
    observation_space: spaces.Space[Any]
    """What the network takes, after ``steps``."""
    action_space: spaces.Space[Any]
    steps: tuple[InputStep, ...]
    deterministic: bool
    algorithm: str
    digest: bytes
    """The hash of the network, from ``NetworkSpec.digest``."""
    exploration: float = 0.0
    """DQN's probability of a uniformly random action, when sampling."""
    origin: dict[str, Any] = field(default_factory=dict)
    """For a saved agent: its ``path``, and the ``options`` that load it again."""
    env_setup: EnvSetup | None = None
    trace: Trace | None = None
    """Kept where no statistics were given or found, in case some were forgotten."""
    gym_trace: GymTrace | None = None
    """Likewise, for Gymnasium's ``NormalizeObservation``."""
    training_normalizer: TrainingNormalizer | None = None
    """The ``NormalizeObservation`` of a live model's training env, until ``for_env`` says whether it is needed."""
    provisional_axes: bool = False
    """Whether the frame stack's axes are still to be told from the shape of the observations."""
    unfitted: SB3Policy | None = None
    """The policy from which ``for_env`` made this one."""
    spec_seen: Any = None
    """The encoded spec whose monitor's memory is part of its observation, if ``train`` gave it one."""

    def __post_init__(self) -> None:
        self.layout = self._layout = raw_layout(self.observation_space, self.steps)
        self._steps_by_layout: dict[Layout, tuple[InputStep, ...]] = {}
        self.remembers = self.actor.recurrent or any(isinstance(step, Stack) for step in self.steps)
        self.needs_masks = self.actor.masked
        self.stochastic = not self.deterministic and (self.exploration > 0 or self.actor.samples)

    def __repr__(self) -> str:
        path = f" from {self.origin['path']}" if self.origin else ""
        return f"<{self.algorithm} policy{path}, {'deterministic' if self.deterministic else 'stochastic'}>"

    @property
    def parameters(self) -> int:
        return self.actor.parameters

    @property
    def foreign(self) -> bool:
        return self.actor.holds_users_code

    def sampled(self) -> SB3Policy:
        """The same agent in stochastic mode."""
        return replace(self, deterministic=False, unfitted=self.unfitted and self.unfitted.sampled())

    def for_env(self, env: Any, normalizes: bool) -> Policy:
        """The agent as it must run in an environment: normalised exactly once, and stacked on the axes that fit.

        Args:
            env: One plain Gymnasium env, or ``None`` where there is none, as in a vector env of other processes.
            normalizes: Whether the environment holds a ``NormalizeObservation``.

        Raises:
            PolicyError: If the agent was trained under that wrapper, and neither it nor its statistics are here.
        """
        if self.unfitted is not None:
            return self.unfitted.for_env(env, normalizes)
        steps = self.steps if env is None else self._steps_for(Layout.of(env.observation_space))
        gym_trace = None if normalizes else self.gym_trace
        if gym_trace is not None and env is not None:
            gym_trace = replace(gym_trace, users_env=not type(env.unwrapped).__module__.startswith("gymnasium."))
        return replace(
            self,
            steps=steps_for_env(steps, self.training_normalizer, env, normalizes),
            gym_trace=gym_trace,
            training_normalizer=None,
            provisional_axes=self.provisional_axes and env is None,
            unfitted=self,
        )

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        if not len(frame):
            return np.empty((0, *(self.action_space.shape or ())), self._action_dtype)
        parts = self._inputs(frame, memory)
        masks = self._masks(frame)
        actions = self.actor.act(parts, masks, None if self.deterministic else rng, memory)
        if self.exploration and not self.deterministic and isinstance(self.action_space, spaces.Discrete):
            # ε-greedy, with a draw for each episode. SB3 makes one draw for the whole batch.
            uniform = self.action_space.start + rng.integers(self.action_space.n, size=len(frame))
            actions = np.where(rng.random(len(frame)) < self.exploration, uniform, actions)
        return actions

    def probabilities(self, frame: Frame) -> np.ndarray | None:
        if not isinstance(self.action_space, spaces.Discrete) or self.remembers:
            return None
        count = int(self.action_space.n)
        if not len(frame):
            return np.empty((0, count))
        parts = self._inputs(frame, {})
        masks = self._masks(frame)
        if not self.deterministic and self.actor.samples is not False:
            return self.actor.probabilities(parts, masks)
        exploration = 0.0 if self.deterministic else self.exploration
        greedy = one_hot(self.actor.act(parts, masks, None, {}), count)
        return (1 - exploration) * greedy + exploration / count

    def check(self, states: Layout, actions: Layout | None) -> None:
        wanted = raw_layout(self.observation_space, self._steps_for(states))
        check_observations(wanted, states, stacked=any(isinstance(step, Stack) for step in self.steps))
        if actions is not None:
            check_actions(self.action_space, actions)
        if self.gym_trace is not None:
            self.gym_trace.check_space(self._name, states.space)
        if self.training_normalizer and (states.space is None or is_unbounded_float32(states.space)):
            raise PolicyError(
                "The model was trained under NormalizeObservation, and these observations may be normalised already. "
                "If they are, give as_policy(model, vecnormalize=False). If they are raw, give "
                "as_policy(model, vecnormalize=model.get_env())."
            )

    def check_steps(self, steps: Iterable[StepPair]) -> None:
        for_gym_trace, for_trace = itertools.tee(steps)
        if self.gym_trace is not None:
            self.gym_trace.check_steps(self._name, for_gym_trace)
        if self.trace is not None and not self.steps:
            self.trace.require_raw_step(self._name, for_trace)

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

    @property
    def _name(self) -> str:
        return str(self.origin.get("path", "The model"))

    @property
    def _action_dtype(self) -> np.dtype[Any]:
        """That of ``predict``, which is not the space's."""
        if isinstance(self.action_space, spaces.Box):
            return np.result_type(np.float32, self.action_space.dtype)
        bernoulli = isinstance(self.action_space, spaces.MultiBinary) and not self.needs_masks
        return np.dtype(np.float32 if bernoulli else np.int64)

    def _steps_for(self, layout: Layout) -> tuple[InputStep, ...]:
        """Its steps, with the frame stack on the axes that fit observations in ``layout``."""
        if not self.provisional_axes:
            return self.steps
        if layout not in self._steps_by_layout:
            stack = next(step for step in self.steps if isinstance(step, Stack))
            before = itertools.takewhile(lambda step: step is not stack, self.steps)
            normalize = next((step for step in before if isinstance(step, Normalize)), None)
            fitted = stack_for(layout, self.observation_space, stack, normalize)
            self._steps_by_layout[layout] = tuple(fitted if step is stack else step for step in self.steps)
        return self._steps_by_layout[layout]

    def _inputs(self, frame: Frame, memory: Memory) -> Parts:
        """The network's input: the raw observations after every input step, in the dtypes that SB3 would give."""
        if self.training_normalizer is not None:
            self.training_normalizer.require_statistics()
        # A log without a space holds plain rows, which have the agent's own structure.
        plain = not frame.layout.nested and len(frame.layout.fields[0].shape) <= 1
        parts = parts_of((self._layout if plain else frame.layout).unflatten(frame.states))
        steps = self._steps_for(frame.layout)
        # DummyVecEnv copies what the env returns into buffers of the declared dtype. A Gymnasium wrapper comes before.
        if frame.layout.space is not None and not (steps and isinstance(steps[0], GymNormalize)):
            parts = _cast(parts, frame.layout.space)
        for step in steps:
            parts = step(parts, memory)
        if len(steps) > 1 and isinstance(steps[-1], Stack):  # its buffer does the same to what VecNormalize returns
            parts = _cast(parts, self.observation_space)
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
        """Its own layout, with images and frames in the orientation that they come in."""
        given = parts_of(observations)

        def as_given(part: Field) -> Field:
            key: Any = part.path[0] if part.path else None
            batch: Any = given.get(key)
            shape = np.shape(batch)[-len(part.shape) :]
            return replace(part, shape=shape) if len(shape) == len(part.shape) > 1 else part

        layout = Layout(tuple(map(as_given, self._layout.fields)))
        wanted = raw_layout(self.observation_space, self._steps_for(layout))
        fields = []
        for own, part in zip(wanted.fields, layout.fields, strict=True):
            fits = own.shape in (part.shape, channels_first(part.shape))
            if len(part.shape) == 3 and not fits:
                raise PolicyError(f"The images have shape {part.shape}. Give this agent images of shape {own.shape}.")
            fields.append(part if fits else own)
        return Layout(tuple(fields))


def _cast(parts: Parts, space: spaces.Space[Any]) -> Parts:
    return {key: parts[key].astype(part.dtype, copy=False) for key, part in parts_of(space).items()}
