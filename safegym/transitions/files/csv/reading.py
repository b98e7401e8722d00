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
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.episodes import discontinuities, number_by_ends, order_by_episode
from safegym.transitions.files.builder import LogBuilder
from safegym.transitions.files.csv import gaps, values
from safegym.transitions.files.csv.columns import assign, expected
from safegym.transitions.files.csv.steps import StepRows
from safegym.transitions.files.csv.timing import TimeColumn
from safegym.transitions.files.csv.unnumbered import number_episodes
from safegym.transitions.files.ends import from_done
from safegym.transitions.files.options import LOG_KINDS, LoadOptions


def read_csv(path: PathLike, options: LoadOptions) -> TransitionArrays:
    """Read a log from a CSV file, a gzipped one or a Parquet file.

    Raises:
        DataError: If the file is malformed, or ambiguous without a further option.
    """
    table = _read_named_table(path, options)
    assigned = assign(table, options, partial(arrays.holds_arrays, table))
    roles = assigned.columns
    groups = _read_column_groups(table, roles)
    sources = roles | {role: group.sources for role, group in groups.items()}

    columns = {role: group.values for role, group in groups.items()}
    if "rewards" in roles:
        columns["rewards"] = arrays.scalars(table, roles["rewards"][0], blank=np.nan)
    if "episode" in roles:
        columns["episode"] = values.labels(table, roles["episode"])
    builder = LogBuilder(columns | _end_flags(table, roles, options), values.info(table, roles.get("info", [])))
    partial_episodes = []
    if {"partial", "episode"} <= roles.keys():
        partial_episodes = np.unique(columns["episode"][table.numbers(roles["partial"][0], blank=0.0) != 0]).tolist()

    if "next_states" in roles:  # a transition a row
        _check_finite(table, sources, builder.columns, dict.fromkeys(builder.columns, np.arange(len(table))))
        _order_transitions(table, roles, builder, options)
        builder.undo_autoresets(options.ends, str(path))
        builder.align_info(options.names("info_before"), known_after=values.exported_keys(table))
    else:  # a time step a row
        if "episode" not in roles:
            builder.columns["episode"] = number_episodes(table, roles, builder, options)
        builder, source_rows, missing_final = StepRows(table, roles, builder, options).pair()
        _check_finite(table, sources | {"next_states": sources["states"]}, builder.columns, source_rows)
        cause = (
            f"{table.path} marks as terminated the last row of an episode, which has an action and no row after it "
            '(if that row is itself the final state, give results="arriving")'
        )
        builder.resolve_missing_finals(missing_final, options.ends, cause)

    action_layout = None
    if "actions" in roles:
        if values.is_whole(builder.columns["actions"]):
            builder.columns["actions"] = builder.columns["actions"].astype(np.int64)
        action_layout = groups["actions"].layout(builder.columns["actions"].dtype)
    states = groups["states"]
    layout = states.layout(states.values.dtype)
    return builder.build(
        layout=layout, action_layout=action_layout, names=states.names(assigned.names), partial=partial_episodes
    )


def _read_named_table(path: PathLike, options: LoadOptions) -> Table:
    """Read the table, and apply the option ``header``."""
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


def _read_column_groups(table: Table, roles: dict[str, list[int]]) -> dict[str, values.ColumnGroup]:
    """The states, and the actions and next states if the table has them."""
    paired = "next_states" in roles
    groups: dict[str, values.ColumnGroup] = {}
    for role in "states", "actions", "next_states":
        if role in roles:
            # With a time step a row, the first or last row of an episode has no action. The others are checked later.
            blank = np.nan if role == "actions" and not paired else None
            groups[role] = values.ColumnGroup.read(table, roles[role], blank)
    if paired and groups["next_states"].values.shape != groups["states"].values.shape:
        raise DataError(f"{table.path}: states and next states differ in size. Check states= and next_states=.")
    return groups


def _check_finite(
    table: Table, sources: dict[str, list[int]], columns: dict[str, np.ndarray], source_rows: dict[str, np.ndarray]
) -> None:
    """Make the checks of ``Transitions`` early, so that the error can name the cell in the file.

    Args:
        table: The file.
        sources: For each role, the table's column behind each of its columns.
        columns: The k transitions, by role.
        source_rows: For each role, the ``(k,)`` rows of the table that its values are from.
    """
    excused = {"next_states": columns["terminated"], "rewards": checks.not_finite(columns["next_states"])}
    for role in ("states", "next_states", "actions", "rewards"):
        if role not in columns:
            continue
        numbers = columns[role].reshape(len(source_rows[role]), len(sources[role]))
        wrong = np.isnan(numbers[:, 0]) if role == "rewards" else checks.not_finite(numbers)
        wrong &= ~excused.get(role, np.False_)
        if not wrong.any():
            continue
        step = wrong.argmax()
        row = source_rows[role][step]
        column = sources[role][np.isfinite(numbers[step]).argmin()]
        problem = "is NaN or infinite" if table.text(column, np.array([row]))[0] else "is empty"
        remedy = "Write a number, or remove the row."
        if role == "next_states":
            remedy += " If the system diverged there, mark the step terminated."
        raise table.error(row, column, f"{problem}. {remedy}")


def _end_flags(table: Table, roles: dict[str, list[int]], options: LoadOptions) -> dict[str, np.ndarray]:
    """``(n,)`` booleans for "terminated" and "truncated", as far as the table has them or a ``done`` column."""
    present = [role for role in roles if role in ("terminated", "truncated", "done")]
    flags = {role: values.flag(table, roles[role][0]) for role in present}
    if "done" not in flags:
        return flags
    what = f"The column {table.header[roles['done'][0]]!r} of {table.path}"
    return from_done(flags.pop("done"), flags, options.ends, what)


def _order_transitions(table: Table, roles: dict[str, list[int]], builder: LogBuilder, options: LoadOptions) -> None:
    """Put whole transitions in order of time, and split episodes where both the clock and the state jump."""
    numbered_by_file = "episode" in builder.columns
    if not numbered_by_file and not builder.ended.any():
        return
    episode = builder.columns["episode"] if numbered_by_file else number_by_ends(builder.ended)
    try:
        timing = TimeColumn.of(table, roles, options, episode)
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
        missing[missing] = discontinuities(
            builder.columns["next_states"][before[missing]], builder.columns["states"][after[missing]]
        )
    if missing.any():
        builder.notes.append(timing.describe_gaps(before, after, missing, options))
        builder.columns["episode"] = episode
        builder.keep(rows)
        gaps.split(builder, np.isin(rows, after[missing]), np.ones(len(rows), bool))
    elif not np.array_equal(rows, order_by_episode(episode)):
        builder.keep(rows)
