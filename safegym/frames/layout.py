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
    """One array inside an observation or an action: a leaf of a ``Dict`` or ``Tuple`` space, or a whole plain space.

    Attributes:
        path: The ``Dict`` keys and ``Tuple`` positions that lead to it; empty for a plain space.
        shape: The shape of one value.
        dtype: The name of its NumPy dtype.
        counts: The number of values that each entry can take; ``None`` for a ``Box``.
        first: The lowest value of each entry; ``None`` for a ``Box``.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: str
    counts: tuple[int, ...] | None = None
    first: tuple[int, ...] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, value: Any) -> Any:
        """Index a nested value, batch or space by ``path``, to get the part that this field describes."""
        return reduce(getitem, self.path, value)


@dataclass(frozen=True)
class Layout:
    """Converts between the values of a Gymnasium space and the rows of an ``(n, size)`` array.

    A ``Discrete`` value is one integer column, not a one-hot row as in ``gymnasium.spaces.flatten``.

    Attributes:
        fields: The leaves of the space, in the order of their columns.
        names: A name for each column, or empty.
        space: The space that it was made from. The layout of a stored log has none.
    """

    fields: tuple[Field, ...]
    names: tuple[str, ...] = ()
    space: spaces.Space[Any] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, space: spaces.Space[Any], names: Sequence[str] = ()) -> Layout:
        """The layout of a Gymnasium space.

        Args:
            space: A ``Box``, ``Discrete``, ``MultiDiscrete`` or ``MultiBinary``, or nested ``Dict`` and ``Tuple``
                spaces of those.
            names: A name for each column, or empty.

        Raises:
            EnvError: If part of the space has no fixed size, such as ``Text`` or ``Sequence``.
        """
        return cls(tuple(_fields(space, ())), tuple(names), space)

    @classmethod
    def plain(cls, size: int, dtype: Any = np.float64, names: Sequence[str] = ()) -> Layout:
        """The layout of a vector of ``size`` numbers."""
        return cls((Field((), (size,), np.dtype(dtype).name),), tuple(names))

    @cached_property
    def size(self) -> int:
        """The number of columns."""
        return sum(part.size for part in self.fields)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype to which NumPy promotes those of all the fields."""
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
        is_float32 = np.repeat([part.dtype == "float32" for part in self.fields], [p.size for p in self.fields])
        return np.where(is_float32, rows.astype(np.float32), rows)

    def column_names(self, prefix: str = "x") -> tuple[str, ...]:
        """A label for each column, which is also a valid expression in a condition.

        Args:
            prefix: The variable to index where the layout has no ``names``.

        Returns:
            ``names``, or else labels such as ``x[0]`` and ``x["goal"][1]``.
        """
        if self.names:
            return self.names
        labels = []
        for part in self.fields:
            for index in np.ndindex(part.shape):
                keys = (*part.path, *index) or (0,)  # a lone scalar is column 0
                subscripts = (f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in keys)
                labels.append(prefix + "".join(subscripts))
        return tuple(labels)

    def flatten(self, batch: Any) -> np.ndarray:
        """Convert a vector env's batch to rows. ``unflatten`` is the inverse.

        Args:
            batch: An ``(n, ...)`` array, or a dict or tuple of such arrays.

        Returns:
            A new ``(n, size)`` array.

        Raises:
            ShapeError: If a value does not have the size of its space.
        """
        return self._join([part.of(batch) for part in self.fields])

    def stack(self, values: Sequence[Any]) -> np.ndarray:
        """Convert the values of plain envs to rows. ``unstack`` is the inverse.

        Args:
            values: n elements of the space.

        Returns:
            A new ``(n, size)`` array.

        Raises:
            ShapeError: If a value does not have the size of its space.
        """
        if not self.nested:
            return self._join([values])
        return self._join([[part.of(value) for value in values] for part in self.fields])

    def _join(self, parts: list[Any]) -> np.ndarray:
        # Values keep their own type: a cast to the declared one could round away a NaN or a fraction.
        columns = [_as_columns(part, f) for part, f in zip(parts, self.fields, strict=True)]
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)

    def unflatten(self, rows: np.ndarray) -> Any:
        """Convert rows to a batch in the form that a vector env uses.

        Args:
            rows: ``(n, size)``.

        Returns:
            An ``(n, ...)`` array, or a dict or tuple of such arrays, which may share memory with ``rows``. A
            ``Discrete`` part is ``(n,)`` integers.
        """
        parts = []
        start = 0
        for part in self.fields:
            values = rows[:, start : start + part.size].reshape(len(rows), *part.shape)
            # Joining fields promotes them to one dtype. Undo that, unless the cast would hide a fraction or a NaN.
            can_cast = self.nested and (np.dtype(part.dtype).kind == "f" or _is_whole(values))
            if part.counts is not None or can_cast:
                values = values.astype(part.dtype, copy=False)
            parts.append((part.path, values))
            start += part.size
        return _nest(parts)

    def unstack(self, rows: np.ndarray) -> list[Any]:
        """Convert ``(n, size)`` rows to a list of n elements of the space, as plain envs take them."""
        if self.nested:
            batch = self.unflatten(rows)
            leaves = [(part.path, part.of(batch)) for part in self.fields]
            return [_nest([(path, values[i]) for path, values in leaves]) for i in range(len(rows))]
        batch = self.unflatten(rows)
        return batch.tolist() if self.fields[0].counts and batch.ndim == 1 else list(batch)

    def for_env(self, actions: np.ndarray) -> Any:
        """Copy ``(n, size)`` actions to a batch for a vector env. Only those of a nested space change their dtype."""
        if self.nested:
            return self.unflatten(actions.copy())
        return actions.reshape(len(actions), *self.fields[0].shape).copy()  # an env may clip in place

    def for_user(self, rows: np.ndarray) -> Any:
        """Convert rows to the form in which a user's policy or predicate receives them.

        Args:
            rows: ``(n, size)``.

        Returns:
            A dict of arrays for a ``Dict`` space, and ``(n, *shape)`` for an image or a matrix. Otherwise the rows, as
            integers if every column is discrete.
        """
        first = self.fields[0]
        is_dict = first.path and isinstance(first.path[0], str)
        if is_dict or (not self.nested and len(first.shape) > 1):
            return self.unflatten(rows)
        return rows.astype(self.dtype, copy=False) if self.discrete.all() else rows

    def from_user(self, values: Any, what: str = "states") -> np.ndarray:
        """Convert states or actions that a user supplied to rows.

        Args:
            values: One value or a batch; flat, in the shape of the space, or as a dict of arrays.
            what: What the values are, for error messages.

        Returns:
            ``(n, size)`` rows, where n is 1 for a single value.

        Raises:
            DataError: If the values are not numbers, or do not fit the layout.
        """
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
        is_single = array.size == self.size and (array.ndim <= 1 or array.shape == self.fields[0].shape)
        is_batch = array.ndim > 0 and (math.prod(array.shape[1:]) == self.size or not len(array))
        if array.dtype.kind not in "biuf" or not (is_single or is_batch):
            raise DataError(
                f"The {what} have shape {array.shape} and type {array.dtype}. Give numbers of shape (n, {self.size})."
            )
        return array.reshape(-1, self.size)

    def encode(self) -> dict[str, Any]:
        """The fields and names as JSON data, which ``decode`` reads. The space is not stored."""
        return {"fields": [asdict(part) for part in self.fields], "names": list(self.names)}

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> Layout:
        """Rebuild a layout, without its space, from the data that ``encode`` returned."""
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
    """The leaves of a space, depth first. ``path`` leads from the outermost space to this one."""

    def ints(values: Any) -> tuple[int, ...]:
        return tuple(int(value) for value in np.ravel(values))

    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _fields(child, (*path, key))
        return
    shape = ints(space.shape or ())
    dtype = np.dtype(space.dtype).name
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
    """Build nested dicts and tuples from (path, value) pairs. String keys make a dict, and integers a tuple."""
    if not parts[0][0]:
        return parts[0][1]
    keys = dict.fromkeys(path[0] for path, _ in parts)
    children = {key: _nest([(path[1:], value) for path, value in parts if path[0] == key]) for key in keys}
    return children if isinstance(parts[0][0][0], str) else tuple(children.values())
