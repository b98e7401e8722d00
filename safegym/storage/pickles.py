"""Reading a pickle as data. Nothing that it names is imported or called.

Each object becomes a ``Pickled``, which records how the file asks for it to be built. ``array`` and ``space``
then build NumPy arrays and Gymnasium spaces from such records.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import DataError

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, AssertionError, RecursionError)
"""What taking apart a record of the wrong form can raise."""
MAX_BITS = 2**24
"""Unlike other spaces, a MultiBinary can claim any size in a few bytes."""


class Pickled:
    """``module.name(*args)``, given ``state`` and ``items``. A subclass stands for a class or a function."""

    module = name = ""
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    """The entries of a mapping, such as an ``OrderedDict``."""
    elements: list[Any]

    def __new__(cls, *args: Any, **_: Any) -> Pickled:
        self = super().__new__(cls)
        self.args, self.state, self.items, self.elements = args, None, {}, []
        return self

    def __call__(self, *args: Any) -> Pickled:
        return Pickled(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)


class _Nested(tuple[Any, ...]):
    """Hashing a deep tuple by value would overflow the C stack."""

    def __hash__(self) -> int:
        return id(self)


def _flat_hash(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_tuple(self: Any) -> None:
        load(self)
        if any(isinstance(element, tuple) for element in self.stack[-1]):
            self.stack[-1] = _Nested(self.stack[-1])

    return load_tuple


def _load_bytearray(self: Any) -> None:
    self.append(self.read(struct.unpack("<Q", self.read(8))[0]))


class DataReader(pickle._Unpickler):
    """The unpickler written in Python. The one in C allocates whatever size a damaged file claims."""

    dispatch = pickle._Unpickler.dispatch | {
        pickle.BYTEARRAY8[0]: _load_bytearray,
        **{
            code: _flat_hash(pickle._Unpickler.dispatch[code])
            for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
        },
    }

    def find_class(self, module: str, name: str) -> type[Pickled]:
        return type("Pickled", (Pickled,), {"module": str(module), "name": str(name)})


def read_pickle(data: bytes, what: str) -> Any:
    """Plain values as themselves, and any other object as a ``Pickled``."""
    try:
        return DataReader(io.BytesIO(data)).load()
    except (*MALFORMED, pickle.UnpicklingError, EOFError, struct.error, RuntimeError) as error:
        raise DataError(f"{what} is not a pickle, or is cut short ({error!r:.200}). Save or copy it again.") from error


def dtype(record: Pickled) -> np.dtype[Any]:
    kind = record.args[0]
    if kind not in ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"):
        raise ValueError("an array does not hold numbers")
    return np.dtype(kind).newbyteorder(record.state[1])


def array(record: Any) -> np.ndarray:
    """The read-only array of numbers, or the number, that a record stands for."""
    if isinstance(record, int | float):
        return np.asarray(record)
    if record.name == "_frombuffer":
        data, kind, shape, order = record.args[:4]
        if order == "K":  # the axes lie in memory in another order
            return np.frombuffer(data, dtype(kind)).reshape(shape).transpose(record.args[4])
    elif record.name == "scalar":
        (kind, data), shape, order = record.args, (), "C"
    else:
        shape, kind, fortran, data = record.state[-4:]
        order = "F" if fortran else "C"
    if isinstance(data, Pickled):  # protocols before 3 hold bytes as text
        data = data.args[0].encode("latin-1") if data.args else b""
    return np.frombuffer(data, dtype(kind)).reshape(shape, order=order)


def mapping(record: Any) -> dict[Any, Any]:
    """The entries of a dict, or of the ``OrderedDict`` that a record stands for."""
    return record if isinstance(record, dict) else dict(*record.args) | record.items


def space(record: Pickled) -> spaces.Space[Any]:
    """The space that a record stands for, whether Gymnasium or Gym wrote it."""
    state = record.state
    if "spaces" in state:
        parts = mapping(state["spaces"])
        return spaces.Dict([(name, space(part)) for name, part in parts.items()])
    if "low" in state:
        return spaces.Box(array(state["low"]), array(state["high"]), dtype=dtype(state["dtype"]).type)
    start = array(state["start"]) if "start" in state else None
    if "nvec" in state:
        return spaces.MultiDiscrete(array(state["nvec"]), start=start)
    if record.name == "MultiBinary":
        shape = state["n"] if isinstance(state["n"], tuple) else int(array(state["n"]))
        if np.prod(shape, dtype=float) > MAX_BITS:
            raise ValueError("a MultiBinary space is too large")
        return spaces.MultiBinary(shape)
    return spaces.Discrete(int(array(state["n"])), start=0 if start is None else int(start))
