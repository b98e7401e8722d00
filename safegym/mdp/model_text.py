"""The text of a model checker's file, however an editor has saved it."""

from __future__ import annotations

import codecs

from safegym.errors import LimitError
from safegym.storage.files import PathLike, existing, read_bytes

MAX_BYTES = 2**31


def read_model_text(path: PathLike) -> str:
    """The file's text, from UTF-8 or UTF-16, with each line ending in a line feed.

    Raises:
        DataError: If the file is missing or unreadable.
        LimitError: If it is over ``MAX_BYTES``.
    """
    if existing(path, "model").stat().st_size > MAX_BYTES:
        raise LimitError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a model in text. Use an .npz file.")
    content = read_bytes(path, "model")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n") + "\n"
