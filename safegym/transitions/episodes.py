"""Where the episodes of a log begin and end."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from safegym.errors import DataError

if TYPE_CHECKING:
    from safegym.transitions.log import Transitions


def numbered(ends: np.ndarray) -> np.ndarray:
    """``(n,)`` episode numbers for rows in order of time, where ``ends`` marks the last row of each episode."""
    return np.cumsum(ends) - ends


def grouped(episode: np.ndarray) -> np.ndarray:
    """The order that brings each episode's rows together, and keeps episodes in the order in which they began."""
    if (episode[1:] >= episode[:-1]).all():
        return np.arange(len(episode))
    _, first, inverse = np.unique(episode, return_index=True, return_inverse=True)
    return np.argsort(first[inverse], kind="stable")


def jumps(next_states: np.ndarray, following: np.ndarray) -> np.ndarray:
    """``(n,)`` booleans: where a step did not end in the state from which the following one starts."""
    if next_states.dtype != following.dtype and next_states.dtype.kind == following.dtype.kind == "f":
        coarser = min(next_states.dtype, following.dtype, key=lambda dtype: dtype.itemsize)
        next_states, following = next_states.astype(coarser), following.astype(coarser)
    return np.any(next_states != following, axis=1)


def split(log: Transitions) -> list[np.ndarray]:
    ended = log.terminated | log.truncated
    episode = numbered(ended) if log.episode is None else log.episode
    rows = grouped(episode)
    rows = rows[~np.isin(episode[rows], log.partial)]
    before, after = rows[:-1], rows[1:]
    within = episode[before] == episode[after]
    if (wrong := within & ended[before]).any():
        last, row = before[wrong.argmax()], after[wrong.argmax()]
        raise DataError(
            f"Episode {episode[row]} ends at row {last}, yet goes on at row {row}. Give each episode its own number."
        )
    if (wrong := within & jumps(log.next_states[before], log.states[after])).any():
        last, row = before[wrong.argmax()], after[wrong.argmax()]
        raise DataError(
            f"Episode {episode[row]} has a gap: row {row} does not start in the state where row {last} ended. "
            "Keep every step of an episode, in order of time, and give each episode its own number."
        )
    return np.split(rows, np.flatnonzero(~within) + 1) if len(rows) else []


def runs(log: Transitions) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the number of its unbroken run of steps; and the numbers of the runs that begin no episode."""
    ended = log.terminated | log.truncated
    episode = numbered(ended) if log.episode is None else log.episode
    rows = grouped(episode)
    before, after = rows[:-1], rows[1:]
    fresh = np.append(True, (episode[before] != episode[after]) | ended[before])
    starts = fresh | np.append(True, jumps(log.next_states[before], log.states[after]))
    number = np.empty(len(log), np.int64)
    number[rows] = np.cumsum(starts) - 1
    return number, np.flatnonzero((~fresh | np.isin(episode[rows], log.partial))[starts])


def first_rows(log: Transitions) -> np.ndarray:
    """The rows that begin an episode. There is none where the log marks no episode, or is a sample of its steps."""
    numbers, headless = runs(log)
    if len(headless) > len(log) / 4 or (log.episode is None and not (log.terminated | log.truncated).any()):
        return np.zeros(0, np.intp)
    return np.sort(np.delete(np.unique(numbers, return_index=True)[1], headless))


def unexplained_ends(log: Transitions) -> int:
    """How many episodes stop before the longest does, in a log that marks no end at all."""
    if log.episode is None or (log.terminated | log.truncated).any() or not len(first_rows(log)):
        return 0
    numbers, lengths = np.unique(log.episode, return_counts=True)
    return int(((lengths < lengths.max()) & ~np.isin(numbers, log.partial)).sum())
