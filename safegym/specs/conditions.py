"""Sets written as text, in a subset of Python that keeps Python's meaning over a batch."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.errors import LimitError, SpecError
from safegym.frames import Frame
from safegym.specs.margins import compile_margin
from safegym.specs.references import OnlyStepsHaveIt
from safegym.specs.sets import Complement, Doubt, Intersection, Set, Union
from safegym.specs.terms import Term, Terms, evaluate, one_number

MAX_LENGTH = 20_000
MAX_DEPTH = 100
_CONTEXT = 100
"""The characters that are shown on each side of a syntax error."""


class Condition(Set):
    """The states and steps for which a text such as ``"not terminated and abs(x[0]) <= 1"`` is true."""

    def __init__(self, text: str) -> None:
        self.text = " ".join(line.strip() for line in text.strip().splitlines())
        terms = Terms()
        self.tree = parse_expression(text)
        """The Python syntax tree of the text."""
        self._set = _logic(self.tree, terms)
        self.references = terms.references
        self.sums = terms.sums

    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return self._set.holds(frame, doubt)

    def margin(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return self._set.margin(frame, doubt)

    def children(self) -> Sequence[Set]:
        return (self._set,)

    def clauses(self, step: int) -> list[Set]:
        return self._set.clauses(step)

    def encode(self) -> dict[str, Any]:
        return {"text": self.text}

    def __reduce__(self) -> tuple[Any, ...]:
        return Condition, (self.text,)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class _Test(Set):
    """One comparison or flag."""

    text: str
    term: Term
    margin_term: Term
    compares: bool

    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        try:
            values = one_number(evaluate(self.term, frame, self.text), len(frame), self.text)
        except OnlyStepsHaveIt as lack:
            held = np.full(len(frame), doubt.skipped)
            if len(rows := lack.rows_left(len(frame))):
                held[rows] = self.holds(frame.take(rows), doubt)
            return held
        return values != 0 if doubt.undefined else np.abs(values) > 0  # NaN passes the first test only

    def margin(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        try:
            values = one_number(evaluate(self.margin_term, frame, self.text), len(frame), self.text)
        except OnlyStepsHaveIt as lack:
            margin = np.full(len(frame), np.inf if doubt.skipped else -np.inf)
            if len(rows := lack.rows_left(len(frame))):
                margin[rows] = self.margin(frame.take(rows), doubt)
            return margin
        # Where one operand is NaN, these give the other.
        return np.fmin(values, np.inf, dtype=float) if doubt.undefined else np.fmax(values, -np.inf, dtype=float)

    @property
    def has_distance(self) -> bool:
        return self.compares

    def encode(self) -> dict[str, Any]:
        return {"text": self.text}

    def __str__(self) -> str:
        return self.text


def parse_expression(text: str) -> ast.expr:
    """The syntax tree of a condition or a formula. An error marks the place at which it does not parse."""
    if len(text) > MAX_LENGTH:
        raise LimitError(f"The condition has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Use a function.")
    too_deep = LimitError(f"The condition nests deeper than {MAX_DEPTH} levels. Use sum(...) or a function.")
    if not text.strip():
        raise SpecError('The condition is empty. Write one such as "not terminated and abs(x[0]) <= 1".')
    if "#" in text and "\n" in text.strip():
        raise SpecError("A condition of several lines cannot hold #. Remove the comment.")
    line = " ".join(text.strip().splitlines())
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(line, mode="eval").body
    except (RecursionError, MemoryError):
        raise too_deep from None
    except (SyntaxError, ValueError) as error:
        reason = getattr(error, "msg", str(error))
        if "too many nested" in reason:
            raise too_deep from None
        raise SpecError(
            f"Cannot parse the condition `{line[:200]}`: {reason}. Write a Python expression with "
            f'==, <=, and, or, not, such as "not terminated and abs(x[0]) <= 1".{_marked(line, error)}'
        ) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    return tree


def _marked(line: str, error: Exception) -> str:
    """The text around a syntax error, with a caret under it. Python gives no column for an early end."""
    place = (getattr(error, "offset", None) or len(line) + 1) - 1
    first = max(place - _CONTEXT, 0)
    return f"\n  {line[first : place + _CONTEXT]}\n  {' ' * (place - first)}^"


def _logic(node: ast.expr, terms: Terms) -> Set:
    match node:
        case ast.BoolOp():
            combination = Intersection if isinstance(node.op, ast.And) else Union
            return combination.of(*(_logic(value, terms) for value in node.values))
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
            combination = Intersection if isinstance(node.op, ast.BitAnd) else Union
            return combination.of(_logic(node.left, terms), _logic(node.right, terms))
        case ast.UnaryOp(op=ast.Not() | ast.Invert()):
            return Complement(_logic(node.operand, terms))
    return compile_test(node, terms, ast.unparse(node))


def compile_test(node: ast.expr, terms: Terms, text: str) -> Set:
    """The set in which one comparison or flag is true. Messages call it ``text``."""
    term = terms.compile(node)
    if _is_number(node):
        raise SpecError(f"`{text}` is a number, not a test. Compare it, as in `{text} <= 1`.")
    compares = any(isinstance(part, ast.Compare) for part in ast.walk(node))
    return _Test(text, term, compile_margin(node, terms), compares)


def _is_number(node: ast.expr) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="prev"), args=[argument]):
            return _is_number(argument)
        case ast.Call(func=ast.Name(id=name)):
            return name not in ("all", "any")
        case ast.UnaryOp(op=op):
            return not isinstance(op, ast.Not)
    return isinstance(node, ast.BinOp)
