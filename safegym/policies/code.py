"""A hash of a user's object and of their code in it, which is the same in every run."""

from __future__ import annotations

import hashlib
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle

from safegym.introspection.generators import is_generator
from safegym.introspection.object_graph import SCALARS, is_instance_of
from safegym.introspection.ownership import (
    UNSET,
    closure_variables,
    code_objects,
    defined_by_user,
    global_variables,
    is_tensor,
    is_users,
    package_of,
)
from safegym.storage.closures import HoldsClosures

SESSION = "onnxruntime.capi.onnxruntime_inference_collection.InferenceSession"
_OWN_FOLDER = bytes(Path(__file__).parents[1])
"""A pickle that holds this path holds safegym's own code."""
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}
"""Attributes that Python adds to a class, and that say nothing of what it does."""
_HASHED_MODULE_NAMES = {b"safegym.policies.network": b"safegym.policies.sb3.mlp"}
"""A pickle names the module of each class, and stored certificates hold hashes that were made with the second name.

The names of a pair must be equally long, since a pickle stores lengths. For the same reason, renaming any class or
attribute that a ``Policy`` holds changes the hash of a user's function that calls that policy.
"""


def digest(value: Any, *, version: int = 2, portable: bool = True) -> str | None:
    """The SHA-256 of an object, with the user's code that it holds.

    Args:
        value: Any object.
        version: That of the certificate's format. Version 1 also took in what a call of the agent changes.
        portable: ``False`` gives the hash in certificates up to 0.4.0, which may depend on where safegym is installed.

    Returns:
        The hash, or ``None`` if the object cannot be pickled.
    """
    sha = hashlib.sha256()
    hasher: type[_Hasher] = _PortableHasher if portable else _StableHasher
    if version == 1:
        hasher = _Hasher

    def write(chunk: Any) -> None:
        if isinstance(chunk, bytes):  # a large array comes as a buffer
            for name, hashed_name in _HASHED_MODULE_NAMES.items():
                chunk = chunk.replace(name, hashed_name)
        sha.update(chunk)

    try:
        hasher(types.SimpleNamespace(write=write)).dump(value)
    except Exception:  # any object that it holds may refuse, in its own way
        return None
    return sha.hexdigest()


class _Hasher(cloudpickle.Pickler):
    """Unlike a pickle, it takes in the code of a module's function, and gives a script's class no random id."""

    def persistent_id(self, item: Any) -> Any:
        """Tensors pickle under their address in memory, and sets in an order that differs from run to run."""
        if is_tensor(item):
            return item.detach().cpu().numpy()
        return sorted(map(repr, item)) if type(item) in (set, frozenset) else None

    def is_hashed_by_code(self, definition: Any) -> bool:
        """Whether a function or a class is hashed by its contents. A library's is hashed by its name."""
        return is_users(sys.modules.get(getattr(definition, "__module__", "")))

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, types.FunctionType | type) or not self.is_hashed_by_code(item):
            return super().reducer_override(item)
        if isinstance(item, type):
            own = {key: value for key, value in vars(item).items() if key not in _BOOKKEEPING}
            return type, (item.__name__, item.__bases__, {}), own
        bodies = _bodies(item)
        held: list[Any] = [item.__defaults__, item.__kwdefaults__]
        held += [value for variable in closure_variables(item) if (value := variable.get()) is not UNSET]
        held += [None if variable.get() is UNSET else variable.get() for variable in global_variables(item)]
        return str, (), (bodies, held)  # as state, which may refer to the function again


class _StableHasher(_Hasher):
    """Leaves out what does not decide the actions of a run, and would make the hash depend on earlier calls."""

    def is_hashed_by_code(self, definition: Any) -> bool:
        return defined_by_user(definition)

    def reducer_override(self, item: Any) -> Any:
        if is_generator(item):  # a run reseeds it
            return str, (type(item).__name__,)
        if is_instance_of(item, "stable_baselines3.common.base_class.BaseAlgorithm"):
            return str, (), (type(item), item.policy, getattr(item, "exploration_rate", None))
        if is_instance_of(item, "stable_baselines3.common.policies.BasePolicy"):
            spaces = repr((item.observation_space, item.action_space))
            layers = [(type(module), _settings(module)) for module in item.modules()]
            return str, (), (spaces, layers, dict(item.state_dict()))
        return super().reducer_override(item)


class _PortableHasher(_StableHasher):
    """Hashes a deployed network by its weights, and safegym's own code without its place on the disk."""

    def persistent_id(self, item: Any) -> Any:
        if is_tensor(item) and (item.is_quantized or str(item.dtype) == "torch.bfloat16"):  # NumPy has neither
            return str(item.dtype), item.dequantize().detach().cpu().numpy()
        return super().persistent_id(item)

    def reducer_override(self, item: Any) -> Any:
        if is_instance_of(item, SESSION):
            from safegym.policies.onnx_model import model_digest, model_of_session

            return str, (model_digest(model_of_session(item)),)
        if is_instance_of(item, "safegym.policies.deployed.policy.NetworkPolicy"):  # without what it has been fitted to
            description = item.describe()
            if description["sha256"] is None:
                raise TypeError("its network cannot be hashed")
            return str, (), (description["sha256"], item.deterministic)
        if isinstance(item, HoldsClosures) and _OWN_FOLDER in item.__getstate__():
            return str, (), (type(item), vars(item))
        reduced = super().reducer_override(item)
        if reduced is not NotImplemented and isinstance(item, types.FunctionType) and package_of(item) == "safegym":
            return str, (), _own_function(item)
        return reduced


def _own_function(function: types.FunctionType) -> tuple[Any, ...]:
    """What stands for a class method or a closure of safegym's, whose pickle has its file's path and line numbers."""
    captured = [value for variable in closure_variables(function) if (value := variable.get()) is not UNSET]
    body = _bodies(function) if "<" in function.__qualname__ else None  # two inner functions may share a name
    return function.__module__, function.__qualname__, body, function.__defaults__, function.__kwdefaults__, captured


def _bodies(function: types.FunctionType) -> list[tuple[Any, ...]]:
    """The bytecode, the names and the constants of a function, and of those that are defined inside it."""
    return [
        (code.co_code, code.co_names, [c for c in code.co_consts if not isinstance(c, types.CodeType)])
        for code in code_objects(function.__code__)
    ]


def _settings(module: Any) -> dict[str, Any]:
    """The numbers and words among the attributes of a torch module."""
    return {key: value for key, value in vars(module).items() if isinstance(value, SCALARS) and key != "training"}
