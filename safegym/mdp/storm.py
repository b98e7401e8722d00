"""An MDP from a model in the PRISM or JANI language. Storm parses it and explores its states."""

from __future__ import annotations

import re
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from safegym.errors import ArgumentError, DataError
from safegym.mdp.choices import choice_arguments, with_labels
from safegym.mdp.model_text import read_model_text
from safegym.mdp.states import SUM_TOLERANCE, States
from safegym.mdp.umb import Export
from safegym.storage import kinds
from safegym.storage.files import PathLike

Constants = str | Mapping[str, Any] | None

_LABEL = re.compile(r'"([^"]*)"')
_QUOTED_OR_NAME = re.compile(r'"[^"]*"|\b[A-Za-z_]\w*')
_BUILT_IN_LABELS = "init", "deadlock"
_SAFE = "safegym_safe"
_GOAL = "safegym_goal"


def read_symbolic(
    path: PathLike, kind: str, constants: Constants, unsafe: str | None, goal: str | None, cost: str | None
) -> dict[str, Any]:
    """Build a model into the keyword arguments of ``MDP``. ``MDP.from_prism`` describes the arguments and the errors.

    ``kind`` is ``kinds.PRISM`` or ``kinds.JANI``.
    """
    found = kinds.kind_of(path, "model")
    if found not in (None, kind, kinds.JSON):
        raise kinds.unsupported(path, str(found), kind.removeprefix("a "), kind)
    with tempfile.TemporaryDirectory() as folder:
        archive_path = Path(folder, "model.umb")
        with _stormpy(path) as stormpy:
            program = _parse(stormpy, path, kind, Path(folder))
            _export(stormpy, _build(stormpy, program, path, constants, unsafe, goal, cost), archive_path)
        with tarfile.open(archive_path) as archive:
            return _arguments(Export(archive), path, cost)


@contextmanager
def _stormpy(path: PathLike) -> Iterator[Any]:
    """The module, with its log switched off: Storm would print each error as well as raise it."""
    try:
        import stormpy
    except ImportError as error:
        raise DataError(
            f"Reading {path} needs stormpy, which is under the GPL ({error}). In safegym's checkout, run: "
            "pip install '.[storm]'"
        ) from error
    level = stormpy.developer.get_log_level()
    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)
    try:
        yield stormpy
    finally:
        stormpy.developer.set_log_level(level)


@contextmanager
def _explained(stormpy: Any, problem: str, remedy: str) -> Iterator[None]:
    """Turn an error of Storm's into a ``DataError``."""
    try:
        yield
    except (RuntimeError, UnicodeError, stormpy.exceptions.StormError) as error:
        cause = re.sub(r"^\w+Exception: ", "", str(error)).strip().rstrip(".")
        raise DataError(f"{problem}. Storm says: {cause:.600}\n{remedy}") from None


def _parse(stormpy: Any, path: PathLike, kind: str, folder: Path) -> Any:
    """Storm's description of a DTMC or an MDP. It reads a copy in plain UTF-8, the only encoding that it knows."""
    copy = folder / "model"
    copy.write_bytes(read_model_text(path).encode())
    with _explained(stormpy, f"Cannot read {path} as {kind}", "Correct the file."):
        if kind == kinds.JANI:
            program = stormpy.parse_jani_model(copy, property_filter=[])[0]
        else:
            program = stormpy.parse_prism_program(copy, prism_compatibility=True, simplify=False)
    if program.model_type.name not in ("DTMC", "MDP"):
        raise DataError(f"{path} is a model of type {program.model_type.name}. Give a DTMC or an MDP.")
    return program


def _build(
    stormpy: Any,
    program: Any,
    path: PathLike,
    constants: Constants,
    unsafe: str | None,
    goal: str | None,
    cost: str | None,
) -> Any:
    """Storm's sparse model, with the labels ``_SAFE`` and ``_GOAL``."""
    conditions = _Conditions(stormpy, program, path)
    is_safe = conditions.text("unsafe", unsafe, holds=False)
    is_goal = conditions.text("goal", goal, holds=True)
    # Storm explores no further than `a U b` is decided, if each side is one expression. Costs go on after an unsafe
    # state, so with costs the unsafe states are left out of the question, and found afterwards.
    is_asked = cost is None or bool(_LABEL.search(is_safe))
    path_formula = f"({is_safe}) U ({is_goal})" if is_asked else f"F ({is_goal})"
    properties = [conditions.parse(text) for text in (f"P=? [{path_formula}]", is_safe, is_goal)]
    program, (question, safe_states, goal_states) = _with_constants(stormpy, program, path, constants, properties)

    options = stormpy.BuilderOptions([question])
    options.set_build_state_valuations()
    options.set_build_choice_labels(program.model_type.name == "MDP")
    options.set_build_all_reward_models(cost is not None)
    options.set_add_out_of_bounds_state()  # or else a variable that leaves its range silently wraps round
    with _explained(stormpy, f"Cannot build {path}", "Correct the model or its constants."):
        model = stormpy.build_model(program, options=options)
        find_safe = _by_labels if is_asked else _by_variables
        for label, find, states in ((_SAFE, find_safe, safe_states), (_GOAL, _by_labels, goal_states)):
            model.labeling.add_label(label)
            model.labeling.set_states(label, find(stormpy, model, states))
    if model.labeling.contains_label("out_of_bounds"):
        options.set_add_out_of_bounds_state(False)
        options.set_exploration_checks()  # which name the update, but also refuse sums that only round to 1
        with _explained(stormpy, f"In {path}, a variable leaves its bounds", "Correct the model or its constants."):
            stormpy.build_model(program, options=options)
        raise DataError(f"In {path}, a variable leaves its bounds. Correct the model or its constants.")
    if cost is not None and cost not in model.reward_models:
        known = ", ".join(map(repr, sorted(model.reward_models))) or "none"
        raise DataError(f"{path} has no reward structure {cost!r}. It has: {known}. Give one of them as the cost.")
    return model


def _by_labels(stormpy: Any, model: Any, condition: Any) -> Any:
    """The bit vector of the states where a condition holds that the model was built for."""
    return stormpy.model_checking(model, condition).get_truth_values_vector()


def _by_variables(stormpy: Any, model: Any, condition: Any) -> Any:
    """The same for any one expression, from the values of the states' variables."""
    expression = condition.get_raw_formula().get_expression()
    variable = expression.manager.declare_boolean_variable(_SAFE)
    transformer = stormpy.developer.storage.ValuationTransformer(model.state_valuations)
    transformer.add_expression(variable, expression)
    return transformer.build(extend=False).get_boolean_values(variable)


class _Conditions:
    """Users' conditions on states, as Storm's formulas. Labels become expressions, at which Storm can stop."""

    def __init__(self, stormpy: Any, program: Any, path: PathLike) -> None:
        self.stormpy = stormpy
        self.program = program
        self.path = path
        self.definitions: dict[Any, Any] = {}
        self.variables: dict[str, str] = {}
        """For each label, the Boolean variable that stands for it."""
        if isinstance(program, stormpy.io.JaniModel):  # its labels are transient Boolean variables already
            for variable in program.global_variables:
                if variable.is_transient and variable.expression_variable.has_boolean_type():
                    self.variables[variable.name] = variable.expression_variable.name
            return
        for label in program.labels:
            variable = program.expression_manager.declare_boolean_variable(f"safegym_label_{label.name}")
            self.variables[label.name] = variable.name
            self.definitions[variable] = label.expression

    def text(self, what: str, condition: str | None, *, holds: bool) -> str:
        """A formula for the states where the argument ``what`` holds, or where it does not."""
        if condition is None:
            condition = "false"
        if not isinstance(condition, str):
            raise ArgumentError(f"{what} is {condition!r:.60}. Give text: an expression, or a label in double quotes.")
        text = _LABEL.sub(self._variable, _QUOTED_OR_NAME.sub(self._quoted, condition))
        if _LABEL.search(text):
            text = f"({text})" if holds else f"!({text})"
        else:
            text = f"({text}) ? {'true : false' if holds else 'false : true'}"  # so that it parses as one expression
        remedy = f"Give a condition on its variables, or a label in double quotes: {self._labels()}."
        with _explained(self.stormpy, f"{what} is {condition!r}, which does not fit {self.path}", remedy):
            self.parse(text)
        return text

    def parse(self, text: str) -> Any:
        """Storm's property for a formula that is made of the results of ``text``."""
        formula = self.stormpy.parse_property(text, self.program).get_raw_formula()
        return self.stormpy.logic.Property("", formula.substitute(self.definitions), set())

    def _quoted(self, word: re.Match[str]) -> str:
        """A shell removes quotes, so a bare name is a label too, unless it is a variable, a constant or a formula."""
        is_label = word[0] in self.variables or word[0] in _BUILT_IN_LABELS
        return f'"{word[0]}"' if is_label and not self.program.expression_manager.has_variable(word[0]) else word[0]

    def _variable(self, label: re.Match[str]) -> str:
        if label[1] in _BUILT_IN_LABELS and label[1] not in self.variables:
            return label[0]
        if label[1] not in self.variables:
            raise DataError(f"{self.path} has no label {label[0]}. Use one of: {self._labels()}.")
        return self.variables[label[1]]

    def _labels(self) -> str:
        return ", ".join(f'"{name}"' for name in (*self.variables, *_BUILT_IN_LABELS))


def _with_constants(
    stormpy: Any, program: Any, path: PathLike, constants: Constants, properties: list[Any]
) -> tuple[Any, list[Any]]:
    """The model and the properties, with a value for every constant."""
    if isinstance(constants, Mapping):
        constants = ",".join(f"{name}={str(value).lower()}" for name, value in constants.items())
    if not isinstance(constants, str | None):
        raise ArgumentError(f"constants is {constants!r:.60}. Give a dict, or text such as 'N=3,p=0.5'.")
    remedy = f"Give a value to each that it leaves open: {', '.join(_open_constants(program)) or 'there are none'}."
    problem = f"The constants {constants!r} do not fit {path}"
    if not constants:  # then the file's own are at fault
        problem = f"Cannot build {path}"
        remedy = "Correct the model."
    with _explained(stormpy, problem, remedy):
        program, properties = stormpy.instantiate_constants(program, constants or "", properties)
    if missing := _open_constants(program):
        example = ",".join(f"{name}=..." for name in missing)
        raise DataError(f"{path} has undefined constants. Give constants='{example}', or --constants in a command.")
    return program, properties


def _open_constants(program: Any) -> list[str]:
    return [constant.name for constant in program.constants if not constant.defined]


def _export(stormpy: Any, model: Any, path: Path) -> None:
    options = stormpy.io.UmbExportOptions()
    options.compression = stormpy.io.CompressionMode.NO_COMPRESSION
    with _explained(stormpy, f"Cannot write the temporary file {path}", "Free some space there, or set TMPDIR."):
        stormpy.io.export_to_umb(model, path, options=options)


def _arguments(export: Export, path: PathLike, cost: str | None) -> dict[str, Any]:
    costs = None if cost is None else export.reward(cost)
    matrix = export.matrix()
    first_choice = export.first_choice()
    names = export.valuations()
    totals = matrix.sum(axis=1)
    if (wrong := np.flatnonzero(~(np.abs(totals - 1) <= SUM_TOLERANCE))).size:
        state = States(export.n_states, names).name(int(first_choice.searchsorted(wrong[0], "right")) - 1)
        raise DataError(f"In {path}, a choice of state {state} sums to {totals[wrong[0]]:.9g}, not to 1. Correct it.")
    arguments = choice_arguments(matrix, first_choice, *export.choice_labels(), costs)
    unsafe = ~export.labelled(_SAFE)
    arguments = with_labels(arguments, unsafe, export.labelled(_GOAL), export.initial(), export.labelled("deadlock"))
    return arguments | {"state_names": names}
