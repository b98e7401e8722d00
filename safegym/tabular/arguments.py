"""The two kinds of model that the calls take."""

from __future__ import annotations

from typing import Any

from safegym.errors import ArgumentError
from safegym.mdp import MDP
from safegym.tabular.interval_mdp.model import LearnedMDP

Model = MDP | LearnedMDP


def model(mdp: Any) -> Model:
    """Return ``mdp`` if it is a known or a learned model, and otherwise raise ``ArgumentError``."""
    if not isinstance(mdp, MDP | LearnedMDP):
        raise ArgumentError(f"The model is {mdp!r:.60}. Give a tabular.MDP; MDP.from_env reads an environment.")
    return mdp


def known(mdp: Any, what: str) -> MDP:
    """Return ``mdp`` if its probabilities are known, and otherwise raise an ``ArgumentError`` that names ``what``."""
    if isinstance(found := model(mdp), LearnedMDP):
        raise ArgumentError(f"{what} needs known probabilities. For a learned model, use safety_bounds.")
    return found
