"""rl-zoo3 run folders: ``<env>.zip`` beside ``<env>/config.yml``, ``args.yml`` and ``vecnormalize.pkl``."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium

from safegym.errors import DataError, PolicyError
from safegym.policies.policy import EnvSetup
from safegym.policies.sb3.records import Name, needs_trust

_CONFIG = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "normalize", "frame_stack")
_ARGS = ("env", "env_kwargs", "gym_packages")
_WRAPPER_MODULES = (
    "gymnasium.wrappers",
    "stable_baselines3.common.atari_wrappers",
    "sb3_contrib.common.wrappers",
    "rl_zoo3.wrappers",
)
_RECORDERS = ("Monitor", "RecordVideo", "HumanRendering", "VecMonitor", "VecCheckNan", "VecVideoRecorder")
"""Stock wrappers that change no episode. They are left out, since they write files or open windows."""
_STOCK = ("gymnasium.", "stable_baselines3.")


@dataclass(frozen=True)
class ZooRun:
    """What a run's settings say about its agent."""

    folder: Path
    """Where the settings and the statistics are."""
    env: EnvSetup
    normalized: bool
    frame_stack: int | None


def agent_in(folder: Path) -> Path:
    """The final agent of a run folder, or else the folder's only zip."""
    zips = sorted(path for path in folder.glob("*.zip") if path.name != "train_eval_metrics.zip")
    found = [path for path in zips if (path.with_suffix("") / "config.yml").is_file()] or zips
    if len(found) != 1:
        holds = f"several zips ({', '.join(path.name for path in found[:5])})" if found else "no zip"
        raise DataError(
            f"The folder {folder} holds {holds}. Give the agent's zip, or one run's folder: logs/<algo>/<env>_<n>."
        )
    return found[0]


def read_run(agent: Path, trust: bool) -> ZooRun | None:
    """Read the settings of the run that a zip belongs to. Runs from the Hugging Face Hub keep them beside the zip.

    Args:
        agent: The zip.
        trust: Whether the settings may name the user's own code.

    Returns:
        The run, or ``None`` if there are no settings.

    Raises:
        DataError: If the settings are malformed, or two runs could be meant.
        PolicyError: If they need ``trust``, or name a wrapper that cannot be used.
    """
    folder = _settings_folder(agent)
    if folder is None:
        return None
    from safegym.policies.sb3.zoo_yaml import read_settings

    path = folder / "config.yml"
    config = read_settings(path, _CONFIG, trust)
    args = read_settings(folder / "args.yml", _ARGS, trust) if (folder / "args.yml").is_file() else {}
    for name, _ in _entries(config.get("vec_env_wrapper"), path):
        raise PolicyError(
            f"{path} lists the VecEnv wrapper {name}, whose effect is not known. Apply the same change to the "
            "environment as a Gymnasium wrapper, and remove vec_env_wrapper from a copy of the folder."
        )
    keywords = args.get("env_kwargs") or config.get("env_kwargs") or {}  # the command line replaces the config's
    if not isinstance(keywords, dict):
        raise DataError(f"env_kwargs in {folder} is {keywords!r}. Make it a mapping of keywords.")
    wrappers = tuple(
        (_wrapper(name, path, trust), kwargs) for name, kwargs in _entries(config.get("env_wrapper"), path)
    )
    env = EnvSetup(_env_id(args, folder, trust), keywords, wrappers)
    return ZooRun(folder, env, bool(config.get("normalize")), config.get("frame_stack") or None)


def _settings_folder(agent: Path) -> Path | None:
    if (agent.with_suffix("") / "config.yml").is_file():
        return agent.with_suffix("")
    # A checkpoint is not named after the settings' folder. A folder with a zip in it is another agent's.
    inner = [path.parent for path in agent.parent.glob("*/args.yml") if not any(path.parent.glob("*.zip"))]
    found = [f for f in [*inner, agent.parent] if (f / "config.yml").is_file() and (f / "args.yml").is_file()]
    if len(found) > 1:
        raise DataError(f"Both {found[0]} and {found[1]} hold a run's settings. Put {agent} in its own run's folder.")
    return found[0] if found else None


def _env_id(args: dict[str, Any], folder: Path, trust: bool) -> str | None:
    """The run's environment id. With ``trust``, it is prefixed by the one package that the run imported, if any."""
    env_id = args.get("env")
    if not isinstance(env_id, str):
        return None
    module, _, name = env_id.rpartition(":")
    if module not in ("", "safegym") and not trust:
        raise needs_trust(folder / "args.yml", f"the environment module {module}")
    packages = [package for package in args.get("gym_packages") or () if package != "safegym"]
    return f"{packages[0]}:{name}" if trust and not module and len(packages) == 1 else env_id


def _entries(listed: Any, path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Wrappers in any form that rl-zoo3 takes, as dotted names and keywords."""
    entries = []
    if not isinstance(listed, list):
        listed = [listed] if listed else []
    for entry in listed:
        if isinstance(entry, dict) and len(entry) == 1:
            name, keywords = next(iter(entry.items()))
        else:
            name = entry
            keywords = {}
        name = f"{name.__module__}.{name.__qualname__}" if isinstance(name, type) else name
        if not isinstance(name, str | Name) or "." not in name or not isinstance(keywords or {}, dict):
            raise DataError(f"{path} lists the wrapper {entry!r}. Write it as module.Class, or module.Class: keywords.")
        name = "gymnasium." + name.removeprefix("gym.") if name.startswith("gym.") else str(name)
        if not (name.startswith(_STOCK) and name.rpartition(".")[2] in _RECORDERS):
            entries.append((name, keywords or {}))
    return entries


def _wrapper(name: str, path: Path, trust: bool) -> str:
    """A wrapper's dotted name as ``module:Class``. Without ``trust``, it must be a wrapper class of a known package."""
    module, _, attribute = name.rpartition(".")
    if trust:
        return f"{module}:{attribute}"
    if not f"{module}.".startswith(tuple(f"{stock}." for stock in _WRAPPER_MODULES)):
        raise needs_trust(path, f"the custom wrapper {name}")
    try:
        cls = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, gymnasium.error.Error) as error:
        raise PolicyError(
            f"{path} lists the wrapper {name}, which cannot be imported: {error}. Install the package and version "
            "that the agent was trained with, or put the wrapper's present name in that file."
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, gymnasium.Wrapper)):
        raise needs_trust(path, f"{name}, which is not a wrapper class")
    return f"{module}:{attribute}"
