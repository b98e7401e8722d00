"""Sets written as text, in a subset of Python that keeps Python's meaning over a batch."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.errors import LimitError, SafeGymError, SpecError
from safegym.frames import Frame
from safegym.specs.references import OnlyStepsHaveIt
from safegym.specs.sets import Complement, Doubt, Intersection, Set, Union
from safegym.specs.terms import Term, Terms

MAX_LENGTH = 20_000
MAX_DEPTH = 100


class Condition(Set):
    """The states and steps for which a text such as ``"not terminated and abs(x[0]) <= 1"`` is true."""

    def __init__(self, text: str) -> None:
        self.text = " ".join(line.strip() for line in text.strip().splitlines())
        terms = Terms()
        self._set = _logic(_parse(text), terms)
        self.references, self.sums = terms.references, terms.sums

    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        return self._set.holds(frame, doubt)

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

    def holds(self, frame: Frame, doubt: Doubt) -> np.ndarray:
        try:
            values = one_number(self.term, frame, self.text)
        except OnlyStepsHaveIt as lack:
            held = np.full(len(frame), doubt.skipped)
            if lack.present is not None and 0 < len(rows := np.flatnonzero(lack.present)) < len(frame):
                held[rows] = self.holds(frame.take(rows), doubt)
            return held
        return values != 0 if doubt.undefined else np.abs(values) > 0  # NaN passes the first test only

    def encode(self) -> dict[str, Any]:
        return {"text": self.text}

    def __str__(self) -> str:
        return self.text


def one_number(term: Term, frame: Frame, text: str) -> np.ndarray:
    """``(n,)`` values of a term that must give one number for each state."""
    try:
        with np.errstate(all="ignore"):
            values = np.asarray(term(frame))
    except SafeGymError:
        raise
    except ValueError as error:
        raise SpecError(f"`{text}` combines vectors of unequal length: {error}. Check the slices.") from error
    if values.ndim == 2 and values.shape[1] > 1:
        raise SpecError(
            f"`{text}` gives {values.shape[1]} values for each state. Pick one, as in x[0], "
            "or join them with all(...), any(...) or sum(...)."
        )
    return values[:, 0] if values.shape == (len(frame), 1) else np.broadcast_to(values.ravel()[:1], len(frame))


def _parse(text: str) -> ast.expr:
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
            '==, <=, and, or, not, such as "not terminated and abs(x[0]) <= 1".'
        ) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    return tree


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
    term = terms.compile(node)
    arithmetic = isinstance(node, ast.BinOp | ast.UnaryOp)
    numeric_call = isinstance(node, ast.Call) and getattr(node.func, "id", "all") not in ("all", "any")
    if arithmetic or numeric_call:
        raise SpecError(f"`{ast.unparse(node)}` is a number, not a test. Compare it, as in `{ast.unparse(node)} <= 1`.")
    return _Test(ast.unparse(node), term)
