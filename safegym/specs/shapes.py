"""Boxes and polytopes. Both are closed."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.errors import SpecError
from safegym.frames import Frame
from safegym.specs.sets import Set, UndefinedAs, signed
from safegym.storage.json_text import listed

_MAX_FACE_TERMS = 6
"""A face with more non-zero coefficients is named by its number in messages."""
_MAX_BOUNDS_SHOWN = 12
"""Longer lists of bounds are printed with an ellipsis."""


class Box(Set):
    """The states with ``low <= x <= high``.

    Args:
        low: ``(d,)`` lower bounds, or one number for every column. A bound may be infinite.
        high: The upper bounds, likewise.

    Raises:
        SpecError: If the lengths differ, a bound is NaN, or a lower bound is above its upper bound.
    """

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        try:
            self.low, self.high = np.broadcast_arrays(np.array(low, dtype=float), np.array(high, dtype=float))
        except (TypeError, ValueError) as error:
            raise SpecError(f"A Box takes two numbers or two lists of equal length: {error}") from error
        if not (self.low <= self.high).all():
            raise SpecError(f"{self} has a low bound above its high bound, or a NaN. Give low first.")

    def bounds(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper bounds, each ``(size,)``, for states of ``size`` numbers.

        Raises:
            SpecError: If the box has another number of dimensions.
        """
        if self.low.ndim and self.low.size != size:
            raise SpecError(
                f"The box has {self.low.size} dimensions and the state has {size}. "
                "Give a bound for each; use inf for a column that is free."
            )
        return np.broadcast_to(self.low.ravel(), size), np.broadcast_to(self.high.ravel(), size)

    def _comparable(self, frame: Frame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The low bounds, the ``(n, d)`` states and the high bounds, in the precision in which they are compared."""
        states = frame.states
        layout = frame.layout
        low, high = self.bounds(states.shape[1])
        if states.dtype.kind == "f":  # float32(0.1) must lie in a box that ends at 0.1
            with np.errstate(over="ignore"):
                low = low.astype(states.dtype)
                high = high.astype(states.dtype)
                if layout.nested:  # each part has its own precision, as in a condition
                    low, high, states = (layout.rounded(part) for part in (low[None], high[None], states))
        return low, states, high

    def _sides(self, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        """``(n, d)`` booleans: where the low bounds hold, and where the high ones do."""
        low, states, high = self._comparable(frame)
        return low <= states, states <= high

    def margin(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        """``(n,)`` values of min_i min(x_i - low_i, high_i - x_i)."""
        low, states, high = self._comparable(frame)
        columns = np.ascontiguousarray(states.T, float)  # NumPy is slow to reduce over a short last axis
        slack = np.minimum(columns - low.reshape(-1, 1), high.reshape(-1, 1) - columns).min(axis=0)
        return signed(slack >= 0, slack)

    @property
    def has_distance(self) -> bool:
        return True

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return np.logical_and.reduce(np.logical_and(*self._sides(frame)), axis=1)

    def violated_constraints(self, frame: Frame) -> list[str]:
        size = frame.layout.size
        names = frame.layout.column_names()
        # The sides are numbered with the d lower bounds first, and then the d upper ones.
        limits = np.concatenate(self.bounds(size))
        sides = np.hstack(self._sides(frame)).argmin(axis=1).tolist()
        texts = {}
        for side in set(sides):
            relation = "<=" if side >= size else ">="
            texts[side] = f"{names[side % size]} {relation} {limits[side]:g}"
        return [texts[side] for side in sides]

    def encode(self) -> dict[str, Any]:
        return {"box": [listed(self.low), listed(self.high)]}

    def __str__(self) -> str:
        return f"Box({_short(self.low)}, {_short(self.high)})"


class Polytope(Set):
    """The states with ``A x <= b``.

    Args:
        A: ``(faces, d)`` finite coefficients.
        b: ``(faces,)`` limits.

    Raises:
        SpecError: If the shapes do not agree, or an entry is NaN.
    """

    def __init__(self, A: ArrayLike, b: ArrayLike) -> None:
        try:
            self.A = np.atleast_2d(np.array(A, dtype=float))
            self.b = np.array(b, dtype=float).ravel()
        except (TypeError, ValueError) as error:
            raise SpecError(f"A Polytope takes a matrix and a vector of numbers: {error}") from error
        if self.A.ndim != 2 or len(self.A) != len(self.b):
            raise SpecError(f"A has shape {self.A.shape} and b has {len(self.b)} entries. Give one for each row of A.")
        if not np.isfinite(self.A).all() or np.isnan(self.b).any():
            raise SpecError("The polytope holds a NaN, or A an infinite entry. Give finite numbers.")

    def _products(self, frame: Frame) -> np.ndarray:
        """``(n, faces)``: A x."""
        if self.A.shape[1] != frame.states.shape[1]:
            raise SpecError(
                f"The polytope has {self.A.shape[1]} dimensions and the state has {frame.states.shape[1]}. "
                "Give A a column for each."
            )
        return frame.states @ self.A.T

    def holds(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        return np.logical_and.reduce(self._products(frame) <= self.b, axis=1)

    def margin(self, frame: Frame, undefined_as: UndefinedAs) -> np.ndarray:
        """``(n,)`` values of min_i (b - A x)_i. That is a Euclidean distance only if the rows of A have length 1."""
        slack = np.ascontiguousarray((self.b - self._products(frame)).T).min(axis=0, initial=np.inf)
        return signed(slack >= 0, slack)

    @property
    def has_distance(self) -> bool:
        return True

    def violated_constraints(self, frame: Frame) -> list[str]:
        faces = (frame.states @ self.A.T <= self.b).argmin(axis=1).tolist()
        names = frame.layout.column_names()
        texts = {face: self._face(face, names) for face in set(faces)}
        return [texts[face] for face in faces]

    def _face(self, face: int, names: tuple[str, ...]) -> str:
        terms = [f"{self.A[face, k]:g} * {names[k]}".removeprefix("1 * ") for k in np.flatnonzero(self.A[face])]
        if 0 < len(terms) <= _MAX_FACE_TERMS:
            return f"{' + '.join(terms)} <= {self.b[face]:g}"
        return f"face {face} of {self}"

    def encode(self) -> dict[str, Any]:
        return {"polytope": [listed(self.A), listed(self.b)]}

    def __str__(self) -> str:
        return f"Polytope({len(self.b)} faces in {self.A.shape[1]} dimensions)"


def _short(values: np.ndarray) -> str:
    return np.array2string(values, separator=", ", threshold=_MAX_BOUNDS_SHOWN, formatter={"float_kind": "{:g}".format})
