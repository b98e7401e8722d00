"""The mutable parts of an object graph, called places. Each can detect that it has changed, and restore itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator
from operator import is_
from typing import Any

import numpy as np

from safegym.introspection.object_graph import SCALARS, Node, as_array, is_own, owns_attributes, slot_names
from safegym.introspection.ownership import UNSET, Variable, is_tensor

MAX_ARRAY_BYTES = 2**28
"""A larger array is not copied, and so is not watched."""
_BYTES_PER_VALUE = 200
"""Comparing this many bytes of an array takes as long as comparing one value of a container."""

Substitute = Callable[[Any], Any]
"""From a saved value to the value that is written back."""


class Place(ABC):
    """One container, array or set of attributes, with a shallow copy of its contents.

    Attributes:
        name: The attribute or variable that holds it.
        user_owned: Whether it belongs to the user's code, and not to an object of a library.
        target: The live object.
        cost: The time that ``changed`` takes, in units of comparing one item of a container.
    """

    cost: int

    def __init__(self, node: Node, target: Any) -> None:
        self.name = node.name
        self.user_owned = node.user_owned
        self.target = target

    @abstractmethod
    def changed(self) -> bool:
        """Whether the live contents differ from the saved ones."""

    @abstractmethod
    def restore(self, substitute: Substitute) -> None:
        """Write the saved contents back in place, passing each saved object through ``substitute``."""

    def saved_values(self) -> Collection[Any]:
        """The objects that it held directly."""
        return ()

    def changes(self) -> list[tuple[str, Any, Any]]:
        """The name, the old value and the new value of each entry that has changed; ``UNSET`` where there is none."""
        return [(self.name, self.target, self.target)]


def places_of(node: Node, own_package: str) -> Iterator[Place]:
    """The places that the node's object itself consists of, without those of the objects that it holds."""
    item = node.item
    if isinstance(item, SCALARS):
        return
    if isinstance(item, Variable):
        yield _VariablePlace(node, item)
        return
    if isinstance(item, type):
        if is_own(item, own_package):
            yield _AttributesPlace(node, item, None)
        return
    if is_tensor(item):
        if not item.is_sparse and item.nelement() * item.element_size() <= MAX_ARRAY_BYTES:
            yield _TensorPlace(node, item)
        return
    if isinstance(item, dict):
        yield _DictPlace(node, item)
    elif isinstance(item, list | deque | set):
        yield _CollectionPlace(node, item)
    elif _is_watchable_array(as_array(item)):
        yield _ArrayPlace(node, item)
    owner = node._replace(user_owned=owns_attributes(node, own_package))
    if isinstance(getattr(item, "__dict__", None), dict):
        yield _DictPlace(owner, vars(item))
    if names := slot_names(item):
        yield _AttributesPlace(owner, item, names)


def _is_watchable_array(array: np.ndarray | None) -> bool:
    if array is None or isinstance(array, np.memmap):
        return False
    return array.flags.writeable and array.nbytes <= MAX_ARRAY_BYTES


def _same(first: Any, second: Any) -> bool:
    """The same object, or equal numbers or text."""
    return first is second or (type(first) is type(second) and isinstance(first, SCALARS) and bool(first == second))


def _all_same(live: Collection[Any], saved: Collection[Any]) -> bool:
    return len(live) == len(saved) and (all(map(is_, live, saved)) or all(map(_same, live, saved)))


class _KeyedPlace(Place):
    """A place whose values have names."""

    def __init__(self, node: Node, target: Any) -> None:
        super().__init__(node, target)
        self.saved = dict(self.read())
        self.cost = len(self.saved)

    @abstractmethod
    def read(self) -> Any:
        """A mapping of what it holds now."""

    def changed(self) -> bool:
        live = self.read()
        return not (_all_same(live.values(), self.saved.values()) and _all_same(live, self.saved))

    def saved_values(self) -> Collection[Any]:
        return self.saved.values()

    def changes(self) -> list[tuple[str, Any, Any]]:
        live = dict(self.read())
        entries = [(key, self.saved.get(key, UNSET), live.get(key, UNSET)) for key in self.saved | live]
        return [
            (key if isinstance(key, str) else self.name, old, new) for key, old, new in entries if not _same(old, new)
        ]


class _DictPlace(_KeyedPlace):
    def read(self) -> Any:
        return self.target

    def restore(self, substitute: Substitute) -> None:
        self.target.clear()
        for key, value in self.saved.items():
            self.target[key] = substitute(value)


class _VariablePlace(_KeyedPlace):
    def read(self) -> Any:
        return {self.target.name: self.target.get()}

    def changed(self) -> bool:
        return not _same(self.target.get(), self.saved[self.target.name])

    def restore(self, substitute: Substitute) -> None:
        self.target.set(substitute(self.saved[self.target.name]))


class _AttributesPlace(_KeyedPlace):
    """The ``__slots__`` of an object, or with no ``names`` the attributes of a class."""

    def __init__(self, node: Node, target: Any, names: list[str] | None) -> None:
        self.names = names
        super().__init__(node, target)

    def read(self) -> Any:
        if self.names is None:
            return {key: value for key, value in vars(self.target).items() if not key.startswith("__")}
        return {key: getattr(self.target, key) for key in self.names if hasattr(self.target, key)}

    def restore(self, substitute: Substitute) -> None:
        base: Any = type if self.names is None else object  # these also write to an enum or a frozen dataclass
        for key in self.read().keys() - self.saved.keys():
            base.__delattr__(self.target, key)
        for key, value in self.saved.items():
            base.__setattr__(self.target, key, substitute(value))


class _CollectionPlace(Place):
    def __init__(self, node: Node, target: Any) -> None:
        super().__init__(node, target)
        self.saved = list(target)
        self.cost = len(self.saved)

    def changed(self) -> bool:
        if isinstance(self.target, set):
            return self.target != set(self.saved)
        return not _all_same(self.target, self.saved)

    def saved_values(self) -> Collection[Any]:
        return self.saved

    def restore(self, substitute: Substitute) -> None:
        self.target.clear()
        add = self.target.update if isinstance(self.target, set) else self.target.extend
        add(map(substitute, self.saved))


class _ArrayPlace(Place):
    def __init__(self, node: Node, target: Any) -> None:
        super().__init__(node, target)
        array = self._array()
        self.saved = array.tobytes()
        self.objects = array.copy() if array.dtype.hasobject else None
        self.cost = 1 + len(self.saved) // _BYTES_PER_VALUE

    def _array(self) -> np.ndarray:
        """A new view each time, since a ``bytearray`` cannot grow while one exists."""
        return np.asarray(as_array(self.target))

    def changed(self) -> bool:
        array = self.target if type(self.target) is np.ndarray else self._array()
        return array.tobytes() != self.saved

    def restore(self, substitute: Substitute) -> None:
        if hasattr(self.target, "extend"):  # a bytearray or an array, whose length may have changed
            del self.target[:]
            getattr(self.target, "frombytes", self.target.extend)(self.saved)
            return
        array = self._array()
        if self.objects is None:
            array[...] = np.frombuffer(self.saved, array.dtype).reshape(array.shape)
        else:
            array[...] = self.objects


class _TensorPlace(Place):
    def __init__(self, node: Node, target: Any) -> None:
        super().__init__(node, target)
        self.saved = target.detach().clone()
        self.cost = 1 + target.nelement() * target.element_size() // _BYTES_PER_VALUE

    def changed(self) -> bool:
        live = self.target.detach()
        if live.equal(self.saved):
            return False
        return live.shape != self.saved.shape or not live.allclose(self.saved, rtol=0, atol=0, equal_nan=True)

    def restore(self, substitute: Substitute) -> None:
        if self.target.shape == self.saved.shape:
            self.target.data.copy_(self.saved)
        else:
            self.target.data = self.saved.clone()
