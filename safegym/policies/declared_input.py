"""What a network's file says of an input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Input:
    """One input, as a network declares it. ``None`` stands for an axis of any length, or for a shape of any rank."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any]
