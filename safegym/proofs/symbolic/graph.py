"""The graph of operations that a function applies to one state."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from safegym.errors import SafeGymError

DOUBLE = 2.0**-53
SINGLE = 2.0**-24
"""The unit roundoffs of float64 and float32."""

Kind = Literal["truth", "whole", "real"]
"""Truth values are 0 and 1. They and whole numbers are never rounded."""
_SERIALS = itertools.count()


class Unsupported(SafeGymError):
    """A function does something that has no bound here. The message goes on from "The agent", or the like."""


class Run(NamedTuple):
    """Some of the numbers of one node, by their ``(k,)`` positions."""

    node: Node
    positions: np.ndarray


Operand = tuple[Run, ...]
"""A vector: the numbers of its runs, one after the other."""


@dataclass(eq=False)
class Node:
    """One operation, which gives a vector.

    Attributes:
        name: ``"input"``, ``"constant"``, ``"linear"``, or a key of ``rules.RULES``, which acts on each number.
        size: The length of its vector.
        operands: What it reads.
        unit: The unit roundoff of the arithmetic in which the real system computes it.
        kind: What its numbers are.
        values: ``(size,)`` those of a constant, or ``(size, k + 1)`` the weights of a linear map, with the bias last.
        is_literal: Whether the real system performs this very operation, and not a function that is defined by it.
        serial: Grows with each new node, so a node comes after all that it reads.
    """

    name: str
    size: int
    operands: tuple[Operand, ...] = ()
    unit: float = DOUBLE
    kind: Kind = "real"
    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    is_literal: bool = True
    serial: int = field(default_factory=lambda: next(_SERIALS))

    @property
    def sources(self) -> list[Node]:
        return [run.node for operand in self.operands for run in operand]


def ancestors(nodes: Sequence[Node], after: int = -1) -> list[Node]:
    """The nodes and all that they read, in the order of evaluation. Only those with a serial above ``after``."""
    found = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.serial > after and node not in found:
            found.add(node)
            pending += node.sources
    return sorted(found, key=lambda node: node.serial)


@dataclass(frozen=True)
class Graph:
    """A function of one state.

    Attributes:
        nodes: All that ``output`` depends on, in the order of evaluation.
        output: Its result.
    """

    nodes: list[Node]
    output: Operand

    @classmethod
    def of(cls, output: Operand) -> Graph:
        return cls(ancestors([run.node for run in output]), output)

    def matches(self, other: Graph) -> bool:
        """Whether both have the same operations, with the same constants."""
        return len(self.nodes) == len(other.nodes) and all(
            ours.name == theirs.name and np.array_equal(ours.values, theirs.values, equal_nan=True)
            for ours, theirs in zip(self.nodes, other.nodes, strict=True)
        )
