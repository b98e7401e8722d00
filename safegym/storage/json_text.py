"""Strict JSON, which has no NaN and no infinity."""

from __future__ import annotations

import json
from typing import Any

import numpy as np


def to_json(data: Any) -> str:
    """Serialise plain Python data as indented JSON, with a final newline.

    Raises:
        ValueError: If ``data`` holds a NaN or an infinity. Pass such arrays through ``listed`` first.
    """
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def listed(values: np.ndarray) -> Any:
    """Convert an array to nested lists that strict JSON can hold.

    Args:
        values: Numbers, of any shape.

    Returns:
        Lists of the same shape, with "nan", "inf" or "-inf" for values that are not finite. ``float`` reads those.
    """
    return np.where(np.isfinite(values), values.astype(object), values.astype(str).astype(object)).tolist()
