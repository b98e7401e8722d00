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
from safegym.specs.references import NeedsTransition
from safegym.specs.sets import Complement, Intersection, Set, UndefinedAs, Union, as_set
from safegym.specs.terms import Term, Terms, evaluate, one_number

MAX_LENGTH = 20_000
"""The most characters in a condition, which may come from an untrusted file."""
MAX_DEPTH = 100
"""The deepest nesting. Compiling and evaluating recurse, and must stay within Python's recursion limit."""
_CONTEXT = 100
"""The characters that are shown on each side of a syntax error."""


class Condition(Set):
    """The states and steps for which a text such as ``"not terminated and abs(x[0]) <= 1"`` is true.

    Args:
        text: A Python expression in the subset that ``docs/reference/specs.md`` lists. It never goes to ``eval``.

    Attributes:
        references: The values that it reads from a frame.
        sums: The term inside each ``total(...)``, by its text.

    Raises:
        SpecError: If the text does not parse, or is not a test.
        LimitError: If it is too long, or nests too deeply.
    """

    def __init__(self, text: str) -> None:
        self.text = " ".join(line.strip() for line in text.strip().splitlines())
        terms = Terms()
        self.tree = parse_expression(text)
        """The Python syntax tree of the text."""
        self._set = _compile_set(self.tree, terms)
        self.references = terms.references
        self.sums = terms.sums

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return self._set.holds(frame, undefined_as)

    def margin(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return self._set.margin(frame, undefined_as)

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


as_set.register(str, Condition)


@dataclass(frozen=True, repr=False)
class _Test(Set):
    """One comparison or flag: a leaf of a condition.

    Attributes:
        text: Names it in messages.
        term: Gives its truth as 0 or 1, or NaN.
        margin_term: Gives its robustness.
        compares: Whether it holds a comparison, and so can have a finite margin.
    """

    text: str
    term: Term
    margin_term: Term
    compares: bool

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        try:
            values = one_number(evaluate(self.term, frame, self.text), len(frame), self.text)
        except NeedsTransition as missing:
            held = np.full(len(frame), undefined_as.skipped)
            if len(rows := missing.rows_left(len(frame))):
                held[rows] = self.holds(frame.take(rows), undefined_as)
            return held
        return values != 0 if undefined_as.nan else np.abs(values) > 0  # NaN passes the first test only

    def margin(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        try:
            values = one_number(evaluate(self.margin_term, frame, self.text), len(frame), self.text)
        except NeedsTransition as missing:
            margin = np.full(len(frame), np.inf if undefined_as.skipped else -np.inf)
            if len(rows := missing.rows_left(len(frame))):
                margin[rows] = self.margin(frame.take(rows), undefined_as)
            return margin
        # fmin and fmax ignore a NaN operand, so these replace NaN by +inf or -inf and keep every other value.
        if undefined_as.nan:
            return np.fmin(values, np.inf, dtype=float)
        return np.fmax(values, -np.inf, dtype=float)

    @property
    def has_distance(self) -> bool:
        return self.compares

    def encode(self) -> dict[str, Any]:
        return {"text": self.text}

    def __str__(self) -> str:
        return self.text


def parse_expression(text: str) -> ast.expr:
    """Parse a condition or a formula, which may span several lines.

    Returns:
        Its Python syntax tree.

    Raises:
        SpecError: If it is empty or does not parse. The message marks the place.
        LimitError: If it is past ``MAX_LENGTH`` or ``MAX_DEPTH``.
    """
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
            f'==, <=, and, or, not, such as "not terminated and abs(x[0]) <= 1".{_mark_error(line, error)}'
        ) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    return tree


def _mark_error(line: str, error: Exception) -> str:
    """The text around a syntax error, with a caret under it. Python gives no column for an early end."""
    place = (getattr(error, "offset", None) or len(line) + 1) - 1
    first = max(place - _CONTEXT, 0)
    return f"\n  {line[first : place + _CONTEXT]}\n  {' ' * (place - first)}^"


def _compile_set(node: ast.expr, terms: Terms) -> Set:
    """Turn ``and``, ``or`` and ``not`` (or ``&``, ``|`` and ``~``) into set operations on single tests."""
    match node:
        case ast.BoolOp():
            combination = Intersection if isinstance(node.op, ast.And) else Union
            return combination.of(*(_compile_set(value, terms) for value in node.values))
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
            combination = Intersection if isinstance(node.op, ast.BitAnd) else Union
            return combination.of(_compile_set(node.left, terms), _compile_set(node.right, terms))
        case ast.UnaryOp(op=ast.Not() | ast.Invert()):
            return Complement(_compile_set(node.operand, terms))
    return compile_test(node, terms, ast.unparse(node))


def compile_test(node: ast.expr, terms: Terms, text: str) -> Set:
    """Compile one comparison or flag.

    Args:
        node: Its syntax tree.
        terms: The compiler, which records what the test reads.
        text: Names the test in messages.

    Returns:
        The set in which the test is true.

    Raises:
        SpecError: If it is a number and not a test, or uses something that conditions lack.
    """
    term = terms.compile(node)
    if _is_number(node):
        raise SpecError(f"`{text}` is a number, not a test. Compare it, as in `{text} <= 1`.")
    compares = any(isinstance(part, ast.Compare) for part in ast.walk(node))
    return _Test(text, term, compile_margin(node, terms), compares)


def _is_number(node: ast.expr) -> bool:
    """Whether the syntax alone shows a number, as in ``abs(x[0])``. A bare name may be a flag."""
    match node:
        case ast.Call(func=ast.Name(id="prev"), args=[argument]):
            return _is_number(argument)
        case ast.Call(func=ast.Name(id=name)):
            return name not in ("all", "any")
        case ast.UnaryOp(op=op):
            return not isinstance(op, ast.Not)
    return isinstance(node, ast.BinOp)
