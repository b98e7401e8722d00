"""A map as JSON data, within a certificate. Arrays are little-endian bytes in base64."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from safegym.embedding.episodes.learned_step import Distilled
from safegym.embedding.episodes.regression import KernelFunction
from safegym.embedding.episodes.safety_map import EpisodeMap, Regression
from safegym.embedding.episodes.windows import Window
from safegym.frames import Layout
from safegym.specs import decode_spec

_TYPES = {"<f2", "<f4", "<f8", "<i8"}
"""The only array types that a file may name."""
_PARTS: dict[str, Any] = {"regression": Regression, "window": Window, "kernel": KernelFunction, "distilled": Distilled}
"""The names of these classes' fields are part of the certificate's format."""


def encode(safety: EpisodeMap) -> dict[str, Any]:
    """Turn a map into data for a certificate.

    Args:
        safety: A map whose learned step, if it has one, is ``Distilled``.

    Returns:
        JSON data with its spec, its layout and its regression.
    """
    return {"spec": safety.spec.encode(), "layout": safety.layout.encode(), "regression": _encode(safety.regression)}


def decode(data: Mapping[str, Any]) -> EpisodeMap:
    """Rebuild a map from a certificate.

    Args:
        data: What ``encode`` returned.

    Returns:
        The map, with no log.

    Raises:
        SpecError: If the spec holds a Python function.
        KeyError: If a part is missing.
        ValueError: If an array is damaged.
    """
    return EpisodeMap(decode_spec(data["spec"]), Layout.decode(data["layout"]), _decode(data["regression"]))


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        array = value.astype("<i8" if value.dtype.kind in "biu" else value.dtype.newbyteorder("<"))
        return {
            "type": array.dtype.str,
            "shape": list(array.shape),
            "bytes": base64.b64encode(array.tobytes()).decode(),
        }
    if isinstance(value, tuple):
        return [_encode(part) for part in value]
    for name, cls in _PARTS.items():
        if isinstance(value, cls):
            return {"part": name, **{field.name: _encode(getattr(value, field.name)) for field in fields(value)}}
    return value


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_decode, data))
    if not isinstance(data, dict):
        return data
    if "part" in data:
        return _PARTS[data["part"]](**{key: _decode(value) for key, value in data.items() if key != "part"})
    if data["type"] not in _TYPES:
        raise ValueError(f"an array has the type {data['type']!r:.20}")
    return np.frombuffer(base64.b64decode(data["bytes"]), data["type"]).reshape(data["shape"])
