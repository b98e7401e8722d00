"""Observation statistics: reading them in whatever form they are given, and finding them beside an agent."""

from __future__ import annotations

import json
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from safegym.errors import ArgumentError, DataError, LimitError, PolicyError
from safegym.policies.sb3 import file_kinds, gym_statistics
from safegym.policies.sb3.inputs import Normalize, parts_of
from safegym.policies.sb3.network_spec import dotted
from safegym.policies.sb3.records import UNREADABLE, Record, needs_trust, read_plain
from safegym.storage.archive import read_arrays
from safegym.storage.files import existing

VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"
MAX_BYTES = 2**28
"""The largest file of statistics, which is read into memory whole."""
REMEDY = (
    "Pass the file that VecNormalize.save() wrote as vecnormalize=PATH (--vecnormalize PATH), or "
    "vecnormalize=False (--no-vecnormalize) if observations were not normalised."
)
_FORMS = (
    'Give the file that VecNormalize.save() wrote, a pickle of obs_rms, or an .npz or JSON with "mean" and "var". '
    "vecnormalize=False (--no-vecnormalize) says that observations were not normalised."
)


def given_statistics(source: Any, trust: bool) -> Normalize | None:
    """Read the statistics that ``vecnormalize=`` stands for.

    Args:
        source: Any of the forms that ``load_policy`` lists, except ``None``.
        trust: Whether a pickle of the user's own class may run.

    Returns:
        The frozen statistics, or ``None`` if observations stay as they are.

    Raises:
        ArgumentError: If it is none of those forms.
        DataError: If a file is missing or damaged, or holds no statistics.
        PolicyError: If it needs ``trust``, or normalises in a way of its own.
    """
    if source is False:
        return None
    if isinstance(source, str | os.PathLike):
        return _read(existing(source, "statistics file"), trust)
    wrapper = source
    while wrapper is not None and VEC_NORMALIZE not in map(dotted, type(wrapper).__mro__):
        wrapper = getattr(wrapper, "venv", None)
    if wrapper is not None:
        return from_vec_normalize(wrapper) or gym_statistics.from_env(source)
    found = gym_statistics.from_env(source) or gym_statistics.from_values(source, "vecnormalize")
    if found is None:
        raise ArgumentError(
            f"vecnormalize is {source!r:.80}. Give a path, a VecNormalize, an env with NormalizeObservation, its "
            'obs_rms, a dict with "mean" and "var", or False for none.'
        )
    return found


def from_vec_normalize(wrapper: Any) -> Normalize | None:
    """The statistics of a live ``VecNormalize``; ``None`` if it normalises only rewards."""
    methods = (getattr(wrapper, name) for name in ("normalize_obs", "_normalize_obs"))
    if not all(dotted(method).startswith(VEC_NORMALIZE) for method in methods):
        raise PolicyError(
            f"{type(wrapper).__name__} normalises in its own way. Give a function that normalises a batch of "
            "observations and calls the model."
        )
    return _frozen(vars(wrapper))


def find_statistics(agent: Path, folder: Path) -> Path | None:
    """Look for the statistics that were saved with an agent.

    Args:
        agent: Its zip. A file that is named after it, and lies beside it, comes first.
        folder: Where to look next, for ``vecnormalize.pkl``.

    Returns:
        The file, or ``None``.

    Raises:
        PolicyError: If two files are equally likely.
    """
    checkpoint = re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", agent.stem)  # as CheckpointCallback writes it
    words = ("vecnormalize", "vec_normalize")
    own = [f"{agent.stem}_{word}" for word in words] + [f"{word}_{agent.stem}" for word in words]
    if checkpoint != agent.stem:
        own.insert(0, checkpoint)
    for place, names in ((agent.parent, own), (folder, words)):
        found = [path for name in names if (path := place / f"{name}.pkl").is_file()]
        if len(found) > 1:
            raise PolicyError(f"Both {found[0]} and {found[1]} may belong to {agent}. {REMEDY}")
        if found:
            return found[0]
    return None


def _read(path: Path, trust: bool) -> Normalize | None:
    kind = file_kinds.kind_of(path)
    if kind == file_kinds.LFS_POINTER:
        raise DataError(f"{path} is {kind.name}. {kind.as_agent}")
    if kind not in (None, file_kinds.NPZ, file_kinds.JSON, file_kinds.PICKLE, file_kinds.STATISTICS):
        assert kind is not None
        raise DataError(
            f"{path} is {kind.name}, which is not read as statistics. If it holds a mean and a variance, load them "
            f"yourself and pass them as a dict. Otherwise: {_FORMS}"
        )
    if kind is None:
        raise DataError(f"{path} is no pickle, .npz or JSON. {_FORMS}")
    if path.stat().st_size > MAX_BYTES:
        raise LimitError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for statistics. {_FORMS}")
    try:
        if kind == file_kinds.NPZ:
            content: Any = read_arrays(path, "statistics file")
        elif kind == file_kinds.JSON:
            content = json.loads(path.read_bytes())
        else:
            content = read_plain(path.read_bytes(), "it")
    except (OSError, *UNREADABLE) as error:
        raise DataError(f"Cannot read {path}: {str(error).rstrip('.')}. {_FORMS}") from error
    if found := gym_statistics.from_values(content, path):
        return found
    foreign = isinstance(content, Record) and not content.name.startswith("stable_baselines3.")
    if foreign or (isinstance(content, Record) and content.name == VEC_NORMALIZE):
        return _from_record(content, path, trust)
    raise DataError(f"{path} is {kind.name} that holds no VecNormalize, and no mean and var. {_FORMS}")


def _from_record(record: Record, path: Path, trust: bool) -> Normalize | None:
    """From the pickle of a ``VecNormalize``, or of an object of the user's."""
    if record.name == VEC_NORMALIZE:
        try:
            return _frozen(record.state)
        except UNREADABLE as error:
            raise DataError(f"The statistics in {path} are damaged: {error!r}. {REMEDY}") from error
    if not trust:
        raise needs_trust(path, f"{record.name} in place of SB3's VecNormalize")
    try:
        wrapper = pickle.loads(path.read_bytes())
    except Exception as error:  # the file's own code may raise anything
        raise PolicyError(f"Cannot load {path}: {error!r}. Make {record.name} importable.") from error
    return given_statistics(wrapper, trust)


def _frozen(attributes: Mapping[str, Any]) -> Normalize | None:
    """Copy the statistics out of the attributes of a ``VecNormalize``, with scale = sqrt(var + epsilon)."""
    if not attributes["norm_obs"]:
        return None
    moments = {
        key: running.state if isinstance(running, Record) else vars(running)
        for key, running in parts_of(attributes["obs_rms"]).items()
        if key is None or key in (attributes.get("norm_obs_keys") or [key])
    }
    means = {key: np.array(values["mean"], np.float64) for key, values in moments.items()}
    scales = {
        key: np.sqrt(np.array(values["var"], np.float64) + attributes["epsilon"]) for key, values in moments.items()
    }
    if not all(np.isfinite(values).all() for values in (*means.values(), *scales.values())):
        raise PolicyError("The VecNormalize statistics hold NaN or infinity: training diverged. Use earlier ones.")
    return Normalize(means, scales, float(attributes["clip_obs"]))
