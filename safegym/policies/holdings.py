"""What a user's object holds: what its attributes, containers, closures and the globals that it names reach."""

from __future__ import annotations

import dis
import functools
import logging
import marshal
import types
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from safegym.frames.layers import is_onlooker
from safegym.policies.code import codes, defined_by_user, digest, is_torch, referents

MAX_OBJECTS = 20_000
MAX_ITEMS = 1000
"""Of a larger container, only the length is looked at, unless it is plain data."""
_SAMPLED_NUMBERS = 2**16
_PLAIN = (str, bytes, int, float, complex, np.generic, types.NoneType)
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF"}


def walk(root: Any, *, in_spaces: bool = True) -> Iterator[tuple[str, Any]]:
    """Each object within reach, nearest first, with the name of the attribute or the variable that holds it."""
    seen: dict[int, Any] = {}
    queue = [("", root)]
    for name, item in queue:
        if isinstance(item, _PLAIN):
            yield name, item
        elif id(item) not in seen and len(seen) < MAX_OBJECTS and (in_spaces or not isinstance(item, spaces.Space)):
            seen[id(item)] = item
            yield name, item
            with suppress(Exception):  # an object from C, or a proxy, may refuse to be looked at in any way
                queue.extend(_held_by(name, item))


def _held_by(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, np.ndarray | types.ModuleType | logging.Logger):
        return
    if isinstance(item, _CONTAINERS):
        if len(item) <= MAX_ITEMS and not isinstance(item, set | frozenset) and _as_bytes(item) is None:
            yield from ((name, part) for part in (item.values() if isinstance(item, dict) else item))
    elif isinstance(item, types.MethodType | types.BuiltinMethodType):
        yield from ((name, item.__self__), (name, getattr(item, "__func__", None)))
    elif isinstance(item, functools.partial):
        yield from ((name, part) for part in (item.func, item.args, item.keywords))
    elif isinstance(item, types.FunctionType):
        yield from referents(item)
    elif isinstance(item, types.GeneratorType):
        yield from ((name, part) for part in getattr(item.gi_frame, "f_locals", {}).values())
    elif isinstance(item, type):
        own = (pair for cls in item.__mro__ if defined_by_user(cls) for pair in vars(cls).items())
        yield from ((key, value) for key, value in own if key == "__call__" or not key.startswith("__"))
    elif isinstance(item, property | staticmethod | classmethod):
        yield name, item.fget if isinstance(item, property) else item.__func__
    elif hasattr(item, "__dict__") and is_onlooker(item):
        yield "env", item.env
    else:
        slots = [key for key in getattr(type(item), "__slots__", ()) if isinstance(key, str)]
        yield from (("", type(item)), *getattr(item, "__dict__", {}).items())
        yield from ((key, getattr(item, key, None)) for key in slots)


@dataclass
class Contents:
    """The values that an object holds at one moment, as a checksum for each name."""

    sums: dict[str, int] = field(default_factory=dict)
    measured: set[str] = field(default_factory=set)
    """The names that hold fractions or arrays."""
    arrays: dict[int, int] = field(default_factory=dict)
    """The bytes that each array or large container takes, by its id."""
    code: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, root: Any) -> Contents:
        found = cls()
        for name, item in walk(root, in_spaces=False):
            if isinstance(item, types.FunctionType | type):
                found.code.append(item)
            elif (data := _as_bytes(item)) is not None:
                found.sums[name] = zlib.crc32(data, found.sums.get(name, 0))
                if isinstance(item, np.ndarray | float):
                    found.measured.add(name)
                if not isinstance(item, _PLAIN):
                    found.arrays[id(item)] = item.nbytes if isinstance(item, np.ndarray) else 4 * len(data)
            elif isinstance(item, _CONTAINERS):
                found.sums[name] = zlib.crc32(b"%d" % len(item), found.sums.get(name, 0))
        return found

    def differences(self, other: Contents) -> list[str]:
        """The names whose values differ, without those that no code reads."""
        names = [name for name in self.sums | other.sums if self.sums.get(name) != other.sums.get(name)]
        return [name for name in names if name in self.read] if names else []

    @functools.cached_property
    def read(self) -> set[str]:
        """The names that the code within reach reads. What has no name counts as read."""
        parts = [vars(cls).values() for item in self.code if isinstance(item, type) for cls in item.__mro__]
        members = (getattr(part, "fget", getattr(part, "__func__", part)) for group in parts for part in group)
        functions = {part for part in (*members, *self.code) if isinstance(part, types.FunctionType)}
        return {""}.union(*(_read_by(code) for function in functions for code in codes(function.__code__)))


def _as_bytes(item: Any) -> bytes | None:
    """For plain data, arrays and iterators. Of a large array, some evenly spaced numbers stand for all."""
    if is_torch(item) and hasattr(item, "detach"):
        item = np.asarray(item.detach().flatten()[:_SAMPLED_NUMBERS].tolist())
    if isinstance(item, np.ndarray):
        return None if item.dtype.hasobject else item.flat[:: 1 + item.size // _SAMPLED_NUMBERS].tobytes()
    if isinstance(item, _PLAIN + _CONTAINERS):
        with suppress(ValueError, BufferError):  # it holds other objects
            return marshal.dumps(cast(Any, item), 2)  # later versions depend on reference counts
    elif isinstance(item, Iterator) and getattr(type(item), "__module__", "") in ("builtins", "itertools"):
        return (digest(item) or "").encode()
    return None


@functools.lru_cache(maxsize=4096)
def _read_by(code: types.CodeType) -> frozenset[str]:
    """A count that is only added to, or a list that is only appended to, is not read."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    stored = {(step.argval, step.positions and step.positions.lineno) for step in steps if "STORE_" in step.opname}
    by_text = {"getattr", "get_wrapper_attr", "vars", "__dict__"}.intersection(code.co_names)
    names = {constant for constant in code.co_consts if isinstance(constant, str) and by_text}
    for place, step in enumerate(steps):
        if step.opname in _LOADS and (step.argval, step.positions and step.positions.lineno) not in stored:
            following = steps[place + 1 : place + 4]
            adds_to_an_item = [later.opname for later in following[1:]] == ["COPY", "COPY"]
            if not adds_to_an_item and following[0].argval not in ("append", "extend"):
                names.add(step.argval)
    return frozenset(names)
