"""The reachability questions of the Quantitative Verification Benchmark Set (Hartmanns et al., 2019).

Storm builds each instance once and saves it. Both solvers are then given that same file.
"""

from __future__ import annotations

import json
import math
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import stormpy
from scipy import sparse

from safegym.mdp import MDP
from safegym.mdp.choices import choice_arguments
from safegym.mdp.umb import Export

MIN_STATES = 1_000
MAX_PROPERTIES = 3
"""Of a family's reachability properties, the first three are asked."""


class Instance(NamedTuple):
    """A model with values for its constants.

    Attributes:
        family: The name of its folder.
        path: Its JANI file.
        constants: As ``N=3,K=2``.
        states: The published number of states.
        published: The value of each property. ``True`` is a probability of 1.
    """

    family: str
    path: Path
    constants: str
    states: float
    published: dict[str, Any]


def families(folder: Path, max_states: float) -> dict[str, list[Instance]]:
    """For each family in alphabetical order: its smallest instance, its largest, and the one nearest their middle."""
    found = {}
    indexes = [*folder.glob("dtmc/*/index.json"), *folder.glob("mdp/*/index.json")]
    for index in sorted(indexes, key=lambda path: path.parent.name):
        by_size = {each.states: each for each in _instances(index) if MIN_STATES <= each.states <= max_states}
        if by_size:
            middle = math.sqrt(min(by_size) * max(by_size))
            nearest = min(by_size, key=lambda states: abs(math.log(states / middle)))
            found[index.parent.name] = [by_size[states] for states in sorted({min(by_size), nearest, max(by_size)})]
    return found


def _instances(index: Path) -> Iterator[Instance]:
    family = json.loads(index.read_text(encoding="utf-8-sig"), parse_int=float)  # some fractions have 6,000 digits
    names = [each["name"] for each in family["properties"] if each["type"] == "prob-reach"][:MAX_PROPERTIES]
    for file in family["files"]:
        for run in file.get("open-parameter-values", []):
            published = {each["property"]: each["value"] for each in run.get("results", [])}
            published = {name: published[name] for name in names if name in published}
            path = index.parent / file["file"]
            if published and run.get("states") and path.exists():
                values = (f"{each['name']}={str(each['value']).removesuffix('.0')}" for each in run.get("values", []))
                constants = ",".join(values).replace("True", "true").replace("False", "false")
                states = max(each["number"] for each in run["states"])
                yield Instance(index.parent.name, path, constants, states, published)


def built(instance: Instance, cache: Path) -> Path:
    """The file of the built model. For each property it has the labels ``NAME_stay``, and ``NAME_min`` or ``NAME_max``.

    The property asks for the least or the highest probability of reaching the second, by way of the first.
    """
    path = cache / f"{instance.path.stem}-{instance.constants}.umb"
    if path.exists():
        return path
    program, properties = stormpy.parse_jani_model(instance.path)
    properties = [each for each in properties if each.get_name() in instance.published]
    program, properties = stormpy.instantiate_constants(program, instance.constants, properties)
    model = stormpy.build_model(program, options=stormpy.BuilderOptions(properties))
    for each in properties:
        formula = each.get_raw_formula()
        event = formula.subformula
        stay = event.left_subformula if event.is_until_formula else stormpy.logic.BooleanLiteralFormula(True)
        target = event.right_subformula if event.is_until_formula else event.subformula
        direction = "max" if str(formula).startswith("Pmax") else "min"
        for suffix, condition in (("stay", stay), (direction, target)):
            label = f"{each.get_name()}_{suffix}"
            model.labeling.add_label(label)
            model.labeling.set_states(label, stormpy.model_checking(model, condition).get_truth_values_vector())
    options = stormpy.io.UmbExportOptions()
    options.compression = stormpy.io.CompressionMode.NO_COMPRESSION
    cache.mkdir(parents=True, exist_ok=True)
    stormpy.io.export_to_umb(model, path.with_suffix(".part"), options=options)
    return path.with_suffix(".part").rename(path)


class Question(NamedTuple):
    """One property of a built model, for both solvers.

    Attributes:
        name: The property's name.
        kind: ``chain``, ``min`` or ``max``.
        published: Its value at the initial state.
        mdp: Our model. The target is its goal set for ``max``, and its unsafe set otherwise.
        model: Storm's model.
        formula: Storm's property.
    """

    name: str
    kind: str
    published: float
    mdp: MDP
    model: Any
    formula: Any


def questions(instance: Instance, cache: Path) -> Iterator[Question]:
    """The properties of an instance, which is built unless the cache has it."""
    path = built(instance, cache)
    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)  # it warns that the file has no valuations
    model = stormpy.build_model_from_umb(path)
    with tarfile.open(path) as archive:
        export = Export(archive)
        for name, value in instance.published.items():
            direction = "max" if model.labeling.contains_label(f"{name}_max") else "min"
            target = export.labelled(f"{name}_{direction}")
            missed = ~export.labelled(f"{name}_stay") & ~target
            kind = direction if model.is_nondeterministic_model else "chain"
            unsafe, goal = (missed, target) if kind == "max" else (target, ())
            arguments = _arguments(export, target | missed)
            mdp = MDP(**arguments, unsafe=unsafe, goal=goal, initial=export.initial().nonzero()[0])
            formula = stormpy.parse_properties(f'P{direction}=? ["{name}_stay" U "{name}_{direction}"]')[0]
            yield Question(name, kind, _number(value), mdp, model, formula)


def _arguments(export: Export, stops: np.ndarray) -> dict[str, Any]:
    """The arguments of ``MDP``. The states that decide the property only stay put, as after ``MDP.from_jani``."""
    matrix = export.matrix()
    first_choice = export.first_choice()
    owner = np.repeat(np.arange(len(stops)), np.diff(first_choice))
    loops = sparse.csr_array((stops[owner] * 1.0, owner, np.arange(len(owner) + 1)), shape=matrix.shape)
    stopped = sparse.diags_array(~stops[owner] * 1.0) @ matrix + loops
    is_kept = ~stops[owner] | (np.arange(len(owner)) == first_choice[owner])
    first_kept = np.append(0, np.cumsum(is_kept))[first_choice]
    label, label_names = export.choice_labels()
    return choice_arguments(stopped[is_kept], first_kept, label[is_kept], label_names, None)


def _number(value: Any) -> float:
    """A published value, which is a number, a truth value, a fraction or an interval."""
    if not isinstance(value, dict):
        return float(value)
    return value["approx"] if "approx" in value else (value["lower"] + value["upper"]) / 2
