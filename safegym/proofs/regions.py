"""Which cells of a grid lie in a set."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from safegym.errors import SpecError
from safegym.frames import Frame, Layout
from safegym.proofs.grid.cells import Grid, joined_faces
from safegym.proofs.purity import pure_graph
from safegym.proofs.symbolic.graph import Graph, Unsupported
from safegym.proofs.symbolic.intervals import interval_bounds
from safegym.specs import Box, Condition, Polytope, Set, Tube
from safegym.specs.conditions import parse_expression
from safegym.specs.references import Reference
from safegym.specs.sets import Complement, Intersection, Predicate, UndefinedAs, Union
from safegym.specs.terms import Terms

_PROBE_LINES = 48
_PROBE_POINTS = 400
_PROBE_REACH = 6
"""A line runs this far in arcsinh of the states' spread, so that it is dense where they are and still goes far."""
_BISECTIONS = 80
"""They end at neighbouring floats, unless a face lies within 1e-8 of 0, in units of the probes' spacing."""


class Membership(NamedTuple):
    """Booleans that broadcast over a grid: all of a cell lies in the set; some of it may."""

    surely: Any
    possibly: Any


class Regions:
    """Decides sets on grids.

    Args:
        layout: Of the states.
        examples: ``(n, d)`` states that span the part of the space where episodes go.
    """

    def __init__(self, layout: Layout, examples: np.ndarray) -> None:
        self._layout = layout
        self._examples = examples
        self._graphs: dict[int, Graph] = {}
        self._faces: dict[int, list[np.ndarray]] = {}

    def membership(self, region: Set, grid: Grid, step: int) -> Membership:
        """Test the cells. One on the set's edge, or where a test may meet a NaN, is possibly but not surely in it."""
        if isinstance(region, Tube):
            return self.membership(region.at(step), grid, step)
        if _is_leaf(region):
            (truth,) = interval_bounds(self.graph(region), grid.columns())
            return Membership(np.asarray(truth.low == 1), np.asarray(truth.high != 0))
        parts = [self.membership(part, grid, step) for part in region.children()]
        if isinstance(region, Complement):
            return Membership(~parts[0].possibly, ~parts[0].surely)
        join = np.logical_or if isinstance(region, Union) else np.logical_and
        return Membership(*(reduce(join, sides) for sides in zip(*parts, strict=True)))

    def faces(self, region: Set, step: int) -> list[np.ndarray]:
        """For each column, edges at which a grid would have no cell across a face of the set that lies along them."""
        if isinstance(region, Tube):
            return self.faces(region.at(step), step)
        if not _is_leaf(region):
            return joined_faces([self.faces(part, step) for part in region.children()], self._layout.size)
        if id(region) not in self._faces:
            size = self._layout.size
            if isinstance(region, Box):
                self._faces[id(region)] = box_faces(*region.bounds(size))
            else:
                self._faces[id(region)] = [self._probed(region, axis) for axis in range(size)]
        return self._faces[id(region)]

    def check(self, region: Set) -> None:
        """Raise ``SpecError`` if some part of the set cannot be bounded."""
        for part in region.walk():
            if _is_leaf(part):
                self.graph(part)

    def graph(self, leaf: Set) -> Graph:
        if id(leaf) not in self._graphs:
            try:
                test = self._test(leaf)
                self._graphs[id(leaf)] = pure_graph(test, test, getattr(leaf, "function", None), self._examples)
            except Unsupported as error:
                raise SpecError(f"The set [{leaf}] {error}") from error
        return self._graphs[id(leaf)]

    def _test(self, leaf: Set) -> Callable[[Any], Any]:
        """From states ``(n, d)`` to ``(n,)`` booleans, in the arithmetic of the set's own ``holds``."""
        if isinstance(leaf, Box):
            low, high = leaf.bounds(self._layout.size)
            return lambda states: np.all((low <= states) & (states <= high), axis=1)
        if isinstance(leaf, Polytope):
            return lambda states: np.all(states @ leaf.A.T <= leaf.b, axis=1)
        if isinstance(leaf, Predicate):
            return lambda states: np.reshape(leaf.function(states.copy()), -1) != 0
        term = _StateTerms(self._layout).compile(parse_expression(str(leaf)))
        return lambda states: np.broadcast_to(term(states), (len(states), 1), subok=True)[:, 0] != 0

    def _probed(self, leaf: Set, axis: int) -> np.ndarray:
        """The places where lines along an axis enter or leave the set, if several lines agree on them."""
        rng = np.random.default_rng(axis)
        column = self._examples[:, axis]
        spread = np.ptp(column) / 2 or np.abs(column).max() or 1.0
        # No two lines are the same, so that they agree only on a face that lies along the other axes.
        through = rng.choice(self._examples, _PROBE_LINES)
        through += 0.01 * (self._examples.std(axis=0) + 1e-6) * rng.standard_normal(through.shape)
        lines = np.repeat(through[:, None], _PROBE_POINTS, axis=1)
        lines[:, :, axis] = np.median(column) + spread * np.sinh(
            np.linspace(-_PROBE_REACH, _PROBE_REACH, _PROBE_POINTS)
        )

        def holds(states: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                return leaf.holds(Frame(states, self._layout), UndefinedAs(skipped=True))

        inside = holds(lines.reshape(-1, self._layout.size)).reshape(_PROBE_LINES, -1)
        line, point = np.nonzero(inside[:, :-1] != inside[:, 1:])
        if not len(line):
            return np.empty(0)
        probes = lines[line, point]
        before = probes[:, axis].copy()
        after = lines[line, point + 1, axis]
        for _ in range(_BISECTIONS):
            probes[:, axis] = (before + after) / 2
            is_before = holds(probes) == inside[line, point]
            before = np.where(is_before, probes[:, axis], before)
            after = np.where(is_before, after, probes[:, axis])
        places, counts = np.unique(after, return_counts=True)
        faces = places[counts > 1]
        # Where a test is not computed exactly, only this sliver around its face is undecided.
        sliver = 1e-12 * (np.abs(faces) + spread)
        return np.concatenate([faces - sliver, faces, faces + sliver])


class _StateTerms(Terms):
    """Compiles a condition into a function of the states ``(n, d)`` themselves."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._positions = Frame(np.arange(layout.size, dtype=float)[None], layout)

    def parse_reference(self, node: ast.expr) -> Any:
        reference = Reference.parse(node)
        if reference.root in ("reward", "info"):
            raise Unsupported(f"reads `{reference.text}`. A proof takes only conditions on the state.")
        values = reference(self._positions)
        if reference.root == "terminated":  # equations never terminate
            return lambda states: values
        return lambda states: states[:, values[0].astype(int)]


def _is_leaf(region: Set) -> bool:
    return not isinstance(region, Condition | Complement | Intersection | Union | Tube)


def box_faces(low: np.ndarray, high: np.ndarray) -> list[np.ndarray]:
    """For each column, the edges of the cell that holds just the floats of a closed box."""
    return list(np.column_stack([low, np.nextafter(high, np.inf)]))
