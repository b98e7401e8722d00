"""The part of a monitor's memory that holds numbers: the sums of ``total`` and the values of ``prev``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from safegym.errors import SpecError
from safegym.frames import Frame
from safegym.specs.references import NeedsTransition
from safegym.specs.scope import Recalled, Scope
from safegym.specs.terms import Term, evaluate, one_number
from safegym.storage.closures import HoldsClosures


class _PrevSlot(NamedTuple):
    """Where a ``prev`` is kept: a column that says whether the row has a value, and then the value's own."""

    flag: int
    columns: slice
    dtype: np.dtype


class Registers(HoldsClosures):
    """One column for each sum, and then those of each ``prev``.

    Args:
        sums: The term inside each ``total(...)``, by its text; inner ones first.
        lagged: The same for ``prev(...)``.
    """

    def __init__(self, sums: Mapping[str, Term], lagged: Mapping[str, Term]) -> None:
        self.width = len(sums)
        self._sums = sums
        self._lagged = lagged
        self._slots: dict[str, _PrevSlot] = {}

    def advance(self, memory: np.ndarray, frame: Frame) -> tuple[Frame, np.ndarray]:
        """Update the sums and the previous values by one step.

        Args:
            memory: ``(n, width)`` registers of the step before.
            frame: The step just taken.

        Returns:
            The frame with the values of ``total`` and ``prev``, and the ``(n, width)`` registers for the next step.
        """
        if not self._sums and not self._lagged:
            return frame, memory
        recalled: dict[str, Recalled] = {}
        scope = Scope.of(frame, recalled)
        for text, slot in self._slots.items():
            if slot.flag < memory.shape[1]:
                held = memory[:, slot.columns].astype(slot.dtype)
                recalled[f"prev({text})"] = Recalled(held, memory[:, slot.flag] > 0)
        sums = memory[:, : len(self._sums)].copy()
        summed = self._sums.items() if frame.step else ()  # a total begins at step 1
        for column, (text, term) in enumerate(summed):
            rows, values = _where_present(term, scope, text)
            if values is not None:
                sums[rows, column] += one_number(values, len(sums[rows]), text)
            recalled[f"total({text})"] = Recalled(sums[:, column : column + 1])
        next_memory = self._with_lagged(sums, scope) if self._lagged else sums
        return scope, next_memory

    def totals(self, memory: np.ndarray) -> dict[str, np.ndarray]:
        return {text: memory[:, column] for column, text in enumerate(self._sums)}

    def _with_lagged(self, sums: np.ndarray, scope: Scope) -> np.ndarray:
        """``(n, width)``: the sums, followed by this step's value of each term under ``prev``."""
        found = []
        for text, term in self._lagged.items():
            rows, values = _where_present(term, scope, text)
            if values is not None:
                values = np.atleast_2d(values)
                found.append((self._slot_for(text, values), rows, values))
        memory = np.zeros((len(scope), self.width))
        memory[:, : sums.shape[1]] = sums
        for slot, rows, values in found:
            memory[rows, slot.flag] = 1
            memory[rows, slot.columns] = values
        return memory

    def _slot_for(self, text: str, values: np.ndarray) -> _PrevSlot:
        """The columns for a ``prev``, which are allocated when its first value shows its size.

        A value keeps its precision, so that ``prev(x) <= 0.1`` says what ``x <= 0.1`` said a step before.
        """
        size = values.shape[1]
        if text not in self._slots:
            self._slots[text] = _PrevSlot(self.width, slice(self.width + 1, self.width + 1 + size), values.dtype)
            self.width += 1 + size
        slot = self._slots[text]
        if slot.columns.stop - slot.columns.start != size:
            raise SpecError(f"`{text}` changes its length from step to step, so prev cannot hold it. Pick one entry.")
        self._slots[text] = slot._replace(dtype=np.promote_types(slot.dtype, values.dtype))
        return slot


def _where_present(term: Term, frame: Frame, text: str) -> tuple[np.ndarray | slice, np.ndarray | None]:
    """The rows at which a term has a value, and those values; ``None`` if it has none."""
    try:
        return slice(None), evaluate(term, frame, text)
    except NeedsTransition as missing:
        rows = missing.rows_left(len(frame))
        if not len(rows):
            return rows, None
        inner, values = _where_present(term, frame.take(rows), text)
        return rows[inner], values
