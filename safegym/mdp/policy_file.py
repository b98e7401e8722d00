"""A tabular policy from a CSV file."""

from __future__ import annotations

import numpy as np

from safegym.errors import DataError
from safegym.mdp.csv_file import COLUMNS, labels, plain, probabilities
from safegym.mdp.model import MDP
from safegym.storage.files import PathLike
from safegym.storage.tables.table import read_table

ACCEPTED = "a CSV or Parquet file with the columns state and action, or the --json of an mdp command"
POLICY_SUFFIXES = ".csv", ".tsv", ".txt", ".json", ".gz", ".parquet", ".xlsx"
"""The endings of a file that is meant as a table or a result, and not as an agent."""
_MAX_LISTED_NAMES = 12


def read_policy_file(path: PathLike, mdp: MDP) -> np.ndarray:
    """Read a stationary policy.

    Args:
        path: A table with the columns state, action and, optionally, probability. It may leave out the states that
            have no choice to make.
        mdp: The model, which gives the names of the states and actions.

    Returns:
        ``(S, A)`` probabilities.

    Raises:
        DataError: If the file cannot be read, or is for other states or actions.
    """
    expected = [*COLUMNS["state"], *COLUMNS["action"], *COLUMNS["probability"]]
    table = read_table(path, "policy", expected=expected, accepted=ACCEPTED)
    columns = {key: table.require(*COLUMNS[key]) for key in ("state", "action")}
    row = np.zeros(len(table), int)  # becomes state * A + action
    for key, names in (("state", mdp.states.all_names()), ("action", mdp.action_names)):
        index = {name: place for place, name in enumerate(names)}
        if not any(name.isdecimal() for name in names):  # then an index cannot be mistaken for a name
            index |= {str(place): place for place in range(len(names))}
        found = np.array([index.get(text, index.get(plain(text), -1)) for text in labels(table, columns[key])])
        if (found < 0).any():
            problem = f"is not in the model. Use one of: {', '.join(names[:_MAX_LISTED_NAMES])}."
            raise table.error(int(found.argmin()), columns[key], problem)
        row = row * len(names) + found
    state = row // mdp.n_actions
    weights = np.ones(len(table))
    if (column := table.find(*COLUMNS["probability"])) is not None:
        weights = probabilities(table, {"state": columns["state"], "probability": column}, state)[0]
    elif (twice := np.flatnonzero(np.bincount(state)[state] > 1)).size:
        raise table.error(twice[-1], columns["state"], "is listed twice. Remove one, or add a probability column.")
    policy = np.bincount(row, weights, mdp.cost.size).reshape(mdp.cost.shape)
    absent = ~policy.any(axis=1)
    has_choice = ~mdp.ends & ~mdp.unsafe & (mdp.available.sum(axis=1) > 1)
    if (missing := np.flatnonzero(absent & has_choice)).size:
        raise DataError(f"{path} has no action for state {mdp.states.listing(missing)}. Add a row for each.")
    policy[absent, mdp.available[absent].argmax(axis=1)] = 1
    return policy
