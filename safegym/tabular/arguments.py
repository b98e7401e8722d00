"""The two kinds of model that the calls take."""

from __future__ import annotations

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
