"""An MDP as text: a CSV table, or Storm's DRN format. Each refuses a model that would not read back the same."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from safegym.errors import ArgumentError, DataError
from safegym.mdp import drn_file
from safegym.mdp.csv_file import EXTRA_COLUMNS, MAX_PAIRS, numbered
from safegym.mdp.matrices import entry_rows
from safegym.mdp.npz_file import STORED_MDP
from safegym.storage.files import PathLike, atomic_write
from safegym.storage.tables.table import write_table


def saved_suffix(path: PathLike) -> str:
    """The suffix of ``path`` in lower case. Raises ``ArgumentError`` unless a model can be saved in that format."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".drn", ".csv", ".npz"):
        raise ArgumentError(f"Cannot tell a format from the name {path}. End it in .drn, .csv or .npz.")
    return suffix


def write_csv(path: PathLike, mdp: Any) -> None:
    """Write an ``MDP`` with one transition a row, and with only those optional columns that it needs."""
    from safegym.storage.tables.cells import clean

    states = mdp.states.all_names()
    actions = list(map(str, mdp.action_names))
    if mdp.available.size > MAX_PAIRS:
        raise _cannot_hold(path, f"over {MAX_PAIRS:,} pairs of a state and an action")
    if not mdp.available.any(axis=0).all():
        raise _cannot_hold(path, "an action that no state has")
    if any(not name or clean(name) != name or not name.isprintable() for name in (*states, *actions)):
        raise _cannot_hold(path, "a name that is empty, has spaces round it, or has a character that does not print")
    if numbered(states)[0] != tuple(states) or sorted(numbered(actions)[0]) != sorted(actions):
        raise _cannot_hold(path, "names that repeat, or that are numbers out of order or with decimals")

    row, target, probability, is_unsafe = _transitions(mdp)
    state, action = np.divmod(row, mdp.n_actions)
    state_names = np.array(states, object)
    columns = {
        "state": state_names[state],
        "action": np.array(actions, object)[action],
        "next state": state_names[target],
        "probability": probability,
        "cost": mdp.cost.ravel()[row],
    }
    optional = {
        "unsafe": mdp.unsafe[state],
        "goal": mdp.goal[state],
        "terminal": mdp.terminal[state],
        "unsafe_transition": is_unsafe,
    }
    columns |= {EXTRA_COLUMNS[key]: flags for key, flags in optional.items() if flags.any()}
    columns[EXTRA_COLUMNS["initial"]] = np.zeros(len(row)) if mdp.initial is None else mdp.initial[state]
    if numbered(columns["action"])[0] != tuple(actions):
        columns[EXTRA_COLUMNS["action_index"]] = action
    write_table(path, columns)


def _transitions(mdp: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """``(n,)`` each: the row ``s * A + a``, ascending; the next state; the probability; and whether it is unsafe."""
    parts = [mdp.choices]
    if mdp.unsafe_transitions is not None:
        parts = [mdp.safe_transitions[mdp.choice_rows], mdp.unsafe_transitions[mdp.choice_rows]]
    row = mdp.choice_rows[np.concatenate([entry_rows(part) for part in parts])]
    target = np.concatenate([part.indices for part in parts])
    probability = np.concatenate([part.data for part in parts])
    order = np.argsort(row, kind="stable")
    return row[order], target[order], probability[order], order >= parts[0].nnz


def write_drn(path: PathLike, mdp: Any) -> None:
    """Write an ``MDP`` for Storm. A model with one action is a DTMC."""
    import polars as pl

    actions = list(map(str, mdp.action_names))
    if mdp.unsafe_transitions is not None:
        raise _cannot_hold(path, "unsafe transitions", "as .csv or .npz")
    if len(set(actions)) < len(actions) or not all(actions):
        raise _cannot_hold(path, "action names that are empty or repeat")
    start = np.zeros(mdp.n_states) if mdp.initial is None else mdp.initial
    is_uniform = len(np.unique(start[start > 0])) < 2
    header = [
        f"// {json.dumps({**STORED_MDP.stamp(), 'action_names': actions, 'notes': list(mdp.notes)})}",
        f"@type: {'MDP' if mdp.n_actions > 1 else 'DTMC'}",
        "@parameters\n",
        f"@reward_models\n{drn_file.COST}{'' if is_uniform else f' {drn_file.START}'}",
        f"@nr_states\n{mdp.n_states}",
        f"@nr_choices\n{len(mdp.choice_rows)}",
        "@model\n",
    ]

    def text(values: np.ndarray) -> Any:
        return pl.Series(values).cast(pl.String)

    state_lines = "state " + text(np.arange(mdp.n_states))
    state_lines += " [0]" if is_uniform else " [0, " + text(start) + "]"
    for label, mask in (("init", start > 0), ("unsafe", mdp.unsafe), ("goal", mdp.goal), ("terminal", mdp.terminal)):
        state_lines += pl.Series(["", f" {label}"]).gather(mask.astype(np.uint32))
    if mdp.states.names is not None:
        names = pl.Series(mdp.states.all_names())
        if names.str.contains(r"[\r\n]").any():
            raise _cannot_hold(path, "a state name with a line break")
        state_lines += "\n//[" + names + "]"
    labels = pl.Series([quote(name, safe="#") for name in actions]).gather(mdp.choice_rows % mdp.n_actions)
    costs = text(mdp.cost.ravel()[mdp.choice_rows])
    action_lines = "\taction " + labels + " [" + costs + ("]" if is_uniform else ", 0]")
    entry_lines = "\t\t" + text(mdp.choices.indices) + " : " + text(mdp.choices.data)

    # Each line is placed by the first entry that it heads, and a stable sort keeps state, action and entry in order.
    first_entry = mdp.choices.indptr[:-1]
    places = np.concatenate([first_entry[mdp.first_choice[:-1]], first_entry, np.arange(mdp.choices.nnz)])
    lines = pl.concat([state_lines, action_lines, entry_lines]).gather(np.argsort(places, kind="stable"))
    with atomic_write(path) as file:
        file.write("\n".join(header).encode())
        file.flush()
        lines.to_frame().write_csv(file, include_header=False, quote_style="never")


def _cannot_hold(path: PathLike, what: str, instead: str = "as .npz") -> DataError:
    return DataError(f"Cannot write {path}: that format cannot hold {what}. Save the model {instead}.")
