"""Which code is the user's own, and which variables a function of theirs can reach."""

from __future__ import annotations

import sys
import sysconfig
import types
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

_INSTALL_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_NEVER_THE_USERS = {"safegym", "cloudpickle", "gymnasium", "joblib", "numpy", "scipy", "stable_baselines3", "torch"}
"""Packages that a run itself is made of, wherever they are found."""
UNSET: Any = object()
"""The value of a variable or an attribute that does not exist."""


def is_users(module: Any) -> bool:
    """Whether a module is the user's own, and not an installed library."""
    attributes = vars(module) if isinstance(module, types.ModuleType) else {}
    name = str(attributes.get("__name__"))
    file = attributes.get("__file__")
    if name == "__main__":
        return True
    return isinstance(file, str) and not _is_installed(name.partition(".")[0], file)


@cache
def _is_installed(package: str, file: str) -> bool:
    if package in _NEVER_THE_USERS or file.startswith(_INSTALL_FOLDERS) or "-packages" in file:
        return True
    path = Path(file)
    tops = [part for part in (path, *path.parents) if part.name.partition(".")[0] == package]
    return any(package in _installed_in(top.parent) for top in tops)


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The packages that ``pip install --target`` put in a folder, by its own records."""
    records = (metadata.PathDistribution(record) for record in folder.glob("*.dist-info"))
    return frozenset(file.parts[0].partition(".")[0] for record in records for file in record.files or ())


def defined_by_user(item: Any) -> bool:
    """Whether a function or a class is the user's own.

    One that a worker received by value counts too, although its module is not loaded there.
    """
    name = getattr(item, "__module__", None) or ""
    if not name:  # a function from exec, or a type from C
        return isinstance(item, types.FunctionType)
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    if module is None or (name not in sys.modules and getattr(module, "__file__", None) is None):
        return True
    return is_users(module)


def installed_package(item: Any) -> str:
    """The top-level package that defines a function, a method's object or an instance.

    Returns:
        Its name, or ``""`` for the standard library and for the packages in ``_NEVER_THE_USERS``.
    """
    owner = getattr(item, "__self__", item)
    package = package_of(owner if isinstance(owner, types.FunctionType) else type(owner))
    return "" if package in _NEVER_THE_USERS or package in sys.stdlib_module_names else package


def package_of(item: Any) -> str:
    """The top-level package of a function or a class."""
    return str(getattr(item, "__module__", "")).partition(".")[0]


def is_tensor(item: Any) -> bool:
    """Whether it is a torch tensor. This does not import torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor)


@dataclass(frozen=True, eq=False)
class Variable:
    """A global of a module, or a variable of a closure."""

    name: str
    holder: dict[str, Any] | types.CellType

    @property
    def identity(self) -> tuple[int, str]:
        """A key that is equal for two ``Variable`` objects that refer to the same variable."""
        return id(self.holder), self.name

    def get(self) -> Any:
        """Its value, or ``UNSET``."""
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, UNSET)
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNSET

    def set(self, value: Any) -> None:
        """Assign the variable, or delete it if ``value`` is ``UNSET``."""
        if not isinstance(self.holder, dict):
            if value is UNSET:
                del self.holder.cell_contents
            else:
                self.holder.cell_contents = value
        elif value is UNSET:
            self.holder.pop(self.name, None)
        else:
            self.holder[self.name] = value


def closure_variables(function: types.FunctionType) -> list[Variable]:
    """The variables that a function has captured from its enclosing functions."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [Variable(name, cell) for name, cell in cells]


def global_variables(function: types.FunctionType) -> Iterator[Variable]:
    """The globals that a function may read or write.

    Bytecode lists global and attribute names together, so this yields a variable for every such name, and some do not
    exist. Where a name refers to one of the user's modules, it yields that module's variable of every name, which
    covers ``module.counter += 1``.
    """
    names = [name for code in code_objects(function.__code__) for name in code.co_names]
    for name in names:
        value = function.__globals__.get(name)
        if is_users(value):
            yield from (Variable(inner, vars(value)) for inner in names)
        else:
            yield Variable(name, function.__globals__)


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)
