"""Tests that compare a term with a constant, whose margin therefore gives the term's value."""

from __future__ import annotations

import ast
from typing import NamedTuple

import numpy as np

from safegym.errors import SafeGymError
from safegym.frames import Frame, Layout
from safegym.specs.conditions import parse_expression
from safegym.specs.terms import Terms, evaluate


class Threshold(NamedTuple):
    """The test that ``term`` is below ``limit``, or above it unless ``is_upper``."""

    term: str
    limit: float
    is_upper: bool

    def values(self, margins: np.ndarray) -> np.ndarray:
        """Recover the term from the test's margins: ``limit - margin`` for an upper limit, else ``limit + margin``.

        Returns:
            An array of the shape of ``margins``, with NaN where the test was skipped or met a NaN.
        """
        finite = np.where(np.isfinite(margins), margins, np.nan)
        return self.limit - finite if self.is_upper else self.limit + finite


def as_threshold(text: str) -> Threshold | None:
    """Recognise a test such as ``abs(x[2]) < 0.2``, so that a plot can show the term against its limit.

    Returns:
        The threshold, or ``None`` unless the text is one inequality between a term and a finite constant.
    """
    try:
        test = parse_expression(text)
    except SafeGymError:
        return None
    match test:
        case ast.Compare(left=left, ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as op], comparators=[right]):
            is_less = isinstance(op, ast.Lt | ast.LtE)
            if (limit := _constant(right)) is not None:
                return Threshold(ast.unparse(left), limit, is_less)
            if (limit := _constant(left)) is not None:
                return Threshold(ast.unparse(right), limit, not is_less)
    return None


def _constant(node: ast.expr) -> float | None:
    terms = Terms()
    try:
        term = terms.compile(node)
    except SafeGymError:  # such as prev(...), which only a formula has
        return None
    if terms.references:
        return None
    value = evaluate(term, Frame(np.zeros((1, 1)), Layout.plain(1)), ast.unparse(node)).item()
    return value if np.isfinite(value) else None
