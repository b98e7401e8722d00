"""The ``info`` of a batch, read one key at a time, whether it came as rows or as columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.spelling import spelled

Path = tuple[str, ...]
"""A nested key: ``("a", "b")`` stands for ``info["a"]["b"]``."""


class Info(ABC):
    """The ``info`` dicts of n environments, behind one interface for plain and vector envs."""

    @abstractmethod
    def column(self, path: Path, default: Any = None) -> np.ndarray:
        """The value of one key in every row.

        Args:
            path: The nested key.
            default: The value for rows that lack the key, or hold ``None`` under it.

        Returns:
            ``(n, ...)`` values.

        Raises:
            KeyError: If a row lacks the key and there is no default.
        """

    @abstractmethod
    def has(self, path: Path) -> np.ndarray:
        """``(n,)`` booleans: the rows that have a value other than ``None`` under the key."""

    @abstractmethod
    def take(self, rows: np.ndarray) -> Info:
        """The info of the rows with these indices."""

    @abstractmethod
    def paths(self) -> list[Path]:
        """The keys that at least one row has."""

    @abstractmethod
    def mistaken(self, key: str) -> str | None:
        """Detect a misspelt key, whose values would otherwise be silently ignored.

        Args:
            key: A top-level key that a spec reads.

        Returns:
            If no row has ``key``, an existing key that differs from it only in spelling. Otherwise ``None``.
        """


@dataclass(frozen=True)
class InfoRows(Info):
    """One dict for each environment."""

    dicts: Sequence[Mapping[str, Any]]

    def column(self, path: Path, default: Any = None) -> np.ndarray:
        values = [default if value is None else value for value in self._values(path)]
        if any(value is None for value in values):
            raise KeyError(path)
        return as_array(values)

    def has(self, path: Path) -> np.ndarray:
        return np.array([value is not None for value in self._values(path)], bool)

    def _values(self, path: Path) -> Sequence[Any]:
        values: Sequence[Any] = self.dicts
        for key in path:
            values = [value.get(key) if isinstance(value, Mapping) else None for value in values]
        return values

    def take(self, rows: np.ndarray) -> Info:
        return InfoRows([self.dicts[row] for row in rows.tolist()])

    def paths(self) -> list[Path]:
        return list(dict.fromkeys(path for row in self.dicts for path in _paths(row)))

    def mistaken(self, key: str) -> str | None:
        return _other_spelling(key, set[str]().union(*self.dicts))


@dataclass(frozen=True)
class InfoColumns(Info):
    """One array for each key, as in a Gymnasium vector env: the mask ``_key`` marks the rows that have it.

    A nested key may also be spelled ``"outer/inner"``, as logs do.
    """

    columns: Mapping[str, Any]
    rows: np.ndarray
    """Indices into the arrays."""
    typed: bool = False
    """Whether people wrote the keys, as in a log, so that a key matches in any spelling."""

    def column(self, path: Path, default: Any = None) -> np.ndarray:
        values, present = self._lookup(path)
        if values.dtype != object and present.all():
            return values
        if default is None and not present.all():
            raise KeyError(path)
        if not present.any():
            return np.full(len(values), default)
        return self._as_rows(values, present).column(("",), default)

    def has(self, path: Path) -> np.ndarray:
        values, present = self._lookup(path)
        return self._as_rows(values, present).has(("",)) if present.any() else np.zeros(len(values), bool)

    def _lookup(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        """The ``(n, ...)`` values of a key, and whether it is present: ``(n,)`` booleans, or one for all rows."""
        parent = self.columns
        key = "/".join(path)
        if self.typed and key not in parent:
            key = spelled(key, self._keys()) or key
        if key not in parent:
            for outer in path[:-1]:
                parent = parent.get(outer, {}) if isinstance(parent, Mapping) else {}
            key = path[-1]
        if not isinstance(parent, Mapping) or key not in parent or isinstance(parent[key], Mapping):
            return np.zeros(len(self.rows)), np.zeros(1, bool)
        mask = parent.get(f"_{key}")
        values = np.asarray(parent[key])[self.rows]
        present = np.ones(1, bool) if mask is None else np.asarray(mask)[self.rows]
        return values, present

    @staticmethod
    def _as_rows(values: np.ndarray, present: np.ndarray) -> InfoRows:
        """One column as dicts under the key ``""``, so that ``InfoRows`` deals with missing values and objects."""
        rows = zip(values, np.broadcast_to(present, len(values)), strict=True)
        return InfoRows([{"": value} if has else {} for value, has in rows])

    def take(self, rows: np.ndarray) -> Info:
        return InfoColumns(self.columns, self.rows[rows], self.typed)

    def paths(self) -> list[Path]:
        paths = list(_paths(self.columns))
        return [path for path in paths if not path[-1].startswith("_") and not path[0].startswith("final_")]

    def mistaken(self, key: str) -> str | None:
        return None if self.typed else _other_spelling(key, self._keys())

    def _keys(self) -> list[str]:
        """The top-level keys, without their ``_key`` masks."""
        return [key for key in self.columns if not (str(key).startswith("_") and key[1:] in self.columns)]


def _other_spelling(key: str, keys: Collection[str]) -> str | None:
    return None if key in keys else spelled(key, keys)


def as_array(values: Sequence[Any]) -> np.ndarray:
    """``np.array(values)``, except that a member of a string enum becomes its value.

    NumPy alone would convert a subclass of ``str`` by how it prints, which gives ``"Mode.SAFE"`` for ``"safe"``.
    """
    array = np.array(values)
    if array.dtype.kind == "U":
        return np.array([str.__str__(value) if isinstance(value, str) else value for value in values])
    return array


def _paths(info: Mapping[str, Any]) -> Iterator[Path]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from ((key, *inner) for inner in _paths(value))
        elif isinstance(key, str):
            yield (key,)
