"""The file of a fitted model: its log and its parts, as arrays under a JSON outline."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import numpy as np

from safegym.embedding.classic import ClassicModel
from safegym.embedding.learning.columns import Columns
from safegym.embedding.learning.counts import Catalogue, Counts
from safegym.embedding.learning.dynamics import Smooth
from safegym.embedding.learning.kernels import Basis
from safegym.embedding.learning.mean import Mean
from safegym.embedding.learning.motion import Motion
from safegym.embedding.learning.support import Support
from safegym.embedding.learning.trees import Pool, Tree
from safegym.embedding.learning.wide import Wide
from safegym.embedding.model import Model
from safegym.embedding.residual import ResidualModel
from safegym.errors import ArgumentError, DataError
from safegym.frames import Layout
from safegym.storage.archive import Format
from safegym.storage.files import PathLike
from safegym.transitions import Transitions

FORMAT = Format("safegym model", 1)
_PARTS = (
    ClassicModel,
    ResidualModel,
    Smooth,
    Wide,
    Counts,
    Catalogue,
    Columns,
    Support,
    Motion,
    Mean,
    Basis,
    Pool,
    Tree,
)
_BUILDERS: dict[str, Any] = {
    **{part.__name__: part for part in _PARTS},
    "Log": lambda info, **parts: Transitions.from_columns(parts, info=dict(info)),
}
"""Reading a file can call these and nothing else."""


def write(model: Model, path: PathLike) -> None:
    arrays: dict[str, np.ndarray] = {}
    FORMAT.save(path, {"model": _outline(model, arrays)}, arrays)


def _outline(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[name := f"array_{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, tuple):
        return [_outline(item, arrays) for item in value]
    if isinstance(value, Layout):
        return {"layout": value.encode()}
    if isinstance(value, Transitions):
        layouts = {"layout": value.layout, "action_layout": value.action_layout}
        kind, parts = (
            "Log",
            value.columns() | layouts | {"info": tuple(value.info_columns().items()), "partial": value.partial},
        )
    elif isinstance(value, _PARTS):
        kind, parts = type(value).__name__, {part.name: getattr(value, part.name) for part in fields(value)}
    elif callable(value):
        raise ArgumentError(
            "The model holds your own kernel, and a model file holds no code. Save the log, and fit it again."
        )
    else:
        return value
    return {"kind": kind, "parts": {name: _outline(part, arrays) for name, part in parts.items()}}


def read(path: PathLike) -> Model:
    header, arrays = FORMAT.load(path)
    try:
        model = _build(header["model"], arrays)
        if not isinstance(model, Model):
            raise TypeError("it holds no model")
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DataError(f"The model {path} is damaged ({error!r}). Save or copy it again.") from error
    return model


def _build(outline: Any, arrays: dict[str, np.ndarray]) -> Any:
    match outline:
        case list():
            return tuple(_build(item, arrays) for item in outline)
        case {"array": name}:
            return arrays[name]
        case {"layout": layout}:
            return Layout.decode(layout)
        case {"kind": kind, "parts": parts}:
            return _BUILDERS[kind](**{name: _build(part, arrays) for name, part in parts.items()})
    return outline
