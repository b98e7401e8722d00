"""Arrays that were printed into the cells of a table, by NumPy, PyTorch, JSON, or Python's lists and tuples."""

from __future__ import annotations

import json
import math

import numpy as np
import polars as pl

from safegym.storage.tables.numerals import MISSING
from safegym.storage.tables.table import Table

_RESET_RESULT = r"(?s)^\((.*),\s*\{\}\)$"
"""``env.reset()`` returns the observation and an info, and many loggers write both into an episode's first row."""
_KEYWORD = r",\s*(?:dtype|shape|device|grad_fn|requires_grad)=(?:\([^)]*\)|<[^>]*>|[^,)\s]+)"
"""A keyword argument that NumPy or PyTorch prints after the values, such as ``, dtype=float32``."""
_CALL = r"(?:\w+\.)?(?:array|tensor|float\d*|u?int\d*|bool_?)\(([^()]*)\)"
"""A constructor around the values, such as ``array(...)`` or ``np.float32(...)``."""
_WORDS = {"np.true_": "1", "np.false_": "0", "true": "1", "false": "0", "none": "nan", "null": "nan"}
_ENTRY = r"[^\s,\[\]]+"
_SPACE_BETWEEN_ENTRIES = r"[^\s,\[\]]\s+[^\s,\[\]]"


def parse(table: Table, column: int) -> np.ndarray:
    """Read a column of printed arrays.

    Args:
        table: The table.
        column: The index of the column.

    Returns:
        ``(n, *shape)`` floats. An empty cell gives NaN throughout.

    Raises:
        DataError: For a cell that was shortened with ``...``, that holds anything but numbers, or whose shape differs
            from the first one's.
    """
    texts = pl.Series(table.cells.raw(column, np.arange(len(table))), dtype=pl.String)
    texts = texts.str.strip_chars().str.to_lowercase()
    rows = np.flatnonzero(~texts.is_in(["", "nan", "none", *MISSING]).to_numpy())
    texts = _as_lists(texts.gather(rows))

    def raise_at_first(wrong: pl.Series, problem: str) -> None:
        if wrong.any():
            raise table.error(rows[wrong.arg_true()[0]], column, problem)

    raise_at_first(
        texts.str.contains(r"\.\.\.|…"),
        'was shortened with "..." when it was printed, so the file lacks some of its numbers. '
        "Write the log again with array.tolist(), or as Parquet or .npz.",
    )
    raise_at_first(
        texts.str.contains(_SPACE_BETWEEN_ENTRIES) & texts.str.contains(",", literal=True),
        "has both commas and spaces between its numbers. Write decimals with a point, as in [0.5, 1.5].",
    )
    entries = texts.str.extract_all(_ENTRY)
    numbers = entries.cast(pl.List(pl.Float64), strict=False)
    not_an_array = "is not an array of numbers. Write it as [0.5, 1.5], or give each number its own column."
    raise_at_first(numbers.list.drop_nulls().list.len() != entries.list.len(), not_an_array)

    # With each entry as 0, cells of one shape are the same text, so few are left to parse one by one.
    outlines = texts.str.replace_all(_ENTRY, "0").str.replace_all(r"[\s,]+", "")
    shapes = {outline: _shape(outline) for outline in outlines.unique(maintain_order=True)}
    shape = next(iter(shapes.values()))
    for outline, found in shapes.items():
        if found is None or shape is None:
            raise_at_first(outlines == outline, not_an_array)
        elif found != shape and not math.prod(found) == math.prod(shape) == 1:
            raise_at_first(
                outlines == outline, f"has the shape {found}, and earlier rows have {shape}. Give all one shape."
            )
    assert shape is not None
    values = np.full((len(table), *shape), np.nan)
    values[rows] = numbers.list.explode().to_numpy().reshape(-1, *shape)
    return values


def _as_lists(texts: pl.Series) -> pl.Series:
    """Lower-case cells as nested lists: ``array([1., 2.], dtype=float32)`` becomes ``[1., 2.]``."""
    if texts.str.contains("(", literal=True).any():
        texts = texts.str.replace(_RESET_RESULT, "$1").str.replace_all(_KEYWORD, "")
        for _ in range(2):  # a list of NumPy scalars may itself be inside array(...)
            texts = texts.str.replace_all(_CALL, "$1")
        texts = texts.str.replace_many({"(": "[", ")": "]"})
    for word, number in _WORDS.items():
        texts = texts.str.replace_all(word, number, literal=True)
    return texts


def _shape(outline: str) -> tuple[int, ...] | None:
    """The shape of an outline such as ``[[00][00]]``; ``None`` if it is empty or its brackets do not match."""
    text = outline.replace("0", "0,").replace("]", "],").replace(",]", "]").rstrip(",")
    try:
        nested = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if "0" not in outline:
        return None
    try:
        return np.shape(nested)
    except ValueError:  # parts of unequal size, as in an observation of a Tuple space
        return (outline.count("0"),)
