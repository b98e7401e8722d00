"""The user's own code: which it is, what it refers to, and a hash of it that is the same in every run."""

from __future__ import annotations

import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cloudpickle

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def is_users(module: Any) -> bool:
    """Whether a module is the user's own, and not an installed library."""
    attributes = vars(module) if isinstance(module, types.ModuleType) else {}
    name, file = str(attributes.get("__name__")), attributes.get("__file__")
    if name.partition(".")[0] == "safegym":
        return False
    return name == "__main__" or (isinstance(file, str) and not file.startswith(_INSTALLED) and "-packages" not in file)


def defined_by_user(item: Any) -> bool:
    """For a function or a class."""
    return is_users(sys.modules.get(getattr(item, "__module__", "")))


def is_torch(item: Any) -> bool:
    return str(getattr(type(item), "__module__", "")).partition(".")[0] == "torch"


def referents(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Its defaults and closure and, for a user's function, the globals that it names; each with its name."""
    yield from (("", function.__defaults__), ("", function.__kwdefaults__))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    if defined_by_user(function):
        names = [name for code in codes(function.__code__) for name in code.co_names]
        for name in names:
            value = function.__globals__.get(name)
            yield from ((inner, vars(value).get(inner)) for inner in names) if is_users(value) else [(name, value)]


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and the code of the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def digest(value: Any) -> str | None:
    """The SHA-256 of an object with the user's code that it holds, or ``None`` if it cannot be pickled."""
    sha = hashlib.sha256()
    try:
        _Hasher(types.SimpleNamespace(write=sha.update)).dump(value)
    except Exception:  # any object that it holds may refuse, in its own way
        return None
    return sha.hexdigest()


class _Hasher(cloudpickle.Pickler):
    """Unlike a pickle, it takes in the code of a module's function, and gives a script's class no random id."""

    def persistent_id(self, item: Any) -> Any:
        """Tensors pickle under their address in memory, and sets in an order that differs from run to run."""
        if is_torch(item) and hasattr(item, "detach"):
            return item.detach().cpu().numpy()
        return sorted(map(repr, item)) if type(item) in (set, frozenset) else None

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, types.FunctionType | type) or not defined_by_user(item):
            return super().reducer_override(item)
        if isinstance(item, type):
            own = {key: value for key, value in vars(item).items() if key not in _BOOKKEEPING}
            return type, (item.__name__, item.__bases__, {}), own
        bodies = [
            (code.co_code, code.co_names, [c for c in code.co_consts if not isinstance(c, types.CodeType)])
            for code in codes(item.__code__)
        ]
        held = [value for _, value in referents(item)]
        return str, (), (bodies, held)  # as state, which may refer to the function again


_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}
