"""For each elementwise operation: the range of its result, and a line that stays near it.

Every function takes arrays of one shape, or shapes that broadcast. NaN stands for a value that is not known.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from safegym.proofs.symbolic.graph import DOUBLE, Node

ROUNDINGS = 16
"""The error of one operation, in unit roundoffs. Libraries' elementary functions stay within about 8."""
_TANH_CURVATURE = 0.77
"""The largest second derivative of tanh is 4 / (3 √3)."""
_ARCTAN_CURVATURE = 0.65
_LARGEST = {False: 1e150, True: 1e38}
"""Beyond this a number may overflow, by whether it is narrower than float64."""


class Range(NamedTuple):
    low: Any
    high: Any

    @property
    def magnitude(self) -> Any:
        return np.maximum(-self.low, self.high)

    @property
    def middle(self) -> Any:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> Any:
        return (self.high - self.low) / 2


class Line(NamedTuple):
    """The result lies within ``error`` of ``offset`` + Σ slope × operand. A slope of ``None`` is 0."""

    slopes: tuple[Any, ...]
    offset: Any = 0.0
    error: Any = 0.0


class Rule(NamedTuple):
    """How one operation is bounded.

    Attributes:
        bounds: From the operands' ranges to the result's.
        line: From the same to a ``Line``; ``None`` for an operation with jumps, which has only its range.
        rounding: ``"none"``; ``"monotone"`` for one of IEEE 754, whose computed range is that of its computed
            results; ``"relative"`` for a library's function; ``"absolute"`` for one that is also inexact near 0.
    """

    bounds: Callable[..., Range]
    line: Callable[..., Line] | None
    rounding: str


def _is_rounded(node: Node) -> bool:
    return node.kind == "real" and (RULES[node.name].rounding != "none" or node.unit > DOUBLE)


def rounding_error(node: Node, magnitude: Any) -> Any:
    """How far a computed result of this magnitude may be from the true one."""
    if not _is_rounded(node):
        return 0.0
    near_zero = ROUNDINGS * node.unit if RULES[node.name].rounding == "absolute" else underflow(node)
    return ROUNDINGS * node.unit * magnitude + near_zero


def underflow(node: Node) -> float:
    """More than its arithmetic loses by flushing tiny numbers to 0."""
    return 1e-300 if node.unit == DOUBLE else 1e-33


def range_of(node: Node, operands: list[Range]) -> Range:
    """The range of an elementwise node as the real system computes it, given the ranges of its operands."""
    rule = RULES[node.name]
    low, high = rule.bounds(*operands)
    is_repeated_exactly = node.unit == DOUBLE and node.is_literal and rule.rounding == "monotone"
    if is_repeated_exactly or not _is_rounded(node):
        return finite(Range(low, high), node.unit)
    lower = low - rounding_error(node, np.abs(low))
    higher = high + rounding_error(node, np.abs(high))
    if rule.rounding != "absolute":  # rounding keeps a sign, on which a square root may depend
        lower = np.where(low >= 0, np.maximum(lower, 0), lower)
    return finite(Range(lower, higher), node.unit)


def finite(values: Range, unit: float) -> Range:
    """The same range, but unknown at both ends where either is unknown or may overflow."""
    is_known = values.magnitude < _LARGEST[unit > DOUBLE]
    return values if is_known.all() else Range(*(np.where(is_known, end, np.nan) for end in values))


def linear_range(node: Node, row: int, terms: list[Range]) -> Range:
    """The range of one row of a linear node, given that of each number that it reads."""
    *weights, bias = node.values[row]
    used = [weight for weight in (*weights, bias) if weight]
    is_one_rounding = len(used) <= 1 or (len(used) == 2 and all(abs(weight) in (0, 1) for weight in weights))
    is_repeated_exactly = is_one_rounding and node.unit == DOUBLE and node.is_literal
    slack = 0.0 if is_repeated_exactly else linear_roundoff(node)
    low = bias - slack * abs(bias)
    high = bias + slack * abs(bias)
    for weight, term in zip(weights, terms, strict=True):
        if weight or np.isnan(term.low).any():
            least, most = (weight * end for end in (term if weight > 0 else term[::-1]))
            low = low + (least - slack * np.abs(least))
            high = high + (most + slack * np.abs(most))
    return finite(Range(np.asarray(low), np.asarray(high)), node.unit)


def linear_roundoff(node: Node) -> float:
    """γ such that a sum of products, in any order, is off by at most γ Σ |w x| (Higham, 2002, section 3.1).

    It also covers the rounding of the weights, and our own arithmetic in float64.
    """
    terms = node.values.shape[1] + 2
    return float(np.expm1(terms * (node.unit + 2 * DOUBLE)))


def _increasing(function: Callable[[Any], Any], x: Range) -> Range:
    return Range(function(x.low), function(x.high))


def _product(a: Range, b: Range) -> Range:
    corners = a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high
    low = np.minimum(np.minimum(corners[0], corners[1]), np.minimum(corners[2], corners[3]))
    return Range(low, np.maximum(np.maximum(corners[0], corners[1]), np.maximum(corners[2], corners[3])))


def _product_line(a: Range, b: Range) -> Line:
    """a b = b̄ a + ā b − ā b̄ + (a − ā)(b − b̄), where a bar is the middle of a range."""
    return Line((b.middle, a.middle), -a.middle * b.middle, a.radius * b.radius)


def _absolute(x: Range) -> Range:
    return Range(np.maximum(np.maximum(x.low, -x.high), 0), x.magnitude)


def _power(x: Range, exponent: Range) -> Range:
    """x to a constant power p. It is monotone on each side of 0; a fractional power of x < 0 is NaN."""
    p = exponent.low
    ends = x.low**p, x.high**p
    holds_zero = (x.low <= 0) & (x.high >= 0)
    inner = np.where(holds_zero, np.where(p < 0, np.nan, 0.0**p), ends[0])
    return Range(np.minimum(np.minimum(*ends), inner), np.maximum(np.maximum(*ends), inner))


def _power_line(x: Range, exponent: Range) -> Line:
    p = exponent.low
    curvature = _product(_power(x, Range(p - 2, p - 2)), Range(p * (p - 1), p * (p - 1)))
    line = _chord(x, x.low**p, x.high**p, curvature)
    return line._replace(slopes=(*line.slopes, None))


def _sine(x: Range) -> Range:
    ends = np.sin(x.low), np.sin(x.high)
    slack = ROUNDINGS * DOUBLE * (1 + x.magnitude)

    def passes(phase: float) -> Any:
        return np.floor(x.high / (2 * np.pi) - phase + slack) >= x.low / (2 * np.pi) - phase - slack

    return Range(np.where(passes(0.75), -1, np.minimum(*ends)), np.where(passes(0.25), 1, np.maximum(*ends)))


def _chord(x: Range, at_low: Any, at_high: Any, curvature: Range) -> Line:
    """The chord of a smooth f. If f″ ≤ c on a range of width w, then f is at most c w² / 8 below it."""
    width = x.high - x.low
    slope = (at_high - at_low) / np.where(width > 0, width, 1)
    reach = width**2 * (1.001 / 8)  # the curvature was itself rounded
    below = np.maximum(curvature.high, 0) * reach
    above = np.maximum(-curvature.low, 0) * reach
    return Line((slope,), at_low - slope * x.low + (above - below) / 2, (above + below) / 2)


def _smooth(function: Callable[[Any], Any], curvature: Callable[[Range], Range], x: Range) -> Line:
    return _chord(x, function(x.low), function(x.high), curvature(x))


def _tanh_line(x: Range) -> Line:
    """tanh″ = −2 t (1 − t²), where t = tanh x."""
    t = _increasing(np.tanh, x)
    flatness = 2 * (1 - _absolute(t).low ** 2) + 1e-14
    curvature = Range(np.maximum(-t.high * flatness, -_TANH_CURVATURE), np.minimum(-t.low * flatness, _TANH_CURVATURE))
    return _chord(x, t.low, t.high, curvature)


def _arctan_curvature(x: Range) -> Range:
    """arctan″ = −2 x / (1 + x²)²."""
    flatness = 2 / (1 + _absolute(x).low ** 2) ** 2
    return Range(np.maximum(-x.high * flatness, -_ARCTAN_CURVATURE), np.minimum(-x.low * flatness, _ARCTAN_CURVATURE))


def _kinked(function: Callable[[Any], Any], kinks: list[Any], x: Range) -> Line:
    """The chord of a function that is linear between its kinks, which is where it is farthest from that chord."""
    at_low = function(x.low)
    width = x.high - x.low
    slope = (function(x.high) - at_low) / np.where(width > 0, width, 1)
    above = below = 0.0
    for kink in kinks:
        point = np.minimum(np.maximum(kink, x.low), x.high)
        residual = function(point) - at_low - slope * (point - x.low)
        above = np.maximum(above, residual)
        below = np.minimum(below, residual)
    return Line((slope,), at_low - slope * x.low + (above + below) / 2, (above - below) / 2)


def _clipped(values: Any, low: Range, high: Range) -> Any:
    return np.minimum(np.maximum(values, low.low), high.high)


def _clip_line(x: Range, low: Range, high: Range) -> Line:
    kinks = [limit.low for limit in (low, high) if np.isfinite(limit.low).any()]
    line = _kinked(partial(_clipped, low=low, high=high), kinks, x)
    return line._replace(slopes=(*line.slopes, None, None))


def _maximum_line(a: Range, b: Range, difference: Range) -> Line:
    """max(a, b) = b + max(a − b, 0). The difference is an operand, since its range is narrower than a's less b's."""
    slack = ROUNDINGS * DOUBLE * difference.magnitude
    line = _kinked(partial(np.maximum, 0), [0.0], Range(difference.low - slack, difference.high + slack))
    return line._replace(slopes=(line.slopes[0], 1 - line.slopes[0], None))


def _truth(surely: Any, possibly: Any, a: Range, b: Range) -> Range:
    unknown = np.where(np.isnan(a.low) | np.isnan(b.low), np.nan, 0)
    return Range(surely + unknown, possibly + unknown)


def _equal(a: Range, b: Range) -> Range:
    return _truth((a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high), a, b)


def _where(test: Range, a: Range, b: Range) -> Range:
    def chosen(first: Any, second: Any, either: Any) -> Any:
        return np.where(test.low == 1, first, np.where(test.high == 0, second, either + 0 * test.low))

    return Range(chosen(a.low, b.low, np.minimum(a.low, b.low)), chosen(a.high, b.high, np.maximum(a.high, b.high)))


def _where_line(test: Range, a: Range, b: Range) -> Line:
    """The chosen operand. Where the test is undecided there is no line, so that the range is used."""
    return Line((None, test.low, 1 - test.high), 0.0, np.where(test.low == test.high, 0, np.inf))


def _negated(x: Range) -> Range:
    return Range(-x.high, -x.low)


RULES = {
    "add": Rule(lambda a, b: Range(a.low + b.low, a.high + b.high), lambda a, b: Line((1.0, 1.0)), "monotone"),
    "subtract": Rule(lambda a, b: Range(a.low - b.high, a.high - b.low), lambda a, b: Line((1.0, -1.0)), "monotone"),
    "multiply": Rule(_product, _product_line, "monotone"),
    "negative": Rule(_negated, lambda x: Line((-1.0,)), "none"),
    "cast": Rule(lambda x: x, lambda x: Line((1.0,)), "none"),
    "absolute": Rule(_absolute, partial(_kinked, np.abs, [0.0]), "none"),
    "clip": Rule(lambda x, low, high: _increasing(partial(_clipped, low=low, high=high), x), _clip_line, "none"),
    "maximum": Rule(lambda a, b, _: Range(np.maximum(a.low, b.low), np.maximum(a.high, b.high)), _maximum_line, "none"),
    "where": Rule(_where, _where_line, "none"),
    "floor": Rule(partial(_increasing, np.floor), None, "none"),
    "less": Rule(lambda a, b: _truth(a.high < b.low, a.low < b.high, a, b), None, "none"),
    "less_equal": Rule(lambda a, b: _truth(a.high <= b.low, a.low <= b.high, a, b), None, "none"),
    "equal": Rule(_equal, None, "none"),
    "square": Rule(
        lambda x: _increasing(np.square, _absolute(x)), partial(_smooth, np.square, lambda x: Range(2, 2)), "monotone"
    ),
    "sqrt": Rule(
        partial(_increasing, np.sqrt), partial(_smooth, np.sqrt, lambda x: Range(-(x.low**-1.5) / 4, 0)), "monotone"
    ),
    "power": Rule(_power, _power_line, "relative"),
    "exp": Rule(partial(_increasing, np.exp), partial(_smooth, np.exp, partial(_increasing, np.exp)), "relative"),
    "log": Rule(partial(_increasing, np.log), partial(_smooth, np.log, lambda x: Range(-(x.low**-2), 0)), "absolute"),
    "sin": Rule(_sine, partial(_smooth, np.sin, lambda x: _negated(_sine(x))), "absolute"),
    "tanh": Rule(partial(_increasing, np.tanh), _tanh_line, "absolute"),
    "arctan": Rule(partial(_increasing, np.arctan), partial(_smooth, np.arctan, _arctan_curvature), "absolute"),
}
"""The second and third operands of ``clip``, and the second of ``power``, are constants."""


def constant_range(node: Node) -> Range:
    """``(size,)`` its values, and what they become in the narrower arithmetic that reads them."""
    if node.unit == DOUBLE:
        return Range(node.values, node.values)
    with np.errstate(over="ignore"):
        rounded = node.values.astype(np.float32).astype(float)
    rounded = np.where(np.isfinite(rounded), rounded, node.values)
    return Range(np.minimum(node.values, rounded), np.maximum(node.values, rounded))
