"""The bytes of a CSV file, unpacked if it is gzipped, within the size limits."""

from __future__ import annotations

import gzip
import io
import zlib

from safegym.errors import DataError, LimitError
from safegym.storage.archive import unpacked_limit
from safegym.storage.files import PathLike

CHUNK_BYTES = 2**24
"""Unpacking stops within one chunk of the limit."""


def gunzip(packed: bytes, path: PathLike, max_bytes: int) -> bytes:
    """Unpack a gzip file. Polars would do it too, but with no bound on the result.

    Args:
        packed: The file's bytes.
        path: The file, for errors.
        max_bytes: The most that any file may unpack to. A small file has a lower limit, as an ``.npz`` has.

    Raises:
        LimitError: If it unpacks to more than the limit.
        DataError: If it is damaged.
    """
    limit = min(max_bytes, unpacked_limit(len(packed)))
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(packed)) as file:
            while chunk := file.read(CHUNK_BYTES):
                unpacked.write(chunk)
                if unpacked.tell() > limit:
                    raise LimitError(
                        f"{path} unpacks to over {limit / 2**30:.1f} GiB, the limit for a CSV file of its size. "
                        "Split it."
                    )
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is a gzip file that is damaged or cut short ({error}). Copy it again.") from error
    return unpacked.getvalue()


def check_utf8(data: bytes, path: PathLike, what: str) -> None:
    """Raise a ``DataError`` that names the first line of ``data`` that is not UTF-8."""
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f'{path}, line {line}: this is not UTF-8 text. Save the {what} as "CSV UTF-8".') from None
