"""Strict JSON, which has no NaN and no infinity."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from safegym.errors import DataError, LimitError
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, existing, read_bytes

MAX_BYTES = 2**30
"""The largest result that is written or read."""
_HEAD_BYTES = 256


def read_json(path: PathLike, stored_format: Format, command: str) -> dict[str, Any]:
    """Read a result's file, and check its format and version.

    Args:
        path: The file.
        stored_format: What it must hold.
        command: The command and option that write such a file, for the error message.

    Raises:
        DataError: If the file is missing, is not JSON, or is of another kind.
        LimitError: If it is over ``MAX_BYTES``.
    """
    kind = stored_format.name.removeprefix("safegym ")
    file = existing(path, kind)
    if file.stat().st_size > MAX_BYTES:
        raise LimitError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a {kind}. Check the path.")
    try:
        data = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"{path} is not JSON ({error}). Give a file that {command} wrote.") from error
    stored_format.check(data, path)
    return dict(data)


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


def format_of(path: PathLike) -> str | None:
    """The format that a result's file names, which ``to_json`` writes first; ``None`` if it names none."""
    found = re.search(rb'"format":\s*"([a-z ]+)"', read_bytes(path, "certificate", _HEAD_BYTES))
    return None if found is None else found[1].decode()
