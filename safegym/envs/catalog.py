"""The registered environments, one TOML file each."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium


@dataclass(frozen=True)
class Entry:
    """The contents of one environment's TOML file.

    Attributes:
        id: The Gymnasium id, such as ``safegym/CWH-v0``.
        summary: The line that ``safegym envs`` prints.
        system: ``module:name`` of the class or function that makes the ``System``.
        max_episode_steps: The time limit, or ``None`` for none.
        constants: The keyword arguments of ``system``. Those given to ``gymnasium.make`` override them.
        spec: The keyword arguments of the default ``ReachAvoid``.
    """

    id: str
    summary: str
    system: str
    max_episode_steps: int | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    spec: dict[str, Any] = field(default_factory=dict)


def data_folder() -> Path:
    """The folder of TOML files: ``safegym/envs/data`` in an installed wheel, or ``envs/`` at the root of a checkout."""
    here = Path(__file__).resolve().parent
    return here / "data" if (here / "data").is_dir() else here.parent.parent / "envs"


@cache
def entries() -> dict[str, Entry]:
    """Read every environment's TOML file, once per process.

    Returns:
        The entries by Gymnasium id, in the order of their file names.
    """
    found = (Entry(**tomllib.loads(path.read_text("utf-8"))) for path in sorted(data_folder().glob("*.toml")))
    return {entry.id: entry for entry in found}


def register_all() -> None:
    """Register each entry with Gymnasium, as both a single and a vector env. ``import safegym`` calls this."""
    for entry in entries().values():
        gymnasium.register(
            entry.id,
            entry_point="safegym.envs.single:SystemEnv",
            vector_entry_point="safegym.envs.vector:SystemVectorEnv",
            max_episode_steps=entry.max_episode_steps,
            kwargs={"entry": entry.id},
        )
