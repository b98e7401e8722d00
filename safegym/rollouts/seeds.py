"""Independent streams of chance: one for each purpose and block, all fixed by the user's seed."""

from __future__ import annotations

import random
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from safegym.arguments import whole_number

_GLOBALS = threading.RLock()


def resolve_seed(seed: int | None) -> int:
    """The seed, or a fresh one for ``None``, so that a result can always record it."""
    if seed is None:
        return int(np.random.SeedSequence().generate_state(1)[0])
    return whole_number("The seed", seed, 0)


def stream(seed: int | None, purpose: str, *indices: int) -> np.random.SeedSequence:
    """The stream for a purpose such as ``"certify"``. Streams that differ in any argument share no noise."""
    return np.random.SeedSequence(resolve_seed(seed), spawn_key=(zlib.crc32(purpose.encode()), *indices))


@contextmanager
def seeded_globals(sequence: np.random.SeedSequence) -> Iterator[None]:
    """Seed the global generators, which users' envs and policies may draw from, and then put them back.

    Threads share these generators, so they take turns.
    """
    words = sequence.generate_state(8)
    torch = sys.modules.get("torch")
    with _GLOBALS:
        saved = np.random.get_state(), random.getstate(), torch and torch.get_rng_state()
        np.random.seed(words[:4])
        random.seed(words[4:6].tobytes())
        if torch:
            torch.default_generator.manual_seed(int(words[6:].view(np.uint64)[0]))
        try:
            yield
        finally:
            np.random.set_state(saved[0])
            random.setstate(saved[1])
            if torch:
                torch.set_rng_state(saved[2])
