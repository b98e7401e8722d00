"""How far a test is from changing its truth: its robustness in signal temporal logic (Donzé and Maler, 2010)."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from safegym.specs.references import is_text
from safegym.specs.sets import signed
from safegym.specs.terms import COMPARISONS, Term, Terms


def compile_margin(node: ast.expr, terms: Terms) -> Term:
    """Compile the robustness ρ of a test (Donzé and Maler, 2010).

    ρ(a <= b) = b - a, ρ(a == b) = -|a - b| and ρ(a != b) = |a - b|. A chain and ``all`` take the minimum; ``in`` and
    ``any`` take the maximum. A flag and a comparison of text have no distance, so their ρ is ±infinity.

    Args:
        node: The syntax tree of one comparison or flag.
        terms: Compiles its operands.

    Returns:
        A term that is above 0 where the test is true, below 0 where it is false, and NaN where it is undefined.
    """
    match node:
        case ast.Compare(left=left, ops=[ast.In() | ast.NotIn() as op], comparators=[right]) if _lists_numbers(right):
            inside = isinstance(op, ast.In)
            equality = ast.Eq() if inside else ast.NotEq()
            links = [_comparison(left, equality, item, terms) for item in _items(right)]
            return _joined(np.maximum if inside else np.minimum, links)
        case ast.Compare() if _compares_numbers(node):
            sides = [node.left, *node.comparators]
            links = [_comparison(a, op, b, terms) for a, op, b in zip(sides, node.ops, sides[1:], strict=False)]
            return _joined(np.minimum, links)
        case ast.Call(func=ast.Name(id="all" | "any" as name), args=[argument], keywords=[]):
            each = compile_margin(argument, terms)
            reduction = np.min if name == "all" else np.max
            return lambda frame: reduction(np.atleast_2d(each(frame)), axis=1, keepdims=True)
    flag = terms.compile(node)
    # |sign| is 1 for true and 0 for false, which gives +inf and -inf. A NaN stays one.
    return lambda frame: (np.abs(np.sign(flag(frame))) - 0.5) * np.inf


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr, terms: Terms) -> Term:
    compare = COMPARISONS[type(op)]
    left_term = terms.compile(left)
    right_term = terms.compile(right)

    def margin(frame: Any) -> np.ndarray:
        a = left_term(frame)
        b = right_term(frame)
        distance = np.subtract(a, b, dtype=float)
        if np.isnan(distance).any():
            distance = np.where(a == b, 0.0, distance)  # inf - inf
        return signed(compare(a, b), distance)

    return margin


def _joined(join: Callable[[Any, Any], Any], links: list[Term]) -> Term:
    if len(links) == 1:
        return links[0]
    return lambda frame: reduce(join, (link(frame) for link in links))


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else []


def _lists_numbers(node: ast.expr) -> bool:
    return bool(_items(node)) and not any(map(is_text, _items(node)))


def _compares_numbers(node: ast.Compare) -> bool:
    return all(type(op) in COMPARISONS for op in node.ops) and not any(map(is_text, [node.left, *node.comparators]))
