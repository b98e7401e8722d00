"""Independent streams of random numbers: one for each purpose and block, all fixed by the user's seed."""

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

ENV_SEED_LIMIT = 2**31
"""The seeds for ``env.reset`` are below this, since some environments accept only a signed 32-bit integer."""
GLOBALS_LOCK = threading.RLock()
"""Guards the global random generators. The thread that plays episodes holds it."""


def resolve_seed(seed: int | None) -> int:
    """Turn the user's ``seed`` into a number that a result can record.

    Returns:
        The seed itself, or a new random 32-bit seed for ``None``.

    Raises:
        ArgumentError: If it is not a non-negative integer.
    """
    if seed is None:
        return secrets.randbits(32)
    return whole_number("The seed", seed, 0)


def stream(seed: int | None, purpose: str, *indices: int) -> np.random.SeedSequence:
    """Derive an independent random stream from the user's seed.

    Args:
        seed: The user's seed. ``None`` draws a new one.
        purpose: A label such as ``"certify"``. Stored results depend on its exact text.
        *indices: Further keys, such as the number of a block.

    Returns:
        A seed sequence that is independent of those for any other arguments.
    """
    return np.random.SeedSequence(resolve_seed(seed), spawn_key=(zlib.crc32(purpose.encode()), *indices))


@contextmanager
def seeded_globals(sequence: np.random.SeedSequence) -> Iterator[None]:
    """A context that seeds the global generators of NumPy, Python and torch, and restores them on exit.

    Users' envs and policies may draw from those generators. Inside the context, a NumPy generator that is created
    without a seed, as by ``default_rng()``, is seeded from ``sequence`` too. Threads share the global generators, so
    only one thread at a time can be inside.

    Args:
        sequence: The source of the seeds, usually from ``stream``.
    """
    words = sequence.generate_state(12)  # of 32 bits: 4 for NumPy, 2 for Python, 2 for torch and 4 for ENTROPY
    torch = sys.modules.get("torch")
    seeding = vars(np.random.bit_generator)
    with GLOBALS_LOCK, rewound(global_generators()):
        np.random.seed(words[:4])
        random.seed(words[4:6].tobytes())
        if torch:
            torch.default_generator.manual_seed(int(words[6:8].view(np.uint64)[0]))
        ENTROPY.seed(words[8:].tobytes())
        # An unseeded SeedSequence takes its entropy from this module's `randbits`.
        system_entropy = seeding["randbits"]
        seeding["randbits"] = ENTROPY.getrandbits
        try:
            yield
        finally:
            seeding["randbits"] = system_entropy
