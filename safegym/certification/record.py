"""What a certificate records about its run: enough to repeat it, and to tell whether anything has changed."""

from __future__ import annotations

import hashlib
import platform
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from safegym.certification.running.plan import Plan
from safegym.frames.layers import layers
from safegym.rollouts import Setup, Source


@dataclass(frozen=True)
class Run:
    """Plain JSON data."""

    agent: dict[str, Any]
    """``kind`` and ``sha256``; for a saved agent also ``path`` and the ``options`` that load it."""
    env: dict[str, Any]
    """``name`` and ``sha256``; ``id``, ``kwargs`` and ``wrappers`` where they can make it again."""
    spec: dict[str, Any]
    claim: str
    """The spec in words."""
    starts: dict[str, Any] | None
    seed: int | None
    stream: str
    deterministic: bool | None
    """The mode of an SB3 agent or a table; ``None`` for a function."""
    planned: int
    """The number of episodes that was fixed, or the most that were allowed."""
    fixed: bool
    repeatable: bool
    versions: dict[str, str]
    set_state: str | None = None
    """The name of the user's function that put the env into its starts."""

    @classmethod
    def of(cls, setup: Setup, plan: Plan) -> Run:
        job, agent = setup.job, setup.policy.describe()
        assert job.spec is not None
        stochastic, setter = setup.policy.stochastic, job.batch.setter
        return cls(
            agent=agent,
            env={**setup.source.description, "sha256": _env_digest(setup.source)},
            spec=job.spec.encode(),
            claim=str(job.spec),
            starts=None if job.starts is None else job.starts.encode(),
            seed=job.seed,
            stream=job.purpose,
            deterministic=agent.get("deterministic", None if stochastic is None else not stochastic),
            planned=plan.total,
            fixed=plan.fixed,
            repeatable=job.repeatable,
            versions=versions(sb3=agent["kind"] == "sb3"),
            set_state=setter and getattr(setter, "__name__", type(setter).__name__),
        )

    @property
    def agent_name(self) -> str:
        return str(next(self.agent[key] for key in ("path", "name", "algorithm", "kind") if self.agent.get(key)))


def versions(*, sb3: bool = False) -> dict[str, str]:
    names = ["gymnasium", "numpy", "scipy", *(["stable-baselines3", "torch"] if sb3 else [])]
    found = {name: _version(name) for name in names}
    return {"safegym": sys.modules["safegym"].__version__, "python": platform.python_version(), **found}


@cache
def _version(name: str) -> str:
    module = sys.modules.get(name.replace("-", "_"))
    return str(module.__version__) if module else metadata.version(name)


def _env_digest(source: Source) -> str:
    """Of the spaces, the settings, and the source files of the env's class and its wrappers."""
    batch, system = source.batch, source.system
    parts = [*([] if system is None else [system]), *layers(source.env)]
    digest = hashlib.sha256(f"{batch.layout.space} {batch.action_layout.space} {source.settings}".encode())
    for module in dict.fromkeys(type(part).__module__ for part in parts):
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        if module != "gymnasium.wrappers.common" and file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()
