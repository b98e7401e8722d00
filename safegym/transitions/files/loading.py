"""Telling which kind of log a source is, and handing it to its reader."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from safegym.errors import DataError
from safegym.storage import kinds
from safegym.storage.archive import HEADER, read_arrays
from safegym.storage.files import existing
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.files import d4rl, minari_import, npz, replay
from safegym.transitions.files.csv.reading import read_csv
from safegym.transitions.files.options import COLUMNS, LOG_KINDS, LoadOptions

ARRAY_OPTIONS = (*COLUMNS, "info", "info_before", "ends")
TABLE_OPTIONS = (*ARRAY_OPTIONS, "time", "decimal", "results", "action_timing", "header", "max_gap")
_MINARI_ID = re.compile(r"[\w/-]+-v\d+")
OWN_LOG = f"a {npz.FORMAT.name}"


def read_log(source: Any, given: Mapping[str, Any]) -> TransitionArrays:
    """Read any source of ``Transitions.load``, with the options in ``given``."""

    def check_no_options() -> None:
        LoadOptions.of(given, "a safegym log", ())

    def for_minari() -> LoadOptions:
        return LoadOptions.of(given, "a Minari dataset", ("states", "info_before"))

    def for_buffer() -> LoadOptions:
        return LoadOptions.of(given, "a replay buffer", ("ends", "clip_obs"))

    def for_arrays() -> LoadOptions:
        return LoadOptions.of(given, "a log of arrays", ARRAY_OPTIONS)

    if isinstance(source, TransitionArrays):
        check_no_options()
        return source
    # Objects are recognised by their attributes, so that Minari and SB3 need not be imported.
    if hasattr(source, "iterate_episodes"):
        return minari_import.from_dataset(source, for_minari())
    if hasattr(source, "replay_buffer") or hasattr(source, "dones"):
        return replay.from_live(source, for_buffer())
    if isinstance(source, Mapping):
        return d4rl.read(source, "The log", for_arrays())
    if not isinstance(source, str | os.PathLike):
        raise DataError(
            f"A {type(source).__name__} is not a log. Give {LOG_KINDS}. "
            "An on-policy agent keeps no replay buffer: record its training with RecordingCallback."
        )

    if isinstance(source, str) and _MINARI_ID.fullmatch(source) and not os.path.exists(source):
        return minari_import.from_id(source, for_minari())
    path = existing(source, "log")
    if path.is_dir() or path.name in ("main_data.hdf5", "metadata.json"):
        return minari_import.from_folder(path if path.is_dir() else path.parent, for_minari())
    kind = kinds.kind_of(path, "log")
    suffix = path.suffix.lower()
    if kind in (OWN_LOG, kinds.NPZ, kinds.ZIP) or (kind is None and suffix == ".npz"):
        arrays = read_arrays(path, "log")
        if not arrays:
            raise kinds.unsupported(path, kinds.ZIP, "log", LOG_KINDS)
        if HEADER not in arrays:
            return d4rl.read(arrays, str(path), for_arrays())
        check_no_options()
        return npz.read(arrays, path)
    if kind == kinds.PICKLE or (kind is None and suffix in (".pkl", ".pickle")):
        return replay.from_file(path, for_buffer())
    if kind == kinds.HDF5:
        raise kinds.unsupported(path, kind, "log", f"{LOG_KINDS}. In Python, a dict of its arrays is a log too")
    if kind not in (None, kinds.GZIP, kinds.PARQUET):
        raise kinds.unsupported(path, str(kind), "log", LOG_KINDS)
    return read_csv(path, LoadOptions.of(given, "a CSV or Parquet file", TABLE_OPTIONS))
