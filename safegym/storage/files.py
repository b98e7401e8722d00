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


def existing(path: PathLike, what: str) -> Path:
    """The path, or an error that says which file is missing."""
    found = Path(path).expanduser()
    if not os.path.exists(found):  # unlike Path.exists, it never raises
        raise DataError(f"The {what} {path} does not exist. Check the path; the working folder is {Path.cwd()}.")
    return found


def read_bytes(path: PathLike, what: str, size: int = -1) -> bytes:
    """The file's bytes, or its first ``size`` of them."""
    try:
        with existing(path, what).open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise DataError(f"Cannot read the {what} {path}: {error.strerror}. Give a file that you may read.") from error


def writable(path: PathLike) -> Path:
    """The path, or an error if no file can be written there. Call it before long work."""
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
    """A binary file that replaces ``path`` only once it is complete and on disk."""
    target = writable(path)
    if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
        with target.open("wb") as stream:
            yield stream
        return
    draft = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}. Any old file is unchanged; try another place.") from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def shareable(path: PathLike) -> str:
    """The full path, with ``~`` for the home folder: certificates and reports are published."""
    full, home = Path(os.path.abspath(Path(path).expanduser())), Path(os.path.expanduser("~"))
    return str("~" / full.relative_to(home)) if home != home.parent and full.is_relative_to(home) else str(full)
