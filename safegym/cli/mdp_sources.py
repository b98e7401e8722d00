"""From the text of the ``mdp`` commands' arguments to models, samples and policies."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safegym.cli import parsing
from safegym.cli.options import Texts
from safegym.errors import ArgumentError

if TYPE_CHECKING:
    from safegym.mdp import MDP

_SUFFIXES = ".csv", ".tsv", ".txt", ".map", ".npz"


def listed(texts: Texts) -> list[str] | None:
    """Names between commas; one that holds a comma goes in double quotes."""
    return None if not texts else [name.strip() for row in csv.reader(texts, skipinitialspace=True) for name in row]


def read_model(
    text: str, unsafe: Texts, goal: Texts, start: Texts, slip: float | None, kwargs: Texts, rewards: bool = False
) -> MDP:
    from safegym.mdp import MDP
    from safegym.mdp.grid import is_map

    named = {"unsafe": listed(unsafe), "goal": listed(goal), "initial": listed(start)}
    given: dict[str, Any] = {key: names for key, names in named.items() if names is not None}
    kind = "an env" if not _is_a_file(text) else "a map" if is_map(text) else "a table"
    for option, used, fits in (
        ("--slip", slip is not None, "a map"),
        ("--env-kwargs", kwargs, "an env"),
        ("--rewards", rewards, "an env"),
    ):
        if used and kind != fits:
            raise ArgumentError(f"{option} goes with {fits}, and {text} is {kind}. Leave it out.")
    if kind == "a table":
        mdp = MDP.from_csv(text, **given)
        if not mdp.unsafe.any():
            names = mdp.states.listing(range(mdp.n_states))
            raise ArgumentError(f"Nothing in {text} is unsafe yet. Give --unsafe and --goal, from the states {names}.")
        return mdp
    if kind == "a map":
        mdp = MDP.from_map(Path(text), **({} if slip is None else {"slip": slip}))
    else:
        labels = {key: given.pop(key, None) for key in ("unsafe", "goal")}
        mdp = MDP.from_env(text, **labels, rewards=rewards, env_kwargs=parsing.keywords(kwargs or []))
    return mdp.replace(**given) if given else mdp


def read_samples(
    text: str, unsafe: Texts, goal: Texts, start: Texts, slip: float | None, kwargs: Texts
) -> tuple[Any, dict[str, Any]]:
    """What ``learn`` draws on, and its keywords. A map or a table is simulated."""
    if _is_a_file(text) and not _is_a_log(text):
        mdp = read_model(text, unsafe, goal, start, slip, kwargs)
        return "safegym/MDP-v0", {"env_kwargs": {"mdp": mdp.replace(initial=mdp.start())}}
    if slip is not None:
        raise ArgumentError(f"--slip goes with a map, and {text} is not one. Leave it out.")
    labels = {"unsafe": _states_or_condition(unsafe), "goal": _states_or_condition(goal)}
    return text, labels | {"env_kwargs": parsing.keywords(kwargs or [])}


def read_policy(text: str | None, mdp: MDP, trust: bool) -> Any:
    from safegym.mdp.policy_file import read_policy_file
    from safegym.policies import as_policy

    if text is None or text == "uniform":
        return "uniform"
    if text.lower().endswith((".csv", ".tsv", ".txt", ".json")):
        return read_policy_file(text, mdp)
    return as_policy(parsing.agent(text), trust=trust)


def _is_a_file(text: str) -> bool:
    return Path(text).is_file() or text.lower().endswith(_SUFFIXES)


def _is_a_log(path: str) -> bool:
    """A table of an MDP has a column of probabilities, and a log has none."""
    from safegym.mdp.csv_file import lists_probabilities
    from safegym.mdp.grid import is_map

    return path.lower().endswith(".npz") or not (is_map(path) or lists_probabilities(path))


def _states_or_condition(texts: Texts) -> Any:
    if texts and any(re.search(r"[<>=(\[]|\bterminated\b", text) for text in texts):
        return " or ".join(f"({text})" for text in texts)
    return listed(texts)
