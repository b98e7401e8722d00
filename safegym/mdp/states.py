"""Sets of states and start distributions, as users give them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from safegym.errors import DataError
from safegym.mdp.valuations import Valuations

SUM_TOLERANCE = 1e-6
"""A distribution may miss 1 by this much, as float32 does. It is then divided by its sum."""


@dataclass(frozen=True, eq=False)
class States:
    """The states 0 to ``count`` - 1. A whole number is always an index, and text is a name."""

    count: int
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.names is None:
            return
        distinct = self.names if isinstance(self.names, Valuations) else set(self.names)
        if not len(self.names) == len(distinct) == self.count:
            raise DataError(f"There are {self.count} states. Give that many names, all different.")

    def name(self, state: int) -> str:
        """The name of the state with this index, or the index as text if the states have no names."""
        return str(state) if self.names is None else self.names[state]

    def all_names(self) -> list[str]:
        """The ``name`` of each state, which is much quicker than asking for each."""
        return list(map(str, range(self.count) if self.names is None else self.names))

    def listing(self, states: Any, most: int = 8) -> str:
        """The names of the first ``most`` of ``(n,)`` indices, separated by commas, for a message."""
        shown = ", ".join(self.name(state) for state in states[:most])
        return f"{shown}, ..." if len(states) > most else shown

    def indices(self, states: Any, what: str) -> np.ndarray:
        """Convert a set of states, as a user gives it, to indices.

        Args:
            states: One state or several, as indices or names, or ``(S,)`` booleans.
            what: The argument's name, for messages.

        Returns:
            ``(n,)`` indices, in the order given.

        Raises:
            DataError: If an entry is not a state.
        """
        advice = f"Give indices from 0 to {self.count - 1}, names, or {self.count} booleans."
        try:
            array = np.asarray(list(states) if isinstance(states, set | frozenset) else states)
        except ValueError:
            raise DataError(f"{what} is not a flat list of states. {advice}") from None
        if array.dtype == bool and array.size == self.count:
            return np.flatnonzero(array)
        if array.dtype.kind == "U":
            return np.array([self._index(text, what) for text in array.ravel().tolist()], int)
        if array.dtype.kind not in "iuf" or array.ndim > 1:
            raise DataError(f"{what} is {states!r:.60}, which is not a set of states. {advice}")
        array = array.ravel()
        if (wrong := ~((array >= 0) & (array < self.count) & (array == np.floor(array)))).any():
            raise DataError(f"{what} holds {array[wrong][0]}, which is not a state. {advice}")
        if len(array) == self.count > 2 and array.max() <= 1:
            raise DataError(f"{what} looks like a mask of 0s and 1s, which would be read as states 0 and 1. {advice}")
        return array.astype(int)

    def mask(self, states: Any, what: str) -> np.ndarray:
        """As ``indices``, but return ``(S,)`` booleans. ``None`` is the empty set."""
        mask = np.zeros(self.count, bool)
        mask[self.indices(() if states is None else states, what)] = True
        return mask

    def distribution(self, initial: Any) -> np.ndarray:
        """Convert a start, as a user gives it, to a distribution.

        Args:
            initial: ``(S,)`` probabilities, or one or more states that are equally likely.

        Returns:
            ``(S,)`` probabilities that sum to 1.

        Raises:
            DataError: If the probabilities are negative or do not sum to 1, or no state is given.
        """
        array = np.asarray(initial)
        is_one_hot = array.shape == (self.count,) and array.dtype.kind in "iu" and array.max() < 2
        if is_one_hot or (array.shape == (self.count,) and array.dtype.kind == "f"):
            if not (array >= 0).all() or not abs(array.sum() - 1) <= SUM_TOLERANCE:
                raise DataError(
                    f"initial sums to {array.sum():.9g} and its least entry is {array.min():.3g}. "
                    "Give probabilities that sum to 1, or a state."
                )
            return array / array.sum(dtype=float)
        if array.dtype.kind == "f" and array.ndim:
            raise DataError(f"initial has shape {array.shape}. Give {self.count} probabilities, or a state.")
        counts = np.bincount(self.indices(initial, "initial"), minlength=self.count)
        if not counts.any():
            raise DataError("initial holds no state. Give a state, or a probability for each.")
        return counts / counts.sum()

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names or ())}

    def _index(self, text: str, what: str) -> int:
        if self.names is None and text.isdecimal() and int(text) < self.count:
            return int(text)
        if text not in self._by_name:
            raise DataError(f"{what} names {text!r}, which is not a state. Use: {self.listing(range(self.count))}.")
        return self._by_name[text]
