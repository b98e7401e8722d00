"""Estimates from a log: the probability that any policy meets a spec, from every state.

Start at ``model.py``. ``learning`` fits one step of the system, ``solvers`` chain that step over the horizon, and
``episodes`` regresses on whole episodes. ``docs/methods/embedding.md`` describes the method.

Shapes use n for the batch, d for a state's columns, m for an action's, w for those of the spec's memory, and N for the
horizon. A state is *open* while the spec has neither succeeded nor failed there.
"""

from safegym.embedding.classic import Classic
from safegym.embedding.maximal import Maximal
from safegym.embedding.method import Method
from safegym.embedding.model import Model, fit
from safegym.embedding.residual import Residual
from safegym.embedding.safety import Safety

__all__ = ["Classic", "Maximal", "Method", "Model", "Residual", "Safety", "fit"]
