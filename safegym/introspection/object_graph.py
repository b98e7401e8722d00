"""The objects that a user's object can reach, through attributes, containers, closures and globals."""

from __future__ import annotations

import copy
import ctypes
import functools
import io
import types
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from safegym.frames.layers import is_passive_wrapper
from safegym.introspection.generators import is_generator
from safegym.introspection.ownership import (
    Variable,
    closure_variables,
    defined_by_user,
    global_variables,
    is_tensor,
    package_of,
)

T = TypeVar("T")
SCALARS = (str, bytes, int, float, complex, np.generic, types.NoneType)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_NAMED_KEYS = 64
"""The entries of a dict up to this size are named by their keys."""
_SKIPPED_PACKAGES = {
    *("asyncio", "concurrent", "multiprocessing", "queue", "subprocess", "threading"),
    *("grpc", "http", "httpx", "requests", "socket", "ssl", "urllib3", "zmq"),
    *("logging", "pathlib", "rich", "tensorboard", "tempfile", "tqdm", "typing", "wandb"),
    *("jax", "jaxlib", "llvmlite", "numba"),
}
"""Connections, loggers and compilers. They change on every call, and putting them back would break them."""
_SKIPPED_CLASSES = {
    "gymnasium.envs.registration.EnvSpec",
    "safegym.policies.batching.BatchCheck",
    "stable_baselines3.common.buffers.BaseBuffer",
    "stable_baselines3.common.distributions.Distribution",  # predict writes it before it reads it
    "stable_baselines3.common.logger.Logger",
    "torch.optim.optimizer.Optimizer",
}
_TRAINING_ATTRIBUTES = ("env", "_vec_normalize_env")
"""An SB3 model holds these and does not use them to act."""
_BUFFERS: Any = (bytearray, array, ctypes.Array.__base__)
"""The last is the base of all ``ctypes`` values."""


class Node(NamedTuple):
    """An object that is reachable from the root of a walk.

    Attributes:
        name: The attribute or variable that holds it, such as ``Tank.level``.
        item: The object. A global or a closure cell appears as a ``Variable``, followed by its value.
        user_owned: Whether the nearest enclosing object is of one of the user's classes, and not of a library's.
    """

    name: str
    item: Any
    user_owned: bool


def walk(root: Any, *, limit: int, stop_at: Callable[[Any], bool], own_package: str = "") -> Iterator[Node]:
    """Visit the objects that are reachable from ``root``, breadth first.

    Args:
        root: Any object.
        limit: The largest number of references to follow.
        stop_at: Returns True for an object whose contents should not be visited. It is called after that object has
            been yielded.
        own_package: An installed package whose classes and globals count as the user's.

    Yields:
        Each object once, except that a scalar is yielded for every reference to it. Modules, connections, loggers and
        compilers are skipped.
    """
    seen: dict[Any, Any] = {}  # it holds each object, so that no id is used twice
    queue = deque([Node("", root, True)])
    for _ in range(limit):
        if not queue:
            return
        node = queue.popleft()
        if isinstance(node.item, SCALARS):
            yield node
            continue
        identity = node.item.identity if isinstance(node.item, Variable) else id(node.item)
        if identity in seen or _is_skipped(type(node.item)):
            continue
        seen[identity] = node.item
        yield node
        if not stop_at(node.item):
            with suppress(Exception):  # an object from C, or a proxy, may refuse to be looked at in any way
                queue.extend(_children(node, own_package))


def is_own(definition: Any, own_package: str) -> bool:
    """Whether a function or a class is the user's, or from ``own_package``."""
    return defined_by_user(definition) or package_of(definition) == own_package


def is_instance_of(item: Any, dotted_name: str) -> bool:
    """As ``isinstance``, for a class that is named and not imported."""
    return dotted_name in _class_names(type(item))


def is_opaque_iterator(item: Any) -> bool:
    """Whether it is an iterator whose position cannot be read, as those of ``itertools`` and generators are."""
    if isinstance(item, io.IOBase):
        return not item.closed and item.readable() and not item.writable()
    return hasattr(type(item), "__next__") and not hasattr(item, "__dict__")


def as_array(item: Any) -> np.ndarray | None:
    """An array itself, or a view of the bytes of a ``bytearray``, an ``array`` or a ``ctypes`` value."""
    if isinstance(item, np.ndarray):
        return item
    if isinstance(item, _BUFFERS):
        with suppress(ValueError, TypeError):
            copy.copy(item)  # ctypes refuses if it holds a pointer
            return np.frombuffer(item, np.uint8)
    return None


def slot_names(item: Any) -> list[str]:
    """The attributes that it keeps in ``__slots__``."""
    members = (pair for cls in type(item).__mro__ if "__slots__" in vars(cls) for pair in vars(cls).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _cached(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(function)


@_cached
def _class_names(cls: type) -> frozenset[str]:
    return frozenset(f"{getattr(base, '__module__', '')}.{base.__qualname__}" for base in cls.__mro__)


@_cached
def _is_skipped(cls: type) -> bool:
    if issubclass(cls, types.ModuleType) or package_of(cls) in _SKIPPED_PACKAGES:
        return True
    return not _SKIPPED_CLASSES.isdisjoint(_class_names(cls))


def _children(node: Node, own_package: str) -> Iterator[Node]:
    """The objects that a node refers to directly."""
    name, item, user_owned = node
    if isinstance(item, Variable):
        yield Node(name, item.get(), user_owned)
    elif isinstance(item, types.FunctionType):
        yield from _function_children(item, own_package)
    elif isinstance(item, type):
        yield from _class_children(item, own_package)
    elif isinstance(item, dict) and len(item) <= _NAMED_KEYS:
        for key, value in item.items():
            yield Node(f"{name}[{key!r}]" if isinstance(key, str) else name, value, user_owned)
    else:
        yield from (Node(name, part, user_owned) for part in _unnamed_parts(item))
    if not isinstance(item, Variable | type) and not is_generator(item) and not is_tensor(item):
        yield from _attributes(node, own_package)


def _unnamed_parts(item: Any) -> Any:
    """The references of a built-in object that are not attributes. They inherit the name of their holder."""
    if isinstance(item, dict):
        return item.values()
    if isinstance(item, CONTAINERS):
        return item
    if isinstance(item, np.ndarray) and item.dtype == object:
        return item.flat
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, types.BuiltinMethodType | types.MethodWrapperType):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.GeneratorType):
        return getattr(item.gi_frame, "f_locals", {}).values()
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    return ()


def _function_children(function: types.FunctionType, own_package: str) -> Iterator[Node]:
    """A function's default arguments and closure; and, if it is the user's, the globals that it names."""
    own = is_own(function, own_package)
    yield Node("a default argument", function.__defaults__, own)
    yield Node("a default argument", function.__kwdefaults__, own)
    for variable in closure_variables(function):
        yield Node(variable.name, variable, own)
    for variable in global_variables(function) if own else ():
        yield Node(variable.name, variable, True)


def _class_children(cls: type, own_package: str) -> Iterator[Node]:
    """The bases and class attributes of one of the user's classes. A library's class has no children."""
    if not is_own(cls, own_package):
        return
    yield from (Node("", base, True) for base in cls.__bases__)
    for key, value in vars(cls).items():
        if key == "__call__" or not key.startswith("__"):
            yield Node(f"{cls.__name__}.{key}", value, True)


def _attributes(node: Node, own_package: str) -> Iterator[Node]:
    """An instance's class and attributes. Of a passive wrapper, only the env inside counts."""
    item = node.item
    cls = type(item)
    attributes = dict(getattr(item, "__dict__", {}))
    if attributes and is_passive_wrapper(item):
        yield Node(node.name, item.env, node.user_owned)
        return
    for key in slot_names(item):
        attributes[key] = getattr(item, key, None)
    if is_instance_of(item, "stable_baselines3.common.base_class.BaseAlgorithm"):
        attributes = {key: value for key, value in attributes.items() if key not in _TRAINING_ATTRIBUTES}
    user_owned = owns_attributes(node, own_package)
    yield Node("", cls, True)
    for key, value in attributes.items():
        yield Node(f"{cls.__name__}.{key}", value, user_owned)


def owns_attributes(node: Node, own_package: str) -> bool:
    """Whether the attributes of the node's object belong to the user, and not to a library."""
    cls = type(node.item)
    if package_of(cls) in ("builtins", "types", "argparse", "functools", "safegym"):
        return node.user_owned  # a namespace or a function holds whatever its owner puts there
    return is_own(cls, own_package)
