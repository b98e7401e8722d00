"""Reading a log from a CSV or Parquet file: a transition a row, or a time step a row."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from safegym.errors import DataError
from safegym.storage.files import PathLike
from safegym.storage.tables import arrays
from safegym.storage.tables.table import Table, read_table
from safegym.transitions import checks
from safegym.transitions.episodes import grouped, jumps, numbered
from safegym.transitions.files.csv import gaps, values
from safegym.transitions.files.csv.columns import assign, expected
from safegym.transitions.files.csv.steps import Steps
from safegym.transitions.files.csv.timing import Timing
from safegym.transitions.files.csv.unnumbered import number_episodes
from safegym.transitions.files.ends import Draft, from_done
from safegym.transitions.files.options import LOG_KINDS, Options
from safegym.transitions.log import Transitions


def read_csv(path: PathLike, options: Options) -> Transitions:
    """Read a log from a CSV file, a gzipped one or a Parquet file.

    Raises:
        DataError: If the file is malformed, or ambiguous without a further option.
    """
    table = _table(path, options)
    assigned = assign(table, options, partial(arrays.holds_arrays, table))
    roles = assigned.columns
    matrices = _matrices(table, roles)
    sources = roles | {role: matrix.sources for role, matrix in matrices.items()}

    columns = {role: matrix.values for role, matrix in matrices.items()}
    if "rewards" in roles:
        columns["rewards"] = arrays.scalars(table, roles["rewards"][0], blank=np.nan)
    if "episode" in roles:
        columns["episode"] = values.labels(table, roles["episode"])
    draft = Draft(columns | _ends(table, roles, options), values.info(table, roles.get("info", [])))
    cut = []
    if {"partial", "episode"} <= roles.keys():
        cut = np.unique(columns["episode"][table.numbers(roles["partial"][0], blank=0.0) != 0]).tolist()

    if "next_states" in roles:
        _check(table, sources, draft.columns, np.arange(len(table)))
        _order_transitions(table, roles, draft, options)
        draft.mend_resets(options.ends, str(path))
        draft.align_info(options.names("info_before"), settled=values.exported_keys(table))
    else:
        if "episode" not in roles:
            draft.columns["episode"] = number_episodes(table, roles, draft, options)
        draft, lines, lost = Steps(table, roles, draft, options).transitions()
        _check(table, sources | {"next_states": sources["states"]}, draft.columns, **lines)
        draft.settle(lost, options.ends, Steps.cause(table))

    action_layout = None
    if "actions" in roles:
        if values.is_whole(draft.columns["actions"]):
            draft.columns["actions"] = draft.columns["actions"].astype(np.int64)
        action_layout = matrices["actions"].layout(draft.columns["actions"].dtype)
    states = matrices["states"]
    layout = states.layout(states.values.dtype)
    return draft.log(layout=layout, action_layout=action_layout, names=states.names(assigned.names), partial=cut)


def _table(path: PathLike, options: Options) -> Table:
    table = read_table(
        path, "log", expected=expected(options), decimal=options.decimal, header_optional=True, accepted=LOG_KINDS
    )
    names = options.names("header")
    if names is None:
        return table
    if table.header[0] == "" and len(names) == len(table.header) - 1:  # pandas' column of row numbers
        names = ["", *names]
    if len(names) != len(table.header):
        raise DataError(f"header= has {len(names)} names, and {path} has {len(table.header)} columns. Name each.")
    return replace(table, header=tuple(names))


def _matrices(table: Table, roles: dict[str, list[int]]) -> dict[str, values.Matrix]:
    paired = "next_states" in roles
    matrices: dict[str, values.Matrix] = {}
    for role in "states", "actions", "next_states":
        if role in roles:
            # With a time step a row, the first or last row of an episode has no action. Steps checks the others.
            blank = np.nan if role == "actions" and not paired else None
            matrices[role] = values.Matrix.read(table, roles[role], blank)
    if paired and matrices["next_states"].values.shape != matrices["states"].values.shape:
        raise DataError(f"{table.path}: states and next states differ in size. Check states= and next_states=.")
    return matrices


def _check(
    table: Table, roles: dict[str, list[int]], columns: dict[str, np.ndarray], rows: np.ndarray, **origins: np.ndarray
) -> None:
    """The checks of ``Transitions``, by line. A transition's values are from ``rows``, or from their ``origins``."""
    excused = {"next_states": columns["terminated"], "rewards": checks.not_finite(columns["next_states"])}
    for role in ("states", "next_states", "actions", "rewards"):
        if role not in columns:
            continue
        numbers = columns[role].reshape(len(rows), len(roles[role]))
        wrong = np.isnan(numbers[:, 0]) if role == "rewards" else checks.not_finite(numbers)
        wrong &= ~excused.get(role, np.False_)
        if wrong.any():
            row, column = origins.get(role, rows)[wrong.argmax()], np.isfinite(numbers[wrong.argmax()]).argmin()
            problem = "is NaN or infinite" if table.text(roles[role][column], np.array([row]))[0] else "is empty"
            remedy = " If the system diverged there, mark the step terminated." * (role == "next_states")
            raise table.error(row, roles[role][column], f"{problem}. Write a number, or remove the row.{remedy}")


def _ends(table: Table, roles: dict[str, list[int]], options: Options) -> dict[str, np.ndarray]:
    present = [role for role in roles if role in ("terminated", "truncated", "done")]
    flags = {role: values.flag(table, roles[role][0]) for role in present}
    if "done" not in flags:
        return flags
    what = f"The column {table.header[roles['done'][0]]!r} of {table.path}"
    return from_done(flags.pop("done"), flags, options.ends, what)


def _order_transitions(table: Table, roles: dict[str, list[int]], draft: Draft, options: Options) -> None:
    """Put whole transitions in order of time, and split episodes where both the clock and the state leap."""
    numbered_by_file = "episode" in draft.columns
    if not numbered_by_file and not draft.ended.any():
        return
    episode = draft.columns["episode"] if numbered_by_file else numbered(draft.ended)
    try:
        timing = Timing.of(table, roles, options, episode)
    except DataError:
        if options.time:
            raise
        return  # whole transitions can do without a clock
    if timing is None:
        return
    rows = timing.order(episode) if numbered_by_file else np.arange(len(table))
    within = np.flatnonzero(np.diff(episode[rows]) == 0)
    before = rows[within]
    after = rows[within + 1]
    missing = np.zeros(len(within), bool)
    if len(within) and (options.max_gap is not None or not timing.is_counter):
        missing = timing.find_gaps(before, after, options)
        missing[missing] = jumps(draft.columns["next_states"][before[missing]], draft.columns["states"][after[missing]])
    if missing.any():
        draft.notes.append(timing.describe_gaps(before, after, missing, options))
        draft.columns["episode"] = episode
        draft.keep(rows)
        gaps.split(draft, np.isin(rows, after[missing]), np.ones(len(rows), bool))
    elif not np.array_equal(rows, grouped(episode)):
        draft.keep(rows)
