"""The contents of an agent's pickles as plain values. No name in a pickle is imported or called."""

from __future__ import annotations

import io
import math
import pickle
import struct
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.errors import PolicyError
from safegym.storage import pickles

UNREADABLE = (*pickles.MALFORMED, pickle.PickleError, struct.error, EOFError, MemoryError, RuntimeError)
"""What a file of another form than the expected one can raise."""

_ARRAYS = {
    f"numpy.{core}.{name}"
    for core in ("core", "_core")
    for name in ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
}
_SPACES = {
    f"{package}.spaces.{name}"
    for package in ("gym", "gymnasium")
    for name in (
        *("box.Box", "dict.Dict", "discrete.Discrete"),
        *("multi_binary.MultiBinary", "multi_discrete.MultiDiscrete"),
    )
}
_STORAGES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "LongStorage": "<i8"}


class Name(str):
    """The dotted name of a class or a function that a file refers to."""


@dataclass(frozen=True)
class Record:
    """An object that is not rebuilt: the name of its class, and its attributes."""

    name: str
    state: Any = None


def needs_trust(path: object, what: str) -> PolicyError:
    """The error for a file ``path`` that holds ``what``, which only ``trust=True`` may load."""
    return PolicyError(
        f"{path} holds {what}, and loading that runs code that the file chooses. If you trust its author, pass "
        "trust=True (--trust on the command line)."
    )


def read_plain(data: bytes, what: str) -> Any:
    """A pickle's numbers, containers, arrays and spaces, with a ``Name`` or a ``Record`` for anything else."""
    return _plain(pickles.read_pickle(data, what), {})


def read_tensors(archive: zipfile.ZipFile) -> dict[str, Any]:
    """The state dict in a file of ``torch.save``, as NumPy arrays. ``KeyError`` for a format that only torch reads."""
    root = archive.namelist()[0].partition("/")[0]
    if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
        raise KeyError("byteorder")
    stored: dict[str, np.ndarray] = {}

    class Reader(pickles.DataReader):
        def persistent_load(self, reference: Any) -> np.ndarray:
            _, kind, key, *_ = reference
            if key not in stored:
                stored[key] = np.frombuffer(archive.read(f"{root}/data/{key}"), _STORAGES[kind.name])
            return stored[key]

    return dict(_plain(Reader(io.BytesIO(archive.read(f"{root}/data.pkl"))).load(), {}))


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """Convert one unpickled value. ``done`` holds the containers converted so far, by their id."""
    if isinstance(value, type) and issubclass(value, pickles.Pickled):
        return Name(f"{value.module}.{value.name}")
    if not isinstance(value, pickles.Pickled | dict | list | tuple):
        return value
    if id(value) not in done:  # a pickle may refer to one object many times, or from inside itself
        done[id(value)] = Record("a cycle")
        done[id(value)] = _container(value, done)
    return done[id(value)]


def _container(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [_plain(item, done) for item in value]
        return items if isinstance(value, list) else tuple(items)
    name = "" if isinstance(value, dict) else f"{value.module}.{value.name}"
    if name in ("", "collections.OrderedDict"):
        return {key: _plain(item, done) for key, item in pickles.mapping(value).items()}
    if name == "collections.deque":
        return [_plain(item, done) for item in value.elements]
    if name == "torch._utils._rebuild_tensor_v2":
        return _tensor(*value.args[:4])
    state = _plain(value.state, done)
    try:
        if name in _ARRAYS:
            return pickles.array(value)[()]
        if name in _SPACES and not any(isinstance(part, Record) for part in state.get("spaces", {}).values()):
            return pickles.space(value)
    except ValueError:  # such as an array of text, which an env may have left in its info
        pass
    return Record(name, state)


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """A view of a tensor's storage. torch counts the offset and the strides in elements, and NumPy in bytes."""
    if math.prod(shape) > storage.size:
        raise ValueError("a tensor is larger than its storage")
    width = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * width, [step * width for step in strides])
