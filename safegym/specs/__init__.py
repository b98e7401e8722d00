"""The question: which states are safe, which are the target, and for how long."""

from safegym.specs.conditions import Condition
from safegym.specs.monitor import Monitor
from safegym.specs.reach_avoid import MAX_HORIZON, Outcome, ReachAvoid
from safegym.specs.sets import Set, SetLike, Tube, as_set
from safegym.specs.shapes import Box, Polytope

__all__ = [
    "MAX_HORIZON",
    "Box",
    "Condition",
    "Monitor",
    "Outcome",
    "Polytope",
    "ReachAvoid",
    "Set",
    "SetLike",
    "Tube",
    "as_set",
]
