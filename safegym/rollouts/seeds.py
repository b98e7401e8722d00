"""Independent streams of chance: one for each purpose and block, all fixed by the user's seed."""

from __future__ import annotations

import random
import secrets
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from safegym.arguments import whole_number
from safegym.introspection.generators import ENTROPY, global_generators, rewound

GLOBALS_LOCK = threading.RLock()
"""Held by the thread that plays episodes."""


def resolve_seed(seed: int | None) -> int:
    """The seed, or a fresh one for ``None``, so that a result can always record it."""
    if seed is None:
        return secrets.randbits(32)
    return whole_number("The seed", seed, 0)


def stream(seed: int | None, purpose: str, *indices: int) -> np.random.SeedSequence:
    """The stream for a purpose such as ``"certify"``. Streams that differ in any argument share no noise."""
    return np.random.SeedSequence(resolve_seed(seed), spawn_key=(zlib.crc32(purpose.encode()), *indices))


@contextmanager
def seeded_globals(sequence: np.random.SeedSequence) -> Iterator[None]:
    """Seed the global generators, which users' envs and policies may draw from, and then put them back.

    Meanwhile, a NumPy generator that is made without a seed, as by ``default_rng()``, gets one from ``sequence`` too.
    Threads share these generators, so they take turns.
    """
    words = sequence.generate_state(12)
    torch = sys.modules.get("torch")
    seeding = vars(np.random.bit_generator)
    with GLOBALS_LOCK, rewound(global_generators()):
        np.random.seed(words[:4])
        random.seed(words[4:6].tobytes())
        if torch:
            torch.default_generator.manual_seed(int(words[6:8].view(np.uint64)[0]))
        ENTROPY.seed(words[8:].tobytes())
        system_entropy = seeding["randbits"]
        seeding["randbits"] = ENTROPY.getrandbits
        try:
            yield
        finally:
            seeding["randbits"] = system_entropy
