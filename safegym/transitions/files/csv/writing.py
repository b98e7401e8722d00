"""Writing a log as CSV, a transition a row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from safegym.errors import DataError
from safegym.storage.files import PathLike
from safegym.storage.tables.cells import clean, escape_formula
from safegym.storage.tables.header import Header
from safegym.storage.tables.table import write_table
from safegym.transitions.files.csv.columns import assign
from safegym.transitions.files.options import Options
from safegym.transitions.log import Transitions


def write_csv(log: Transitions, path: PathLike) -> None:
    columns = _columns(log, log.layout.names)
    if not _reads_back([name for name, _ in columns], log.layout.names):
        columns = _columns(log, [f"x{i}" for i in range(log.layout.size)])
    if len(dict(columns)) < len(columns):
        raise DataError("Two keys of info would get the same column name. Rename one.")
    write_table(path, dict(columns))


def _columns(log: Transitions, names: Sequence[str]) -> list[tuple[str, np.ndarray]]:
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
        parts = values.reshape(len(log), values.size // len(log)).T
        columns += [(name, values)] if values.ndim == 1 else [(f"{name}[{i}]", part) for i, part in enumerate(parts)]
    return columns


def _reads_back(header: list[str], names: tuple[str, ...]) -> bool:
    """Whether the reader would find these states again. It would not find one named "reward", say."""
    if not all(name.isprintable() and name == clean(escape_formula(name)) for name in names):
        return False
    try:
        return assign(Header("", tuple(header)), Options()).names == names
    except DataError:
        return False
