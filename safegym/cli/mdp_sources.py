"""From the text of the ``mdp`` commands' arguments to models, samples and policies."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from safegym.cli import parsing
from safegym.cli.options import EnvKwargs, Text, Texts

if TYPE_CHECKING:
    from safegym.mdp import MDP
    from safegym.mdp.source import MDPSource


def source(
    model: Annotated[
        str, Argument(help="An env id, a text map, a PRISM or JANI model, or a .drn, .npz or .csv file of an MDP.")
    ],
    unsafe: Annotated[
        Texts, Option(metavar="STATES", help="The unsafe states, between commas; or a label or expression.")
    ] = None,
    goal: Annotated[Texts, Option(metavar="STATES", help="The goal states, in the same forms.")] = None,
    start: Annotated[Texts, Option("--start", "--initial", metavar="STATES", help="Equally likely starts.")] = None,
    slip: Annotated[
        float | None, Option(metavar="P", help="On a map, the probability of moving another way; 0.15 by default.")
    ] = None,
    env_kwargs: EnvKwargs = None,
    constants: Annotated[
        Texts, Option(metavar="N=3,p=0.5", help="The undefined constants of a PRISM or JANI model.")
    ] = None,
    cost: Annotated[Text, Option(metavar="NAME", help="The reward structure of a PRISM, JANI or DRN model.")] = None,
) -> ModelOptions:
    """Declares the options that name a model, and gathers their values."""
    keywords = parsing.keywords(env_kwargs or [])
    return ModelOptions(model, unsafe, goal, _listed(start), slip, keywords, ",".join(constants or ()) or None, cost)


@dataclass(frozen=True)
class ModelOptions:
    """The group of options that names a model, as they were typed."""

    text: str
    unsafe: Texts
    goal: Texts
    initial: Texts
    slip: float | None
    env_kwargs: dict[str, Any]
    constants: Text = None
    cost: Text = None

    def read(self, rewards: bool = False, *, needs_labels: bool = True) -> MDP:
        """``MDPSource.read``, with ``--unsafe`` and ``--goal`` as states, or as a PRISM or JANI condition."""
        return self._source(_listed).read(rewards, needs_labels=needs_labels)

    def samples(self) -> tuple[Any, dict[str, Any]]:
        """``MDPSource.samples``. For an env or a log, ``--unsafe`` and ``--goal`` may also be conditions."""
        source = self._source(_listed)
        if not source.has_model:
            source = self._source(_states_or_condition)
        return source.samples()

    def _source(self, parse: Callable[[Texts], Any]) -> MDPSource:
        from safegym.mdp.source import MDPSource

        source = MDPSource(self.text, None, None, self.initial, self.slip, self.env_kwargs, self.constants, self.cost)
        if source.is_symbolic:
            parse = _any_of
        return replace(source, unsafe=parse(self.unsafe), goal=parse(self.goal))


def read_policy(text: str | None, mdp: MDP, trust: bool) -> Any:
    """The policy of ``--policy``: ``"uniform"`` by default, a saved table or result, or any agent."""
    from safegym.mdp.policy_file import POLICY_SUFFIXES
    from safegym.policies import as_policy
    from safegym.tabular import load_policy

    if text is None or text == "uniform":
        return "uniform"
    if text.lower().endswith(POLICY_SUFFIXES):
        return load_policy(text, mdp)
    return as_policy(parsing.agent(text), trust=trust)


def _any_of(texts: Texts) -> Text:
    """One condition in PRISM's syntax, from a repeated option."""
    return " | ".join(f"({text})" if len(texts) > 1 else text for text in texts) if texts else None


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
