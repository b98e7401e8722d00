"""Estimates: from one log, the reach-avoid probability of any policy from every state."""

from safegym.embedding.classic import Classic
from safegym.embedding.maximal import Maximal
from safegym.embedding.model import Method, Model, fit
from safegym.embedding.residual import Residual
from safegym.embedding.safety import Safety

__all__ = ["Classic", "Maximal", "Method", "Model", "Residual", "Safety", "fit"]
