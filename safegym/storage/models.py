"""Saving an SB3 model so that a failure leaves the old file whole."""

from __future__ import annotations

import io
from typing import Any

from safegym.storage.files import PathLike, atomic_write


def save_model(model: Any, path: PathLike) -> None:
    buffer = io.BytesIO()
    model.save(buffer)
    with atomic_write(path) as file:
        file.write(buffer.getvalue())
