"""The table: a finite MDP, from arrays, an environment, a text map, a file, or PRISM or JANI."""

from safegym.mdp.grid import Grid
from safegym.mdp.model import MDP
from safegym.mdp.states import States

__all__ = ["MDP", "Grid", "States"]
