"""Where episodes begin in a table with a time step a row and no episode column."""

from __future__ import annotations

import numpy as np

from safegym.errors import DataError
from safegym.storage.tables.table import Table
from safegym.transitions.episodes import order_by_episode
from safegym.transitions.files.builder import LogBuilder
from safegym.transitions.files.csv import values
from safegym.transitions.files.csv.columns import ENV_NAMES
from safegym.transitions.files.csv.timing import TimeColumn
from safegym.transitions.files.options import LoadOptions


def number_episodes(table: Table, roles: dict[str, list[int]], builder: LogBuilder, options: LoadOptions) -> np.ndarray:
    """Number the episodes by where the time starts again, or else by the end flags.

    Args:
        table: The file.
        roles: Its columns by role.
        builder: Its rows. It gains a note if resets may have gone unseen.
        options: The user's options.

    Returns:
        ``(n,)`` episode numbers.

    Raises:
        DataError: If nothing marks an episode, unless ``episode=""`` says that the file is one trajectory.
    """
    env = np.zeros(len(table), np.int64)
    column = table.find(*ENV_NAMES)
    if column is not None and column not in roles["states"]:
        env = values.labels(table, [column])
    rows = order_by_episode(env)
    timing = TimeColumn.of(table, roles, options, env)
    last = np.append(np.diff(env[rows]) != 0, True)  # marks each episode's last row; so far, only each env's
    if timing is not None and (restarts := _restarts(timing.time[rows], last)).any():
        last |= restarts
    elif builder.ended.any():
        rows = rows if timing is None else timing.order(env)
        last |= _flagged_ends(builder, rows)
        if options.episode != "" and not roles.keys() & {"truncated", "done"}:
            builder.notes.append(
                "The log has no episode column, so episodes end where it says terminated. A reset at a time "
                'limit would be read as a step: add a column "truncated", or give episode="" if there is none.'
            )
    elif options.episode != "":
        state = table.header[roles["states"][0]]
        raise DataError(
            f"{table.path} has neither next states, such as 'next_{state}', nor an episode column, and no row marks "
            f'an end; {table.listing()}. Name them with next_states=, episode= or terminated=, or give episode="" '
            "for one trajectory."
        )
    episode = np.empty(len(rows), np.int64)
    episode[rows] = np.cumsum(last) - last
    return episode


def _restarts(time: np.ndarray, last: np.ndarray) -> np.ndarray:
    """``(n,)`` booleans: the rows after which the time starts again. All false if the rows are merely shuffled."""
    increments = np.where(last, np.nan, np.diff(time, append=np.nan))
    goes_back = increments < 0
    if not goes_back.any() or not (increments > 0).any():
        return np.zeros(len(time), bool)
    at_start = time < time.min() + np.median(increments[increments > 0]) / 2  # within half a step of the earliest
    restarts = np.roll(at_start, -1) & ~last
    # In shuffled rows the time goes back to anywhere, or each time occurs only once.
    if restarts[goes_back].all() and at_start.sum() > 1:
        return restarts
    return np.zeros(len(time), bool)


def _flagged_ends(builder: LogBuilder, rows: np.ndarray) -> np.ndarray:
    """``(n,)`` booleans for ``rows``: a flagged row ends its episode, unless a row with the final state follows it."""
    ended = builder.ended[rows]
    if "actions" not in builder.columns:
        return ended
    no_action = np.isnan(builder.columns["actions"][rows]).all(axis=1)
    if no_action[0]:  # each row holds the action that led to it, so a row with none is a start
        return ended
    final_follows = ended & ~no_action & np.append(no_action[1:], False)
    return (ended & ~final_follows) | np.roll(final_follows, 1)
