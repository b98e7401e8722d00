"""An MDP as a command names it: by an env id, or by the path of a map, a table or a log."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safegym.errors import ArgumentError
from safegym.mdp.csv_file import lists_probabilities
from safegym.mdp.grid import is_map
from safegym.mdp.model import MDP
from safegym.storage import kinds

_SUFFIXES = ".csv", ".tsv", ".txt", ".map", ".npz", ".gz", ".parquet"
"""A name with one of these endings is a path even if there is no such file, so that the error says so."""


@dataclass(frozen=True)
class MDPSource:
    """Where an MDP comes from, and the options that complete it.

    Attributes:
        text: An env id or a path.
        unsafe: The names of the unsafe states. For ``samples`` of an env or a log, it may be a condition.
        goal: The same for the goal states.
        initial: The names of equally likely starts.
        slip: On a map, the probability of moving another way.
        env_kwargs: The arguments of an env.
    """

    text: str
    unsafe: list[str] | str | None = None
    goal: list[str] | str | None = None
    initial: list[str] | None = None
    slip: float | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def has_model(self) -> bool:
        """Whether it is a map or a table of probabilities, and not an env or a log."""
        return _is_a_file(self.text) and not _is_a_log(self.text)

    def read(self, rewards: bool = False, *, needs_labels: bool = True) -> MDP:
        """Load the MDP from its env, map or table.

        Args:
            rewards: Take the cost from the env's reward.
            needs_labels: Refuse a table in which no state is unsafe.

        Raises:
            ArgumentError: If an option does not go with this kind of model.
        """
        text = self.text
        named = {"unsafe": self.unsafe, "goal": self.goal, "initial": self.initial}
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
        if self.has_model:
            mdp = self.read()
            return "safegym/MDP-v0", {"env_kwargs": {"mdp": mdp.replace(initial=mdp.start())}}
        if self.slip is not None:
            raise ArgumentError(f"--slip goes with a map, and {self.text} is not one. Leave it out.")
        return self.text, {"unsafe": self.unsafe, "goal": self.goal, "env_kwargs": self.env_kwargs}


def _is_a_file(text: str) -> bool:
    return Path(text).is_file() or text.lower().endswith(_SUFFIXES)


def _is_a_log(path: str) -> bool:
    """A table of an MDP has a column of probabilities, and a log has none."""
    if kinds.kind_of(path, "model") in (kinds.NPZ, kinds.PICKLE, kinds.HDF5, "a safegym log"):
        return True
    return path.lower().endswith(".npz") or not (is_map(path) or lists_probabilities(path))
