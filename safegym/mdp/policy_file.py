"""A tabular policy from a CSV file, or from the JSON of a result."""

from __future__ import annotations

import json

import numpy as np

from safegym.errors import DataError
from safegym.mdp.csv_file import COLUMNS, labels, plain, probabilities
from safegym.mdp.model import MDP
from safegym.storage import kinds
from safegym.storage.archive import Format
from safegym.storage.files import PathLike, existing
from safegym.storage.tables.table import read_table

RESULT = Format("safegym tabular result", 1)
ACCEPTED = "a CSV or Parquet file with the columns state and action, or the --json of an mdp command"
POLICY_SUFFIXES = ".csv", ".tsv", ".txt", ".json", ".gz", ".parquet", ".xlsx"
"""The endings of a file that is meant as a table or a result, and not as an agent."""
_MAX_LISTED_NAMES = 12


def read_policy_file(path: PathLike, mdp: MDP) -> np.ndarray:
    """Read a stationary policy, or the policy of a saved result.

    Args:
        path: The JSON of a result, or a table with the columns state, action and, optionally, probability. A table may
            leave out the states that have no choice to make.
        mdp: The model, which gives the names of the states and actions.

    Returns:
        ``(S, A)`` probabilities, or ``(horizon, S, A)`` from a result whose policy varies in time.

    Raises:
        DataError: If the file cannot be read, or is for other states or actions.
    """
    if str(path).lower().endswith(".json"):
        return _from_json(path, mdp)
    expected = [*COLUMNS["state"], *COLUMNS["action"], *COLUMNS["probability"]]
    table = read_table(path, "policy", expected=expected, accepted=ACCEPTED)
    columns = {key: table.require(*COLUMNS[key]) for key in ("state", "action")}
    row = np.zeros(len(table), int)  # becomes state * A + action
    for key, names in (("state", list(map(mdp.states.name, range(mdp.n_states)))), ("action", mdp.action_names)):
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


def _from_json(path: PathLike, mdp: MDP) -> np.ndarray:
    kind = kinds.kind_of(path, "policy")
    if kind not in (None, kinds.JSON, f"a {RESULT.name}"):
        raise kinds.unsupported(path, str(kind), "policy", ACCEPTED)
    try:
        data = json.loads(existing(path, "policy").read_bytes())
        RESULT.check(data, path)
        policy = np.array(data["policy"], float)
        names = (data["states"], data["actions"])
    except DataError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"Cannot read a policy from {path}: {error!r}. Give the --json of an mdp command.") from None
    require_names(path, names, mdp)
    return policy


def require_names(path: PathLike, names: tuple[list[str], list[str]], mdp: MDP) -> None:
    """Raise ``DataError`` unless the ``names`` of the states and actions in the file at ``path`` are the model's."""
    if names != (list(map(mdp.states.name, range(mdp.n_states))), list(mdp.action_names)):
        raise DataError(f"The policy in {path} is for other states or actions. Give one for this model.")
