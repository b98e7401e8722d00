"""Ranks several agents, with bounds that hold together."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from safegym.arguments import level
from safegym.certification.certificate import Certificate
from safegym.certification.certify import certify
from safegym.certification.running.plan import DEFAULT_EPISODES
from safegym.certification.wording import at_least, at_most, percent, untested_lines
from safegym.errors import ArgumentError
from safegym.specs import Specification
from safegym.storage.archive import Format

FORMAT = Format("safegym comparison", 1)
_TRIAL: dict[str, Any] = {"episodes": 1, "estimate": False, "n_jobs": 1, "executor": None, "purpose": "trial run"}


@dataclass(frozen=True, repr=False)
class Comparison:
    """All the bounds, lower and upper, hold together at ``confidence``."""

    certificates: dict[str, Certificate]
    """By name, from the highest lower bound down."""
    confidence: float

    @property
    def ranking(self) -> list[str]:
        return list(self.certificates)

    def beats(self, name: str) -> list[str]:
        """The agents that this one is shown to be safer than."""
        return [other for other, cert in self.certificates.items() if self.certificates[name].lower > cert.upper]

    @property
    def best(self) -> str | None:
        """The agent that is shown to be safer than every other, if there is one."""
        first = self.ranking[0]
        return first if len(self.beats(first)) == len(self.certificates) - 1 else None

    def to_dict(self) -> dict[str, Any]:
        agents = [{"name": name, "beats": self.beats(name), **c.to_dict()} for name, c in self.certificates.items()]
        result = {"confidence": self.confidence, "best": self.best, "ranking": self.ranking, "agents": agents}
        return {**FORMAT.stamp(), **result}

    def __repr__(self) -> str:
        width = max(map(len, self.certificates))
        lines = [f"{self.best} is the safest." if self.best else "No agent is shown to be safer than all the others."]
        for name, cert in self.certificates.items():
            verdict = f"  {cert.verdict}" if cert.verdict else ""
            beaten = f"  safer than {', '.join(self.beats(name))}" if self.beats(name) else ""
            counts = f"{cert.successes:,} of {cert.episodes:,}"
            lines.append(
                f"  {name:<{width}}  {at_least(cert.lower)} to {at_most(cert.upper)}  {counts}{verdict}{beaten}"
            )
        for name, cert in self.certificates.items():
            lines += [f"For {name}, {line}." for line in untested_lines(cert)]
        notes = dict.fromkeys(note for cert in self.certificates.values() for note in cert.notes)
        return "\n".join([*lines, f"All bounds hold together with {percent(self.confidence)} confidence.", *notes])


def compare(
    agents: Sequence[Any] | Mapping[str, Any],
    env: Any = None,
    spec: Specification | None = None,
    *,
    episodes: int = DEFAULT_EPISODES,
    confidence: float = 0.95,
    **options: Any,
) -> Comparison:
    """Run ``episodes`` for each agent of a list, or of a dict by name. The ``options`` are those of ``certify``."""
    if isinstance(agents, str | os.PathLike) or not isinstance(agents, Sequence | Mapping) or len(agents) < 2:
        raise ArgumentError("compare takes two agents or more, in a list or in a dict by name.")
    if "checkpoint" in options:
        raise ArgumentError("A checkpoint holds one agent's run. Leave it out, or call certify for each agent.")
    if not isinstance(agents, Mapping):
        names = [str(a) if isinstance(a, str | os.PathLike) else f"agent {k}" for k, a in enumerate(agents)]
        agents = {f"{n} ({k})" if names.count(n) > 1 else n: agents[k] for k, n in enumerate(names)}
    each = 1 - (1 - level("confidence", confidence, 0.5)) / (2 * len(agents))  # Bonferroni, over both sides
    options = {"estimate": False, **options, "confidence": each}
    for agent in agents.values():  # so that a fault in the last agent shows before the long work
        certify(agent, env, spec, **options | _TRIAL)
    found = {}
    for name, agent in agents.items():
        found[str(name)] = cert = certify(agent, env, spec, **options, episodes=episodes)
        if cert.stopped == "interrupted":
            raise KeyboardInterrupt
    return Comparison(dict(sorted(found.items(), key=lambda item: (-item[1].lower, -item[1].upper))), confidence)
