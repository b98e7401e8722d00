"""From the user's formulas to core operators over signals."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safegym.specs.conditions import compile_test
from safegym.specs.sets import Complement, Intersection, Set, UndefinedAs, Union
from safegym.specs.temporal.core import All, Delay, Leaf, Node, Until, negation
from safegym.specs.temporal.formula import Formula
from safegym.specs.temporal.timing import FormulaTerms, is_late, retimed

_MAX_SEPARATE_TESTS = 4
"""A condition with more is one signal, since a review keeps every signal of every step."""


class Signal(NamedTuple):
    """A condition with no temporal operator. If it is ``late``, its value at a frame is that of the step before."""

    text: str
    condition: Set
    undefined_as: UndefinedAs
    late: bool


class StepWindow(NamedTuple):
    """Moves a trigger's path from each step k to the steps k + ``after`` to k + ``within``."""

    after: int
    within: int | None


class ImplicationTrigger(NamedTuple):
    """The condition of an ``implies``.

    Attributes:
        clause: The name of the clause that it is in.
        text: The condition as it was written.
        path: Leads from step 0 to the steps at which it fires. A window moves the steps on, and a formula keeps those
            at which it holds. The last entry is the condition itself.
    """

    clause: str
    text: str
    path: tuple[StepWindow | Node, ...]


class _Context(NamedTuple):
    """Where a subformula stands: in which clause, what its undecidable tests give, and at which steps it matters."""

    clause: str
    undefined_as: UndefinedAs
    path: tuple[StepWindow | Node, ...] = ()

    def negated(self) -> _Context:
        """The context under a ``not``."""
        return self._replace(undefined_as=~self.undefined_as)

    def shifted(self, after: int, within: int | None) -> _Context:
        """The context inside a temporal operator with this window."""
        return self._replace(path=(*self.path, StepWindow(after, within)))

    def given(self, guard: Node) -> _Context:
        """The context of a subformula that matters only at the steps where ``guard`` holds."""
        return self._replace(path=(*self.path, guard))

    def skipping_as(self, value: bool) -> _Context:
        """The context in which a skipped test has this value: true where it must hold, false where it is a goal."""
        return self._replace(undefined_as=self.undefined_as._replace(skipped=value))


class CompiledSpec:
    """The clauses of a spec, ready to be monitored.

    Args:
        clauses: The formulas by name.
        optimistic: Whether a test on a NaN counts in favour of success.

    Attributes:
        roots: The core operator of each clause.
        signals: What the leaves stand for.
        triggers: One for each ``implies``.
        terms: What the signals read and recall.
    """

    def __init__(self, clauses: Mapping[str, Formula], *, optimistic: bool = False) -> None:
        self.terms = FormulaTerms()
        self.signals: list[Signal] = []
        self.triggers: list[ImplicationTrigger] = []
        self._indices: dict[tuple[str, UndefinedAs], int] = {}
        undefined_as = UndefinedAs(skipped=False, nan=optimistic)  # a test that is skipped proves nothing
        self.roots = {name: self._lower(formula, _Context(name, undefined_as)) for name, formula in clauses.items()}

    def _lower(self, formula: Formula, context: _Context) -> Node:
        """The core operators for a formula. On the way, it adds the formula's signals and triggers."""
        if _is_condition(formula) and _is_one_signal(formula):
            self._note_triggers(formula, context)
            return self._leaf(formula, context.undefined_as)
        operands = formula.operands
        match formula.operator:
            case "test":  # it is late, and so skipped at the last step
                return Delay(self._leaf(formula, context.undefined_as), 1, strong=not context.undefined_as.skipped)
            case "not":
                return negation(self._lower(operands[0], context.negated()))
            case "and":
                return self._conjunction(operands, context, negates=False)
            case "or":
                return negation(self._conjunction(operands, context, negates=True))
            case "implies":
                condition = self._lower(operands[0], context.negated())
                triggered = context.given(condition)
                self.triggers.append(ImplicationTrigger(context.clause, str(operands[0]), triggered.path))
                return negation(All((condition, negation(self._lower(operands[1], triggered)))))
            case "next":
                return Delay(self._lower(operands[0], context.shifted(1, 1)), 1, strong=True)
            case "until":
                inside = context.shifted(0, formula.within)
                hold = self._lower(operands[0], inside.skipping_as(True))
                return Until(hold, self._lower(operands[1], inside.skipping_as(False)), formula.within)
            case "always" | "eventually":
                return self._window(formula, context)
        raise NotImplementedError(f"The operator {formula.operator} has no case in CompiledSpec._lower.")

    def _conjunction(self, operands: Sequence[Formula], context: _Context, *, negates: bool) -> Node:
        """The ``and`` of the operands, or of their negations. A condition among them guards the triggers that follow
        it.
        """
        parts = []
        for operand in operands:
            part = self._lower(operand, context)
            parts.append(negation(part) if negates else part)
            if _is_condition(operand):
                context = context.given(parts[-1])
        return All(tuple(parts))

    def _window(self, formula: Formula, context: _Context) -> Node:
        """always(p) is not eventually(not p), and a window that begins later is a delayed one that begins now."""
        is_always = formula.operator == "always"
        inside = context.shifted(formula.after, formula.within).skipping_as(is_always)
        part = self._lower(formula.operands[0], inside)
        length = None if formula.within is None else formula.within - formula.after
        node = negation(Until(None, negation(part), length)) if is_always else Until(None, part, length)
        return Delay(node, formula.after, strong=not is_always) if formula.after else node

    def _note_triggers(self, formula: Formula, context: _Context, guards: tuple[Formula, ...] = ()) -> None:
        """Record each ``implies`` inside a condition that is one signal.

        Its trigger is one signal together with the ``guards``, the tests before it, which may guard a missing key.
        """
        for place, operand in enumerate(formula.operands):
            is_trigger = formula.operator == "implies" and place == 0
            is_negated = is_trigger or formula.operator == "not"
            self._note_triggers(operand, context.negated() if is_negated else context, guards)
            guards = (*guards, _negated(operand) if formula.operator == "or" else operand)
            if is_trigger:
                signal = self._leaf(_all_of(guards), ~context.undefined_as)
                self.triggers.append(ImplicationTrigger(context.clause, str(operand), context.given(signal).path))

    def _leaf(self, formula: Formula, undefined_as: UndefinedAs) -> Leaf:
        """The leaf for a condition. Equal conditions share one signal."""
        key = (str(formula), undefined_as)
        if key not in self._indices:
            self._indices[key] = len(self.signals)
            self.signals.append(Signal(str(formula), self._set(formula), undefined_as, late=not _is_condition(formula)))
        return Leaf(self._indices[key])

    def _set(self, formula: Formula) -> Set:
        """The set of rows at which a formula with no temporal operator holds."""
        parts = [self._set(operand) for operand in formula.operands]
        match formula.operator:
            case "not":
                return Complement(parts[0])
            case "and":
                return Intersection.of(*parts)
            case "or":
                return Union.of(*parts)
            case "implies":
                return Union.of(Complement(parts[0]), parts[1])
        return compile_test(retimed(formula.expression), self.terms, str(formula))


def _is_condition(formula: Formula) -> bool:
    """Whether the frame of its own step decides it."""
    if formula.operator == "test":
        return not is_late(formula.expression)
    return formula.operator in ("not", "and", "or", "implies") and all(map(_is_condition, formula.operands))


def _is_one_signal(condition: Formula) -> bool:
    """Each test of a short condition is a signal that a plot can show, unless one may guard another's missing key."""
    reads_keys = any(
        isinstance(node, ast.Name) and node.id in ("info", "env") for node in ast.walk(condition.expression)
    )
    return condition.operator == "test" or reads_keys or _count_tests(condition) > _MAX_SEPARATE_TESTS


def _count_tests(formula: Formula) -> int:
    return sum(map(_count_tests, formula.operands)) or 1


def _negated(formula: Formula) -> Formula:
    return Formula("not", (formula,), ast.UnaryOp(ast.Not(), formula.expression))


def _all_of(formulas: tuple[Formula, ...]) -> Formula:
    if len(formulas) == 1:
        return formulas[0]
    return Formula("and", formulas, ast.BoolOp(ast.And(), [formula.expression for formula in formulas]))
