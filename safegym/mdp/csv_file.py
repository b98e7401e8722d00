"""An MDP from a CSV file with one transition a row."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import DataError, LimitError
from safegym.mdp.states import States
from safegym.storage.files import PathLike
from safegym.storage.tables.table import Table, read_table

MAX_PAIRS = 50_000_000
"""The most states times distinct actions."""
_EXACT_SUM_TOLERANCE = 1e-12
"""Probabilities whose sum is this close to 1 need no note: floating point alone explains the gap."""
_ROUNDING_MARGIN = 1e-13
"""Makes a gap that equals the most that rounding can explain an error, whichever way floating point falls."""
_MAX_LISTED_COLUMNS = 20
_MAX_LISTED_LINES = 12
ACCEPTED = "a CSV or Parquet file with the columns state, action, next state, probability and cost, or a text map"
COLUMNS = {
    "state": ("state", "from", "from state", "source", "current state", "s"),
    "action": ("action", "a"),
    "next": ("next state", "next", "to", "to state", "successor", "target", "s'"),
    "probability": ("probability", "prob", "p"),
    "cost": ("cost", "costs", "c"),
}
EXTRA_COLUMNS = {
    "unsafe": "state is unsafe",
    "goal": "state is goal",
    "terminal": "state is terminal",
    "initial": "initial probability",
    "unsafe_transition": "transition is unsafe",
    "action_index": "action index",
}
"""The optional columns with which ``MDP.save`` keeps the rest of a model."""


def read_mdp_arguments(path: PathLike, unsafe: Any, goal: Any, initial: Any) -> dict[str, Any]:
    """Read a table into the keyword arguments of ``MDP``. ``MDP.from_csv`` describes the file and the errors."""
    table = _read(path)
    columns = {key: table.require(*COLUMNS[key]) for key in ("state", "next", "probability")}
    columns |= {key: found for key in ("action", "cost") if (found := table.find(*COLUMNS[key])) is not None}
    if "cost" not in columns and (found := _cost_column(table)) is not None:
        columns["cost"] = found
    columns |= {key: found for key, name in EXTRA_COLUMNS.items() if (found := table.find(name)) is not None}
    names, state_indices = numbered([*labels(table, columns["state"]), *labels(table, columns["next"])])
    source, target = np.split(state_indices, 2)
    actions, action = numbered(labels(table, columns["action"]) if "action" in columns else ["0"] * len(table))
    if "action_index" in columns:
        order = np.argsort(_per_group(table, columns["action_index"], action, len(actions)), kind="stable")
        actions = tuple(actions[index] for index in order)
        action = np.argsort(order)[action]
    states = States(len(names), names)
    shape = (len(names), len(actions))
    if shape[0] * shape[1] > MAX_PAIRS:
        raise LimitError(
            f"{path} has {shape[0]:,} states and {shape[1]:,} actions; the limit is {MAX_PAIRS:,} pairs. "
            "Use the same action names in every state."
        )
    row = source * shape[1] + action

    probability, notes = probabilities(table, columns, row)
    totals = np.bincount(row, probability, shape[0] * shape[1])

    def labelled(given: Any, key: str) -> np.ndarray:
        if given is None and key in columns:
            return _per_group(table, columns[key], source, shape[0]) != 0
        return states.mask(_as_names(given), key)

    unsafe = labelled(unsafe, "unsafe")
    goal = labelled(goal, "goal")
    has_rows = np.bincount(source, minlength=shape[0]) > 0
    for wrong_states, problem in (
        (
            _misspelt(names, target) & ("initial" not in columns),
            "differs from another state only in its letter case. Spell them alike.",
        ),
        (unsafe & goal, "is both unsafe and a goal. Take it out of one set."),
        (
            ~has_rows & ~unsafe & ~goal,
            "has no row of its own, and is neither unsafe nor a goal. Check its spelling, name it in one of those "
            "sets, or add a row in which it stays put.",
        ),
    ):
        if wrong_states.any():
            first = int(np.flatnonzero(wrong_states[source] | wrong_states[target])[0])
            raise table.error(first, columns["state" if wrong_states[source[first]] else "next"], problem)

    cost = None
    if "cost" in columns:
        row_costs = table.numbers(columns["cost"], blank=np.nan)
        needs_cost = ~goal[source] & ((source != target) | (probability < 1))  # not a goal or an absorbing state
        if (wrong := np.flatnonzero(np.isnan(row_costs) & needs_cost)).size:
            raise table.error(wrong[0], columns["cost"], "is empty. Give each transition its cost, or 0.")
        cost = np.bincount(row, probability * np.nan_to_num(row_costs), len(totals))
    if unread := [name for column, name in enumerate(table.header) if name and column not in columns.values()]:
        noun = "columns" if len(unread) > 1 else "column"
        notes.append(f"Ignored the {noun} {', '.join(map(repr, unread[:_MAX_LISTED_COLUMNS]))}.")
        if cost is None:
            notes.append("With no column of costs, each step costs 1.")
    available = totals.reshape(shape) > 0
    available[~has_rows, 0] = True  # ``MDP`` makes this empty row a self-loop
    if initial is not None:
        initial = _as_names(initial)
    elif "initial" in columns:
        initial = _per_group(table, columns["initial"], source, shape[0])
        initial = initial if initial.any() else None
    else:
        initial = int(source[0])

    def matrix(values: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((values, (row, target)), shape=(len(totals), shape[0]))

    unsafe_transitions = None
    if "unsafe_transition" in columns:
        unsafe_transitions = matrix(probability * (table.numbers(columns["unsafe_transition"], blank=0) != 0))
    return {
        "P": matrix(probability),
        "unsafe": unsafe,
        "goal": goal,
        "cost": cost,
        "initial": initial,
        "terminal": labelled(None, "terminal"),
        "unsafe_transitions": unsafe_transitions,
        "available": available,
        "state_names": names,
        "action_names": actions,
        "notes": notes,
    }


def _per_group(table: Table, column: int, group: np.ndarray, count: int) -> np.ndarray:
    """``(count,)``: a column's number for each state or action. The rows that give one must agree, and none means 0."""
    values = table.numbers(column, blank=np.nan)
    given = np.flatnonzero(~np.isnan(values))
    result = np.zeros(count)
    result[group[given]] = values[given]
    if (wrong := given[result[group[given]] != values[given]]).size:
        raise table.error(wrong[0], column, "differs from a later row of the same state or action. Make them agree.")
    return result


def _cost_column(table: Table) -> int | None:
    """The column whose name contains "cost", as in "Cost (EUR)". If it were ignored, each step would cost 1."""
    found = [column for column, name in enumerate(table.header) if "cost" in name.casefold()]
    if len(found) > 1:
        first = table.header[found[0]]
        second = table.header[found[1]]
        raise DataError(f"{table.path}: both {first!r} and {second!r} may be the cost. Name one of them 'cost'.")
    return found[0] if found else None


def lists_probabilities(path: PathLike) -> bool:
    """Whether the table at ``path`` has a column of probabilities, and so is an MDP rather than a log."""
    return _read(path).find(*COLUMNS["probability"]) is not None


def _read(path: PathLike) -> Table:
    expected = [name for names in COLUMNS.values() for name in names]
    return read_table(path, "table", expected=expected, accepted=ACCEPTED)


def probabilities(table: Table, columns: dict[str, int], group: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Read the column of probabilities, and make each distribution sum to 1.

    Args:
        table: The file, with n rows.
        columns: The index of each column, by its key in ``COLUMNS``.
        group: ``(n,)``: the distribution that each row belongs to.

    Returns:
        ``(n,)`` probabilities, and a note on each group that was renormalised.

    Raises:
        DataError: If a probability is negative, or a sum is further from 1 than rounding explains.
    """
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
    spellings = Counter(folded)
    return ~reached & np.array([spellings[name] > 1 for name in folded])


def plain(label: str) -> str:
    """Strip the decimals that a spreadsheet adds to a whole number: ``3.0`` and ``3,00`` become ``3``."""
    return match[1] if (match := re.fullmatch(r"(-?\d+)[.,]0{1,2}", label)) else label


def _as_names(states: Any) -> Any:
    """Convert whole numbers to text, since a table's states are names. Masks and probabilities pass through."""
    array = np.asarray(list(states) if isinstance(states, set) else states)
    return [plain(str(state)) for state in array.ravel()] if array.dtype.kind in "iuU" else states


def labels(table: Table, column: int) -> list[str]:
    """The text of each cell of a column. Raises ``DataError`` if one is empty."""
    texts = table.text(column)
    if "" in texts:
        raise table.error(texts.index(""), column, "is empty. Fill it in, or remove the row.")
    return texts


def numbered(texts: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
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
    inexact = np.flatnonzero(np.abs(totals[row] - 1) > _EXACT_SUM_TOLERANCE)
    if not inexact.size:
        return []
    inexact = inexact[np.argsort(row[inexact], kind="stable")]
    groups = np.split(inexact, np.flatnonzero(np.diff(row[inexact])) + 1)
    groups.sort(key=lambda group: group[0])  # in the order of the file
    notes = []
    for group in groups:
        total = totals[row[group[0]]]
        pair = ", ".join(f"{key} {table.text(columns[key], group)[0]}" for key in ("state", "action") if key in columns)
        lines = ", ".join(map(str, table.lines[group[:_MAX_LISTED_LINES]]))
        if len(group) > _MAX_LISTED_LINES:
            lines += ", ..."
        where = f"{'lines' if len(group) > 1 else 'line'} {lines} ({pair})"
        explained = sum(map(_rounding, table.text(columns["probability"], group)))
        if abs(total - 1) >= explained - _ROUNDING_MARGIN:
            raise DataError(
                f"{table.path}, {where}: the probabilities sum to {total:.10g}, not to 1, and rounding does not "
                "explain the gap. Correct them, or add the missing row."
            )
        notes.append(f"Renormalised {where}: the rounded probabilities sum to {total:.10g}.")
    return notes


def _rounding(text: str) -> float:
    """Half a unit of the last printed digit. A fraction, or a number as short as 0.5, is taken as exact."""
    match = re.fullmatch(r"\+?\d*(?:[.,](\d*))?(?:e([-+]?\d{1,3}))?\s*(%?)", text.lower())
    if not match:
        return 0.0
    decimals, exponent, percent_sign = match.groups()
    places = len(decimals or "") - int(exponent or 0) + 2 * len(percent_sign)
    return 0.5 * 10.0**-places if places >= 2 else 0.0
