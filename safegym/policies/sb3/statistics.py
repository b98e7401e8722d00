"""``VecNormalize`` statistics: reading them, finding them, and telling whether an agent needs them."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from safegym.errors import ArgumentError, DataError, LimitError, PolicyError
from safegym.policies.sb3.blueprint import dotted
from safegym.policies.sb3.inputs import Normalize, parts_of
from safegym.policies.sb3.records import UNREADABLE, Record, needs_trust, read_plain
from safegym.storage.files import existing

VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"
MAX_BYTES = 2**28
REMEDY = (
    "Pass the file that VecNormalize.save() wrote as vecnormalize=PATH (--vecnormalize PATH), or "
    "vecnormalize=False (--no-vecnormalize) if observations were not normalised."
)


def given_statistics(source: Any, trust: bool) -> Normalize | None:
    """From a path, a VecEnv with a ``VecNormalize`` in it, or ``False``. ``None`` if observations stay as they are."""
    if source is False:
        return None
    if isinstance(source, str | os.PathLike):
        return _read(existing(source, "VecNormalize file"), trust)
    wrapper = source
    while wrapper is not None and VEC_NORMALIZE not in map(dotted, type(wrapper).__mro__):
        wrapper = getattr(wrapper, "venv", None)
    if wrapper is None:
        raise ArgumentError(f"vecnormalize is {source!r}. Give a path, a VecNormalize, or False for none.")
    methods = (getattr(wrapper, name) for name in ("normalize_obs", "_normalize_obs"))
    if not all(dotted(method).startswith(VEC_NORMALIZE) for method in methods):
        raise PolicyError(
            f"{type(wrapper).__name__} normalises in its own way. Give a function that normalises a batch of "
            "observations and calls the model."
        )
    return _frozen(vars(wrapper))


def find_statistics(agent: Path, folder: Path) -> Path | None:
    """The statistics saved for this zip: under a name of its own beside it, or else a general one in ``folder``."""
    checkpoint = re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", agent.stem)  # as CheckpointCallback writes it
    words = ("vecnormalize", "vec_normalize")
    own = [f"{agent.stem}_{word}" for word in words] + [f"{word}_{agent.stem}" for word in words]
    for place, names in ((agent.parent, [checkpoint] * (checkpoint != agent.stem) + own), (folder, words)):
        found = [path for name in names if (path := place / f"{name}.pkl").is_file()]
        if len(found) > 1:
            raise PolicyError(f"Both {found[0]} and {found[1]} may belong to {agent}. {REMEDY}")
        if found:
            return found[0]
    return None


def _read(path: Path, trust: bool) -> Normalize | None:
    if path.stat().st_size > MAX_BYTES:
        raise LimitError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for VecNormalize statistics. {REMEDY}")
    try:
        data = path.read_bytes()
        record = read_plain(data, "it")
    except (OSError, *UNREADABLE) as error:
        raise DataError(f"Cannot read {path}: {str(error).rstrip('.')}. {REMEDY}") from error
    if not isinstance(record, Record) or (
        record.name.startswith("stable_baselines3.") and record.name != VEC_NORMALIZE
    ):
        raise DataError(f"{path} holds no VecNormalize statistics. {REMEDY}")
    if record.name == VEC_NORMALIZE:
        try:
            return _frozen(record.state)
        except UNREADABLE as error:
            raise DataError(f"The statistics in {path} are damaged: {error!r}. {REMEDY}") from error
    if not trust:
        raise needs_trust(path, f"{record.name} in place of SB3's VecNormalize")
    try:
        wrapper = pickle.loads(data)
    except Exception as error:  # the file's own code may raise anything
        raise PolicyError(f"Cannot load {path}: {error!r}. Make {record.name} importable.") from error
    return given_statistics(wrapper, trust)


def _frozen(attributes: Mapping[str, Any]) -> Normalize | None:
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
