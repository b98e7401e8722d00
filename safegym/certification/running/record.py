"""What a certificate records about its run: enough to repeat it, and to tell whether anything has changed."""

from __future__ import annotations

import platform
import sys
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import Any

from safegym.certification.running.plan import Plan
from safegym.policies.policy import name_in
from safegym.rollouts import Setup
from safegym.rollouts.schedule import Schedule


@dataclass(frozen=True)
class RunRecord:
    """The inputs of a run, as plain JSON data. The names of the fields are part of the certificate's format."""

    agent: dict[str, Any]
    """``kind`` and ``sha256``; for a saved agent also ``path`` and the ``options`` that load it."""
    env: dict[str, Any]
    """``name``, ``layers`` and ``sha256``; ``id``, ``kwargs`` and ``wrappers`` where they can make it again."""
    spec: dict[str, Any]
    """As ``Specification.encode`` gives it."""
    claim: str
    """The spec in words."""
    starts: dict[str, Any] | None
    """``states``, ``count``, ``box`` or ``sampler``; ``None`` for the environment's own."""
    seed: int | None
    stream: str
    """The ``purpose`` that, with the seed, names the random streams; ``"log"`` for a certificate from a log."""
    deterministic: bool | None
    """The mode of an SB3 agent or a table; ``None`` for a function."""
    planned: int
    """The number of episodes that was fixed, or the most that were allowed."""
    fixed: bool
    """Whether the number of episodes was fixed in advance."""
    repeatable: bool
    """Whether the seed determines the episodes, as ``replay`` and ``verify`` need."""
    versions: dict[str, str]
    set_state: str | None = None
    """The name of the user's function that put the env into its starts."""
    schedule: Schedule | None = None
    """How the episodes were played. ``None`` for a log, and in version 1 of the format, whose hashes differ too."""
    conditions: dict[str, Any] | None = None
    """``vary``, ``sensor_noise``, ``action_noise`` and ``action_delay``, where they apply; ``None`` if none does."""

    @classmethod
    def of(cls, setup: Setup, plan: Plan) -> RunRecord:
        """The record of a run that is about to begin."""
        job = setup.job
        agent = setup.policy.describe()
        assert job.spec is not None
        stochastic = setup.policy.stochastic
        setter = job.batch.setter
        return cls(
            agent=agent,
            env=setup.env_record(),
            spec=job.spec.encode(),
            claim=str(job.spec),
            starts=None if job.starts is None else job.starts.encode(),
            seed=job.seed,
            stream=job.purpose,
            deterministic=agent.get("deterministic", None if stochastic is None else not stochastic),
            planned=plan.total,
            fixed=plan.fixed,
            repeatable=job.schedule.repeatable,
            versions=versions(sb3=agent["kind"] == "sb3"),
            set_state=setter and getattr(setter, "__name__", type(setter).__name__),
            schedule=job.schedule,
            conditions=job.conditions.encode(),
        )

    def after(self, setup: Setup) -> RunRecord:
        """The record of the run once it has ended, since its checks may have changed the schedule on the way."""
        schedule = setup.job.schedule
        return replace(self, env=setup.env_record(), schedule=schedule, repeatable=schedule.repeatable)

    @property
    def varied(self) -> tuple[str, ...]:
        """The names of the varied parameters, in the order of their columns."""
        return tuple((self.conditions or {}).get("vary", ()))

    @property
    def agent_name(self) -> str:
        return name_in(self.agent)


def versions(*, sb3: bool = False) -> dict[str, str]:
    """The versions of the software that a result depends on.

    Args:
        sb3: Whether to include Stable-Baselines3 and torch.

    Returns:
        Version strings by the name of the package, and that of Python under ``"python"``.
    """
    names = ["gymnasium", "numpy", "scipy", *(["stable-baselines3", "torch"] if sb3 else [])]
    found = {name: _version(name) for name in names}
    return {"safegym": sys.modules["safegym"].__version__, "python": platform.python_version(), **found}


@cache
def _version(name: str) -> str:
    """Read it from the module if that is loaded, and never import a package only to ask."""
    module = sys.modules.get(name.replace("-", "_"))
    return str(module.__version__) if module else metadata.version(name)
