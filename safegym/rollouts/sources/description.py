"""What a certificate says of an environment: each layer with its arguments, and a hash that covers them."""

from __future__ import annotations

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.envs.equations import Equations
from safegym.envs.system import System
from safegym.frames import Frame, Layout
from safegym.frames.layers import class_name, is_checker, is_passive_wrapper, layers, time_limit_of
from safegym.introspection.fingerprint import is_clock_reading
from safegym.introspection.object_graph import SCALARS
from safegym.introspection.ownership import UNSET, package_of
from safegym.policies.code import digest
from safegym.rollouts.exploration import Exploring

Keywords = Mapping[int, Mapping[str, Any]]
"""The arguments that a wrapper was given, by the id of the wrapper."""
_NOT_ARGUMENTS = {"env", "render_mode", "entry"}
_SECRET = re.compile(r"passw|secret|token|credential|auth|(api|access|private|licen[sc]e)_?key", re.IGNORECASE)
_MAX_SHOWN_CHARACTERS = 80
_MAX_SHOWN_ITEMS = 20
_MAX_CONSTANTS = 200
_VECTOR_ENV_MODULES = ("gymnasium.vector.", "stable_baselines3.common.vec_env.")
_UNHASHED_MODULES = ("builtins", "abc", "typing", "gymnasium.core", "gymnasium.utils", "gymnasium.vector", "safegym.")

# The hash of a System covers this many random trajectories. Stored certificates depend on these numbers.
_HASHED_TRAJECTORIES = 16
_HASHED_STEPS = 4
_HASHED_COLUMNS = 32
_HASHED_DECIMALS = 4


@dataclass
class EnvDescription:
    """One environment with its wrappers.

    Attributes:
        layers: Such as ``Pendulum-v1(g=1.62)``: the environment, and then each wrapper from the inside out.
        hashed: What the hash is made of.
        unhashed: The arguments that cannot be found or cannot be hashed.
    """

    layers: list[str] = field(default_factory=list)
    hashed: list[str] = field(default_factory=list)
    unhashed: list[str] = field(default_factory=list)


def describe(env: Any, given: Keywords | None = None) -> EnvDescription:
    """Describe an environment layer by layer. Call it before any episode, since playing changes its attributes.

    Args:
        env: A plain or a vector env.
        given: The keyword arguments of the wrappers that safegym applied itself.
    """
    found = EnvDescription()
    for layer in reversed(list(layers(env))):
        if is_checker(layer):
            continue
        name = getattr(vars(layer).get("spec"), "id", type(layer).__name__)
        if (limit := time_limit_of(layer)) is not None:
            found.layers.append(f"TimeLimit(max_episode_steps={limit})")
            found.hashed.append(f"limit {limit} stated as {layer._max_episode_steps}")
        elif class_name(layer).startswith(_VECTOR_ENV_MODULES) and layer is layer.unwrapped:
            found.layers.append(f"{name}(num_envs={layer.num_envs})")
            found.hashed.append(f"{layer.num_envs} sub-envs")
        elif is_passive_wrapper(layer):
            found.layers.append(name)
        else:
            _add_layer(found, layer, name, (given or {}).get(id(layer)))
    return found


def summarize(descriptions: list[EnvDescription], layout: Layout, action_layout: Layout) -> dict[str, Any]:
    """Combine the descriptions of a run's environments into JSON data for its certificate.

    Args:
        descriptions: That of the environment, followed by those of its sub-envs, if it has any.
        layout: The layout of the observations.
        action_layout: The layout of the actions.

    Returns:
        ``layers``, ``sha256``, and where they apply ``sub_envs`` and ``unhashed``.
    """
    first, *others = descriptions
    hashed = [str(layout.space), str(action_layout.space), *(part for each in descriptions for part in each.hashed)]
    data: dict[str, Any] = {"layers": first.layers, "sha256": hashlib.sha256(repr(hashed).encode()).hexdigest()}
    if others:
        data["sub_envs"] = [list(distinct) for distinct in dict.fromkeys(tuple(each.layers) for each in others)]
    if unhashed := list(dict.fromkeys(name for each in descriptions for name in each.unhashed)):
        data["unhashed"] = unhashed
    return data


def float_attributes(env: Any) -> dict[str, float]:
    """The finite float attributes of each layer, such as ``CartPoleEnv.gravity``, which a user may have changed."""
    found = {}
    for layer in layers(env):
        if is_passive_wrapper(layer):
            continue
        for key, value in vars(layer).items():
            if isinstance(value, float | np.floating) and np.isfinite(value) and not is_clock_reading(float(value)):
                found[f"{type(layer).__name__}.{key}"] = float(value)
    return dict(list(found.items())[:_MAX_CONSTANTS])


def show(name: str, value: Any) -> str:
    """Format an argument as short text that is safe to publish.

    Args:
        name: The argument's name. If it suggests a secret, a text value is replaced by ``***``.
        value: Its value. Memory addresses, credentials in URLs and the home folder are removed.
    """
    if _SECRET.search(name) and isinstance(value, str | bytes):
        return "***"
    if isinstance(value, Mapping):
        items = list(value.items())[:_MAX_SHOWN_ITEMS]
        text = "{" + ", ".join(f"{key!r}: {show(str(key), part)}" for key, part in items) + "}"
    elif isinstance(value, (*SCALARS, list, tuple, set, np.ndarray, spaces.Space, Path)):
        text = " ".join(repr(value.item() if isinstance(value, np.generic) else value).split())
    else:
        text = getattr(value, "__name__", f"<{type(value).__name__}>")
    text = re.sub(r" at 0x[0-9a-f]+|(?<=://)[^/@\s]+@", "", text)  # memory addresses, and user:password@ in URLs
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "~")
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else text[: _MAX_SHOWN_CHARACTERS - 3] + "..."


def _add_layer(found: EnvDescription, layer: Any, name: str, given: Mapping[str, Any] | None) -> None:
    """Add a layer's text and hash inputs to ``found``. The keys and their format are part of the stored hash."""
    arguments, shown = _arguments(layer, given)
    arguments |= {key: vars(layer)[key] for key in ("step", "reset") if key in vars(layer)}
    if "obs_rms" in vars(layer) or "return_rms" in vars(layer):
        statistics = vars(layer).get("obs_rms") or layer.return_rms
        arguments["statistics"] = (statistics.mean, statistics.var)
    shown += [key for key in ("step", "reset") if key in vars(layer)]
    listed = ", ".join(f"{key}={show(key, arguments[key])}" for key in shown)
    label = f"{name}({listed})" if listed else name
    system = vars(layer).get("system")
    found.layers.append(repr(system) if isinstance(system, Equations) else label)
    values = {key: None if value is UNSET else _canonical(value) for key, value in arguments.items()}
    values["its code"] = _source_hash(type(layer))
    if isinstance(system, System):
        values["its system"] = _dynamics_hash(system) + str(_source_hash(type(system))) + system.code_hash()
    found.hashed.append(f"{name} {sorted(values.items())}")
    found.unhashed += [f"{key} of {name}" for key, value in values.items() if value is None]


def _arguments(layer: Any, given: Mapping[str, Any] | None) -> tuple[dict[str, Any], list[str]]:
    """A constructor's arguments, ``UNSET`` where they are lost; and the names of those that are worth showing.

    An attribute that is named after an argument counts instead of it, since the user may have changed it.
    """
    attributes = vars(layer)
    is_stock = package_of(type(layer)) == "gymnasium"
    recorded = getattr(attributes.get("spec"), "kwargs", None) if given is None else given
    if recorded is None and is_stock:  # the record of a user's subclass would hold only its parent's arguments
        recorded = attributes.get("_saved_kwargs", attributes.get("_ezpickle_kwargs", {}))
    arguments = {key: value for key, value in (recorded or {}).items() if key not in _NOT_ARGUMENTS}
    parameters = constructor_parameters(type(layer))
    for key in parameters:
        value = attributes.get(key, attributes.get(f"_{key}", UNSET))
        if isinstance(value, SCALARS) or (key in attributes and key not in arguments):
            arguments[key] = value
        elif recorded is None:
            arguments[key] = UNSET
    shown = []
    for key, value in arguments.items():
        default = parameters[key].default if key in parameters else UNSET
        if isinstance(value, SCALARS):
            worth_showing = not isinstance(default, SCALARS) or value != default
        else:
            worth_showing = value is not UNSET and (recorded is None or key in recorded)
        if worth_showing:
            shown.append(key)
    return arguments, shown


def constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The named parameters of its constructor, and of its parents' while it passes ``**options`` on."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if not inspect.isfunction(constructor := vars(base).get("__init__")):
            continue
        parameters = list(inspect.signature(constructor).parameters.values())
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        found = {p.name: p for p in named[1:] if p.name not in _NOT_ARGUMENTS} | found
        if len(named) == len(parameters):
            break
    return found


def _canonical(value: Any) -> str | None:
    """Text that is equal for equal values in every run, or ``None`` if there is none."""
    if isinstance(value, (*SCALARS, spaces.Space, Path)):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, Mapping | list | tuple):
        parts = [_canonical(part) for part in (value.items() if isinstance(value, Mapping) else value)]
        return None if None in parts else repr(parts)
    return None if package_of(type(value)) == "safegym" else digest(value)  # our classes change between releases


def _source_hash(cls: type) -> str | None:
    """A hash of the source files of a class and its parents. Ours are known by their behaviour instead."""
    sha = hashlib.sha256()
    for base in cls.__mro__:
        if f"{base.__module__}.".startswith(_UNHASHED_MODULES):
            continue
        file = Path(getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        if file.is_file():
            sha.update(base.__qualname__.encode() + file.read_bytes())
        elif (by_code := digest(base)) is not None:  # as in a notebook
            sha.update(by_code.encode())
        else:
            return None
    return sha.hexdigest()


def _dynamics_hash(system: System) -> str:
    """A hash of a few random steps, rounded so that it is the same on every machine."""
    rng = np.random.default_rng(0)
    layout = Layout.of(system.observation_space)
    action_layout = Layout.of(system.action_space)
    explorer = Exploring(None, 1.0, action_layout)
    states = system.starts(_HASHED_TRAJECTORIES, rng)
    numbers = []
    for _ in range(_HASHED_STEPS):
        step = system.step(states, explorer.actions(Frame(states, layout), action_layout, rng, {}), rng)
        states = step.states
        numbers += [states[:, :_HASHED_COLUMNS], step.reward, step.terminated]
    rounded = np.concatenate(numbers, axis=None, dtype=float).round(_HASHED_DECIMALS) + 0.0  # turns -0 into 0
    return hashlib.sha256(rounded.tobytes()).hexdigest()
