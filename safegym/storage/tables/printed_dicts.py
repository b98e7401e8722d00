"""Dicts that were printed into the cells of a table, by Python or as JSON. They are parsed, and never run."""

from __future__ import annotations

import ast
import warnings
from typing import Any

from safegym.storage.tables.table import Table

_WORDS = {"nan": float("nan"), "inf": float("inf"), "infinity": float("inf"), "true": True, "false": False}
_NUMERIC_CALLS = ("array", "tensor", "float", "int", "uint", "bool")
"""How the names begin that NumPy and PyTorch print around a number or a list, as in ``np.float32(0.5)``."""


def parse(table: Table, column: int) -> list[dict[str, Any]] | None:
    """The dict in each cell of a column. An empty cell has an empty one, and a value that is no data is ``None``.

    Returns:
        ``None`` if the column's first filled cell does not begin as a dict does.

    Raises:
        DataError: If a cell is no dict.
    """
    texts = table.text(column)
    if not next(filter(None, texts), "").startswith("{"):
        return None
    dicts: dict[str, Any] = {"": {}}
    for row, text in enumerate(texts):
        if text not in dicts:
            dicts[text] = _parsed(text)
        if not isinstance(dicts[text], dict):
            raise table.error(row, column, 'is not a dict of plain values. Write it as JSON, or give info="".')
    return [dicts[text] for text in texts]


def _parsed(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _value(ast.parse(" ".join(text.splitlines()), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _value(node: ast.expr | None) -> Any:
    """The plain data that a syntax tree spells, or ``None``. Unlike ``ast.literal_eval``, it reads NumPy's forms."""
    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.Name(id=word) | ast.Attribute(attr=word):
            return _WORDS.get(word.lower().rstrip("_"))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            number = _value(operand)
            return -number if isinstance(number, int | float) else None
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            return [_value(part) for part in parts]
        case ast.Dict(keys=keys, values=values):
            return {str(_value(key)): _value(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[argument, *_]):
            return _value(argument) if name.startswith(_NUMERIC_CALLS) else None
    return None
