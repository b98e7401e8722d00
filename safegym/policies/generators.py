"""The random generators that a user's code may draw from: the global ones, and its own, which no seed reaches."""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from safegym.policies.code import is_torch
from safegym.policies.holdings import walk

_MT_BYTES = 625 * 4


def private_generators(root: Any, *, in_spaces: bool = True) -> list[Any]:
    """The generators that an object holds, apart from the global ones."""
    kinds, shared = np.random.Generator | np.random.RandomState | random.Random, global_generators()
    found = (item for _, item in walk(root, in_spaces=in_spaces) if isinstance(item, kinds) or _is_torch(item))
    return [item for item in found if item not in shared and not isinstance(item, random.SystemRandom)]


def snapshot(generator: Any) -> Hashable:
    """A value that is equal for equal states. It is taken around each call of a policy, so it must be quick."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if _is_torch(generator):
        return generator.get_state().numpy().tobytes()
    bits = generator._bit_generator if isinstance(generator, np.random.RandomState) else generator.bit_generator
    if isinstance(bits, np.random.MT19937):  # its own state property takes 25 µs
        return ctypes.string_at(bits.ctypes.state_address, _MT_BYTES)
    return repr(bits.state)


@contextmanager
def rewound(generators: Sequence[Any]) -> Iterator[None]:
    """What is drawn inside is put back."""
    saved = [_get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, saved, strict=True):
            _set_state(generator, state)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def global_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [np.random.mtrand._rand, random._inst, *([torch.default_generator] if torch else [])]


def _is_torch(item: Any) -> bool:
    return type(item).__name__ == "Generator" and is_torch(item)
