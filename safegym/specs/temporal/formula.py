"""A formula as the user wrote it, as a tree."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from safegym.errors import SpecError
from safegym.specs.conditions import parse_expression

_OPERATORS = {
    "always": (1, ("after", "within"), "always(p, after=0, within=20)"),
    "eventually": (1, ("after", "within"), "eventually(p, after=0, within=20)"),
    "until": (2, ("within",), "until(p, q, within=20)"),
    "next": (1, (), "next(p)"),
    "implies": (2, (), "implies(p, q)"),
}
"""For each: its number of operands, its keywords, and an example."""
OPERATORS = frozenset(_OPERATORS)
TEMPORAL = OPERATORS - {"implies"}
"""The operators that look at other steps than their own."""


@dataclass(frozen=True)
class Formula:
    """One node of the tree.

    Attributes:
        operator: ``"test"``, ``"not"``, ``"and"``, ``"or"``, or one of ``OPERATORS``.
        operands: None for a test.
        expression: The Python syntax tree of this node.
        after: The first step of a window, counted from the step at which it is judged.
        within: Its last step, or ``None`` for no bound.
    """

    operator: str
    operands: tuple[Formula, ...]
    expression: ast.expr
    after: int = 0
    within: int | None = None

    def __str__(self) -> str:
        return ast.unparse(self.expression)


def parse_formula(text: str, horizon: int) -> Formula:
    """The tree of a formula.

    Raises:
        SpecError: If it does not parse, or a window does not fit the horizon.
        LimitError: If it is too long, or nests too deeply.
    """
    return _formula(parse_expression(text), horizon)


def _formula(node: ast.expr, horizon: int) -> Formula:
    def with_operands(operator: str, operands: list[ast.expr], after: int = 0, within: int | None = None) -> Formula:
        return Formula(operator, tuple(_formula(operand, horizon) for operand in operands), node, after, within)

    match node:
        case ast.BoolOp():
            return with_operands("and" if isinstance(node.op, ast.And) else "or", node.values)
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
            return with_operands("and" if isinstance(node.op, ast.BitAnd) else "or", [node.left, node.right])
        case ast.UnaryOp(op=ast.Not() | ast.Invert()):
            return with_operands("not", [node.operand])
        case ast.Call(func=ast.Name(id=name)) if name in _OPERATORS:
            return with_operands(name, node.args, *_window(name, node, horizon))
    return with_operands("test", [])


def _window(name: str, node: ast.Call, horizon: int) -> tuple[int, int | None]:
    """``after`` and ``within`` of an operator's call, whose arguments are checked."""
    count, keywords, example = _OPERATORS[name]
    text = ast.unparse(node)
    given = [keyword.arg for keyword in node.keywords]
    if len(node.args) != count or not set(given) <= set(keywords) or len(set(given)) < len(given):
        raise SpecError(f"`{text}` has the wrong arguments for {name}. Write it as {example}.")
    steps = {}
    for keyword in node.keywords:
        value = keyword.value.value if isinstance(keyword.value, ast.Constant) else None
        if type(value) is not int:
            raise SpecError(f"In `{text}`, {ast.unparse(keyword)} is no number of steps. Give a whole one, 0 or more.")
        if value > horizon:
            raise SpecError(
                f"In `{text}`, {keyword.arg}={value} is above the horizon of {horizon}. Lower it, or raise the horizon."
            )
        steps[keyword.arg] = value
    after = steps.get("after", 0)
    within = steps.get("within")
    if within is not None and after > within:
        raise SpecError(f"In `{text}`, the window is empty: both ends count from the same step. Give after <= within.")
    return after, within


def asks_the_same(clause: Formula, *, is_alone: bool) -> bool:
    """Whether a clause asks the same of each step, whatever came before, until its episode is decided or ends.

    Args:
        clause: A whole clause.
        is_alone: Whether it is the spec's only one, so that meeting it decides the episode.
    """
    names = {node.id for node in ast.walk(clause.expression) if isinstance(node, ast.Name)}
    if clause.operator == "and":
        return all(asks_the_same(part, is_alone=False) for part in clause.operands)
    if names & {"prev", "total", "step"} or clause.after or clause.within is not None:
        return False
    if any(map(_is_temporal, clause.operands)):
        return False
    if clause.operator in ("eventually", "until"):
        goal = clause.operands[-1]
        return is_alone or "terminated" in map(str, goal.operands if goal.operator == "and" else [goal])
    return clause.operator != "next"


def _is_temporal(formula: Formula) -> bool:
    return formula.operator in TEMPORAL or any(map(_is_temporal, formula.operands))
