"""Writing a log as CSV, a transition a row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from safegym.errors import DataError
from safegym.storage.files import PathLike
from safegym.storage.tables.cells import clean, escape_formula
from safegym.storage.tables.header import Header
from safegym.storage.tables.table import write_table
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.files.csv.columns import assign
from safegym.transitions.files.options import LoadOptions


def write_csv(log: TransitionArrays, path: PathLike) -> None:
    """Write the log, naming the states ``x0, x1, ...`` if their own names would not read back."""
    columns = _columns(log, log.layout.names)
    if not _reads_back([name for name, _ in columns], log.layout.names):
        columns = _columns(log, [f"x{i}" for i in range(log.layout.size)])
    if len(dict(columns)) < len(columns):
        raise DataError("Two keys of info would get the same column name. Rename one.")
    write_table(path, dict(columns))


def _columns(log: TransitionArrays, names: Sequence[str]) -> list[tuple[str, np.ndarray]]:
    """The name and the ``(n,)`` values of each column of the file, with ``names`` for the states."""
    columns = [] if log.episode is None else [("episode", log.episode)]
    columns += [(name, log.states[:, i]) for i, name in enumerate(names)]
    if log.actions is not None:
        columns += [(f"u{i}", values) for i, values in enumerate(log.actions.T)]
    columns += [(f"next_{name}", log.next_states[:, i]) for i, name in enumerate(names)]
    if log.rewards is not None:
        columns.append(("reward", log.rewards))
    columns += [("terminated", log.terminated), ("truncated", log.truncated)]
    if log.partial and log.episode is not None:
        columns.append(("partial_episode", np.isin(log.episode, log.partial)))
    for key, values in log.info_columns().items():
        name = "info/" + " ".join(key.splitlines())
        if values.ndim == 1:
            columns.append((name, values))
        else:
            entries = values.reshape(len(log), values.size // len(log)).T
            columns += [(f"{name}[{i}]", entry) for i, entry in enumerate(entries)]
    return columns


def _reads_back(header: list[str], names: tuple[str, ...]) -> bool:
    """Whether the reader would find these states again. It would not find one named "reward", say."""
    if not all(name.isprintable() and name == clean(escape_formula(name)) for name in names):
        return False
    try:
        return assign(Header("", tuple(header)), LoadOptions()).names == names
    except DataError:
        return False
