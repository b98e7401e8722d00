"""Random generators of NumPy, Python and torch: the global ones, and those that a user's object holds."""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

_MT19937_BYTES = 625 * 4
"""The size of NumPy's Mersenne Twister state: 624 words of 32 bits, and the position among them."""
_PYTHON_STATE = slice(object.__basicsize__, random.Random.__mro__[1].__basicsize__)
"""Where CPython keeps the Mersenne Twister within a ``random.Random``."""

ENTROPY = random.Random()
"""Seeds the generators that NumPy makes without a seed during a run. See ``rollouts.seeds.seeded_globals``."""


def global_generators() -> list[Any]:
    """The generators behind ``np.random.*`` and ``random.*``, ``ENTROPY``, and torch's CPU one if torch is loaded."""
    generators = [np.random.mtrand._rand, random._inst, ENTROPY]
    if torch := sys.modules.get("torch"):
        generators.append(torch.default_generator)
    return generators


def is_generator(item: Any) -> bool:
    """Whether it is a random generator whose state can be read and set."""
    if isinstance(item, np.random.Generator | np.random.RandomState | random.Random):
        return not isinstance(item, random.SystemRandom)
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Generator)


def is_private_generator(item: Any) -> bool:
    """Whether it is a random generator, and none of the global ones."""
    return is_generator(item) and not any(item is shared for shared in global_generators())


def positions(generators: Sequence[Any]) -> list[Hashable]:
    """Cheap markers of the generators' states, to detect whether they draw random numbers.

    Args:
        generators: Objects for which ``is_generator`` holds.

    Returns:
        For each, a value that changes when it draws. These are several times faster to read than ``get_states``, but
        cannot be restored.
    """
    return [_position(generator) for generator in generators]


def _position(generator: Any) -> Hashable:
    if isinstance(generator, random.Random):
        return ctypes.string_at(id(generator), _PYTHON_STATE.stop)[_PYTHON_STATE]  # getstate takes ten times as long
    if not isinstance(generator, np.random.Generator | np.random.RandomState):
        return generator.get_state().numpy().tobytes()
    bits = _bit_generator(generator)
    if isinstance(bits, np.random.MT19937):
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    return repr(bits.state)


def get_states(generators: Sequence[Any]) -> list[Any]:
    """A copy of each generator's full state, which ``set_states`` restores."""
    states: list[Any] = []
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            states.append(generator.bit_generator.state)
        elif isinstance(generator, np.random.RandomState):
            states.append(generator.get_state(legacy=False))
        elif isinstance(generator, random.Random):
            states.append(generator.getstate())
        else:
            states.append(generator.get_state())
    return states


def set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    """Restore the generators, in place, to the ``states`` that ``get_states`` returned for them."""
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)


@contextmanager
def rewound(generators: Sequence[Any]) -> Iterator[None]:
    """A context that restores the generators' states on exit, as if nothing had been drawn inside it."""
    states = get_states(generators)
    try:
        yield
    finally:
        set_states(generators, states)


def reseed(generators: Sequence[Any], sequence: np.random.SeedSequence) -> None:
    """Give each generator, in place, a stream of its own from ``sequence``."""
    for generator, child in zip(generators, sequence.spawn(len(generators)), strict=True):
        if isinstance(generator, np.random.Generator | np.random.RandomState):
            bits = _bit_generator(generator)
            state = type(bits)(child).state
            if isinstance(generator, np.random.RandomState):
                generator.set_state(state)  # this also drops the normal draw that it keeps in reserve
            else:
                bits.state = state
        elif isinstance(generator, random.Random):
            generator.seed(child.generate_state(4).tobytes())
        else:
            generator.manual_seed(int(child.generate_state(1, np.uint64)[0]))


def _bit_generator(generator: Any) -> Any:
    return generator._bit_generator if isinstance(generator, np.random.RandomState) else generator.bit_generator
