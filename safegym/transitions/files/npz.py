"""Our own ``.npz`` file of a log. A model's file holds its log in the same encoding."""

from __future__ import annotations

from typing import Any

import numpy as np

from safegym.errors import DataError, SafeGymError
from safegym.frames import Field, Layout
from safegym.storage.archive import Format
from safegym.storage.files import PathLike
from safegym.transitions.arrays import TransitionArrays

FORMAT = Format("safegym log", 2)
DECODING_ERRORS = (KeyError, TypeError, ValueError, AttributeError, OverflowError, SyntaxError, RecursionError)
"""What ``decode`` raises for a damaged header or damaged arrays."""


def write(log: TransitionArrays, path: PathLike) -> None:
    """Save a log with its notes. See ``Transitions.save``."""
    header, arrays = encode(log)
    FORMAT.save(path, {**header, "notes": log.notes}, arrays)


def read(members: dict[str, np.ndarray], path: PathLike) -> TransitionArrays:
    """The log in the arrays that were read from ``path``."""
    header, arrays = FORMAT.unpack(members, path)
    try:
        return decode(header, arrays)
    except SafeGymError:
        raise
    except DECODING_ERRORS as error:
        raise DataError(f"The log {path} is damaged ({error!r}). Save or copy it again.") from error


def encode(log: TransitionArrays) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Encode a log, without its notes, for ``Format.save``.

    Args:
        log: The log.

    Returns:
        The entries of the JSON header, and the ``(n, ...)`` arrays by name.
    """
    info = log.info_columns()
    header = {
        "layout": log.layout.encode(),
        "action_layout": log.action_layout and log.action_layout.encode(),
        "info": list(info),  # a key may be any text, so it cannot name a member of the zip
        "partial": log.partial,
        "continued": log.continued,
    }
    return header, log.columns() | {f"info_{i}": values for i, values in enumerate(info.values())}


def decode(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> TransitionArrays:
    """Rebuild a log. The inverse of ``encode``.

    Args:
        header: The JSON header. Its ``notes`` are kept, if it has any.
        arrays: The arrays by name, which the log takes over.

    Returns:
        The checked arrays, for ``Transitions.from_arrays``.

    Raises:
        DataError: If the arrays are not a valid log. A damaged header raises one of ``DECODING_ERRORS``.
    """
    columns = dict(arrays)
    info = {key: columns.pop(f"info_{i}") for i, key in enumerate(header["info"])}
    action_layout = header["action_layout"] and Layout.decode(header["action_layout"])
    layout = Layout.decode(header["layout"])
    for part in layout.fields + (action_layout.fields if action_layout else ()):
        _check_field(part)
    return TransitionArrays.from_columns(
        columns,
        info=info,
        layout=layout,
        action_layout=action_layout,
        partial=header["partial"],
        continued=header.get("continued", ()),
        notes=header.get("notes", ()),
    )


def _check_field(part: Field) -> None:
    """Raise ``ValueError`` if a stored layout's field describes no possible space."""
    sizes = *part.shape, *(part.counts or ())
    entries = {part.size} if part.counts is None else {len(part.counts), len(part.first or ())}
    if not all(type(size) is int and size > 0 for size in sizes) or entries != {part.size}:
        raise ValueError("a layout has impossible sizes")
    if np.dtype(part.dtype).kind not in "biuf" or not all(isinstance(key, str | int) for key in part.path):
        raise ValueError("a layout has an impossible type or key")
