"""From the text of the ``mdp`` commands' arguments to models, samples and policies."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from safegym.cli import parsing
from safegym.cli.options import EnvKwargs, Texts
from safegym.errors import ArgumentError

if TYPE_CHECKING:
    from safegym.mdp import MDP

_SUFFIXES = ".csv", ".tsv", ".txt", ".map", ".npz", ".gz", ".parquet"


def source(
    model: Annotated[
        str, Argument(help="An env id, a text map, or a CSV file: state, action, next state, probability, cost.")
    ],
    unsafe: Annotated[Texts, Option(metavar="STATES", help="The unsafe states, between commas.")] = None,
    goal: Annotated[Texts, Option(metavar="STATES", help="The goal states, between commas.")] = None,
    start: Annotated[Texts, Option("--start", "--initial", metavar="STATES", help="Equally likely starts.")] = None,
    slip: Annotated[
        float | None, Option(metavar="P", help="On a map, the probability of moving another way; 0.15 by default.")
    ] = None,
    env_kwargs: EnvKwargs = None,
) -> ModelOptions:
    """Declares the options that name a model, and gathers their values."""
    return ModelOptions(model, unsafe, goal, _listed(start), slip, parsing.keywords(env_kwargs or []))


@dataclass(frozen=True)
class ModelOptions:
    """The group of options that names a model."""

    text: str
    unsafe: Texts
    goal: Texts
    initial: Texts
    slip: float | None
    env_kwargs: dict[str, Any]

    def read(self, rewards: bool = False, *, needs_labels: bool = True) -> MDP:
        """Load the MDP from its env, map or table.

        Args:
            rewards: Take the cost from the env's reward.
            needs_labels: Refuse a table in which no state is unsafe.

        Raises:
            ArgumentError: If an option does not go with this kind of model.
        """
        from safegym.mdp import MDP
        from safegym.mdp.grid import is_map

        text = self.text
        named = {"unsafe": _listed(self.unsafe), "goal": _listed(self.goal), "initial": self.initial}
        given: dict[str, Any] = {key: names for key, names in named.items() if names is not None}
        if not _is_a_file(text):
            kind = "an env"
        elif is_map(text):
            kind = "a map"
        else:
            kind = "a table"
        for option, used, fits in (
            ("--slip", self.slip is not None, "a map"),
            ("--env-kwargs", self.env_kwargs, "an env"),
            ("--rewards", rewards, "an env"),
        ):
            if used and kind != fits:
                raise ArgumentError(f"{option} goes with {fits}, and {text} is {kind}. Leave it out.")
        if kind == "a table":
            mdp = MDP.from_csv(text, **given)
            if needs_labels and not mdp.unsafe.any():
                names = mdp.states.listing(range(mdp.n_states))
                raise ArgumentError(f"Nothing in {text} is unsafe. Give --unsafe and --goal, from the states {names}.")
            return mdp
        if kind == "a map":
            mdp = MDP.from_map(Path(text), **({} if self.slip is None else {"slip": self.slip}))
        else:
            labels = {key: given.pop(key, None) for key in ("unsafe", "goal")}
            mdp = MDP.from_env(text, **labels, rewards=rewards, env_kwargs=self.env_kwargs)
        return mdp.replace(**given) if given else mdp

    def samples(self) -> tuple[Any, dict[str, Any]]:
        """What ``learn`` draws on, and its keywords. A map or a table is simulated."""
        if _is_a_file(self.text) and not _is_a_log(self.text):
            mdp = self.read()
            return "safegym/MDP-v0", {"env_kwargs": {"mdp": mdp.replace(initial=mdp.start())}}
        if self.slip is not None:
            raise ArgumentError(f"--slip goes with a map, and {self.text} is not one. Leave it out.")
        labels = {"unsafe": _states_or_condition(self.unsafe), "goal": _states_or_condition(self.goal)}
        return self.text, labels | {"env_kwargs": self.env_kwargs}


def read_policy(text: str | None, mdp: MDP, trust: bool) -> Any:
    """The policy of ``--policy``: ``"uniform"`` by default, a saved table or result, or any agent."""
    from safegym.policies import as_policy
    from safegym.tabular import load_policy

    if text is None or text == "uniform":
        return "uniform"
    if text.lower().endswith((".csv", ".tsv", ".txt", ".json", ".gz", ".parquet", ".xlsx")):
        return load_policy(text, mdp)
    return as_policy(parsing.agent(text), trust=trust)


def _is_a_file(text: str) -> bool:
    return Path(text).is_file() or text.lower().endswith(_SUFFIXES)


def _is_a_log(path: str) -> bool:
    """A table of an MDP has a column of probabilities, and a log has none."""
    from safegym.mdp.csv_file import lists_probabilities
    from safegym.mdp.grid import is_map
    from safegym.storage import kinds

    if kinds.kind_of(path, "model") in (kinds.NPZ, kinds.PICKLE, kinds.HDF5, "a safegym log"):
        return True
    return path.lower().endswith(".npz") or not (is_map(path) or lists_probabilities(path))


def _states_or_condition(texts: Texts) -> Any:
    """One condition, if any text looks like one; else the names of states."""
    if texts and any(re.search(r"[<>=(\[]|\bterminated\b", text) for text in texts):
        return " or ".join(f"({text})" for text in texts)
    return _listed(texts)


def _listed(texts: Texts) -> list[str] | None:
    """Names between commas; one that holds a comma goes in double quotes."""
    if not texts:
        return None
    return [name.strip() for row in csv.reader(texts, skipinitialspace=True) for name in row]
