"""Reading pickles as data. No name in a pickle is imported or called.

Each name becomes a stand-in that only records how it was used. Arrays, dicts and Gymnasium spaces are then rebuilt
from those records, by exact name.
"""

from __future__ import annotations

import io
import math
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import PolicyError

MALFORMED = (pickle.PickleError, EOFError, LookupError, TypeError, ValueError, AttributeError, AssertionError)
UNREADABLE = (*MALFORMED, ArithmeticError, MemoryError, RuntimeError)
"""What bytes that are not the expected pickle can raise."""

_STORAGES = {"torch.FloatStorage": "<f4", "torch.DoubleStorage": "<f8", "torch.LongStorage": "<i8"}


class Name(str):
    """The dotted name of a class or a function that a pickle refers to."""


@dataclass(frozen=True)
class Record:
    """An object that is not rebuilt: the name of its class, and its attributes."""

    name: str
    state: Any


def needs_trust(path: object, what: str) -> PolicyError:
    return PolicyError(
        f"{path} holds {what}, and loading that runs code that the file chooses. If you trust its author, pass "
        "trust=True (--trust on the command line)."
    )


def read_pickle(data: bytes, persistent: Callable[[Any], Any] | None = None) -> Any:
    """The plain data in a pickle, with a ``Name`` or a ``Record`` in place of anything else."""
    return _Rebuilder().rebuild(_Unpickler(data, persistent).load())


def read_tensors(archive: zipfile.ZipFile) -> dict[str, Any]:
    """The state dict in a file of ``torch.save``, as NumPy arrays."""
    index = next(name for name in [*archive.namelist(), "data.pkl"] if name.endswith("data.pkl"))
    root = index.removesuffix("data.pkl")
    if f"{root}byteorder" in archive.namelist() and archive.read(f"{root}byteorder") != b"little":
        raise ValueError("big-endian tensors")
    stored: dict[str, np.ndarray] = {}

    def storage(reference: Any) -> np.ndarray:
        _, kind, key, *_ = reference
        if key not in stored:
            stored[key] = np.frombuffer(archive.read(f"{root}data/{key}"), _STORAGES[kind.name])
        return stored[key]

    return dict(read_pickle(archive.read(index), storage))


class _StandIn:
    name: str
    args: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> _StandIn:
        self = super().__new__(cls)
        self.args, self.items = args, {}
        return self

    def __call__(self, *args: Any) -> _StandIn:
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Any) -> None:
        """No list subclass is rebuilt, so its items are not kept."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(io.BytesIO(data))
        self.persistent = persistent

    def find_class(self, module: str, name: str) -> type:
        return type("StandIn", (_StandIn,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        if self.persistent is None:
            raise pickle.UnpicklingError("a reference to data outside the file")
        return self.persistent(reference)


class _Rebuilder:
    def __init__(self) -> None:
        # A pickle may refer to one object many times, or from inside itself.
        self.done: dict[int, Any] = {}

    def rebuild(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, _StandIn):
            return Name(value.name)
        if not isinstance(value, _StandIn | dict | list | tuple):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = Record("a cycle", None)
            self.done[id(value)] = self._container(value)
        return self.done[id(value)]

    def _container(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.rebuild(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.rebuild, value))
        name = value.name.replace("numpy.core.", "numpy._core.")  # NumPy 1
        if name.startswith("gym."):
            name = "gymnasium." + name.removeprefix("gym.")
        args, state = self.rebuild(value.args), self.rebuild(value.state)
        if name == "collections.OrderedDict":
            return dict(*args) | self.rebuild(value.items)
        built = _array(name, args, state)
        if built is None:
            built = _space(name, state)
        return Record(value.name, state) if built is None else built


def _array(name: str, args: Any, state: Any) -> Any:
    match name, args, state:
        case "numpy.dtype", (str(code), *_), (_, str(order), *_) if code[0] in "biuf" and code[1:].isdigit():
            return np.dtype(order + code)
        case "numpy._core.multiarray.scalar", (np.dtype() as dtype, data), _:
            return np.frombuffer(data, dtype)[0]
        case "numpy._core.multiarray._reconstruct", _, (_, shape, np.dtype() as dtype, fortran, data):
            return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
        case "numpy._core.numeric._frombuffer", (data, np.dtype() as dtype, shape, "K", axes), _:
            return np.frombuffer(data, dtype).reshape(shape).transpose(axes)
        case "numpy._core.numeric._frombuffer", (data, np.dtype() as dtype, shape, order, *_), _:
            return np.frombuffer(data, dtype).reshape(shape, order=order)
        case "_codecs.encode", (str(text), "latin1"), _:  # how protocol 2 writes bytes
            return text.encode("latin1")
        case "torch._utils._rebuild_tensor_v2", (np.ndarray() as data, offset, shape, strides, *_), _:
            if math.prod(shape) > data.size:
                raise ValueError("a tensor that is larger than its storage")
            width = data.itemsize
            return np.ndarray(shape, data.dtype, data, offset * width, [step * width for step in strides])
    return None


def _space(name: str, state: Any) -> spaces.Space[Any] | None:
    match name:
        case "gymnasium.spaces.box.Box":
            return spaces.Box(np.array(state["low"]), np.array(state["high"]), dtype=state["dtype"])
        case "gymnasium.spaces.discrete.Discrete":
            return spaces.Discrete(int(state["n"]), start=int(state.get("start", 0)))
        case "gymnasium.spaces.multi_discrete.MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"], start=state.get("start"))
        case "gymnasium.spaces.multi_binary.MultiBinary":
            return spaces.MultiBinary(state["n"])
        case "gymnasium.spaces.dict.Dict" if not any(isinstance(part, Record) for part in state["spaces"].values()):
            return spaces.Dict(list(state["spaces"].items()))  # as pairs, because the network reads them in order
    return None
