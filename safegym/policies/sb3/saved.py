"""Policies from SB3's zip files. Only the entries that decide actions are read."""

from __future__ import annotations

import base64
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces

from safegym.errors import DataError, LimitError, PolicyError, SafeGymError
from safegym.policies.sb3.actor import Actor
from safegym.policies.sb3.agent import SPEC_ATTRIBUTE, AgentOptions, SB3Policy
from safegym.policies.sb3.file_kinds import require_agent
from safegym.policies.sb3.gym_trace import GymTrace, is_unbounded_float32
from safegym.policies.sb3.inputs import GymNormalize, Normalize, arrange
from safegym.policies.sb3.network_spec import FAMILIES, LAYERS, Q_FAMILIES, NetworkSpec, dotted, family_of
from safegym.policies.sb3.numpy_actor import numpy_actor
from safegym.policies.sb3.records import UNREADABLE, Name, Record, needs_trust, read_plain, read_tensors
from safegym.policies.sb3.stacking import choose_stack
from safegym.policies.sb3.statistics import find_statistics, given_statistics
from safegym.policies.sb3.trace import Trace
from safegym.policies.sb3.wrappers import Wrappers
from safegym.policies.sb3.zoo import ZooRun, agent_in, read_run
from safegym.storage.archive import open_zip
from safegym.storage.files import PathLike, existing, shareable

_DAMAGED = (zipfile.BadZipFile, zlib.error, OSError, *UNREADABLE)
_TRAINING_KEYWORDS = ("optimizer_class", "optimizer_kwargs", "device")


def from_zip(file: Path, options: AgentOptions, venv: Wrappers) -> SB3Policy:
    """Load the zip that ``model.save()`` wrote. The other arguments and the errors are those of ``from_saved``."""
    require_agent(file)
    with _reading(file), open_zip(file) as archive:
        saved = SavedAgent(file, json.loads(archive.read("data")), archive.read("policy.pth"), options.trust)
        marks_space = _has_gymnasium_1(archive)
    policy = from_saved(saved, options, venv, marks_space=marks_space)
    return replace(policy, spec_seen=saved.data.get(SPEC_ATTRIBUTE))


def from_saved(saved: SavedAgent, options: AgentOptions, venv: Wrappers, *, marks_space: bool = False) -> SB3Policy:
    """Load a saved agent, with the statistics and the settings that lie beside it.

    Args:
        saved: The contents of its file.
        options: The user's choices.
        venv: The wrappers of the ``VecEnv`` to run in, for the options that were left open.
        marks_space: Whether it is known to have been saved with Gymnasium 1.0 or later.

    Returns:
        A policy on raw observations.

    Raises:
        DataError: If a file is missing or damaged, or is not an SB3 agent.
        PolicyError: If its statistics are missing or ambiguous, or it needs ``trust``.
    """
    file = saved.path
    run = read_run(file, options.trust)
    given = options.vecnormalize
    options = venv.fill(options)
    with _reading(file):
        network_spec, actor, family = saved.network()
        space = network_spec.observation_space
        trace = Trace.of(saved.plain, space)
        normalize, source = _statistics(saved, trace, run, options)
        if options.frame_stack is None:
            configured = run.frame_stack if run else None
            options = replace(options, frame_stack=configured or trace.frame_stack())
        stack, provisional_axes = choose_stack(space, options.frame_stack, venv.stack, normalize)
        steps = arrange(space, normalize, stack)
        gym_trace = None
        # Statistics that the user gave settle the matter, unless they are only those of rewards.
        settled = given is False or (given is not None and normalize is not None)
        if not settled and not isinstance(normalize, GymNormalize):
            gym_trace = GymTrace.of(saved.plain, space, steps, marks_space=marks_space)
        exploration = float(saved.plain("exploration_rate") or 0) if family in Q_FAMILIES else 0.0
    reload_options = {"vecnormalize": source, "trust": bool(options.trust), "frame_stack": options.frame_stack}
    return SB3Policy(
        actor=actor,
        observation_space=space,
        action_space=network_spec.action_space,
        steps=steps,
        deterministic=options.deterministic,
        algorithm=saved.algorithm(family) or network_spec.policy_class,
        digest=network_spec.digest(),
        exploration=exploration,
        origin={"path": shareable(file), "options": reload_options},
        env_setup=run.env if run else None,
        trace=trace if options.vecnormalize is None else None,
        gym_trace=gym_trace,
        provisional_axes=provisional_axes,
    )


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except SafeGymError:
        raise
    except _DAMAGED as error:
        raise DataError(f"{file} is damaged, or is not an SB3 agent: {error!r}. Save or copy it again.") from error


def _has_gymnasium_1(archive: zipfile.ZipFile) -> bool:
    """Whether the zip was saved with Gymnasium 1.0 or later. SB3 1.x, which used Gym, names none."""
    if "system_info.txt" not in archive.namelist():
        return False
    return re.search(rb"Gymnasium: [1-9]", archive.read("system_info.txt")) is not None


def locate(path: PathLike) -> Path:
    """The agent's file, from its path with or without ``.zip``, or from an rl-zoo3 run folder."""
    given = Path(os.path.abspath(Path(path).expanduser()))  # not resolved: its neighbours are beside a link
    zipped = Path(f"{given}.zip")
    if not given.is_file() and zipped.is_file():
        return zipped
    return agent_in(given) if existing(path, "agent").is_dir() else given


def _statistics(
    saved: SavedAgent, trace: Trace, run: ZooRun | None, options: AgentOptions
) -> tuple[Normalize | None, Any]:
    """The statistics, and the JSON value of ``vecnormalize=`` that gives them again."""
    source = options.vecnormalize
    if source is not None:
        normalize = given_statistics(source, options.trust)
        trace.require_clip(saved.path, normalize)
        if isinstance(source, str | os.PathLike):
            return normalize, shareable(source)
        return normalize, None if normalize else False
    found = find_statistics(saved.path, run.folder if run else saved.path.parent)
    if run and run.normalized:
        found = found or run.folder / "vecnormalize.pkl"
        return given_statistics(found, options.trust), shareable(found)
    if found is None:
        trace.require_raw(saved.path)
        return None, False
    normalize = given_statistics(found, options.trust)
    if not (isinstance(normalize, GymNormalize) and is_unbounded_float32(trace.space)):
        normalize = trace.adopt(normalize, saved.path, found)
    trace.require_clip(saved.path, normalize)
    return normalize, shareable(found) if normalize else False


@dataclass(frozen=True)
class SavedAgent:
    """The contents of an agent's zip.

    Attributes:
        path: The zip.
        data: Its JSON entry ``data``, in which SB3 stores other objects as base64 pickles.
        weights: The bytes of ``policy.pth``.
        trust: Whether those pickles may run.
    """

    path: Path
    data: dict[str, Any]
    weights: bytes
    trust: bool

    def plain(self, key: str) -> Any:
        """An entry as data, with no code run."""
        pickled = self._pickled(key)
        return self.data.get(key) if pickled is None else read_plain(pickled, f"{key} in {self.path}")

    def trusted(self, key: str, what: str) -> Any:
        """An entry as SB3 loads it."""
        if not self.trust:
            raise needs_trust(self.path, what)
        pickled = self._pickled(key)
        try:
            return self.data.get(key) if pickled is None else cloudpickle.loads(pickled)
        except Exception as error:  # the file's own code may raise anything
            raise PolicyError(
                f"Cannot load {what} from {self.path}: {error!r}. Make its module importable, and use the version "
                "of Python that saved it."
            ) from error

    def _pickled(self, key: str) -> bytes | None:
        entry = self.data.get(key)
        return base64.b64decode(entry[":serialized:"]) if isinstance(entry, dict) and ":serialized:" in entry else None

    def space(self, key: str) -> spaces.Space[Any]:
        space = self.plain(key)
        if isinstance(space, Record):
            space = self.trusted(key, f"a custom {key.replace('_', ' ')} ({space.name})")
        if not isinstance(space, spaces.Space):
            raise ValueError(f"it has no {key}")
        return space

    def network(self) -> tuple[NetworkSpec, Actor, str | None]:
        """The network, its actor and its family."""
        return self._network(rebuild=False)

    def torch_parts(self) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """The policy's class or its ``Name``, its keywords, and its state dict as this release of SB3 names it."""
        cls, keywords, _, _ = self._policy_class()
        from safegym.policies.sb3.torch_rebuild import state_dict, torch_actor

        network_spec, _, _ = self.network()
        rebuilt = torch_actor(network_spec, cls, keywords, state_dict(self.weights, self.trust), self.path)
        return cls, keywords, dict(rebuilt.policy.state_dict())

    def _policy_class(self) -> tuple[Any, dict[str, Any], str | None, str | None]:
        """The class, its keywords, its family, and the name of whatever in them needed ``trust``."""
        cls = self.plain("policy_class")
        keywords = self.plain("policy_kwargs")
        keywords = {"policy_kwargs": keywords} if isinstance(keywords, Record) else self._keywords(keywords)
        if cls is None:
            raise ValueError("it has no policy_class")
        family = FAMILIES.get(cls) if isinstance(cls, str) else None
        # The name of whatever needs trust=True, if anything does.
        if family:
            custom = _custom(keywords)
        elif isinstance(cls, Name):
            custom = cls
        else:
            custom = "policy_class"
        if custom:
            what = f"a custom class or function ({custom})"
            cls = self.trusted("policy_class", what)
            keywords = self._keywords(self.trusted("policy_kwargs", what))
            family = family_of(cls)
        if self.data.get("use_sde"):
            keywords["use_sde"] = True
        return cls, keywords, family, custom

    def _network(self, *, rebuild: bool) -> tuple[NetworkSpec, Actor, str | None]:
        """With ``rebuild``, torch checks that the weights fit the class even where NumPy will run them."""
        cls, keywords, family, custom = self._policy_class()
        names = {name: dotted(value) if callable(value) else value for name, value in keywords.items()}
        observation_space = self.space("observation_space")
        action_space = self.space("action_space")
        class_name = dotted(cls) if custom else str(cls)
        network_spec = NetworkSpec(class_name, names, self._arrays(), observation_space, action_space)
        actor = None if custom else numpy_actor(network_spec)
        if actor is None or rebuild:
            from safegym.policies.sb3.torch_rebuild import state_dict, torch_actor

            rebuilt = torch_actor(network_spec, cls, keywords, state_dict(self.weights, self.trust), self.path)
            actor = actor or rebuilt
        return network_spec, actor, family

    def algorithm(self, family: str | None) -> str | None:
        """A zip does not name it, so it is told from the hyperparameters."""
        if family == "PPO" and "clip_range" not in self.data:
            return "TRPO" if "cg_max_steps" in self.data else "A2C"
        if family == "TD3" and self.data.get("policy_delay") == 1 and self.data.get("target_noise_clip") == 0:
            return "DDPG"
        return family

    @staticmethod
    def _keywords(saved: Any) -> dict[str, Any]:
        keywords = {name: value for name, value in (saved or {}).items() if name not in _TRAINING_KEYWORDS}
        if not keywords.get("sde_net_arch"):  # SB3 1 saved its default
            keywords.pop("sde_net_arch", None)
        match keywords.get("net_arch"):
            case [dict(parts)]:  # before SB3 1.8
                keywords["net_arch"] = parts
        return keywords

    def _arrays(self) -> dict[str, np.ndarray]:
        """The state dict as NumPy arrays, read without torch where its format allows."""
        if zipfile.is_zipfile(io.BytesIO(self.weights)):
            with zipfile.ZipFile(io.BytesIO(self.weights)) as archive:
                if sum(member.file_size for member in archive.infolist()) > len(self.weights):
                    raise LimitError(
                        f"The weights in {self.path} are compressed, which torch never does. Save it again."
                    )
                try:
                    arrays = read_tensors(archive)
                except KeyError:  # a format that only torch reads
                    arrays = {}
            if arrays and all(isinstance(values, np.ndarray) for values in arrays.values()):
                return arrays
            for value in arrays.values():
                if isinstance(value, Record) and not value.name.startswith("torch.") and not self.trust:
                    raise needs_trust(self.path, f"a custom object among its weights ({value.name})")
        from safegym.policies.sb3.torch_actor import arrays_of
        from safegym.policies.sb3.torch_rebuild import state_dict

        return arrays_of(state_dict(self.weights, self.trust))


def _custom(keywords: dict[str, Any]) -> str | None:
    """The first thing in ``policy_kwargs`` that is neither plain data nor a stock layer."""
    pending = list(keywords.items())
    seen = set()
    while pending:
        key, value = pending.pop()
        if isinstance(value, Record) or (isinstance(value, Name) and value not in LAYERS):
            return f"{key}={value}" if isinstance(value, Name) else key
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending += [(key, item) for item in (value.values() if isinstance(value, dict) else value)]
    return None
