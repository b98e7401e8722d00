"""Requirements over time, written as text."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import EllipsisType
from typing import Any

import numpy as np

from safegym.errors import LimitError, SpecError
from safegym.frames import Frame, Layout
from safegym.specs.references import ActionReference, NeedsTransition, Reference
from safegym.specs.scope import Recalled, Scope
from safegym.specs.specification import Specification, checked_horizon, example_frame
from safegym.specs.temporal.building import build
from safegym.specs.temporal.core import Delay, Node, children
from safegym.specs.temporal.formula import TEMPORAL, Formula, asks_the_same, parse_formula
from safegym.specs.temporal.lowering import CompiledSpec
from safegym.specs.temporal.monitor import FormulaMonitor
from safegym.specs.temporal.review import FormulaReview
from safegym.specs.terms import evaluate

MAX_CLAUSES = 100
MAX_MEMORY = 20_000
"""The most numbers that the obligations of one episode may take."""
_TERMINATIONS = {
    None: "",
    "success": "; a termination is a success",
    "failure": "; a termination is a failure",
    "end": "; a termination ends the trace",
}


class Spec(Specification):
    """A formula, or several by name, that the trace x_0..x_N must meet at step 0.

    A formula is a condition that may also use ``always``, ``eventually``, ``until``, ``next``, ``implies``, ``prev``,
    ``step``, ``action`` and ``env.name``.

    Example:
        >>> Spec("always(implies(abs(x[2]) > 0.1, eventually(abs(x[2]) < 0.05, within=20)), within=180)", horizon=200)

    Args:
        formula: The text, or a dict of clauses by name, all of which must hold.
        horizon: N, the number of transitions.
        on_termination: Decides an episode that terminates with the verdict open: ``"success"``, ``"failure"``, or
            ``"end"`` to judge the trace as it stands. By default such an episode is undecided.

    Attributes:
        clauses: The tree of each formula, by name. A formula that was given alone is named by its text.

    Raises:
        SpecError: If a formula does not parse, or a window is above the horizon.
        LimitError: If it is past a limit of length, nesting or memory.
    """

    def __init__(
        self, formula: str | Mapping[str, str], horizon: int | None = None, *, on_termination: str | None = None
    ) -> None:
        self.horizon = checked_horizon(horizon)
        if on_termination not in tuple(_TERMINATIONS):
            raise SpecError(f'on_termination is {on_termination!r}. Use "success", "failure" or "end".')
        self.on_termination = on_termination
        self.clauses = _parse_clauses(formula, self.horizon)
        self.formula = _one_line(formula) if isinstance(formula, str) else {k: _one_line(v) for k, v in formula.items()}
        self._compiled = CompiledSpec(self.clauses)
        self._trackers = [build(root, self.horizon, once=True) for root in self._compiled.roots.values()]
        if (width := sum(tracker.width for tracker in self._trackers)) > MAX_MEMORY:
            raise LimitError(
                f"Monitoring the spec takes {width:,} numbers for each episode; the limit is {MAX_MEMORY:,}. "
                "Shorten its windows, or give within= to the inner operators."
            )

    def monitor(self, *, margins: bool = False) -> FormulaMonitor:
        return FormulaMonitor(self._compiled, self._trackers, self.horizon, self.on_termination)

    def review(self, count: int) -> FormulaReview:
        return FormulaReview(self._compiled, self.horizon, self.on_termination, count)

    def check(self, layout: Layout, states: np.ndarray | None = None, action_layout: Layout | None = None) -> None:
        frame = example_frame(layout, states)
        if action_layout is not None:
            frame.action = np.zeros((len(frame), action_layout.size), action_layout.dtype)
        for reference in self.references():
            if reference.root not in ("info", "reward", "total"):
                with suppress(NeedsTransition):
                    reference(frame)
        scope = self._example_scope(frame)
        for signal in self._compiled.signals:
            signal.condition.margin(scope, signal.undefined_as)

    def _example_scope(self, frame: Frame) -> Scope:
        """The frame as if it had come before itself, so that terms under ``prev`` show their sizes."""
        recalled: dict[str, Recalled] = {}
        scope = Scope.of(frame, recalled)
        for text, term in self._compiled.terms.lagged.items():
            with suppress(NeedsTransition):
                values = np.atleast_2d(evaluate(term, scope, text))
                recalled[f"prev({text})"] = Recalled(np.broadcast_to(values, (len(frame), values.shape[1])))
        return scope

    def references(self) -> Iterator[Reference]:
        return iter(self._compiled.terms.references)

    def optimistic(self) -> Spec:
        spec = self.replace()
        spec._compiled = CompiledSpec(self.clauses, optimistic=True)
        spec._trackers = [build(root, self.horizon, once=True) for root in spec._compiled.roots.values()]
        return spec

    @property
    def has_memory(self) -> bool:
        return True

    @property
    def needs_memory(self) -> bool:
        """It does not if each clause asks the same of every step for as long as an episode goes on."""
        is_alone = len(self.clauses) == 1
        return not all(asks_the_same(clause, is_alone=is_alone) for clause in self.clauses.values())

    @property
    def time_varying(self) -> bool:
        """It reads ``step``, or has an ``after`` above 1, whose window the horizon can rule out in advance."""
        return self._compiled.terms.reads_step or any(map(_looks_past_next, self._compiled.roots.values()))

    @property
    def reads_actions(self) -> bool:
        """Whether its monitor needs ``Frame.action``."""
        return any(isinstance(reference, ActionReference) for reference in self.references())

    @property
    def clause_names(self) -> tuple[str, ...]:
        return tuple(self.clauses)

    @property
    def triggers(self) -> tuple[tuple[str, str], ...]:
        return tuple((trigger.clause, trigger.text) for trigger in self._compiled.triggers)

    @property
    def notes(self) -> tuple[str, ...]:
        """A forgotten ``always`` makes a requirement that nearly any agent meets."""
        return tuple(
            f"`{test}` stands outside any always, eventually, until or next, so it is judged at step 0 only. "
            "To require it at every step, put always(...) around its formula."
            for formula in self.clauses.values()
            if (test := _judged_at_start(formula)) is not None
        )

    def replace(
        self,
        *,
        formula: str | Mapping[str, str] | EllipsisType = ...,
        horizon: int | EllipsisType = ...,
        on_termination: str | EllipsisType | None = ...,
    ) -> Spec:
        """A copy with the given arguments of ``Spec`` replaced. Those that are left out keep their values.

        Raises:
            SpecError: If the result is not a valid spec, as when a window is above the new horizon.
        """
        return Spec(
            self.formula if formula is ... else formula,
            self.horizon if horizon is ... else horizon,
            on_termination=self.on_termination if on_termination is ... else on_termination,
        )

    def with_clauses(self, formula: str | Mapping[str, str]) -> Spec:
        """Add requirements, for example to a recipe.

        Args:
            formula: One formula, or a dict of them by name.

        Returns:
            A new spec that requires both its own clauses and these.

        Raises:
            SpecError: If it has a clause of such a name already, or a formula does not parse.
        """
        own = _by_name(self.formula)
        added = _by_name(formula)
        if taken := own.keys() & added.keys():
            raise SpecError(f"The spec has a clause {min(taken)!r} already. Give the new one another name.")
        return self.replace(formula=own | added)

    def encode(self) -> dict[str, Any]:
        return {"formula": copy.copy(self.formula), "horizon": self.horizon, "on_termination": self.on_termination}

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> Spec:
        """Rebuild a spec from the JSON data of ``encode``."""
        return cls(data["formula"], data["horizon"], on_termination=data["on_termination"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec.decode, (self.encode(),)

    def __repr__(self) -> str:
        ending = f", on_termination={self.on_termination!r}" if self.on_termination else ""
        return f"Spec({self.formula!r}, horizon={self.horizon}{ending})"

    def __str__(self) -> str:
        if isinstance(self.formula, str):
            clauses = f"[{self.formula}]"
        else:
            clauses = " and ".join(f"[{name}: {text}]" for name, text in self.formula.items())
        steps = f"{self.horizon} step{'' if self.horizon == 1 else 's'}"
        return f"meet {clauses} over {steps}{_TERMINATIONS[self.on_termination]}"


def _parse_clauses(formula: Any, horizon: int) -> dict[str, Formula]:
    if isinstance(formula, str):
        return {_one_line(formula): parse_formula(formula, horizon)}
    if not isinstance(formula, Mapping) or not formula:
        raise SpecError(
            f'The formula is {formula!r:.80}. Give text, such as "always(not terminated)", or a dict of texts by name.'
        )
    if len(formula) > MAX_CLAUSES:
        raise LimitError(f"The spec has {len(formula):,} clauses; the limit is {MAX_CLAUSES}. Join some with `and`.")
    clauses = {}
    for name, text in formula.items():
        if not (isinstance(name, str) and name.strip() and isinstance(text, str)):
            raise SpecError(f"The clause {name!r}: {text!r:.80} needs a name and a formula, both as text.")
        try:
            clauses[name] = parse_formula(text, horizon)
        except SpecError as error:
            raise SpecError(f"Clause {name!r}: {error}") from None
    return clauses


def _by_name(formula: str | Mapping[str, str]) -> dict[str, str]:
    return {_one_line(formula): formula} if isinstance(formula, str) else dict(formula)


def _one_line(text: str) -> str:
    return " ".join(line.strip() for line in text.strip().splitlines())


def _judged_at_start(formula: Formula) -> Formula | None:
    """The first of its largest parts that have no temporal operator in them or around them."""
    if formula.operator in TEMPORAL:
        return None
    found = [_judged_at_start(operand) for operand in formula.operands]
    if all(part is operand for part, operand in zip(found, formula.operands, strict=True)):
        return formula
    return next(filter(None, found), None)


def _looks_past_next(node: Node) -> bool:
    return (isinstance(node, Delay) and node.steps > 1) or any(map(_looks_past_next, children(node)))
