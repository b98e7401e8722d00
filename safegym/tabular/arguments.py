"""Checks of the arguments that several calls share."""

from __future__ import annotations

from numbers import Real
from typing import Any

from safegym.errors import ArgumentError
from safegym.mdp import MDP
from safegym.tabular.learning.model import LearnedMDP

Model = MDP | LearnedMDP


def model(mdp: Any) -> Model:
    if not isinstance(mdp, MDP | LearnedMDP):
        raise ArgumentError(f"The model is {mdp!r:.60}. Give a tabular.MDP; MDP.from_env reads an environment.")
    return mdp


def known(mdp: Any, what: str) -> MDP:
    if isinstance(found := model(mdp), LearnedMDP):
        raise ArgumentError(f"{what} needs known probabilities. For a learned model, use safety_bounds.")
    return found


def probability(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} is {value!r}. Give a probability from 0 to 1.")
    return float(value)


def level(confidence: Any) -> float:
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise ArgumentError(f"confidence is {confidence!r}. Give a number between 0 and 1, such as 0.95.")
    return float(confidence)
