"""The log: transitions in memory, and the files that hold them."""

from safegym.transitions.log import Transitions

__all__ = ["Transitions"]
