"""Validation of the arrays that a log is built from.

Throughout, ``what`` is an argument's name in error messages, ``count`` is the number of transitions, and invalid input
raises ``DataError``.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from safegym.errors import DataError
from safegym.frames import Field, Layout

_MAX_EPISODE_NUMBER = 2.0**62
"""Whole floats below this fit an int64 with room to spare."""


def numeric_array(values: Any, what: str, *, copy: bool = True) -> np.ndarray:
    """An array of real numbers with one entry, or one row, for each transition."""
    array = _array(values, what, copy)
    if array.dtype.kind not in "biuf":
        raise DataError(f"`{what}` holds values of type {array.dtype}. Give numbers, with no text and no None.")
    return array


def _array(values: Any, what: str, copy: bool) -> np.ndarray:
    try:
        array = np.array(values, order="C") if copy else np.asarray(values)
        if array.dtype == object:  # as a data frame's column of arrays
            array = np.array(array.tolist())
    except (ValueError, TypeError) as error:
        raise DataError(f"`{what}` has rows of unequal length. Give the same number of values in each.") from error
    if not array.ndim:
        raise DataError(f"`{what}` is a single {type(values).__name__}. Give an array with a row for each transition.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def same_length(array: np.ndarray, what: str, count: int) -> np.ndarray:
    """The array, if it has ``count`` rows."""
    if len(array) != count:
        raise DataError(
            f"The log has {count:,} states, but `{what}` has {len(array):,} rows. Give one row for each transition; "
            "from a trajectory x, take states=x[:-1] and next_states=x[1:]."
        )
    return array


def leaves(values: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value in nested dicts, after the keys that lead to it. Anything but a dict is one leaf, with no keys."""
    if isinstance(values, Mapping):
        for key in values:
            yield from leaves(values[key], (*path, str(key)))
    else:
        yield path, values


def flat_rows(values: Any, what: str, layout: Layout | None, *, copy: bool) -> tuple[np.ndarray, Layout]:
    """Flatten a batch of states or actions to ``(n, size)`` rows.

    Args:
        values: An ``(n, ...)`` array, or a dict of them, whose keys are taken in sorted order as in a Dict space.
        what: The argument's name in error messages.
        layout: The form that the values must have. By default, the one that they do have.
        copy: Whether to copy the arrays.

    Returns:
        The rows and their layout.
    """
    parts = {path: numeric_array(leaf, "/".join((what, *path)), copy=copy) for path, leaf in leaves(values)}
    count = min(map(len, parts.values()), default=0)
    if not count:
        raise DataError(f"The log is empty: `{what}` has no rows. Collect at least one transition.")
    if not all(array.size for array in parts.values()):
        raise DataError(f"`{what}` has no columns. Give at least one number for each transition.")

    fields = (Field(path, parts[path].shape[1:] or (1,), parts[path].dtype.name) for path in sorted(parts))
    found = Layout(tuple(fields))
    layout = layout or found
    paths = [tuple(map(str, part.path)) for part in layout.fields] if found.nested else [()]
    if set(paths) != set(parts) or found.size != layout.size:
        raise DataError(f"`{what}` has the form {found}, where {layout} is expected. Give the same columns throughout.")

    columns = [same_length(parts[path], "/".join((what, *path)), count).reshape(count, -1) for path in paths]
    rows = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)
    return rows, layout


def with_names(layout: Layout, names: Sequence[str]) -> Layout:
    """The layout with these column names, which must be distinct and one for each column. Without any, unchanged."""
    names = (names,) if isinstance(names, str) else tuple(names) or layout.names
    if names and not (all(isinstance(name, str) for name in names) and len(names) == len(set(names)) == layout.size):
        raise DataError(f"The names {names} do not fit states of {layout.size} columns. Give each column its own name.")
    return layout if names == layout.names else Layout(layout.fields, tuple(map(str, names)), layout.space)


def one_per_row(array: np.ndarray, what: str, count: int) -> np.ndarray:
    """The array as ``(count,)``, if it has exactly one value in each row."""
    if same_length(array, what, count).size != count:
        raise DataError(f"`{what}` has shape {array.shape}. Give one value for each transition.")
    return array.reshape(count)


def flags(values: Any, what: str, count: int) -> np.ndarray:
    """``(count,)`` booleans from zeros and ones. ``None`` gives all false."""
    if values is None:
        return np.zeros(count, bool)
    array = one_per_row(numeric_array(values, what), what, count)
    if array.dtype != bool and (wrong := (array != 0) & (array != 1)).any():
        row = wrong.argmax()
        raise DataError(f"`{what}` is {array[row]} at row {row}. Give 0 or 1, False or True.")
    return array.astype(bool, copy=False)


def episode_numbers(values: Any, count: int) -> np.ndarray:
    """Integers as they are; other labels, such as text, numbered in order of appearance."""
    labels = one_per_row(_array(values, "episode", True), "episode", count)
    if labels.dtype.kind in "biu":
        return labels.astype(np.int64, copy=False)
    if labels.dtype.kind == "f":
        raise_if_not_finite(~np.isfinite(labels), labels, "episode")
        if (labels == np.rint(labels)).all() and np.abs(labels).max() < _MAX_EPISODE_NUMBER:
            return labels.astype(np.int64)
    elif labels.dtype.kind not in "US":
        raise DataError(f"`episode` holds values of type {labels.dtype}. Give a number or a name in every row.")
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]  # the rank of each label's first row


def info_columns(info: Any, count: int, *, copy: bool) -> dict[str, np.ndarray]:
    """A ``(count, ...)`` array of numbers or text for each key. Nested keys are joined with "/"."""
    if not isinstance(info, Mapping):
        raise DataError(f'`info` is a {type(info).__name__}. Give one array a key, as in info={{"cost": costs}}.')
    columns = {}
    for path, values in leaves(info):
        key = "/".join(path)
        what = f'info["{key}"]'
        columns[key] = same_length(_array(values, what, copy), what, count)
        if columns[key].dtype.kind not in "biufU":
            raise DataError(f"`{what}` holds values of type {columns[key].dtype}. Give numbers or text; NaN for none.")
    return columns


def not_finite(rows: np.ndarray) -> np.ndarray:
    """``(n,)`` booleans: the rows that hold a NaN or an infinity."""
    if rows.dtype.kind != "f" or (finite := np.isfinite(rows)).all():
        return np.zeros(len(rows), bool)
    return ~finite.all(axis=1)


def raise_if_not_finite(
    wrong: np.ndarray, values: np.ndarray, what: str, names: Sequence[str] = (), remedy: str = ""
) -> None:
    """Raise an error that names the first of the ``wrong`` rows, and its first column that is not finite."""
    if not wrong.any():
        return
    row = int(wrong.argmax())
    value = values[row]
    where = f"row {row}"
    if values.ndim == 2:
        index = int(np.isfinite(value).argmin())
        value = value[index]
        where += f", column {index}"
        if names:
            where += f" ({names[index]})"
    raise DataError(
        f"`{what}` holds {'NaN' if np.isnan(value) else value} at {where}, counting from 0; {wrong.sum():,} of "
        f"{len(wrong):,} rows are not finite. Fix or remove those rows.{remedy}"
    )
