"""Interval arithmetic over a whole grid of cells at once, as sets need it.

Each number of the graph is an array that broadcasts over the grid, so one that reads a single column costs only that
column's cells. In float64 it repeats the real arithmetic, so a cell that ends exactly on a set's face is decided.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from safegym.proofs.symbolic.graph import Graph, Node, Operand
from safegym.proofs.symbolic.rules import Range, constant_range, linear_range, range_of


def interval_bounds(graph: Graph, columns: Sequence[Range]) -> list[Range]:
    """Bound each number of a graph's output.

    Args:
        graph: A function of one state.
        columns: For each column of the state, its least and greatest values. The arrays must broadcast together.
    """
    found: dict[Node, list[Range]] = {}

    def read(operand: Operand) -> list[Range]:
        return [found[run.node][position] for run in operand for position in run.positions]

    with np.errstate(all="ignore"):
        for node in graph.nodes:
            operands = [read(operand) for operand in node.operands]
            if node.name == "input":
                found[node] = list(columns)
            elif node.name == "constant":
                found[node] = [Range(*ends) for ends in zip(*constant_range(node), strict=True)]
            elif node.name == "linear":
                found[node] = [linear_range(node, row, operands[0]) for row in range(node.size)]
            else:
                found[node] = [range_of(node, list(each)) for each in zip(*operands, strict=True)]
    return read(graph.output)
