"""Specifications: what counts as a successful episode, and the monitors that judge episodes by it.

``ReachAvoid`` is built from sets (``sets``, ``shapes``) and from conditions as text (``conditions``, which compiles
``terms`` and ``references``). ``Spec`` adds temporal operators (``temporal``). Shapes are written with n for the
episodes of a batch and d for the numbers of a state. x_k is the state after k steps.
"""

from safegym.specs.conditions import Condition
from safegym.specs.monitor import Monitor, Outcome, Reading
from safegym.specs.reach_avoid import ReachAvoid
from safegym.specs.review import Findings, Review, Violation
from safegym.specs.sets import Set, SetLike, Tube, as_set
from safegym.specs.shapes import Box, Polytope
from safegym.specs.specification import MAX_HORIZON, Specification
from safegym.specs.stored import decode_spec
from safegym.specs.temporal.spec import Spec

__all__ = [
    "MAX_HORIZON",
    "Box",
    "Condition",
    "Findings",
    "Monitor",
    "Outcome",
    "Polytope",
    "ReachAvoid",
    "Reading",
    "Review",
    "Set",
    "SetLike",
    "Spec",
    "Specification",
    "Tube",
    "Violation",
    "as_set",
    "decode_spec",
]
