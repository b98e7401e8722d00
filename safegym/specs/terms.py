"""The numbers inside a condition: a syntax tree becomes a function of a frame. Nothing is passed to ``eval``."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from safegym.errors import SafeGymError, SpecError
from safegym.frames import Frame
from safegym.specs.references import Reference

Term = Callable[[Frame], Any]
"""Gives a constant, or an array ``(n, k)``. A truth value is 0 or 1, and NaN where an operand is NaN."""

_ARITHMETIC = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}
COMPARISONS = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_ELEMENTWISE: dict[str, np.ufunc] = {
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "sqrt": np.sqrt,
    "hypot": np.hypot,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "arcsin": np.arcsin,
    "arccos": np.arccos,
    "arctan": np.arctan,
    "arctan2": np.arctan2,
    "degrees": np.degrees,
    "radians": np.radians,
}
"""Functions of numbers, by their name in a condition. Each takes as many arguments as its ufunc."""
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "min": np.min,
    "max": np.max,
    "sum": np.sum,
    "mean": np.mean,
    "norm": np.linalg.norm,
    "all": lambda values, axis, keepdims: np.min(_truth(values), axis=axis, keepdims=keepdims),
    "any": lambda values, axis, keepdims: np.max(_truth(values), axis=axis, keepdims=keepdims),
}
"""Functions from a vector to one number. Each is called as ``f(values, axis=1, keepdims=True)`` on ``(n, k)``."""
_CONSTANTS = {"pi": math.pi, "inf": math.inf}
_FLOAT_LIMIT = 1e308
"""Literals from here up count as infinity, since ``float`` raises on an integer beyond about 1.8e308."""


class Terms:
    """Compiles terms, and notes what they read."""

    extra_functions: tuple[str, ...] = ()
    """Those that a subclass adds."""

    def __init__(self) -> None:
        self.references: list[Reference] = []
        self.sums: dict[str, Term] = {}
        """The term inside each ``total(...)``, by its text. An inner sum comes before the one around it."""

    def compile(self, node: ast.expr) -> Term:
        """Compile an expression, and add what it reads to ``references`` and ``sums``.

        Args:
            node: Its syntax tree.

        Returns:
            A function from a frame of n rows to a constant or an ``(n, k)`` array.

        Raises:
            SpecError: If it uses syntax or a function that conditions lack.
        """
        match node:
            case ast.Constant(value=bool() | int() | float() as value):
                number = float(value) if abs(value) < _FLOAT_LIMIT else math.inf
                return lambda frame: number
            case ast.Name(id=name) if name in _CONSTANTS:
                return lambda frame: _CONSTANTS[name]
            case ast.UnaryOp(op=ast.UAdd()):
                return self.compile(node.operand)
            case ast.UnaryOp(op=ast.USub()):
                return self._apply(np.negative, [node.operand])
            case ast.UnaryOp(op=ast.Not()):
                return self._apply(lambda value: 1 - _truth(value), [node.operand])
            case ast.BinOp(op=op) if type(op) in _ARITHMETIC:
                return self._apply(_ARITHMETIC[type(op)], [node.left, node.right])
            case ast.BoolOp(op=op):
                return self._apply(_python_and if isinstance(op, ast.And) else _python_or, node.values)
            case ast.IfExp():
                return self._apply(_choose, [node.test, node.body, node.orelse])
            case ast.Compare():
                return self._chain(node)
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, node)
            case ast.BinOp(op=ast.BitXor()):
                raise SpecError(f"`{ast.unparse(node)}` uses ^. Write a power as **.")
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()) | ast.UnaryOp(op=ast.Invert()):
                raise SpecError(f"`{ast.unparse(node)}` uses &, | or ~ on a number. Write `and`, `or` and `not`.")
        reference = self.parse_reference(node)
        self.references.append(reference)
        return reference

    def parse_reference(self, node: ast.expr) -> Reference:
        """The value that a name with indices stands for. A subclass may know further names."""
        return Reference.parse(node)

    def _apply(self, function: Callable[..., Any], nodes: list[ast.expr]) -> Term:
        operands = [self.compile(node) for node in nodes]
        return lambda frame: function(*(operand(frame) for operand in operands))

    def _chain(self, node: ast.Compare) -> Term:
        """``a < b < c`` as ``a < b and b < c``. On truth values of 0 and 1, ``and`` is the minimum."""
        sides = [node.left, *node.comparators]
        links = [self._comparison(*link) for link in zip(sides, node.ops, sides[1:], strict=False)]
        return lambda frame: reduce(np.minimum, (link(frame) for link in links))

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Term:
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(right, ast.Tuple | ast.List | ast.Set) or not right.elts:
                raise SpecError(f"`in {ast.unparse(right)}` needs a list of values, such as `in (5, 7)`.")
            inside = isinstance(op, ast.In)
            tests = [self._comparison(left, ast.Eq() if inside else ast.NotEq(), item) for item in right.elts]
            return lambda frame: reduce(np.maximum if inside else np.minimum, (test(frame) for test in tests))
        if type(op) not in COMPARISONS:
            raise SpecError("A condition cannot use `is`. Write == or !=.")
        compare = COMPARISONS[type(op)]
        for word, other in ((left, right), (right, left)):
            if isinstance(word, ast.Constant) and isinstance(word.value, str) and isinstance(op, ast.Eq | ast.NotEq):
                reference = self.parse_reference(other)
                text = word.value
                self.references.append(reference)
                return lambda frame: compare(reference.text_values(frame), text).astype(float)
        return self._apply(lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, compare(a, b)), [left, right])

    def _call(self, name: str, node: ast.Call) -> Term:
        """A call of a function by name. Keywords are never allowed, so a call that has one matches no case."""
        count = 0 if node.keywords else len(node.args)
        if name in _ELEMENTWISE and count == _ELEMENTWISE[name].nin:
            return self._apply(_ELEMENTWISE[name], node.args)
        if name in ("min", "max") and count > 1:
            pairwise = np.minimum if name == "min" else np.maximum
            return self._apply(lambda *values: reduce(pairwise, values), node.args)
        if name in _REDUCTIONS and count == 1:
            reduction = _REDUCTIONS[name]
            return self._apply(lambda values: reduction(np.atleast_2d(values), axis=1, keepdims=True), node.args)
        if name == "total" and count == 1:
            term = self.compile(node.args[0])
            key = ast.unparse(node.args[0])
            self.sums[key] = term
            self.references.append(Reference("total", (key,), ast.unparse(node)))
            return self.references[-1]
        known = [*_ELEMENTWISE, *_REDUCTIONS, "total", *self.extra_functions]
        if name in known:
            raise SpecError(f"`{ast.unparse(node)}` has the wrong number of arguments for {name}.")
        hint = "" if self.extra_functions else " For always, eventually, until, implies and prev, use safegym.Spec."
        raise SpecError(f"A condition has no function {name}. It has: {', '.join(sorted(known))}.{hint}")


def evaluate(term: Term, frame: Frame, text: str) -> np.ndarray:
    """The values of a term, whose ``text`` an error names."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(term(frame))
    except SafeGymError:
        raise
    except ValueError as error:
        raise SpecError(f"`{text}` combines vectors of unequal length: {error}. Check the slices.") from error


def one_number(values: np.ndarray, count: int, text: str) -> np.ndarray:
    """``(count,)`` from the values of a term that must give one number for each state."""
    if values.ndim == 2 and values.shape[1] > 1:
        raise SpecError(
            f"`{text}` gives {values.shape[1]} values for each state. Pick one, as in x[0], "
            "or join them with all(...), any(...) or sum(...)."
        )
    return values[:, 0] if values.shape == (count, 1) else np.broadcast_to(values.ravel()[:1], count)


def _truth(values: Any) -> Any:
    """1 where a value is not 0, and 0 where it is. A NaN stays one, where ``!= 0`` would make it true."""
    return np.abs(np.sign(values))


def _choose(test: Any, if_true: Any, if_false: Any) -> Any:
    """``if_true if test else if_false`` for each row, and NaN where the test is NaN."""
    return np.where(np.isnan(test), np.nan, np.where(test != 0, if_true, if_false))


def _python_and(*values: Any) -> Any:
    return reduce(lambda first, second: _choose(first, second, first), values)


def _python_or(*values: Any) -> Any:
    return reduce(lambda first, second: _choose(first, first, second), values)
