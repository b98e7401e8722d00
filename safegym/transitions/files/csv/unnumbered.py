"""Where episodes begin in a table with a time step a row and no episode column."""

from __future__ import annotations

import numpy as np

from safegym.errors import DataError
from safegym.storage.tables.table import Table
from safegym.transitions.episodes import grouped
from safegym.transitions.files.csv import values
from safegym.transitions.files.csv.columns import ENVS
from safegym.transitions.files.csv.timing import Timing
from safegym.transitions.files.ends import Draft
from safegym.transitions.files.options import Options


def number_episodes(table: Table, roles: dict[str, list[int]], draft: Draft, options: Options) -> np.ndarray:
    """Number the episodes by where the time starts again, or else by the end flags.

    Args:
        table: The file.
        roles: Its columns by role.
        draft: Its rows. It gains a note if resets may have gone unseen.
        options: The user's options.

    Returns:
        ``(n,)`` episode numbers.

    Raises:
        DataError: If nothing marks an episode, unless ``episode=""`` says that the file is one trajectory.
    """
    env = np.zeros(len(table), np.int64)
    if (column := table.find(*ENVS)) is not None and column not in roles["states"]:
        env = values.labels(table, [column])
    rows = grouped(env)
    timing = Timing.of(table, roles, options, env)
    last = np.append(np.diff(env[rows]) != 0, True)
    if timing is not None and (restarts := _restarts(timing.time[rows], last)).any():
        last |= restarts
    elif draft.ended.any():
        rows = rows if timing is None else timing.order(env)
        last |= _flagged_ends(draft, rows)
        if options.episode != "" and not roles.keys() & {"truncated", "done"}:
            draft.notes.append(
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
    """``(n,)`` booleans: the rows after which the time starts again. None, if the rows are merely out of order."""
    steps = np.where(last, np.nan, np.diff(time, append=np.nan))
    back = steps < 0
    if not back.any() or not (steps > 0).any():
        return np.zeros(len(time), bool)
    at_start = time < time.min() + np.median(steps[steps > 0]) / 2
    restarts = np.roll(at_start, -1) & ~last
    # In shuffled rows the time goes back to anywhere, or each time occurs only once.
    return restarts if restarts[back].all() and at_start.sum() > 1 else np.zeros(len(time), bool)


def _flagged_ends(draft: Draft, rows: np.ndarray) -> np.ndarray:
    """``(n,)`` booleans for ``rows``: a flagged row ends its episode, unless a row with the final state follows it."""
    ended = draft.ended[rows]
    if "actions" not in draft.columns:
        return ended
    no_action = np.isnan(draft.columns["actions"][rows]).all(axis=1)
    if no_action[0]:  # each row holds the action that led to it, so a row with none is a start
        return ended
    final_follows = ended & ~no_action & np.append(no_action[1:], False)
    return (ended & ~final_follows) | np.roll(final_follows, 1)
