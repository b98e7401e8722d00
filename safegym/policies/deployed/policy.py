"""A deployed network as a ``Policy``."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import ArgumentError, PolicyError
from safegym.frames import Field, Frame, Layout
from safegym.introspection.generators import global_generators, rewound
from safegym.policies.deployed.feeding import Feeding, choose_feeding, trial_observations
from safegym.policies.deployed.interface import Arrays, Network
from safegym.policies.deployed.reading import DISCRETE_RULES, RULES, Reading, choose_reading
from safegym.policies.policy import Memory, Policy
from safegym.policies.sb3.inputs import InputStep, Normalize, Stack, arrange, parts_of
from safegym.policies.sb3.stacking import FIRST, LAST
from safegym.policies.sb3.training_env import steps_for_env


@dataclass(frozen=True)
class Signature:
    """What the user says of a network's or a function's inputs and outputs. ``as_policy`` describes each."""

    output: str | int | None = None
    actions: str | None = None
    inputs: Mapping[str, Any] | None = None
    batched: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.output, bool) or not isinstance(self.output, str | int | None):
            raise ArgumentError(f"output is {self.output!r}. Give the name of an output, or its position from 0.")
        if self.actions is not None and self.actions not in RULES:
            raise ArgumentError(f"actions is {self.actions!r}. Give one of: {', '.join(RULES)}.")
        if self.inputs is not None and not isinstance(self.inputs, dict):
            raise ArgumentError(f"inputs is {self.inputs!r}. Give a dict from each input to a key of the observation.")
        if not isinstance(self.batched, bool):
            raise ArgumentError(f"batched is {self.batched!r}. Give True or False.")

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        defaults = asdict(Signature())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}


@dataclass(frozen=True)
class _Fit:
    """How the network acts on one layout of observations."""

    states: Layout
    steps: tuple[InputStep, ...]
    feeding: Feeding
    reading: Reading


class NetworkPolicy(Policy):
    """Runs a network on raw observations. ``check`` fits it to the spaces of an environment or a log.

    Args:
        network: The network.
        signature: What the user has said of it.
        normalize: The statistics to apply first, if any.
        frame_stack: The number of frames that it takes, if more than one.
        deterministic: Whether the largest logit wins, or one is sampled.

    Attributes:
        origin: For a file: its ``path``, and the ``options`` that load it again.
    """

    def __init__(
        self,
        network: Network,
        signature: Signature,
        *,
        normalize: Normalize | None,
        frame_stack: int | None,
        deterministic: bool,
    ) -> None:
        self.network = network
        self.signature = signature
        self.normalize = normalize
        self.frame_stack = frame_stack or 1
        self.deterministic = deterministic
        self.stochastic = network.draws or not deterministic
        self.remembers = self.frame_stack > 1
        self.origin: dict[str, Any] = {}
        self._statistics = normalize
        self._fit: _Fit | None = None

    def __repr__(self) -> str:
        return f"<{self.network.kind} policy from {self.network.name}>"

    @property
    def parameters(self) -> int:
        return self.network.parameters

    def for_env(self, env: Any, normalizes: bool) -> Policy:
        fitted = copy.copy(self)
        given = (self._statistics,) if self._statistics else ()
        fitted.normalize = self._statistics if steps_for_env(given, None, env, normalizes) else None
        fitted._fit = None
        return fitted

    def sampled(self) -> NetworkPolicy:
        """The same agent in stochastic mode."""
        other = copy.copy(self)
        other.deterministic = False
        other.stochastic = True
        other._fit = None
        return other

    def check(self, states: Layout, actions: Layout | None) -> None:
        if self._fit is None or self._fit.states != states or not _same_space(self._fit.reading.layout, actions):
            with rewound(global_generators()):
                self._fit = self._fitted(states, actions)

    def actions(self, frame: Frame, layout: Layout, rng: np.random.Generator, memory: Memory) -> np.ndarray:
        if self._fit is None or self._fit.reading.layout is not layout:
            NetworkPolicy.check(self, frame.layout, layout)
        return super().actions(frame, layout, rng, memory)

    def act(self, frame: Frame, rng: np.random.Generator, memory: Memory) -> Any:
        if self._fit is None:
            NetworkPolicy.check(self, frame.layout, None)
        assert self._fit is not None
        if not len(frame):
            return np.empty(0)
        parts = _parts(self._fit.states, frame.states)
        for step in self._fit.steps:
            parts = step(parts, memory)
        outputs = self._fit.feeding.run(self.network, parts, rng)
        return self._fit.reading(outputs, None if self.deterministic else rng)

    @property
    def fit(self) -> _Fit:
        """How it acts on the spaces of the last ``check``."""
        assert self._fit is not None
        return self._fit

    def describe(self) -> dict[str, Any]:
        description = {
            "kind": self.network.kind,
            "name": self.network.name,
            "sha256": self.sha256(),
            "deterministic": bool(self.deterministic) and not self.network.draws,
            "normalized": self.normalize is not None,
            "options": {**self.origin.get("options", {}), "deterministic": bool(self.deterministic)},
        }
        if given := self.signature.given():
            description["signature"] = given
        return description | ({"path": self.origin["path"]} if self.origin else {})

    def sha256(self) -> str | None:
        """The hash of the network, the statistics, the frame stack and the signature."""
        if self.network.sha256 is None:
            return None
        settings = json.dumps([self.network.sha256, self.frame_stack, self.signature.given()], sort_keys=True)
        return hashlib.sha256(settings.encode() + (self.normalize.digest() if self.normalize else b"")).hexdigest()

    def _layout_for(self, observations: Any) -> Layout:
        return super()._layout_for(observations) if self._fit is None else self._fit.states

    def _fitted(self, states: Layout, actions: Layout | None) -> _Fit:
        fields = {_key(part): part for part in states.fields}
        steps = self._steps(fields)
        # What the steps make of a blank observation has the shapes and the types that the network will get.
        blank = {key: np.zeros((1, *part.shape), part.dtype) for key, part in fields.items()}
        for step in steps:
            blank = step(blank, {})
        for key, values in blank.items():
            if values.shape[1:] != fields[key].shape or values.dtype != fields[key].dtype:
                fields[key] = Field(fields[key].path, values.shape[1:], values.dtype.name)
        trials = trial_observations(fields)
        network = self._trial_network()
        signature = self.signature
        feeding, outputs = choose_feeding(network, fields, trials, keys=signature.inputs, batched=signature.batched)
        lineages = network.lineages(feeding.example(trials))
        reading = choose_reading(outputs, lineages, actions, output=signature.output, rule=signature.actions)
        if not (
            self.deterministic or network.draws or network.gave_distribution or signature.actions in DISCRETE_RULES
        ):
            raise PolicyError(
                f"{network.name} does not say how to sample its actions. If its outputs are logits or probabilities, "
                'and not Q-values, say so: load_policy(path, actions="logits", deterministic=False). Otherwise export '
                "the sampling policy, or leave deterministic=False (--stochastic) out."
            )
        return _Fit(states, steps, feeding, reading)

    def _trial_network(self) -> Network:
        return self.network

    def _steps(self, fields: Mapping[Any, Field]) -> tuple[InputStep, ...]:
        """The normalisation and the frame stack, which joins frames on the axis that ``VecFrameStack`` chooses."""
        shapes = {key: part.shape for key, part in fields.items()}
        stack = None
        if self.frame_stack > 1:
            axes = {key: FIRST if _has_channels_first(part) else LAST for key, part in fields.items()}
            stack = Stack(self.frame_stack, shapes, axes)
            stacked = stack({key: np.zeros((1, *shape)) for key, shape in shapes.items()}, {})
            shapes = {key: values.shape[1:] for key, values in stacked.items()}
        boxes: dict[Any, spaces.Space[Any]] = {key: spaces.Box(0, 1, shape) for key, shape in shapes.items()}
        return arrange(boxes[None] if None in boxes else spaces.Dict(boxes), self.normalize, stack)


def _key(part: Field) -> Any:
    """``None`` for a plain space, the key of a ``Dict``, or a deeper path joined by underscores."""
    return "_".join(map(str, part.path)) if part.path else None


def _parts(layout: Layout, states: np.ndarray) -> Arrays:
    batch = layout.unflatten(states)
    return {_key(part): part.of(batch) for part in layout.fields} if layout.nested else parts_of(batch)


def _has_channels_first(part: Field) -> bool:
    return len(part.shape) == 3 and part.dtype == "uint8" and np.argmin(part.shape) == 0


def _same_space(first: Layout | None, second: Layout | None) -> bool:
    """Layouts are equal whatever their bounds."""
    return first == second and (first is None or second is None or first.space == second.space)
