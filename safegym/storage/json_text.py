"""Strict JSON, which has no NaN and no infinity."""

from __future__ import annotations

import json
from typing import Any

import numpy as np


def to_json(data: Any) -> str:
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def listed(values: np.ndarray) -> Any:
    """Nested lists, in which a number that is not finite is the text that ``float`` reads."""
    return np.where(np.isfinite(values), values.astype(object), values.astype(str).astype(object)).tolist()
