"""Telling which kind of log a source is, and handing it to its reader."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safegym.errors import DataError
from safegym.storage.archive import HEADER, read_arrays
from safegym.storage.files import existing, read_bytes
from safegym.transitions.files import d4rl, minari_import, npz, replay
from safegym.transitions.files.csv.reading import read_csv
from safegym.transitions.files.options import COLUMNS, Options
from safegym.transitions.log import Transitions

KINDS = "an .npz or CSV file, a Minari dataset, or an SB3 replay buffer"
ARRAY_OPTIONS = (*COLUMNS, "info", "ends")


def load(source: Any, given: Mapping[str, Any]) -> Transitions:
    def own() -> Options:
        return Options.of(given, "a safegym log", ())

    def for_minari() -> Options:
        return Options.of(given, "a Minari dataset", ())

    def for_buffer() -> Options:
        return Options.of(given, "a replay buffer", ("ends", "clip_obs"))

    def for_arrays() -> Options:
        return Options.of(given, "a log of arrays", ARRAY_OPTIONS)

    if isinstance(source, Transitions):
        own()
        return source
    if hasattr(source, "iterate_episodes"):
        for_minari()
        return minari_import.from_dataset(source)
    if hasattr(source, "replay_buffer") or hasattr(source, "dones"):
        return replay.from_live(source, for_buffer())
    if isinstance(source, Mapping):
        return d4rl.read(source, "The log", for_arrays())
    if not isinstance(source, str | os.PathLike):
        raise DataError(
            f"A {type(source).__name__} is not a log. Give {KINDS}. "
            "An on-policy agent keeps no replay buffer: record its training with RecordingCallback."
        )

    if isinstance(source, str) and re.fullmatch(r"[\w/-]+-v\d+", source) and not os.path.exists(source):
        return minari_import.from_id(source, for_minari())
    path = existing(source, "log")
    if path.is_dir() or path.name in ("main_data.hdf5", "metadata.json"):
        return minari_import.from_folder(path if path.is_dir() else path.parent, for_minari())
    magic, suffix = _magic(path), path.suffix.lower()
    if magic.startswith((b"PK\3\4", b"PK\5\6")) or suffix == ".npz":
        arrays = read_arrays(path, "log")
        if not arrays:
            raise DataError(f"{path} is a zip archive with no arrays, such as an agent or a workbook. Give {KINDS}.")
        if HEADER not in arrays:
            return d4rl.read(arrays, str(path), for_arrays())
        own()
        return npz.decode(arrays, path)
    if magic.startswith(b"\x80") or suffix in (".pkl", ".pickle"):
        return replay.from_file(path, for_buffer())
    if magic.startswith((b"\x89HDF", b"\x93NUM", b"\x1f\x8b", b"PAR1")):
        raise DataError(f"{path} is an HDF5, .npy, gzip or Parquet file. Save its columns as .npz or as plain CSV.")
    return read_csv(path, Options.of(given, "a CSV file", (*ARRAY_OPTIONS, "time", "decimal", "results")))


def _magic(path: Path) -> bytes:
    """The first bytes. A pipe is left unread, since it can be read only once."""
    return read_bytes(path, "log", 4) if path.is_file() else b""
