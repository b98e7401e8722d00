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
    id: str
    summary: str
    system: str
    """``module:name`` of what makes the ``System``, from the constants and the user's keywords."""
    max_episode_steps: int | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    spec: dict[str, Any] = field(default_factory=dict)
    """The keywords of its default ``ReachAvoid``."""


def data_folder() -> Path:
    """``envs/`` of a checkout, which the wheel holds as package data."""
    here = Path(__file__).resolve().parent
    return here / "data" if (here / "data").is_dir() else here.parent.parent / "envs"


@cache
def entries() -> dict[str, Entry]:
    found = (Entry(**tomllib.loads(path.read_text("utf-8"))) for path in sorted(data_folder().glob("*.toml")))
    return {entry.id: entry for entry in found}


def register_all() -> None:
    for entry in entries().values():
        gymnasium.register(
            entry.id,
            entry_point="safegym.envs.single:SystemEnv",
            vector_entry_point="safegym.envs.vector:SystemVectorEnv",
            max_episode_steps=entry.max_episode_steps,
            kwargs={"entry": entry.id},
        )
