"""Where the episodes of a log begin and end."""

from __future__ import annotations

import numpy as np

from safegym.errors import DataError
from safegym.transitions.arrays import TransitionArrays

MAX_SHARE_OF_BREAKS = 0.25
"""If more of its rows than this follow a missing step, a log is taken for a sample of steps, with no known starts."""


def number_by_ends(ends: np.ndarray) -> np.ndarray:
    """``(n,)`` episode numbers for rows in order of time, where ``ends`` marks the last row of each episode."""
    return np.cumsum(ends) - ends


def order_by_episode(episode: np.ndarray) -> np.ndarray:
    """The order that brings each episode's rows together, and keeps episodes in the order in which they began."""
    if (episode[1:] >= episode[:-1]).all():
        return np.arange(len(episode))
    _, first, inverse = np.unique(episode, return_index=True, return_inverse=True)
    return np.argsort(first[inverse], kind="stable")


def discontinuities(next_states: np.ndarray, following: np.ndarray) -> np.ndarray:
    """``(n,)`` booleans: where a row of ``next_states`` differs from that of ``following``, both ``(n, d)``.

    Floats of different precisions are compared in the coarser one.
    """
    if next_states.dtype != following.dtype and next_states.dtype.kind == following.dtype.kind == "f":
        coarser = min(next_states.dtype, following.dtype, key=lambda dtype: dtype.itemsize)
        next_states = next_states.astype(coarser)
        following = following.astype(coarser)
    return np.any(next_states != following, axis=1)


def split_episodes(log: TransitionArrays) -> list[np.ndarray]:
    """The row indices of each episode that has its start. See ``Transitions.episodes``."""
    ended = log.terminated | log.truncated
    episode = number_by_ends(ended) if log.episode is None else log.episode
    rows = order_by_episode(episode)
    rows = rows[~np.isin(episode[rows], log.partial)]
    before = rows[:-1]
    after = rows[1:]
    same_episode = episode[before] == episode[after]
    if (wrong := same_episode & ended[before]).any():
        last = before[wrong.argmax()]
        row = after[wrong.argmax()]
        raise DataError(
            f"Episode {episode[row]} ends at row {last}, yet goes on at row {row}. Give each episode its own number."
        )
    if (wrong := same_episode & discontinuities(log.next_states[before], log.states[after])).any():
        last = before[wrong.argmax()]
        row = after[wrong.argmax()]
        raise DataError(
            f"Episode {episode[row]} has a gap: row {row} does not start in the state where row {last} ended. "
            "Keep every step of an episode, in order of time, and give each episode its own number."
        )
    return np.split(rows, np.flatnonzero(~same_episode) + 1) if len(rows) else []


def runs(log: TransitionArrays) -> tuple[np.ndarray, np.ndarray]:
    """Divide a log into runs: stretches of an episode in which each step starts where the previous one ended.

    Args:
        log: n transitions.

    Returns:
        The ``(n,)`` run number of each row, from 0; and the numbers of the runs that do not begin at a reset, because
        they follow a missing step or belong to a partial episode.
    """
    ended = log.terminated | log.truncated
    episode = number_by_ends(ended) if log.episode is None else log.episode
    rows = order_by_episode(episode)
    before = rows[:-1]
    after = rows[1:]
    begins_episode = np.append(True, (episode[before] != episode[after]) | ended[before])
    begins_run = begins_episode | np.append(True, discontinuities(log.next_states[before], log.states[after]))
    number = np.empty(len(log), np.int64)
    number[rows] = np.cumsum(begins_run) - 1
    lacks_start = ~begins_episode | np.isin(episode[rows], log.partial)
    return number, np.flatnonzero(lacks_start[begins_run])


def first_rows(log: TransitionArrays) -> np.ndarray:
    """Find the rows whose states are samples of the start distribution.

    Args:
        log: n transitions.

    Returns:
        The sorted indices of the rows that begin an episode. Empty if the log marks no episodes, or is a sample of
        scattered steps.
    """
    run_numbers, without_start = runs(log)
    marks_episodes = log.episode is not None or (log.terminated | log.truncated).any()
    if not marks_episodes or len(without_start) > MAX_SHARE_OF_BREAKS * len(log):
        return np.zeros(0, np.intp)
    _, first_of_run = np.unique(run_numbers, return_index=True)
    return np.sort(np.delete(first_of_run, without_start))


def unexplained_ends(log: TransitionArrays) -> int:
    """Count the episodes that may have terminated, in a log that has episode numbers but no end flag at all.

    Args:
        log: n transitions.

    Returns:
        How many episodes are shorter than the longest, apart from partial ones. 0 for any other kind of log.
    """
    if log.episode is None or (log.terminated | log.truncated).any() or not len(first_rows(log)):
        return 0
    numbers, lengths = np.unique(log.episode, return_counts=True)
    return int(((lengths < lengths.max()) & ~np.isin(numbers, log.partial)).sum())
