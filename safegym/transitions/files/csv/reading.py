"""Reading a CSV log: a transition a row, or a time step a row."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from safegym.errors import DataError
from safegym.spelling import key
from safegym.storage.files import PathLike
from safegym.storage.tables.table import Table, read_table
from safegym.transitions import checks
from safegym.transitions.episodes import grouped
from safegym.transitions.files.csv.columns import assign, expected
from safegym.transitions.files.csv.steps import Steps
from safegym.transitions.files.csv.timing import Timing
from safegym.transitions.files.ends import Draft, from_done
from safegym.transitions.files.options import Options
from safegym.transitions.log import Transitions

MAX_INFO_TEXT = 200
"""A column with longer text holds notes, not info. An array of text gives every cell the room of the longest."""


def read_csv(path: PathLike, options: Options) -> Transitions:
    table = read_table(path, "log", expected=expected(options), decimal=options.decimal)
    assigned = assign(table, options)
    roles, paired = assigned.columns, "next_states" in assigned.columns
    if not paired and "episode" not in roles and options.episode != "":
        raise DataError(
            f"{path} has neither next states, such as 'next_{assigned.names[0]}', nor an episode column; "
            f'{table.listing()}. Name them with next_states= or episode=, or give episode="" for one trajectory.'
        )
    # With a time step a row, the first or last row of an episode has empty cells. Steps checks the others.
    blank = None if paired else np.nan
    columns: dict[str, np.ndarray] = {
        role: _matrix(table, roles[role], blank if role == "actions" else None)
        for role in ("states", "actions", "next_states")
        if role in roles
    }
    if "rewards" in roles:
        columns["rewards"] = table.numbers(roles["rewards"][0], blank=np.nan, finite=False)
    if "episode" in roles:
        columns["episode"] = _episodes(table, roles["episode"])
    cut = table.numbers(roles["partial"][0], blank=0.0) != 0 if {"partial", "episode"} <= roles.keys() else None
    partial = () if cut is None else np.unique(columns["episode"][cut])
    draft = Draft(columns | _ends(table, roles, options), _info(table, roles.get("info", [])))
    if paired:
        _check(table, roles, draft.columns, np.arange(len(table)))
        if "episode" in columns and (rows := _in_order(table, roles, options, columns["episode"])) is not None:
            draft.keep(rows)
        draft.mend_resets(options.ends, str(path))
    else:
        draft, lines, lost = Steps(table, roles, draft, options).transitions()
        _check(table, roles | {"next_states": roles["states"]}, draft.columns, **lines)
        draft.settle(lost, options.ends, Steps.cause(table))
    actions = draft.columns.get("actions")
    if actions is not None and _whole(actions):
        draft.columns["actions"] = actions.astype(np.int64)
    return draft.log(names=assigned.names, partial=partial)


def _matrix(table: Table, columns: Sequence[int], blank: float | None) -> np.ndarray:
    return np.array([table.numbers(column, blank=blank, finite=False) for column in columns]).T.copy()


def _whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all() and np.abs(values).max(initial=0) < 2**53)


def _check(
    table: Table, roles: dict[str, list[int]], columns: dict[str, np.ndarray], rows: np.ndarray, **origins: np.ndarray
) -> None:
    """The checks of ``Transitions``, by line. A transition's values are from ``rows``, or from their ``origins``."""
    excused = {"next_states": columns["terminated"], "rewards": checks.not_finite(columns["next_states"])}
    for role in ("states", "next_states", "actions", "rewards"):
        if role not in columns:
            continue
        values = columns[role].reshape(len(rows), len(roles[role]))
        wrong = np.isnan(values[:, 0]) if role == "rewards" else checks.not_finite(values)
        wrong &= ~excused.get(role, np.False_)
        if wrong.any():
            row, column = origins.get(role, rows)[wrong.argmax()], np.isfinite(values[wrong.argmax()]).argmin()
            problem = "is NaN or infinite" if table.text(roles[role][column], np.array([row]))[0] else "is empty"
            remedy = " If the system diverged there, mark the step terminated." * (role == "next_states")
            raise table.error(row, roles[role][column], f"{problem}. Write a number, or remove the row.{remedy}")


def _ends(table: Table, roles: dict[str, list[int]], options: Options) -> dict[str, np.ndarray]:
    flags = {}
    for role in roles.keys() & {"terminated", "truncated", "done"}:
        values = table.numbers(roles[role][0], blank=0.0)
        if (wrong := (values != 0) & (values != 1)).any():
            raise table.error(int(wrong.argmax()), roles[role][0], "is not a flag. Write 0 or 1, false or true.")
        flags[role] = values == 1
    if "done" not in flags:
        return flags
    what = f"The column {table.header[roles['done'][0]]!r} of {table.path}"
    return from_done(flags.pop("done"), flags, options.ends, what)


def _episodes(table: Table, columns: Sequence[int]) -> np.ndarray:
    numbers = [_labels(table, column) for column in columns]
    return numbers[0] if len(numbers) == 1 else np.unique(numbers, axis=1, return_inverse=True)[1].ravel()


def _labels(table: Table, column: int) -> np.ndarray:
    """Whole numbers as they are. Other labels count as text, since 1.1 and 1.10 may be two episodes."""
    values = _numbers(table, column)
    if values is not None and _whole(values):
        return values.astype(np.int64)
    labels, numbers = table.text(column), dict[str, int]()
    if "" in labels:
        raise table.error(labels.index(""), column, "is empty. Name the episode in every row.")
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels])


def _numbers(table: Table, column: int) -> np.ndarray | None:
    try:
        return table.numbers(column, blank=np.nan, finite=False)
    except DataError:
        return None


def _in_order(table: Table, roles: dict[str, list[int]], options: Options, episode: np.ndarray) -> np.ndarray | None:
    """The rows in order of time, if they are not so already. Whole transitions can do without a clock."""
    try:
        timing = Timing.of(table, roles, options, episode)
    except DataError:
        if options.time:
            raise
        return None
    return None if timing is None or np.array_equal(rows := timing.order(episode), grouped(episode)) else rows


def _info(table: Table, columns: Sequence[int]) -> dict[str, np.ndarray]:
    """``info/key[0]``, ``info/key[1]``, ..., as an export writes them, make one vector."""
    info: dict[str, np.ndarray] = {}
    vectors: dict[str, dict[int, np.ndarray]] = {}
    for column in columns:
        name, values = table.header[column], _numbers(table, column)
        table.find(name)  # refuses a name that two columns have
        if key(name) == "cost":  # a budget sums it, so one stray cell must not turn it into text
            name, values = "cost", table.numbers(column, blank=np.nan, finite=False) if values is None else values
        if values is None:
            texts = table.text(column)
            if max(map(len, texts)) <= MAX_INFO_TEXT:
                info[name.removeprefix("info/")] = np.array(texts)
        elif match := re.fullmatch(r"info/(.+)\[([0-9]{1,9})\]", name):
            vectors.setdefault(match[1], {})[int(match[2])] = values
        else:
            info[name.removeprefix("info/")] = values
    return info | {name: np.column_stack([parts[i] for i in sorted(parts)]) for name, parts in vectors.items()}
