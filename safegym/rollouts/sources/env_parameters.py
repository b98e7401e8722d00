"""Finds what each key of ``vary=`` names in an environment: a keyword of its constructor, or an attribute."""

from __future__ import annotations

import ast
import difflib
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple, Protocol

import numpy as np

from safegym.errors import ArgumentError
from safegym.frames import Frame, Layout
from safegym.rollouts.sources import assignment

_NEAR_NAMES = 5
_LISTED_NAMES = 30
_FUNCTION_ADVICE = "Give a function that makes the env and takes it as a keyword, as in make({name}=...)."


class Generators(Protocol):
    """Random generators that take the place of the seeds of a wave."""

    def of_row(self, row: int) -> np.random.Generator:
        """The ``np_random`` of one row's plain env."""

    def of_batch(self, axis: int) -> np.random.Generator:
        """One for all the running rows, whose draws have them along this axis."""


class EnvValues(NamedTuple):
    """The parameters of a wave's n environments, as ``(n,)`` arrays by key, and any generators for them."""

    keywords: Mapping[str, np.ndarray]
    attributes: Mapping[str, np.ndarray]
    generators: Generators | None = None

    def first(self, count: int) -> EnvValues:
        """Those of the first ``count`` rows."""
        keywords = {key: values[:count] for key, values in self.keywords.items()}
        return EnvValues(keywords, {key: values[:count] for key, values in self.attributes.items()}, self.generators)


def by_row(values: Mapping[str, np.ndarray], count: int) -> list[dict[str, Any]]:
    """Turn ``(count,)`` arrays by key into a dict of Python values for each row."""
    lists = {key: column.tolist() for key, column in values.items()}
    return [{key: column[row] for key, column in lists.items()} for row in range(count)]


@dataclass
class Varied:
    """Stands in for a batch during one wave, whose episodes it begins under their own parameters."""

    batch: Any
    values: EnvValues

    def __post_init__(self) -> None:
        self.action_layout: Layout = self.batch.action_layout

    def reset(self, seeds: np.ndarray, starts: np.ndarray | None) -> Frame:
        return self.batch.reset_with(self.values, seeds, starts)

    def step(self, rows: np.ndarray, actions: np.ndarray, step: int) -> Frame:
        return self.batch.step(rows, actions, step)

    def masks(self, rows: np.ndarray) -> np.ndarray:
        return self.batch.masks(rows)


@dataclass(frozen=True)
class EnvParameters:
    """The varied keys of an environment, by how they are applied.

    Attributes:
        keywords: Each episode gets an environment that is constructed with these.
        attributes: These are set on the unwrapped env before each reset.
    """

    keywords: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.keywords or self.attributes)

    def split(self, values: Mapping[str, np.ndarray]) -> EnvValues:
        """Pick this environment's parameters out of all the varied ones."""
        return EnvValues({key: values[key] for key in self.keywords}, {key: values[key] for key in self.attributes})


def resolve(examples: Mapping[str, Any], env: Any, keywords: tuple[str, ...], others: tuple[str, ...]) -> EnvParameters:
    """Decide how each key is applied.

    Args:
        examples: One value of each key.
        env: The unwrapped env.
        keywords: The names that its constructor takes, if it can be constructed again.
        others: Further names to suggest for a misspelt key.

    Raises:
        ArgumentError: If a key names nothing, or an attribute that cannot be varied on its own.
    """
    attributes = tuple(key for key in examples if key not in keywords)
    for key in attributes:
        if assignment.is_scale(env, key):
            continue
        try:
            current = assignment.read(env, key)
        except (AttributeError, LookupError, TypeError):
            raise _unknown_key(key, env, (*keywords, *others)) from None
        _require_settable(key, env, current, examples[key])
    return EnvParameters(tuple(key for key in examples if key in keywords), attributes)


def _unknown_key(key: str, env: Any, names: tuple[str, ...]) -> ArgumentError:
    holder, missing = assignment.owner_of(env, key)
    if holder is env and (missing in names or missing in inspect.signature(type(env).__init__).parameters):
        return ArgumentError(
            f"{key} is a keyword of the constructor, and this env was given ready-made. Give its id with env_kwargs=, "
            "or a function that makes it and takes that keyword."
        )
    if isinstance(holder, Mapping):
        known = list(map(str, holder))
    else:
        known = [name for name in dir(holder) if _is_parameter(holder, name)]
    if holder is env:
        known = [*names, *(assignment.MUJOCO_SCALES if assignment.is_mujoco(env) else ()), *known]
    known = list(dict.fromkeys(known))
    by_lower_case = {name.lower(): name for name in known}
    wanted = str(missing).lower()
    near = [by_lower_case[name] for name in difflib.get_close_matches(wanted, by_lower_case, _NEAR_NAMES)]
    near += [name for name in known if wanted in name.lower() and name not in near]
    remedy = f"It has {', '.join(known[:_LISTED_NAMES])}."
    if near:
        remedy = f"Did you mean {' or '.join(near[:_NEAR_NAMES])}?"
    return ArgumentError(f"{type(env).__name__} has no keyword or attribute {key} to vary. {remedy}")


def _is_parameter(holder: Any, name: str) -> bool:
    with suppress(Exception):  # a property may raise before the first reset
        return not name.startswith("_") and isinstance(getattr(holder, name), Number | np.ndarray)
    return False


def _require_settable(key: str, env: Any, current: Any, example: Any) -> None:
    """Refuse an attribute that a plain assignment would break, or leave at odds with another."""
    if inspect.isroutine(current) and not callable(example):
        raise ArgumentError(f"{key} is a method of {type(env).__name__}, not a parameter. Vary another name.")
    if isinstance(current, np.ndarray) and current.size > 1 and not np.ndim(example) and not key.endswith("]"):
        scales = " mass_scale and friction_scale multiply a whole model's." if assignment.is_mujoco(env) else ""
        raise ArgumentError(
            f"{key} is an array of shape {current.shape}. Name its entries, as in {key}[1] or {key}[:].{scales}"
        )
    is_handled = assignment.is_cart_pole(env) and key in assignment.CART_POLE_INPUTS
    if key.isidentifier() and not is_handled and (derived := next(_derived_from(key, env), None)):
        raise ArgumentError(
            f"The constructor of {type(env).__name__} computes {derived} from {key}, and setting {key} would leave it "
            f"as it is. {_FUNCTION_ADVICE.format(name=key)} To set {key} alone, write env.{key}."
        )


def _derived_from(name: str, env: Any) -> Iterator[str]:
    """The numeric attributes that a constructor assigns from an expression with ``name`` or ``self.name`` in it."""
    for cls in type(env).__mro__:
        try:
            constructor = ast.parse(textwrap.dedent(inspect.getsource(vars(cls)["__init__"])))
        except (KeyError, OSError, TypeError, SyntaxError):  # it has none, or no source
            continue
        for node in ast.walk(constructor):
            if not isinstance(node, ast.Assign):
                continue
            targets = [part.attr for part in _nodes_of(node.targets) if isinstance(part, ast.Attribute)]
            mentioned = {getattr(part, "attr", None) or getattr(part, "id", None) for part in ast.walk(node.value)}
            if name in mentioned and name not in targets:
                yield from (each for each in targets if isinstance(getattr(env, each, None), Number | np.ndarray))


def _nodes_of(trees: list[ast.expr]) -> Iterator[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))
