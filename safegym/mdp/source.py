"""An MDP as a command names it: by an env id, or by the path of a model or a log."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safegym.errors import ArgumentError
from safegym.mdp.csv_file import lists_probabilities
from safegym.mdp.grid import is_map
from safegym.mdp.model import MDP
from safegym.mdp.npz_file import STORED_MDP
from safegym.storage import kinds

_SUFFIXES = ".csv", ".tsv", ".txt", ".map", ".npz", ".gz", ".parquet", ".drn", ".prism", ".nm", ".pm", ".jani"
"""A name with one of these endings is a path even if there is no such file, so that the error says so."""
_MODEL_KINDS = kinds.PRISM, kinds.JANI, kinds.DRN, f"a {STORED_MDP.name}"


@dataclass(frozen=True)
class MDPSource:
    """Where an MDP comes from, and the options that complete it.

    Attributes:
        text: An env id or a path.
        unsafe: The names of the unsafe states. For a PRISM or JANI model it is a condition, and for
            ``samples`` of an env or a log it may be.
        goal: The same for the goal states.
        initial: The names of equally likely starts.
        slip: On a map, the probability of moving another way.
        env_kwargs: The arguments of an env.
        constants: The values of a PRISM or JANI model's undefined constants, as ``N=3,p=0.5``.
        cost: The name of a reward structure of a PRISM, JANI or DRN model.
    """

    text: str
    unsafe: list[str] | str | None = None
    goal: list[str] | str | None = None
    initial: list[str] | None = None
    slip: float | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    constants: str | None = None
    cost: str | None = None

    @property
    def is_symbolic(self) -> bool:
        """Whether it is a PRISM or a JANI model."""
        return self._kind in (kinds.PRISM, kinds.JANI)

    @property
    def has_model(self) -> bool:
        """Whether it is the file of a model, and not an env or a log."""
        return _is_a_file(self.text) and not _is_a_log(self.text)

    def read(self, rewards: bool = False, *, needs_labels: bool = True) -> MDP:
        """Load the MDP from its env or file.

        Args:
            rewards: Take the cost from the env's reward.
            needs_labels: Refuse a file that does not say which states are unsafe or goals.

        Raises:
            ArgumentError: If an option does not go with this kind of model.
        """
        text = self.text
        named = {"unsafe": self.unsafe, "goal": self.goal, "initial": self.initial}
        given: dict[str, Any] = {key: names for key, names in named.items() if names is not None}
        kind = self._kind
        self._check_options(rewards)
        if kind not in ("an env", "a map"):
            mdp = self._read_symbolic(given) if self.is_symbolic else MDP.load(text, **given, cost=self.cost)
            if needs_labels and not mdp.unsafe.any() and mdp.unsafe_transitions is None:
                self._require_labels(mdp)
            return mdp
        if kind == "a map":
            mdp = MDP.from_map(Path(text), **({} if self.slip is None else {"slip": self.slip}))
        else:
            labels = {key: given.pop(key, None) for key in ("unsafe", "goal")}
            mdp = MDP.from_env(text, **labels, rewards=rewards, env_kwargs=self.env_kwargs)
        return mdp.replace(**given) if given else mdp

    def samples(self) -> tuple[Any, dict[str, Any]]:
        """What ``learn`` draws on, and its keywords. A model is simulated."""
        if self.has_model:
            mdp = self.read()
            return "safegym/MDP-v0", {"env_kwargs": {"mdp": mdp.replace(initial=mdp.start())}}
        for option, value in (("--slip", self.slip), ("--constants", self.constants), ("--cost", self.cost)):
            if value is not None:
                raise ArgumentError(f"{option} goes with a model's file, and {self.text} is not one. Leave it out.")
        return self.text, {"unsafe": self.unsafe, "goal": self.goal, "env_kwargs": self.env_kwargs}

    @property
    def _kind(self) -> str:
        if not _is_a_file(self.text):
            return "an env"
        if (kind := kinds.kind_of(self.text, "model")) in _MODEL_KINDS:
            return str(kind)
        return "a map" if is_map(self.text) and not self.text.lower().endswith(".npz") else "a table"

    def _check_options(self, rewards: bool) -> None:
        kind = self._kind
        for option, used, fits in (
            ("--slip", self.slip is not None, ["a map"]),
            ("--env-kwargs", self.env_kwargs, ["an env"]),
            ("--rewards", rewards, ["an env"]),
            ("--constants", self.constants is not None, [kinds.PRISM, kinds.JANI]),
            ("--cost", self.cost is not None, [kinds.PRISM, kinds.JANI, kinds.DRN]),
        ):
            if used and kind not in fits:
                raise ArgumentError(f"{option} goes with {' or '.join(fits)}, and {self.text} is {kind}. Leave it out.")

    def _read_symbolic(self, given: dict[str, Any]) -> MDP:
        read = MDP.from_prism if self._kind == kinds.PRISM else MDP.from_jani
        mdp = read(
            self.text, constants=self.constants, unsafe=given.get("unsafe"), goal=given.get("goal"), cost=self.cost
        )
        return mdp if self.initial is None else mdp.replace(initial=self.initial)

    def _require_labels(self, mdp: MDP) -> None:
        """Refuse a model with nothing unsafe, unless it is plain that none was meant: its risk would be 0."""
        if self.is_symbolic and self.unsafe is None and self.goal is None:
            raise ArgumentError(f"Nothing in {self.text} is unsafe. Give --unsafe and --goal, as conditions.")
        if not self.is_symbolic and not (mdp.goal.any() and (self._kind != "a table" or self.goal is None)):
            names = mdp.states.listing(range(mdp.n_states))
            choices = f"{'its labels or ' * (self._kind == kinds.DRN)}the states {names}"
            raise ArgumentError(f"Nothing in {self.text} is unsafe. Give --unsafe and --goal, from {choices}.")


def _is_a_file(text: str) -> bool:
    return Path(text).is_file() or text.lower().endswith(_SUFFIXES)


def _is_a_log(path: str) -> bool:
    """A table of an MDP has a column of probabilities, and a log has none."""
    kind = kinds.kind_of(path, "model")
    if kind in _MODEL_KINDS:
        return False
    if kind in (kinds.NPZ, kinds.PICKLE, kinds.HDF5, "a safegym log"):
        return True
    return path.lower().endswith(".npz") or not (is_map(path) or lists_probabilities(path))
