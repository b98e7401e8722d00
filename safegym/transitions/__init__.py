"""The log: transitions in memory, and the files that hold them."""

from safegym.transitions.log import LogWarning, Transitions

__all__ = ["LogWarning", "Transitions"]
