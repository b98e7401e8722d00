"""Our own ``.npz`` file of a log. A model's file holds its log in the same encoding."""

from __future__ import annotations

from typing import Any

import numpy as np

from safegym.errors import DataError, SafeGymError
from safegym.frames import Field, Layout
from safegym.storage.archive import Format
from safegym.storage.files import PathLike
from safegym.transitions.log import Transitions

FORMAT = Format("safegym log", 2)
DECODING_ERRORS = (KeyError, TypeError, ValueError, AttributeError, OverflowError, SyntaxError, RecursionError)
"""What ``decode`` raises for a damaged header or damaged arrays."""


def write(log: Transitions, path: PathLike) -> None:
    header, arrays = encode(log)
    FORMAT.save(path, {**header, "notes": log.notes}, arrays)


def read(members: dict[str, np.ndarray], path: PathLike) -> Transitions:
    """The log in the arrays that were read from ``path``."""
    header, arrays = FORMAT.unpack(members, path)
    try:
        return decode(header, arrays)
    except SafeGymError:
        raise
    except DECODING_ERRORS as error:
        raise DataError(f"The log {path} is damaged ({error!r}). Save or copy it again.") from error


def encode(log: Transitions) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A log without its notes, as entries of a JSON header and arrays by name."""
    info = log.info_columns()
    header = {
        "layout": log.layout.encode(),
        "action_layout": log.action_layout and log.action_layout.encode(),
        "info": list(info),  # a key may be any text, so it cannot name a member of the zip
        "partial": log.partial,
        "continued": log.continued,
    }
    return header, log.columns() | {f"info_{i}": values for i, values in enumerate(info.values())}


def decode(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Transitions:
    """The inverse of ``encode``, with the header's ``notes`` if it has any."""
    columns = dict(arrays)
    info = {key: columns.pop(f"info_{i}") for i, key in enumerate(header["info"])}
    action_layout = header["action_layout"] and Layout.decode(header["action_layout"])
    layout = Layout.decode(header["layout"])
    for part in layout.fields + (action_layout.fields if action_layout else ()):
        _check(part)
    return Transitions.from_columns(
        columns,
        info=info,
        layout=layout,
        action_layout=action_layout,
        partial=header["partial"],
        continued=header.get("continued", ()),
        notes=header.get("notes", ()),
    )


def _check(part: Field) -> None:
    sizes = *part.shape, *(part.counts or ())
    entries = {part.size} if part.counts is None else {len(part.counts), len(part.first or ())}
    if not all(type(size) is int and size > 0 for size in sizes) or entries != {part.size}:
        raise ValueError("a layout has impossible sizes")
    if np.dtype(part.dtype).kind not in "biuf" or not all(isinstance(key, str | int) for key in part.path):
        raise ValueError("a layout has an impossible type or key")
