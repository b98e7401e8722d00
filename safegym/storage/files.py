"""Opening users' files, and writing so that a failure leaves the old file whole."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from safegym.errors import DataError

PathLike = str | os.PathLike[str]

_TEMPORARY_NAME_LENGTH = 64
"""How much of the target's name a temporary file keeps. File systems limit the length of a name."""


def existing(path: PathLike, what: str) -> Path:
    """Check that a file or folder exists.

    Args:
        path: The path, which may begin with ``~``.
        what: Its name in the error message, such as "log".

    Returns:
        The path, with ``~`` expanded.

    Raises:
        DataError: If nothing is there.
    """
    found = Path(path).expanduser()
    if not os.path.exists(found):  # unlike Path.exists, it never raises
        raise DataError(f"The {what} {path} does not exist. Check the path; the working folder is {Path.cwd()}.")
    return found


def read_bytes(path: PathLike, what: str, size: int = -1) -> bytes:
    """Read a file that a user named.

    Args:
        path: The file.
        what: Its name in error messages, such as "log".
        size: The most bytes to read, or -1 for all.

    Returns:
        The bytes from the start of the file.

    Raises:
        DataError: If the file is missing or unreadable.
    """
    try:
        with existing(path, what).open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise DataError(f"Cannot read the {what} {path}: {error.strerror}. Give a file that you may read.") from error


def writable(path: PathLike) -> Path:
    """Check that a file can be written. Call it before a long computation, to fail early.

    Args:
        path: The file, which need not exist yet.

    Returns:
        The absolute path, with ``~`` and symbolic links resolved.

    Raises:
        DataError: If the path is a folder, or its folder is missing or read-only.
    """
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise DataError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not target.parent.is_dir():
        raise DataError(f"Cannot write {path}: the folder {target.parent} does not exist. Create it first.")
    if not os.access(target.parent, os.W_OK):
        raise DataError(f"Cannot write {path}: the folder {target.parent} is read-only. Choose another.")
    return target


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Write to a temporary file, which replaces ``path`` only once it is complete and on disk.

    Args:
        path: The file to create or replace. A device or a pipe is written directly.

    Yields:
        The file, open for writing bytes.

    Raises:
        DataError: If writing fails. Any old file is then unchanged.
    """
    target = writable(path)
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        with target.open("wb") as stream:
            yield stream
        return
    temporary = target.with_name(f".{target.name[:_TEMPORARY_NAME_LENGTH]}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}. Any old file is unchanged; try another place.") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write ``text`` to ``path`` as UTF-8, with the guarantees and errors of ``atomic_write``."""
    with atomic_write(path) as file:
        file.write(text.encode())


def shareable(path: PathLike) -> str:
    """The absolute path with ``~`` for the home folder, so that a published certificate shows no user name."""
    absolute = Path(os.path.abspath(Path(path).expanduser()))
    home = Path(os.path.expanduser("~"))
    home_is_root = home == home.parent
    if home_is_root or not absolute.is_relative_to(home):
        return str(absolute)
    return str("~" / absolute.relative_to(home))


def folder_for(path: PathLike) -> Path:
    """Make a folder that will be written into, with its parents, unless it exists.

    Raises:
        DataError: If it cannot be made, as when a file has its name.
    """
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"{path} must be a folder, and cannot be made one: {error}. Choose another name.") from error
    return folder
