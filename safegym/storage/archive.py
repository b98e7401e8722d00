"""Versioned ``.npz`` archives: arrays and a JSON header, never a pickle."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from safegym.errors import DataError, LimitError, SafeGymError
from safegym.storage import kinds
from safegym.storage.files import PathLike, atomic_write, existing, read_bytes

HEADER = "safegym"
"""The name of the array that holds an archive's JSON header, as UTF-8 bytes."""

# Limits on the unpacked size, so that a small compressed file cannot exhaust the memory.
GIB = 2**30
MAX_UNPACKED_BYTES = 16 * GIB
MAX_INFLATION = 500
"""An archive that unpacks to over 1 GiB may do so to at most this many times its size."""

_DIRECTORY_ENTRY_SIGNATURE = b"PK\1\2"
"""The bytes that begin each entry of a zip file's central directory."""


@dataclass(frozen=True)
class Format:
    """A kind of file that safegym writes.

    Attributes:
        name: The name stored in each file's header, such as "safegym log".
        version: The version that this release writes. It reads every version from 1 to this one.
    """

    name: str
    version: int

    def stamp(self) -> dict[str, Any]:
        """The header entries that identify a file of this format, and that ``check`` verifies."""
        return {"format": self.name, "version": self.version}

    def check(self, header: Any, path: PathLike) -> None:
        """Verify that a header is of this format, in a version that this release reads.

        Args:
            header: The parsed JSON header. Anything but a dict is refused.
            path: The file, for error messages.

        Raises:
            DataError: If the format or the version does not match.
        """
        found = header.get("format") if isinstance(header, dict) else None
        if found != self.name:
            holds = f"a {found}" if found else "something else"
            raise DataError(f"{path} holds {holds}, not a {self.name}. Check that it is the right file.")
        version = header.get("version")
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise DataError(
                f"{path} is a {self.name} of version {version}, and this release reads up to "
                f"version {self.version}. Upgrade safegym from its repository."
            )

    def save(self, path: PathLike, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        """Write an uncompressed ``.npz`` file, atomically.

        Args:
            path: Where to write. No suffix is added.
            header: JSON-serialisable entries. The format's name and version are added.
            arrays: Arrays by name, of any dtype but ``object``.

        Raises:
            DataError: If the file cannot be written.
        """
        text = json.dumps({**self.stamp(), **header})
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in {HEADER: np.frombuffer(text.encode(), np.uint8), **arrays}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)

    def load(self, path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Read a file that ``save`` wrote.

        Args:
            path: The file.

        Returns:
            The header, and the arrays by name.

        Raises:
            DataError: If the file is missing, damaged, of another kind or of a newer version.
            LimitError: If it unpacks to more than ``unpacked_limit``.
        """
        accepted = f"the .npz file that safegym wrote when it saved a {self.name.removeprefix('safegym ')}"
        arrays = read_arrays(path, self.name, accepted)
        kind = kinds.kind_of(path, self.name) or kinds.ZIP
        if HEADER not in arrays or (kind.startswith("a safegym ") and kind != f"a {self.name}"):
            raise DataError(f"{path} is {kind}, not a {self.name}. Give {accepted}.")
        return self.unpack(arrays, path)

    def unpack(self, arrays: dict[str, np.ndarray], path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Separate the header from the other arrays of a file that has already been read.

        Args:
            arrays: The result of ``read_arrays``.
            path: The file, for error messages.

        Returns:
            The header, and the other arrays by name.

        Raises:
            DataError: If the header is missing, or fails ``check``.
        """
        try:
            header = json.loads(arrays[HEADER].tobytes())
        except (KeyError, ValueError, RecursionError):
            header = None
        self.check(header, path)
        return header, {name: array for name, array in arrays.items() if name != HEADER}


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open a zip file, after checking the sizes and compression methods of its members.

    Args:
        path: An existing file.

    Returns:
        The open archive, which the caller must close.

    Raises:
        DataError: If the file is damaged, or is not a zip archive.
        LimitError: If it unpacks to more than ``unpacked_limit``.
    """
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise DataError(f"{path} is not a zip archive, or is cut short ({error}). Save or copy it again.") from error
    try:
        _check_members(archive.infolist(), path)
    except SafeGymError:
        archive.close()
        raise
    return archive


def unpacked_limit(packed: int) -> int:
    """The most bytes that a compressed file of ``packed`` bytes may unpack to."""
    return min(MAX_UNPACKED_BYTES, max(GIB, MAX_INFLATION * packed))


def _check_members(members: list[zipfile.ZipInfo], path: Path) -> None:
    size = sum(member.file_size for member in members)
    limit = unpacked_limit(path.stat().st_size)
    if size > limit:
        raise LimitError(
            f"{path} unpacks to {size / GIB:.1f} GiB, and the limit for a file of its size is "
            f"{limit / GIB:.1f} GiB. Split it, or save it without compression."
        )
    for member in members:
        # zipfile unpacks other methods in one piece, whatever size the member declares.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{path} is damaged, or packed by a method other than deflate. Zip or save it again.")
        # A wrong length in the directory makes one entry swallow the next, and zipfile does not notice.
        if _DIRECTORY_ENTRY_SIGNATURE in member.comment + member.extra:
            raise DataError(f"{path} has a damaged directory. Save or copy it again.")


def read_arrays(path: PathLike, what: str, accepted: str = "an .npz file") -> dict[str, np.ndarray]:
    """Every array of an ``.npz`` file.

    Args:
        path: The file.
        what: Its name in errors, such as "log".
        accepted: What the error for a file of another kind asks for.

    Returns:
        The arrays by name, without the suffix ``.npy``.

    Raises:
        DataError: If the file is damaged, or is no zip archive.
        LimitError: If it unpacks to more than ``unpacked_limit``.
    """
    head = read_bytes(path, what, kinds.HEAD_BYTES)
    if len(head) >= len(kinds.ZIP_SIGNATURES[0]) and not head.startswith(kinds.ZIP_SIGNATURES):
        kind = kinds.kind_of(path, what, head)
        if kind is not None or b"\0" not in head:
            raise kinds.unsupported(path, kind or "a text file", what, accepted)
    arrays = {}
    with open_zip(existing(path, what)) as archive:
        for name in archive.namelist():
            try:
                with archive.open(name) as member:  # which also checks the name against its second copy
                    if name.endswith(".npy") and not name.startswith("__MACOSX/"):
                        arrays[name.removesuffix(".npy")] = _read_array(member, archive.getinfo(name).file_size)
            except Exception as error:  # NumPy parses a header as Python, so a damaged one raises almost anything
                raise DataError(
                    f"Cannot read {name} in {path}: {error!s:.300}. Save it again, as plain arrays of numbers."
                ) from error
    return arrays


def _read_array(member: IO[bytes], size: int) -> np.ndarray:
    """An ``.npy`` member, once its header is known to describe exactly the bytes that follow."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(member)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which only a pickle can store")
    if math.prod(shape) * max(dtype.itemsize, 1) != size - member.tell():
        raise ValueError(f"its header claims the shape {shape}, but it holds {size - member.tell():,} bytes")
    member.seek(0)
    return npy.read_array(member, allow_pickle=False)
