"""Affine arithmetic (de Figueiredo and Stolfi, 2004): on each box, a function is a plane plus a bounded error.

The forward pass replaces each operation by a line, and adds up the errors by their absolute values. That sum grows
tenfold with each wide layer. So a backward pass then weighs each operation's own error by its true effect on the
output, as CROWN does (Zhang et al., 2018).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from safegym.proofs.symbolic.graph import DOUBLE, Graph, Node, Operand
from safegym.proofs.symbolic.rules import (
    RULES,
    Line,
    Range,
    constant_range,
    finite,
    linear_range,
    linear_roundoff,
    range_of,
    rounding_error,
    underflow,
)

OWN_ROUNDING = 64 * DOUBLE
"""The relative error of the few float64 operations that make one form from others."""
_CHUNK_NUMBERS = 2**15
"""The numbers of the widest node in one pass, so that its arrays stay in the processor's cache."""
_SMALL_MATRIX = 32
"""A linear map with up to this many weights also gets interval bounds, which keep the sign of a sum of squares."""


class Form(NamedTuple):
    """k numbers on each of n boxes. Each is within ``error`` of ``centre`` + ``jacobian`` (x − the box's centre).

    Attributes:
        centre: ``(k, n)``.
        jacobian: ``(k, d, n)``.
        error: ``(k, n)``.
        low: ``(k, n)`` lower bounds, which may be tighter than the plane gives. NaN where nothing is known.
        high: The upper bounds.
    """

    centre: np.ndarray
    jacobian: np.ndarray
    error: np.ndarray
    low: np.ndarray
    high: np.ndarray


def centres_of(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centres of boxes, and half-widths that reach both ends in spite of rounding."""
    centre = (low + high) / 2
    return centre, np.maximum(high - centre, centre - low) * (1 + OWN_ROUNDING)


def affine_bounds(
    graph: Graph, low: np.ndarray, high: np.ndarray, check_time: Callable[[], None] | None = None
) -> Form:
    """Enclose a graph's output, as the real system computes it, on each of n boxes.

    Args:
        graph: A function of one state.
        low: ``(d, n)`` the boxes' least corners.
        high: Their greatest corners.
        check_time: Is called often, and may raise.
    """
    chunk = max(_CHUNK_NUMBERS // max(node.size for node in graph.nodes), 64)
    forms = []
    for first in range(0, low.shape[1], chunk):
        if check_time is not None:
            check_time()
        with np.errstate(all="ignore"):
            forms.append(_Pass(graph, low[:, first : first + chunk], high[:, first : first + chunk]).output())
    return Form(*(np.concatenate(arrays, axis=-1) for arrays in zip(*forms, strict=True)))


class _Pass:
    """One forward and one backward pass. A constant's arrays have one column, which broadcasts over the boxes."""

    def __init__(self, graph: Graph, low: np.ndarray, high: np.ndarray) -> None:
        self.graph = graph
        self.size, self.count = low.shape
        centre, self.half = centres_of(low, high)
        identity = np.broadcast_to(np.eye(self.size)[:, :, None], (self.size, self.size, self.count))
        self.input = Form(centre, identity, np.zeros_like(centre), low, high)
        self.forms: dict[Node, Form] = {}
        self.own_errors: dict[Node, np.ndarray] = {}
        self.slopes: dict[Node, tuple[Any, ...]] = {}

    def output(self) -> Form:
        for node in self.graph.nodes:
            operands = [self._read(operand) for operand in node.operands]
            if node.name == "input":
                self.forms[node] = self.input
            elif node.name == "constant":
                self.forms[node] = self._constant(node)
            elif node.name == "linear":
                self.forms[node] = self._linear(node, operands[0])
            else:
                self.forms[node] = self._elementwise(node, operands)
        form = Form(*map(self._for_each_box, self._read(self.graph.output)))
        error = np.fmin(form.error, self._weighted_errors() + 1e-11 * form.error)
        return self._narrowed(form.centre, form.jacobian, error, Range(form.low, form.high))

    def _for_each_box(self, array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, (*array.shape[:-1], self.count))

    def _read(self, operand: Operand) -> Form:
        if len(operand) == 1:
            node, positions = operand[0]
            is_whole = len(positions) == node.size and (positions == np.arange(node.size)).all()
            return self.forms[node] if is_whole else Form(*(array[positions] for array in self.forms[node]))
        parts = [[self._for_each_box(array[run.positions]) for array in self.forms[run.node]] for run in operand]
        return Form(*map(np.concatenate, zip(*parts, strict=True)))

    def _constant(self, node: Node) -> Form:
        low, high = (end[:, None] for end in constant_range(node))
        self.own_errors[node] = np.where(high > low, high - low, 0)
        return Form(node.values[:, None], np.zeros((node.size, self.size, 1)), self.own_errors[node], low, high)

    def _extent(self, jacobian: np.ndarray, error: np.ndarray) -> np.ndarray:
        """How far a form strays from its centre."""
        return error + sum(np.abs(jacobian[:, axis]) * self.half[axis] for axis in range(self.size))

    def _narrowed(self, centre: np.ndarray, jacobian: np.ndarray, error: np.ndarray, known: Range | None) -> Form:
        """The form, with the range that both it and ``known`` allow."""
        extent = self._extent(jacobian, error)
        extent += OWN_ROUNDING * (extent + np.abs(centre))
        low = centre - extent
        high = centre + extent
        if known is not None:
            low = np.maximum(low, known.low)
            high = np.minimum(high, known.high)
        return Form(centre, jacobian, error, low, high)

    def _linear(self, node: Node, x: Form) -> Form:
        x = Form(*map(self._for_each_box, x))
        weights = node.values[:, :-1]
        bias = node.values[:, -1:]
        sizes = np.abs(weights)
        largest = np.abs(x.centre) + self._extent(x.jacobian, x.error)
        self.own_errors[node] = linear_roundoff(node) * (sizes @ largest + np.abs(bias)) + underflow(node)
        jacobian = (weights @ x.jacobian.reshape(len(x.centre), -1)).reshape(node.size, self.size, self.count)
        known = None
        if weights.size <= _SMALL_MATRIX:
            terms = [Range(*ends) for ends in zip(x.low, x.high, strict=True)]
            rows = [linear_range(node, row, terms) for row in range(node.size)]
            known = Range(*(np.array([np.broadcast_to(row[end], self.count) for row in rows]) for end in (0, 1)))
        form = self._narrowed(weights @ x.centre + bias, jacobian, sizes @ x.error + self.own_errors[node], known)
        return Form(*form[:3], *finite(Range(form.low, form.high), node.unit))

    def _elementwise(self, node: Node, operands: list[Form]) -> Form:
        ranges = [Range(form.low, form.high) for form in operands]
        result = range_of(node, ranges)
        rule = RULES[node.name]
        line = Line((None,) * len(operands), 0.0, np.inf) if rule.line is None else rule.line(*ranges)
        line = _or_constant(line, operands, result)
        centre = line.offset
        jacobian = np.zeros((node.size, self.size, 1))
        inherited = 0.0
        computed = np.abs(line.offset) + line.error
        for slope, form, known in zip(line.slopes, operands, ranges, strict=True):
            if slope is not None:
                if np.isnan(known.low).any():  # what is not chosen must not make the result unknown
                    form = Form(*map(np.nan_to_num, form))
                    known = Range(form.low, form.high)
                size = np.abs(slope)
                centre = centre + slope * form.centre
                jacobian = jacobian + slope[:, None] * form.jacobian
                inherited = inherited + size * form.error
                computed = computed + size * (np.abs(form.centre) + known.magnitude + form.error)
        own = line.error + OWN_ROUNDING * computed + rounding_error(node, result.magnitude)
        self.own_errors[node] = own
        self.slopes[node] = line.slopes
        centre = centre + 0 * result.low  # unknown stays unknown
        if node.kind != "real":  # whose range must keep its whole ends
            return Form(centre, jacobian, inherited + own, *result)
        return self._narrowed(centre, jacobian, inherited + own, result)

    def _weighted_errors(self) -> np.ndarray:
        """``(k, n)`` Σ over the nodes of |∂ output / ∂ node| × the node's own error, by reverse differentiation."""
        outputs = sum(len(run.positions) for run in self.graph.output)
        adjoints: dict[Node, np.ndarray] = {}

        def pass_on(operand: Operand, adjoint: np.ndarray) -> None:
            for node, positions, part in _by_run(operand, adjoint):
                if node.name == "input" or not self.own_errors[node].any():
                    continue
                if node not in adjoints and np.array_equal(positions, np.arange(node.size)):
                    adjoints[node] = np.array(self._for_each_box(part))
                    continue
                total = adjoints.setdefault(node, np.zeros((node.size, outputs, self.count)))
                for position, row in zip(positions, part, strict=True):
                    total[position] += row

        pass_on(self.graph.output, np.eye(outputs)[:, :, None])
        total = np.zeros((outputs, self.count))
        for node in reversed(self.graph.nodes):
            if (adjoint := adjoints.pop(node, None)) is None:
                continue
            total += np.einsum("kon,kn->on", np.abs(adjoint), self._for_each_box(self.own_errors[node]))
            if node.name == "linear":
                earlier = node.values[:, :-1].T @ adjoint.reshape(node.size, -1)
                pass_on(node.operands[0], earlier.reshape(-1, outputs, self.count))
            for slope, operand in zip(self.slopes.get(node, ()), node.operands, strict=False):
                if slope is not None:
                    pass_on(operand, slope[:, None] * adjoint)
        return total


def _by_run(operand: Operand, rows: np.ndarray) -> Iterator[tuple[Node, np.ndarray, np.ndarray]]:
    first = 0
    for node, positions in operand:
        yield node, positions, rows[first : first + len(positions)]
        first += len(positions)


def _or_constant(line: Line, operands: list[Form], result: Range) -> Line:
    """The line, with ``(k, n)`` slopes; and the middle of the range wherever the line says less than that."""
    slopes = [None if slope is None else np.atleast_2d(slope) for slope in line.slopes]
    if np.isscalar(line.error) and line.error == 0:
        return line._replace(slopes=tuple(slopes))
    pairs = zip(slopes, operands, strict=True)
    inherited = sum(np.abs(slope) * np.nan_to_num(form.error) for slope, form in pairs if slope is not None)
    is_useful = line.error + inherited / 2 <= result.radius
    if is_useful.all():
        return line._replace(slopes=tuple(slopes))
    return Line(
        tuple(None if slope is None else np.where(is_useful, slope, 0) for slope in slopes),
        np.where(is_useful, line.offset, result.middle),
        np.where(is_useful, line.error, result.radius),
    )
