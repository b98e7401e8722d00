"""What an environment returned in one step, kept small enough to remember and to compare."""

from __future__ import annotations

import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from safegym.frames import Frame

InfoPaths = list[tuple[str, ...]]
_MAX_STORED_NUMBERS = 4096
"""More numbers than these, as in images, are kept as a checksum."""
_RELATIVE_TOLERANCE = 1e-6
"""A vector env and a plain one may round a float32 differently."""


class Observed(NamedTuple):
    """The observations, rewards and flags of some rows, and the values of ``info`` that the spec reads."""

    numbers: np.ndarray
    checksum: int

    @classmethod
    def of(cls, frame: Frame, rows: int, info_paths: InfoPaths) -> Observed:
        """Extract the first ``rows`` rows of a frame, with the keys ``info_paths`` of its ``info``."""
        states = frame.states[:rows]
        parts = [values[:rows] for values in (frame.reward, frame.terminated, frame.truncated) if values is not None]
        checksum = 0
        if states.size > _MAX_STORED_NUMBERS:
            checksum = zlib.crc32(states.tobytes())
        else:
            parts.append(states)
        if info_paths and frame.info is not None:
            info = frame.info.take(np.arange(rows))
            for path in info_paths:
                with suppress(KeyError, TypeError, ValueError):  # the spec says what a missing or ragged value means
                    values = info.column(path)
                    if values.dtype.kind in "biuf":
                        parts.append(values)
                    elif values.dtype.kind == "U":
                        checksum = zlib.crc32(repr(values.tolist()).encode(), checksum)
        return cls(np.concatenate([np.empty(0), *parts], axis=None, dtype=float), checksum)

    def matches(self, other: Observed) -> bool:
        """Whether the checksums are equal and the numbers agree up to rounding. NaN matches NaN."""
        if self.checksum != other.checksum or self.numbers.shape != other.numbers.shape:
            return False
        if self.numbers.tobytes() == other.numbers.tobytes():
            return True
        return bool(np.allclose(self.numbers, other.numbers, rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True))
