"""Saving an SB3 model so that a failure leaves the old file whole."""

from __future__ import annotations

import io
from typing import Any

from safegym.storage.files import PathLike, atomic_write


def save_model(model: Any, path: PathLike) -> None:
    """Save a model through ``atomic_write``. SB3's own ``save`` overwrites the old file in place.

    Args:
        model: An SB3 algorithm.
        path: Where to write. Unlike SB3, this adds no ``.zip`` suffix.

    Raises:
        DataError: If the file cannot be written.
    """
    buffer = io.BytesIO()
    model.save(buffer)
    with atomic_write(path) as file:
        file.write(buffer.getvalue())
