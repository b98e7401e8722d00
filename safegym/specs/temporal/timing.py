"""The terms that only a formula has: ``prev``, ``step``, ``action`` and ``env.name``.

The action taken in x_k is known only on arrival at x_{k+1}. So a term that reads it is *late*: it is rewritten to be
evaluated one step later, with ``action`` as the action that led there, and each of its other values under ``prev``.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable

import numpy as np

from safegym.errors import SpecError
from safegym.specs.references import ActionReference, Reference, is_rooted_at, is_text
from safegym.specs.temporal.formula import OPERATORS
from safegym.specs.terms import Term, Terms


class FormulaTerms(Terms):
    """Compiles terms that ``retimed`` has rewritten."""

    extra_functions = ("prev", *sorted(OPERATORS))

    def __init__(self) -> None:
        super().__init__()
        self.lagged: dict[str, Term] = {}
        """The term inside each ``prev(...)``, by its text."""
        self.reads_step = False

    def compile(self, node: ast.expr) -> Term:
        match node:
            case ast.Name(id="step"):
                self.reads_step = True
                return lambda frame: np.full((len(frame), 1), float(frame.step))
            case ast.Call(func=ast.Name(id="prev"), args=[argument], keywords=[]):
                text = ast.unparse(argument)
                self.lagged[text] = self.compile(argument)
                return Reference("prev", (text,), ast.unparse(node))
            case ast.Call(func=ast.Name(id=name)) if name in OPERATORS:
                raise SpecError(
                    f"`{ast.unparse(node)}` stands where a number must. Join formulas with and, or, not and implies."
                )
        return super().compile(node)

    def parse_reference(self, node: ast.expr) -> Reference:
        if is_rooted_at(node, "action"):
            return ActionReference.parse(node)
        if is_rooted_at(node, "env"):
            return Reference.parse_attribute(node)
        return Reference.parse(node)


def is_late(node: ast.expr) -> bool:
    """Whether it reads the action of its own step."""
    if _is_call(node, "prev") or _is_call(node, "total"):
        return False
    return is_rooted_at(node, "action") or any(map(is_late, _operands(node)))


def retimed(node: ast.expr) -> ast.expr:
    """The term as it is evaluated: one step later if it ``is_late``, and otherwise at its own step."""
    return _one_step_later(node) if is_late(node) else _at_its_step(node)


def _at_its_step(node: ast.expr) -> ast.expr:
    """Rewrite a term that is not late, so that each ``prev`` and ``total`` in it reads values that a monitor has."""
    match node:
        case ast.Call(func=ast.Name(id="prev"), args=[argument], keywords=[]):
            return _one_step_later(argument) if is_late(argument) else _prev(_at_its_step(argument))
        case ast.Call(func=ast.Name(id="total"), args=[argument], keywords=[]):
            _refuse_mixed_sum(node, argument)
            return ast.Call(node.func, [retimed(argument)], [])
        case ast.Subscript(value=ast.Call(func=ast.Name(id="prev"), args=[argument], keywords=[])):
            return _at_its_step(_prev(ast.Subscript(argument, node.slice)))
        case ast.Compare(left=ast.Call(func=ast.Name(id="prev"), args=[argument], keywords=[]), comparators=[right]):
            if all(map(is_text, _operands(right) or [right])):  # memory holds numbers, so it keeps the test's truth
                return _at_its_step(_prev(ast.Compare(argument, node.ops, [right])))
    return _mapped(node, _at_its_step)


def _refuse_mixed_sum(total: ast.expr, term: ast.expr) -> None:
    """Actions are summed over steps 0 to k - 1, and what ``step`` returns over 1 to k. One sum would drop both ends."""
    if is_late(term) and _reads_step_result(term):
        raise SpecError(
            f"`{ast.unparse(total)}` joins the action that leaves a state to the result of the step that reached it, "
            "and so would miss the first action and the last result. Write prev(action) for the action of that step."
        )


def _reads_step_result(node: ast.expr) -> bool:
    """Whether it reads ``reward``, ``terminated`` or ``info``."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):  # info.get(...)
        node = node.func
    is_result = any(is_rooted_at(node, name) for name in ("reward", "terminated", "info"))
    return is_result or any(map(_reads_step_result, _operands(node)))


def _one_step_later(node: ast.expr) -> ast.expr:
    """Rewrite a term to give its value of step k at step k + 1: ``action - x[0]`` becomes ``action - prev(x[0])``."""
    if is_late(node) or isinstance(node, ast.Tuple | ast.List | ast.Set):
        return _mapped(node, _one_step_later)
    return node if _is_constant(node) else _prev(_at_its_step(node))


def _prev(node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("prev"), [node], [])


def _is_call(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == name


def _is_constant(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and node.id in ("pi", "inf")):
        return True
    operands = _operands(node)
    recalls = _is_call(node, "prev") or _is_call(node, "total")
    return bool(operands) and not recalls and all(map(_is_constant, operands))


def _operand_fields(node: ast.expr) -> list[str]:
    """The fields that hold terms. An index, a key and a function's name are none."""
    if isinstance(node, ast.Call):
        return ["args"] if isinstance(node.func, ast.Name) else []
    if isinstance(node, ast.Subscript | ast.Attribute):
        return []
    names = ("left", "right", "operand", "values", "comparators", "test", "body", "orelse", "elts")
    return [name for name in names if name in node._fields]


def _operands(node: ast.expr) -> list[ast.expr]:
    values = [getattr(node, name) for name in _operand_fields(node)]
    return [operand for value in values for operand in (value if isinstance(value, list) else [value])]


def _mapped(node: ast.expr, change: Callable[[ast.expr], ast.expr]) -> ast.expr:
    """A copy of the node with each operand changed."""
    changed = copy.copy(node)
    for name in _operand_fields(node):
        value = getattr(node, name)
        setattr(changed, name, [change(part) for part in value] if isinstance(value, list) else change(value))
    return changed
