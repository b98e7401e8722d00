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


def referents(function: types.FunctionType) -> Iterator[Any]:
    """Its defaults and closure and, for a user's function, the globals that it names."""
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    if defined_by_user(function):
        names = [name for code in _codes(function.__code__) for name in code.co_names]
        for value in (function.__globals__.get(name) for name in names):
            yield from (vars(value).get(name) for name in names) if is_users(value) else [value]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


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
        codes = [
            (code.co_code, code.co_names, [c for c in code.co_consts if not isinstance(c, types.CodeType)])
            for code in _codes(item.__code__)
        ]
        return str, (), (codes, list(referents(item)))  # as state, which may refer to the function again


_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}
