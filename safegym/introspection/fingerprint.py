"""A checksum of each value that an environment holds, to compare it with itself later or with a copy."""

from __future__ import annotations

import marshal
import time
import zlib
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from safegym.introspection.generators import is_private_generator, positions
from safegym.introspection.object_graph import CONTAINERS, SCALARS, as_array, is_instance_of, is_opaque_iterator, walk
from safegym.introspection.ownership import is_tensor

MAX_OBJECTS = 20_000
"""A fingerprint covers this many objects, nearest to the root first."""
_LONG_CONTAINER = 64
"""A longer container of plain data gets one checksum, and its items are not visited."""
_SAMPLED_NUMBERS = 2**16
"""The checksum of a larger array covers about this many of its elements."""
_MARSHAL_VERSION = 2
"""The output of later versions depends on reference counts."""
_MEMORY_PER_MARSHALLED_BYTE = 4
"""A rough ratio of the memory that Python objects take to their marshalled size."""
_IMPORTED_AT = {time.monotonic: time.monotonic(), time.perf_counter: time.perf_counter()}
"""The reading of each clock when this module was imported."""
_SECONDS_PER_DAY = 86_400


class GeneratorState(NamedTuple):
    """The state of one random generator.

    Attributes:
        name: The attribute or variable that holds it.
        position: A value that changes whenever it draws a number.
        incidental: Whether such a generator is often seeded and never used, as that of a space is.
    """

    name: str
    position: Hashable
    incidental: bool


@dataclass
class Fingerprint:
    """What an object holds at one moment.

    Attributes:
        checksums: By the name of the attribute or variable. Readings of a clock are left out.
        continuous: The names that hold fractions or arrays.
        generators: Each random generator apart from the global ones, by its id.
        iterators: The name of each iterator whose position cannot be seen, by its id.
        array_bytes: The size of each array and long container, by its id.
        held: The generators and iterators themselves, so that no later object gets their ids.
    """

    checksums: dict[str, int] = field(default_factory=dict)
    continuous: set[str] = field(default_factory=set)
    generators: dict[Hashable, GeneratorState] = field(default_factory=dict)
    iterators: dict[Hashable, str] = field(default_factory=dict)
    array_bytes: dict[int, int] = field(default_factory=dict)
    held: list[Any] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "held": []}

    @classmethod
    def merged(cls, parts: Sequence[Fingerprint]) -> Fingerprint:
        """One fingerprint of several objects, which may live in different processes."""
        merged = cls()
        for index, part in enumerate(parts):
            for name, checksum in part.checksums.items():
                merged._add(name, b"%d" % checksum)
            merged.generators |= {(index, key): stream for key, stream in part.generators.items()}
            merged.iterators |= {(index, key): name for key, name in part.iterators.items()}
            merged.held += part.held
        return merged

    @classmethod
    def of(cls, root: Any) -> Fingerprint:
        """Take the fingerprint of everything that is reachable from ``root``, up to ``MAX_OBJECTS`` objects."""
        fingerprint = cls()
        finished: set[int] = set()  # the ids of containers whose checksum already covers their items

        def stop_at(item: Any) -> bool:
            return id(item) in finished or isinstance(item, spaces.Space)

        for name, item, _ in walk(root, limit=MAX_OBJECTS, stop_at=stop_at):
            if name == "NormalizeReward.discounted_reward":  # it only feeds the statistics, which are frozen
                continue
            if isinstance(item, SCALARS):
                fingerprint._add_scalar(name, item)
            elif isinstance(item, CONTAINERS):
                if fingerprint._add_container(name, item):
                    finished.add(id(item))
            else:
                fingerprint._add_object(name, item)
        return fingerprint

    def differences(self, other: Fingerprint) -> list[str]:
        """The names whose values differ."""
        names = self.checksums | other.checksums
        return [name for name in names if self.checksums.get(name) != other.checksums.get(name)]

    def add_generator(self, name: str, generator: Any, *, incidental: bool) -> None:
        """Record the current state of a random generator. The arguments are as in ``GeneratorState``."""
        self.generators[id(generator)] = GeneratorState(name, positions([generator])[0], incidental)
        self.held.append(generator)

    def _add(self, name: str, data: bytes) -> None:
        self.checksums[name] = zlib.crc32(data, self.checksums.get(name, 0))

    def _add_scalar(self, name: str, value: Any) -> None:
        if isinstance(value, float | np.floating):
            if is_clock_reading(float(value)):
                return
            self.continuous.add(name)
        self._add(name, repr(value).encode(errors="replace"))

    def _add_container(self, name: str, container: Any) -> bool:
        """Checksum a container, and return whether the checksum covers its items too."""
        if isinstance(container, set | frozenset):  # its order depends on its history
            items = sorted(repr(item) for item in container if isinstance(item, (*SCALARS, tuple)))
            self._add(name, repr(items).encode())
            return True
        if len(container) > _LONG_CONTAINER:
            with suppress(ValueError, BufferError):  # it holds other objects
                data = marshal.dumps(container, _MARSHAL_VERSION)
                self._add(name, data)
                self.array_bytes[id(container)] = _MEMORY_PER_MARSHALLED_BYTE * len(data)
                return True
        keys = [key for key in container if isinstance(key, SCALARS)] if isinstance(container, dict) else ()
        self._add(name, repr((len(container), keys)).encode(errors="replace"))
        return False

    def _add_object(self, name: str, item: Any) -> None:
        if is_tensor(item):
            item = np.array(item.detach().flatten()[:_SAMPLED_NUMBERS].tolist())
        if (array := as_array(item)) is not None:
            if not array.dtype.hasobject:
                self._add(name, array.flat[:: 1 + array.size // _SAMPLED_NUMBERS].tobytes())
                self.continuous.add(name)
                self.array_bytes[id(item)] = array.nbytes
        elif is_private_generator(item):
            self.add_generator(name, item, incidental=False)
        elif isinstance(item, spaces.Space) and is_private_generator(generator := item._np_random):
            self.add_generator(name, generator, incidental=True)
        elif is_opaque_iterator(item):
            self.iterators[id(item)] = name
            self.held.append(item)
        elif is_instance_of(item, "enum.Enum"):
            self._add(name, item.name.encode())


def is_clock_reading(value: float) -> bool:
    """Whether a number looks like a timestamp, which differs between instances without being part of their state.

    It does if it is within a day of ``time.time()``, or is a non-integer that a monotonic clock has passed since this
    module was imported.
    """
    if abs(value - time.time()) < _SECONDS_PER_DAY:
        return True
    return not value.is_integer() and any(began <= value <= clock() for clock, began in _IMPORTED_AT.items())
