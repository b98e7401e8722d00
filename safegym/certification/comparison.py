"""Ranks several agents, with bounds that hold together."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names, level
from safegym.certification import stored
from safegym.certification.certificate import Certificate
from safegym.certification.certify import certify
from safegym.certification.rounding import at_least, at_most, percent
from safegym.certification.running.plan import DEFAULT_EPISODES
from safegym.certification.wording import under_lines, untested_lines
from safegym.errors import ArgumentError
from safegym.rollouts.sources.setters import Setter
from safegym.specs import Specification
from safegym.storage.archive import Format
from safegym.storage.files import PathLike

FORMAT = Format("safegym comparison", 1)
_TRIAL: dict[str, Any] = {"episodes": 1, "estimate": False, "n_jobs": 1, "executor": None, "purpose": "trial run"}
"""Options for one episode of each agent, so that an error in the last agent shows before the long runs."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """The certificates of several agents. All their bounds, lower and upper, hold together at ``confidence``.

    Attributes:
        certificates: By the agent's name, from the highest lower bound down.
        confidence: The probability that no bound is wrong. Each certificate's own confidence is higher.
    """

    certificates: dict[str, Certificate]
    confidence: float

    @property
    def ranking(self) -> list[str]:
        """The agents' names, from the highest lower bound down. ``beats`` says which differences are significant."""
        return list(self.certificates)

    def beats(self, name: str) -> list[str]:
        """The agents that one is shown to be safer than.

        Args:
            name: A key of ``certificates``.

        Returns:
            The names of those whose upper bound is below its lower bound.
        """
        return [other for other, cert in self.certificates.items() if self.certificates[name].lower > cert.upper]

    @property
    def best(self) -> str | None:
        """The agent that is shown to be safer than every other, if there is one."""
        first = self.ranking[0]
        return first if len(self.beats(first)) == len(self.certificates) - 1 else None

    @property
    def headline(self) -> str:
        """The finding in one sentence."""
        return f"{self.best} is the safest." if self.best else "No agent is shown to be safer than all the others."

    @property
    def notes(self) -> tuple[str, ...]:
        """Those of all the certificates, each once."""
        return tuple(dict.fromkeys(note for cert in self.certificates.values() for note in cert.notes))

    def to_dict(self) -> dict[str, Any]:
        """The ranking and every certificate, as the JSON data that ``safegym compare --json`` writes."""
        agents = [{"name": name, "beats": self.beats(name), **c.to_dict()} for name, c in self.certificates.items()]
        result = {"confidence": self.confidence, "best": self.best, "ranking": self.ranking, "agents": agents}
        return {**FORMAT.stamp(), **result}

    def save(self, path: PathLike) -> None:
        """Write the comparison as versioned JSON.

        Args:
            path: The file, which is replaced if it exists.

        Raises:
            SafeGymError: If the file cannot be written.
        """
        stored.write(self.to_dict(), path)

    def __repr__(self) -> str:
        width = max(map(len, self.certificates))
        lines = [self.headline]
        for name, cert in self.certificates.items():
            verdict = f"  {cert.verdict}" if cert.verdict else ""
            beaten = f"  safer than {', '.join(self.beats(name))}" if self.beats(name) else ""
            counts = f"{cert.successes:,} of {cert.episodes:,}"
            lines.append(
                f"  {name:<{width}}  {at_least(cert.lower)} to {at_most(cert.upper)}  {counts}{verdict}{beaten}"
            )
        for name, cert in self.certificates.items():
            lines += [f"For {name}, {line}." for line in untested_lines(cert)]
        if (run := self.certificates[self.ranking[0]].run).conditions:
            lines.append(f"Under: {'; '.join(under_lines(run))}.")
        return "\n".join([*lines, f"All bounds hold together with {percent(self.confidence)} confidence.", *self.notes])


@checks_option_names(checkpoint="A checkpoint holds one agent's run. Leave it out, or call certify for each agent.")
def compare(
    agents: Sequence[Any] | Mapping[str, Any],
    env: Any = None,
    spec: Specification | None = None,
    *,
    episodes: int = DEFAULT_EPISODES,
    confidence: float = 0.95,
    threshold: float | None = None,
    max_episodes: int | None = None,
    seed: int | None = 0,
    estimate: bool = False,
    state: Callable[..., Any] | None = None,
    n_jobs: int | None = None,
    executor: Any = None,
    progress: bool | None = None,
    purpose: str = "certify",
    starts: Any = None,
    set_state: Setter | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    vary: Mapping[str, Any] | None = None,
    sensor_noise: ArrayLike = 0.0,
    action_noise: ArrayLike = 0.0,
    action_delay: int = 0,
    deterministic: bool = True,
    vecnormalize: Any = None,
    frame_stack: int | None = None,
    trust: bool = False,
    episode_timeout: float | None = None,
) -> Comparison:
    """Certify several agents on the same question, and rank them.

    Each of the 2k bounds of k agents gets alpha = (1 - confidence) / 2k, so that all hold together (Bonferroni).

    Args:
        agents: Two or more, in a list or in a dict by name. Each is anything that ``certify`` takes.
        env: An id, an instance, a vector env, or a function that makes one.
        spec: What success means. A safegym environment supplies its own.
        episodes: The number to run for each agent.
        confidence: The probability that all the bounds hold.
        threshold: With one, each agent also gets a verdict.
        max_episodes: As for ``certify``. It has no effect on a fixed number of ``episodes``.
        seed: It alone fixes the result, whatever the workers.
        estimate: Also fit a safety map for each certificate.
        state: For the estimate, a function that gives the state where the observation is not one.
        n_jobs: The number of processes. By default, other cores join a run that proves long.
        executor: A ``concurrent.futures`` executor or a Dask client.
        progress: Whether to show progress on standard error; by default, on a terminal.
        purpose: Names the random streams.
        starts: Replaces the env's start distribution, as for ``certify``.
        set_state: ``set_state(env, state)`` puts the unwrapped env into a start, and returns its observation.
        env_kwargs: Keywords for making the env.
        wrappers: Applied to the env, the innermost first.
        vary: Parameters that are drawn anew for each episode, by name: a keyword of the env's constructor, an
            attribute of the env, or one of the next three. Each is ``(low, high)``, a list, or a SciPy distribution.
        sensor_noise: The standard deviation of Gaussian noise on what the agent sees, for all columns or for each.
        action_noise: The same for its actions. On discrete actions, the probability of a random one.
        action_delay: The steps by which each action is applied late.
        deterministic: Whether an SB3 agent takes its likeliest action, or samples one.
        vecnormalize: The observation statistics of an SB3 agent. ``None`` looks for them; ``False`` uses none.
        frame_stack: The ``n_stack`` of the ``VecFrameStack`` used in training.
        trust: Whether code from the agent's files may run.
        episode_timeout: Seconds after which an episode that hangs is given up. It counts as undecided.

    Returns:
        The certificates, and which agents are shown to be safer than which.

    Raises:
        SafeGymError: If an argument is wrong, an agent does not fit the env, or an episode raises.
    """
    if isinstance(agents, str | os.PathLike) or not isinstance(agents, Sequence | Mapping) or len(agents) < 2:
        raise ArgumentError("compare takes two agents or more, in a list or in a dict by name.")
    if not isinstance(agents, Mapping):
        agents = _by_name(agents)
    alpha = 1 - level("confidence", confidence, 0.5)
    options: dict[str, Any] = {
        "confidence": 1 - alpha / (2 * len(agents)),
        "threshold": threshold,
        "max_episodes": max_episodes,
        "seed": seed,
        "estimate": estimate,
        "state": state,
        "n_jobs": n_jobs,
        "executor": executor,
        "progress": progress,
        "purpose": purpose,
        "starts": starts,
        "set_state": set_state,
        "env_kwargs": env_kwargs,
        "wrappers": wrappers,
        "vary": vary,
        "sensor_noise": sensor_noise,
        "action_noise": action_noise,
        "action_delay": action_delay,
        "deterministic": deterministic,
        "vecnormalize": vecnormalize,
        "frame_stack": frame_stack,
        "trust": trust,
        "episode_timeout": episode_timeout,
    }
    for agent in agents.values():
        certify(agent, env, spec, **options | _TRIAL)
    certificates = {}
    for name, agent in agents.items():
        cert = certify(agent, env, spec, **options, episodes=episodes)
        if cert.stopped == "interrupted":
            raise KeyboardInterrupt
        certificates[str(name)] = cert
    ranked = sorted(certificates.items(), key=lambda item: (-item[1].lower, -item[1].upper))
    return Comparison(dict(ranked), confidence)


def _by_name(agents: Sequence[Any]) -> dict[str, Any]:
    """Name each agent by its path, or else by its index. A path that occurs twice gets the index too."""
    names = [str(agent) if isinstance(agent, str | os.PathLike) else f"agent {k}" for k, agent in enumerate(agents)]
    named = {}
    for index, name in enumerate(names):
        unique_name = f"{name} ({index})" if names.count(name) > 1 else name
        named[unique_name] = agents[index]
    return named
