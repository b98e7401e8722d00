"""Finds the random generators that a user's object holds, which no seed of ours reaches."""

from __future__ import annotations

import functools
import pickle
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.policies.code import defined_by_user, is_torch, referents

_MAX_OBJECTS = 20_000


def private_generators(root: Any, *, in_spaces: bool = True) -> list[Any]:
    """The generators within reach of attributes, containers, closures and the globals that the user's code names."""
    found, seen, queue = [], {id(np.random.mtrand._rand), id(random._inst)}, [root]
    for item in queue:
        if id(item) in seen or len(seen) > _MAX_OBJECTS:
            continue
        seen.add(id(item))
        if isinstance(item, np.random.Generator | np.random.RandomState | random.Random) or _is_torch(item):
            found += [] if isinstance(item, random.SystemRandom) else [item]
        elif in_spaces or not isinstance(item, spaces.Space):
            queue.extend(_held_by(item))
    return found


def snapshot(generator: Any) -> bytes:
    """Bytes that are equal for equal states."""
    return generator.get_state().numpy().tobytes() if _is_torch(generator) else pickle.dumps(get_state(generator))


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def global_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [np.random.mtrand._rand, random._inst, *([torch.default_generator] if torch else [])]


def _is_torch(item: Any) -> bool:
    return type(item).__name__ == "Generator" and is_torch(item)


def _held_by(item: Any) -> Iterator[Any]:
    if isinstance(item, str | bytes | int | float | np.ndarray | np.generic):
        return
    if isinstance(item, dict | list | tuple):
        if len(item) <= 1000:
            yield from item.values() if isinstance(item, Mapping) else item
    elif isinstance(item, types.MethodType | types.BuiltinMethodType):
        yield from (item.__self__, getattr(item, "__func__", None))
    elif isinstance(item, functools.partial):
        yield from (item.func, item.args, item.keywords)
    elif isinstance(item, types.FunctionType):
        yield from referents(item)
    elif isinstance(item, type):
        yield from (v for cls in item.__mro__ if defined_by_user(cls) for v in vars(cls).values())
    elif not isinstance(item, types.ModuleType):
        yield from (type(item), *getattr(item, "__dict__", {}).values())
