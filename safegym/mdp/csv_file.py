"""An MDP from a CSV file with one transition a row."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import DataError, LimitError
from safegym.mdp.model import MDP
from safegym.mdp.states import States
from safegym.storage.files import PathLike
from safegym.storage.tables.table import Table, read_table

MAX_PAIRS = 50_000_000
"""States times distinct actions."""
ACCEPTED = "a CSV or Parquet file with the columns state, action, next state, probability and cost, or a text map"
COLUMNS = {
    "state": ("state", "from", "from state", "source", "current state", "s"),
    "action": ("action", "a"),
    "next": ("next state", "next", "to", "to state", "successor", "target", "s'"),
    "probability": ("probability", "prob", "p"),
    "cost": ("cost", "costs", "c"),
}


def read_csv(path: PathLike, unsafe: Any, goal: Any, initial: Any) -> MDP:
    """States and actions are names, even where they are numbers. Without ``initial``, the first row's state starts.

    A state has the actions that the file lists for it. Repeated rows add up, and a cost is that of its transition.
    """
    table = _read(path)
    columns = {key: table.require(*COLUMNS[key]) for key in ("state", "next", "probability")}
    columns |= {key: found for key in ("action", "cost") if (found := table.find(*COLUMNS[key])) is not None}
    if "cost" not in columns and (found := _cost_column(table)) is not None:
        columns["cost"] = found
    names, both = _numbered([*labels(table, columns["state"]), *labels(table, columns["next"])])
    source, target = np.split(both, 2)
    actions, action = _numbered(labels(table, columns["action"]) if "action" in columns else ["0"] * len(table))
    states, shape = States(len(names), names), (len(names), len(actions))
    if shape[0] * shape[1] > MAX_PAIRS:
        raise LimitError(
            f"{path} has {shape[0]:,} states and {shape[1]:,} actions; the limit is {MAX_PAIRS:,} pairs. "
            "Use the same action names in every state."
        )
    row = source * shape[1] + action

    probability, notes = probabilities(table, columns, row)
    totals = np.bincount(row, probability, shape[0] * shape[1])

    unsafe, goal = (states.mask(_as_names(given), what) for given, what in ((unsafe, "unsafe"), (goal, "goal")))
    listed = np.bincount(source, minlength=shape[0]) > 0
    for wrong_states, problem in (
        (_misspelt(names, target), "differs from another state only in its letter case. Spell them alike."),
        (unsafe & goal, "is both unsafe and a goal. Take it out of one set."),
        (
            ~listed & ~unsafe & ~goal,
            "has no row of its own, and is neither unsafe nor a goal. Check its spelling, name it in one of those "
            "sets, or add a row in which it stays put.",
        ),
    ):
        if wrong_states.any():
            first = int(np.flatnonzero(wrong_states[source] | wrong_states[target])[0])
            raise table.error(first, columns["state" if wrong_states[source[first]] else "next"], problem)

    cost = None
    if "cost" in columns:
        paid = table.numbers(columns["cost"], blank=np.nan)
        if (wrong := np.flatnonzero(np.isnan(paid) & ~goal[source] & ((source != target) | (probability < 1)))).size:
            raise table.error(wrong[0], columns["cost"], "is empty. Give each transition its cost, or 0.")
        cost = np.bincount(row, probability * np.nan_to_num(paid), len(totals))
    if unread := [name for column, name in enumerate(table.header) if name and column not in columns.values()]:
        notes.append(f"Ignored the column{'s' * (len(unread) > 1)} {', '.join(map(repr, unread[:20]))}.")
        notes += ["With no column of costs, each step costs 1."] * (cost is None)
    available = totals.reshape(shape) > 0
    available[~listed, 0] = True
    return MDP(
        sparse.csr_array((probability, (row, target)), shape=(len(totals), shape[0])),
        unsafe,
        goal,
        cost,
        int(source[0]) if initial is None else _as_names(initial),
        available=available,
        state_names=names,
        action_names=actions,
        notes=notes,
    )


def _cost_column(table: Table) -> int | None:
    """One whose name only contains the word, as in "Cost (EUR)". Left unread, each step would cost 1."""
    found = [column for column, name in enumerate(table.header) if "cost" in name.casefold()]
    if len(found) > 1:
        first, second = (table.header[column] for column in found[:2])
        raise DataError(f"{table.path}: both {first!r} and {second!r} may be the cost. Name one of them 'cost'.")
    return found[0] if found else None


def lists_probabilities(path: PathLike) -> bool:
    """Whether a CSV file is the table of an MDP."""
    return _read(path).find(*COLUMNS["probability"]) is not None


def _read(path: PathLike) -> Table:
    expected = [name for names in COLUMNS.values() for name in names]
    return read_table(path, "table", expected=expected, accepted=ACCEPTED)


def probabilities(table: Table, columns: dict[str, int], group: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The column of probabilities, which sums to 1 in each group of rows, and notes on what was renormalised."""
    values = table.numbers(columns["probability"])
    if (wrong := np.flatnonzero(values < 0)).size:
        raise table.error(wrong[0], columns["probability"], "is negative. Give a probability from 0 to 1.")
    totals = np.bincount(group, values)
    notes = _rounded_rows(table, columns, group, totals)
    return values / totals[group], notes


def _misspelt(names: Sequence[str], target: np.ndarray) -> np.ndarray:
    """States that nothing leads to, beside one of nearly the same name, which would silently lose their actions."""
    reached = np.bincount(target, minlength=len(names)) > 0
    folded = [name.casefold() for name in names]
    twins = Counter(folded)
    return ~reached & np.array([twins[name] > 1 for name in folded])


def plain(label: str) -> str:
    """A spreadsheet may write the state 3 as 3.0 or 3,00."""
    return match[1] if (match := re.fullmatch(r"(-?\d+)[.,]0{1,2}", label)) else label


def _as_names(states: Any) -> Any:
    array = np.asarray(list(states) if isinstance(states, set) else states)
    return [plain(str(state)) for state in array.ravel()] if array.dtype.kind in "iuU" else states


def labels(table: Table, column: int) -> list[str]:
    texts = table.text(column)
    if "" in texts:
        raise table.error(texts.index(""), column, "is empty. Fill it in, or remove the row.")
    return texts


def _numbered(texts: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct names and each label's index. Whole numbers are sorted; words keep the file's order."""
    distinct = list(dict.fromkeys(texts))
    tidy = [plain(label) for label in distinct]
    if all(re.fullmatch(r"-?\d{1,18}", label) for label in tidy):
        names = sorted(set(tidy), key=lambda name: (int(name), name))
    else:
        names = tidy = distinct
    place = {name: index for index, name in enumerate(names)}
    index = {label: place[name] for label, name in zip(distinct, tidy, strict=True)}
    return tuple(names), np.array([index[label] for label in texts])


def _rounded_rows(table: Table, columns: dict[str, int], row: np.ndarray, totals: np.ndarray) -> list[str]:
    """A note on each group of rows whose gap from 1 is due to rounding. Any other gap is an error."""
    off = np.flatnonzero(np.abs(totals[row] - 1) > 1e-12)
    off = off[np.argsort(row[off], kind="stable")]
    groups = sorted(np.split(off, np.flatnonzero(np.diff(row[off])) + 1), key=lambda g: g[0]) if off.size else []
    notes = []
    for group in groups:
        total = totals[row[group[0]]]
        pair = ", ".join(f"{key} {table.text(columns[key], group)[0]}" for key in ("state", "action") if key in columns)
        lines = ", ".join(map(str, table.lines[group[:12]])) + ", ..." * (len(group) > 12)
        where = f"line{'s' * (len(group) > 1)} {lines} ({pair})"
        if abs(total - 1) >= sum(map(_rounding, table.text(columns["probability"], group))) - 1e-13:
            raise DataError(
                f"{table.path}, {where}: the probabilities sum to {total:.10g}, not to 1, and rounding does not "
                "explain the gap. Correct them, or add the missing row."
            )
        notes.append(f"Renormalised {where}: the rounded probabilities sum to {total:.10g}.")
    return notes


def _rounding(text: str) -> float:
    """Half a unit of the last printed digit. A fraction, or a number as short as 0.5, is taken as exact."""
    match = re.fullmatch(r"\+?\d*(?:[.,](\d*))?(?:e([-+]?\d{1,3}))?\s*(%?)", text.lower())
    places = len(match[1] or "") - int(match[2] or 0) + 2 * len(match[3]) if match else 0
    return 0.5 * 10.0**-places if places >= 2 else 0.0
