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
    """A record of an object that the pickle asks to build as ``module.name(*args)``, and then to give ``state``.

    ``DataReader`` makes one subclass for each class or function that the pickle names. The methods below are those
    that an unpickler calls on the objects that it builds; each only stores its arguments.
    """

    module = name = ""
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    """The entries of a mapping, such as an ``OrderedDict``."""
    elements: list[Any]

    def __new__(cls, *args: Any, **_: Any) -> Pickled:
        self = super().__new__(cls)
        self.args = args
        self.state = None
        self.items = {}
        self.elements = []
        return self

    def __call__(self, *args: Any) -> Pickled:
        return Pickled(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)


class _NestedTuple(tuple[Any, ...]):
    """A tuple of tuples, hashed by identity. Hashing a deeply nested one by value would overflow the C stack."""

    def __hash__(self) -> int:
        return id(self)


def _with_identity_hash(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap the handler of a tuple opcode so that it makes a ``_NestedTuple`` of any tuple that holds a tuple."""

    def load_tuple(self: Any) -> None:
        load(self)
        if any(isinstance(element, tuple) for element in self.stack[-1]):
            self.stack[-1] = _NestedTuple(self.stack[-1])

    return load_tuple


def _load_bytearray(self: Any) -> None:
    """Handle the opcode BYTEARRAY8. The standard handler allocates the claimed length before it reads any byte."""
    self.append(self.read(struct.unpack("<Q", self.read(8))[0]))


class DataReader(pickle._Unpickler):
    """The unpickler written in Python. The one in C allocates whatever size a damaged file claims."""

    dispatch = pickle._Unpickler.dispatch | {
        pickle.BYTEARRAY8[0]: _load_bytearray,
        **{
            code: _with_identity_hash(pickle._Unpickler.dispatch[code])
            for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
        },
    }

    def find_class(self, module: str, name: str) -> type[Pickled]:
        return type("Pickled", (Pickled,), {"module": str(module), "name": str(name)})


def read_pickle(data: bytes, what: str) -> Any:
    """Parse a pickle without running any of its code.

    Args:
        data: The pickle's bytes.
        what: Its name in the error message, such as its path.

    Returns:
        Built-in values as themselves, and any other object as a ``Pickled``.

    Raises:
        DataError: If the bytes are not a complete pickle.
    """
    try:
        return DataReader(io.BytesIO(data)).load()
    except (*MALFORMED, pickle.UnpicklingError, EOFError, struct.error, RuntimeError) as error:
        raise DataError(f"{what} is not a pickle, or is cut short ({error!r:.200}). Save or copy it again.") from error


def dtype(record: Pickled) -> np.dtype[Any]:
    """Rebuild a NumPy dtype from its record. Anything but a boolean, integer or float type is a ``ValueError``."""
    kind = record.args[0]
    if kind not in ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"):
        raise ValueError("an array does not hold numbers")
    return np.dtype(kind).newbyteorder(record.state[1])


def array(record: Any) -> np.ndarray:
    """Rebuild a NumPy array or scalar.

    Args:
        record: The ``Pickled`` of a numeric array or scalar, or a Python number.

    Returns:
        The array, with shape ``()`` for a scalar. It may be a read-only view of the pickle's bytes.

    Raises:
        Exception: One of ``MALFORMED``, if the record is of anything else.
    """
    if isinstance(record, int | float):
        return np.asarray(record)
    if record.name == "_frombuffer":  # protocol 5
        data, kind, shape, order = record.args[:4]
        if order == "K":  # the axes lie in memory in another order
            return np.frombuffer(data, dtype(kind)).reshape(shape).transpose(record.args[4])
    elif record.name == "scalar":
        kind, data = record.args
        shape = ()
        order = "C"
    else:  # the state that ndarray.__setstate__ takes
        shape, kind, fortran, data = record.state[-4:]
        order = "F" if fortran else "C"
    if isinstance(data, Pickled):  # protocols before 3 hold bytes as text
        data = data.args[0].encode("latin-1") if data.args else b""
    return np.frombuffer(data, dtype(kind)).reshape(shape, order=order)


def mapping(record: Any) -> dict[Any, Any]:
    """The entries of a dict, or of the ``OrderedDict`` that a record stands for."""
    return record if isinstance(record, dict) else dict(*record.args) | record.items


def space(record: Pickled) -> spaces.Space[Any]:
    """Rebuild a space that Gymnasium or Gym pickled.

    Args:
        record: The ``Pickled`` of a Dict, Box, MultiDiscrete, MultiBinary or Discrete space.

    Returns:
        The equivalent Gymnasium space.

    Raises:
        Exception: One of ``MALFORMED``, if the record is of anything else.
    """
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
