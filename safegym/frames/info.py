"""The ``info`` of a batch, read one key at a time, whether it came as rows or as columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Path = tuple[str, ...]


class Info(ABC):
    @abstractmethod
    def column(self, path: Path, default: Any = None) -> np.ndarray:
        """The values under a nested key, batch first.

        Rows that lack the key get ``default``. Without one, they raise ``KeyError``.
        """

    @abstractmethod
    def take(self, rows: np.ndarray) -> Info:
        """The info of the rows with these indices."""

    @abstractmethod
    def paths(self) -> list[Path]:
        """The keys that at least one row has."""


@dataclass(frozen=True)
class InfoRows(Info):
    """One dict for each environment."""

    dicts: Sequence[Mapping[str, Any]]

    def column(self, path: Path, default: Any = None) -> np.ndarray:
        values: Sequence[Any] = self.dicts
        for key in path:
            values = [value.get(key, default) if isinstance(value, Mapping) else default for value in values]
        if any(value is None for value in values):
            raise KeyError(path)
        return np.array(values)

    def take(self, rows: np.ndarray) -> Info:
        return InfoRows([self.dicts[row] for row in rows.tolist()])

    def paths(self) -> list[Path]:
        return list(dict.fromkeys(path for row in self.dicts for path in _paths(row)))


@dataclass(frozen=True)
class InfoColumns(Info):
    """One array for each key, as in a Gymnasium vector env: the mask ``_key`` marks the rows that have it.

    A nested key may also be spelled ``"outer/inner"``, as logs do.
    """

    columns: Mapping[str, Any]
    rows: np.ndarray
    """Indices into the arrays."""

    def column(self, path: Path, default: Any = None) -> np.ndarray:
        parent, key = self.columns, "/".join(path)
        if key not in parent:
            for outer in path[:-1]:
                parent = parent.get(outer, {}) if isinstance(parent, Mapping) else {}
            key = path[-1]
        if not isinstance(parent, Mapping) or key not in parent or isinstance(parent[key], Mapping):
            if default is None:
                raise KeyError(path)
            return np.full(len(self.rows), default)
        values = np.asarray(parent[key])[self.rows]
        present = np.asarray(parent[f"_{key}"])[self.rows] if f"_{key}" in parent else np.True_
        if values.dtype == object or not present.all():
            rows = zip(values, np.broadcast_to(present, len(values)), strict=True)
            return InfoRows([{key: value} if has else {} for value, has in rows]).column((key,), default)
        return values

    def take(self, rows: np.ndarray) -> Info:
        return InfoColumns(self.columns, self.rows[rows])

    def paths(self) -> list[Path]:
        paths = list(_paths(self.columns))
        return [path for path in paths if not path[-1].startswith("_") and not path[0].startswith("final_")]


def _paths(info: Mapping[str, Any]) -> Iterator[Path]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from ((key, *inner) for inner in _paths(value))
        elif isinstance(key, str):
            yield (key,)
