"""The map between a Gymnasium space's values and rows of numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import DataError, EnvError, ShapeError


@dataclass(frozen=True)
class Field:
    """One array inside an observation or an action."""

    path: tuple[str | int, ...]
    """Keys of ``Dict`` and positions of ``Tuple`` spaces that lead to it; empty for a plain space."""
    shape: tuple[int, ...]
    dtype: str
    counts: tuple[int, ...] | None = None
    """How many values each entry takes; ``None`` for a ``Box``."""
    first: tuple[int, ...] | None = None
    """The lowest value of each entry; ``None`` for a ``Box``."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, value: Any) -> Any:
        """This part of a value, of a batch, or of a space."""
        return reduce(getitem, self.path, value)


@dataclass(frozen=True)
class Layout:
    """Which columns of an ``(n, size)`` array hold which part of a space.

    A ``Discrete`` value is one integer column, not a one-hot row.
    """

    fields: tuple[Field, ...]
    names: tuple[str, ...] = ()
    """A name for each column, or none at all."""
    space: spaces.Space[Any] | None = field(default=None, compare=False, repr=False)
    """The space that it was made from. A stored log has none."""

    @classmethod
    def of(cls, space: spaces.Space[Any], names: Sequence[str] = ()) -> Layout:
        return cls(tuple(_fields(space, ())), tuple(names), space)

    @classmethod
    def plain(cls, size: int, dtype: Any = np.float64, names: Sequence[str] = ()) -> Layout:
        """The layout of a vector of ``size`` numbers."""
        return cls((Field((), (size,), np.dtype(dtype).name),), tuple(names))

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self.fields)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(part.dtype for part in self.fields))

    @cached_property
    def nested(self) -> bool:
        """Whether values are dicts or tuples."""
        return bool(self.fields[0].path)

    @cached_property
    def discrete(self) -> np.ndarray:
        """``(size,)`` booleans: the columns that hold categories."""
        return np.repeat([part.counts is not None for part in self.fields], [p.size for p in self.fields])

    @cached_property
    def whole(self) -> np.ndarray:
        """``(size,)`` booleans: the columns whose type holds only whole numbers."""
        return np.repeat([np.dtype(part.dtype).kind != "f" for part in self.fields], [p.size for p in self.fields])

    def rounded(self, rows: np.ndarray) -> np.ndarray:
        """``(n, size)`` floats, rounded where the column's own type is ``float32``."""
        single = np.repeat([part.dtype == "float32" for part in self.fields], [p.size for p in self.fields])
        return np.where(single, rows.astype(np.float32), rows)

    def column_names(self, prefix: str = "x") -> tuple[str, ...]:
        """A label for each column that is also valid in a condition."""
        if self.names:
            return self.names
        return tuple(
            prefix + "".join(f'["{k}"]' if isinstance(k, str) else f"[{k}]" for k in path) if path else f"{prefix}[0]"
            for part in self.fields
            for path in ((*part.path, *index) for index in np.ndindex(part.shape))
        )

    def flatten(self, batch: Any) -> np.ndarray:
        """A batch, as a vector env gives it, to a new ``(n, size)`` array."""
        return self._join([part.of(batch) for part in self.fields])

    def stack(self, values: Sequence[Any]) -> np.ndarray:
        """Single values, as plain envs give them, to a new ``(n, size)`` array."""
        if not self.nested:
            return self._join([values])
        return self._join([[part.of(value) for value in values] for part in self.fields])

    def _join(self, parts: list[Any]) -> np.ndarray:
        # Values keep their own type: a cast to the declared one could round away a NaN or a fraction.
        columns = [_as_columns(part, f) for part, f in zip(parts, self.fields, strict=True)]
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)

    def unflatten(self, rows: np.ndarray) -> Any:
        """``(n, size)`` rows to a batch as a vector env takes it: ``Discrete`` parts are ``(n,)`` integers."""
        parts, start = [], 0
        for part in self.fields:
            values = rows[:, start : start + part.size].reshape(len(rows), *part.shape)
            fits = self.nested and (np.dtype(part.dtype).kind == "f" or _is_whole(values))
            if part.counts is not None or fits:
                values = values.astype(part.dtype, copy=False)
            parts.append((part.path, values))
            start += part.size
        return _nest(parts)

    def unstack(self, rows: np.ndarray) -> list[Any]:
        """``(n, size)`` rows to single values, as plain envs take them."""
        if self.nested:
            batch = self.unflatten(rows)
            leaves = [(part.path, part.of(batch)) for part in self.fields]
            return [_nest([(path, values[i]) for path, values in leaves]) for i in range(len(rows))]
        batch = self.unflatten(rows)
        return batch.tolist() if self.fields[0].counts and batch.ndim == 1 else list(batch)

    def for_env(self, actions: np.ndarray) -> Any:
        """``(n, size)`` actions to a new batch as a vector env takes it. Only nested ones change their type."""
        if self.nested:
            return self.unflatten(actions.copy())
        return actions.reshape(len(actions), *self.fields[0].shape).copy()  # an env may clip in place

    def for_user(self, rows: np.ndarray) -> Any:
        """What a user's function gets: ``(n, d)`` rows, except that dicts and images keep their form."""
        first = self.fields[0]
        if (first.path and isinstance(first.path[0], str)) or (not self.nested and len(first.shape) > 1):
            return self.unflatten(rows)
        return rows.astype(self.dtype, copy=False) if self.discrete.all() else rows

    def from_user(self, values: Any, what: str = "states") -> np.ndarray:
        """One value or a batch, structured or flat, to ``(n, size)`` rows."""
        if isinstance(values, Mapping):
            try:
                parts = [np.reshape(p.of(values), (-1, p.size)) for p in self.fields]
                return np.concatenate(parts, axis=1)
            except (KeyError, ValueError, TypeError) as error:
                raise DataError(f"The {what} do not fit {self}: {error}. Give one array a key.") from error
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise DataError(f"The {what} have rows of unequal length. Give {self.size} numbers a row.") from error
        single = array.size == self.size and (array.ndim <= 1 or array.shape == self.fields[0].shape)
        batch = array.ndim > 0 and (math.prod(array.shape[1:]) == self.size or not len(array))
        if array.dtype.kind not in "biuf" or not (single or batch):
            raise DataError(
                f"The {what} have shape {array.shape} and type {array.dtype}. Give numbers of shape (n, {self.size})."
            )
        return array.reshape(-1, self.size)

    def encode(self) -> dict[str, Any]:
        return {"fields": [asdict(part) for part in self.fields], "names": list(self.names)}

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> Layout:
        fields = (
            Field(**{key: tuple(value) if isinstance(value, list) else value for key, value in part.items()})  # type: ignore[arg-type]
            for part in data["fields"]
        )
        return cls(tuple(fields), tuple(data["names"]))

    def __str__(self) -> str:
        def one(part: Field) -> str:
            kind = f"Box{part.shape}" if part.counts is None else f"Discrete{part.counts}"
            return "".join(f"{key!r}: " for key in part.path) + kind.replace(",)", ")")

        text = ", ".join(map(one, self.fields))
        return f"{{{text}}}" if self.nested else text


def _fields(space: spaces.Space[Any], path: tuple[str | int, ...]) -> Iterator[Field]:
    def ints(values: Any) -> tuple[int, ...]:
        return tuple(int(value) for value in np.ravel(values))

    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _fields(child, (*path, key))
        return
    shape, dtype = ints(space.shape or ()), np.dtype(space.dtype).name
    if isinstance(space, spaces.Box):
        yield Field(path, shape, dtype)
    elif isinstance(space, spaces.Discrete):
        yield Field(path, shape, dtype, ints(space.n), ints(space.start))
    elif isinstance(space, spaces.MultiDiscrete):
        yield Field(path, shape, dtype, ints(space.nvec), ints(space.start))
    elif isinstance(space, spaces.MultiBinary):
        yield Field(path, shape, dtype, (2,) * math.prod(shape), (0,) * math.prod(shape))
    else:
        where = f" under {path[-1]!r}" if path else ""
        raise EnvError(
            f"The space{where} is a {type(space).__name__}, which is not a fixed number of numbers. "
            "Wrap the environment to drop or encode it, for example with gymnasium.wrappers.FilterObservation."
        )


def _as_columns(values: Any, part: Field) -> np.ndarray:
    """A batch of one field's values as ``(n, part.size)``."""
    try:
        return np.array(values).reshape(len(values), part.size)
    except ValueError as error:
        shapes = sorted({np.shape(np.array(value, object)) for value in values} - {part.shape})
        where = f" under {part.path[-1]!r}" if part.path else ""
        raise ShapeError(
            f"A value{where} has shape {shapes[0] if shapes else 'unknown'}, and its space has shape {part.shape}. "
            "Make the environment's observation_space and action_space match what it gives and takes."
        ) from error


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((np.isfinite(values) & (values == np.floor(values))).all())


def _nest(parts: list[tuple[tuple[str | int, ...], Any]]) -> Any:
    if not parts[0][0]:
        return parts[0][1]
    keys = dict.fromkeys(path[0] for path, _ in parts)
    children = {key: _nest([(path[1:], value) for path, value in parts if path[0] == key]) for key in keys}
    return children if isinstance(parts[0][0][0], str) else tuple(children.values())
