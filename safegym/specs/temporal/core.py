"""The five operators to which every formula is reduced. Skipped tests and NaN are decided in the leaves."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Leaf:
    """The signal with this index."""

    index: int


@dataclass(frozen=True)
class Not:
    """``part`` does not hold. ``always(p)`` is ``Not(Until(None, Not(p), within))``."""

    part: Node


@dataclass(frozen=True)
class All:
    """The conjunction of ``parts``. ``p or q`` is ``Not(All((Not(p), Not(q))))``."""

    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Delay:
    """``part`` holds ``steps`` later. If the trace has no such step, this is false when ``strong``, and else true."""

    part: Node
    steps: int
    strong: bool


@dataclass(frozen=True)
class Until:
    """``goal`` holds now or up to ``within`` steps later, and ``hold``, if there is one, at each step before that."""

    hold: Node | None
    goal: Node
    within: int | None


Node = Leaf | Not | All | Delay | Until


def negation(node: Node) -> Node:
    """``not node``, with a double negation removed."""
    return node.part if isinstance(node, Not) else Not(node)


def children(node: Node) -> tuple[Node, ...]:
    """The operands of a node; none for a leaf."""
    match node:
        case Not() | Delay():
            return (node.part,)
        case All():
            return node.parts
        case Until():
            return (node.goal,) if node.hold is None else (node.hold, node.goal)
    return ()


def is_immediate(node: Node) -> bool:
    """Whether it has no temporal operator."""
    return not isinstance(node, Delay | Until) and all(map(is_immediate, children(node)))


def lookahead(node: Node) -> float:
    """The most steps after its own that its value can depend on."""
    own: float = 0
    if isinstance(node, Delay):
        own = node.steps
    elif isinstance(node, Until):
        own = math.inf if node.within is None else node.within
    return own + max(map(lookahead, children(node)), default=0)


def leaves(node: Node) -> list[int]:
    """The indices of its signals, each once."""
    if isinstance(node, Leaf):
        return [node.index]
    return list(dict.fromkeys(index for child in children(node) for index in leaves(child)))
