"""``VecNormalize`` statistics: reading them, finding them, and telling whether an agent needs them."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import ArgumentError, DataError, LimitError, PolicyError
from safegym.policies.sb3.blueprint import dotted
from safegym.policies.sb3.inputs import Normalize, parts_of
from safegym.policies.sb3.pickles import MALFORMED, UNREADABLE, Record, needs_trust, read_pickle
from safegym.storage.files import existing

VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"
MAX_BYTES = 2**28
_DEFAULT_CLIP = 10
_REMEDY = (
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
            raise PolicyError(f"Both {found[0]} and {found[1]} may belong to {agent}. {_REMEDY}")
        if found:
            return found[0]
    return None


@dataclass(frozen=True)
class Trace:
    """What training left in a model, from which to tell whether its observations were normalised.

    With ``VecNormalize``, ``original`` is a raw observation. Without it, an on-policy model has none, and an
    off-policy model keeps there the observation one step before ``last``.
    """

    last: Any
    original: Any
    off_policy: bool
    space: spaces.Space[Any]

    def require_raw(self, agent: object) -> None:
        """Refuse an agent whose statistics are missing."""
        if self.original is not None and (not self.off_policy or self._looks_normalised()):
            raise PolicyError(
                f"{agent} was trained with VecNormalize, and its statistics were not found. Without them it acts on "
                f"observations of another scale. {_REMEDY}"
            )

    def adopt(self, found: Normalize | None, agent: Path, path: Path) -> Normalize | None:
        """The statistics found beside an agent, unless they belong to another one."""
        if found is None or self.last is None:
            return found
        if self.original is None:  # it was trained, and not through a VecNormalize
            return None
        if not self.off_policy or self._looks_normalised():
            return found
        last, original = parts_of(self.last), parts_of(self.original)
        if found.fits({key: values.shape[1:] for key, values in original.items()}):
            as_normalised, as_raw = (_distance(last, parts) for parts in (found(original, {}), original))
            if as_normalised <= as_raw:
                return found
        raise PolicyError(f"{path} does not match the last observation that {agent} saw in training. {_REMEDY}")

    def _looks_normalised(self) -> bool:
        if self.last is None:
            return False
        last, original = parts_of(self.last), parts_of(self.original)
        return any(
            _rescaled(original[key], last[key], space)
            for key, space in parts_of(self.space).items()
            if isinstance(space, spaces.Box)
        )


def _distance(first: Mapping[Any, np.ndarray], second: Mapping[Any, np.ndarray]) -> float:
    return sum(float(np.abs(first[key].astype(float) - second[key]).sum()) for key in first)


def _rescaled(raw: np.ndarray, last: np.ndarray, space: spaces.Box) -> bool:
    """Whether ``last`` is ``raw`` normalised, and not the next raw observation: it breaks a rule that ``raw`` keeps."""
    if raw.dtype != last.dtype or raw.shape != last.shape:
        return True
    if raw.dtype.kind != "f" or raw.size != len(raw) * space.low.size:
        return False
    raw, last = (values.reshape(len(values), -1).astype(np.float64) for values in (raw, last))
    if np.abs(last).max() > _DEFAULT_CLIP and _inside(last, space):
        return False
    if _inside(raw, space) and not _inside(last, space):
        return True
    whole, zero = raw == np.round(raw), raw == 0
    if whole.all() and (~zero).any() and (last != np.round(last))[~zero].all():  # a grid, or flags
        return True
    if (_on_circle(raw) & ~whole[:, 1:] & ~whole[:, :-1] & ~_on_circle(last)).all(axis=0).any():  # cos and sin
        return True
    collapsed = (np.abs(raw) > 3 * _DEFAULT_CLIP).all(axis=0) & (last != np.round(last)).all(axis=0)
    return bool(collapsed.any()) or _affine(raw, last)


def _inside(values: np.ndarray, space: spaces.Box) -> bool:
    return bool(((values >= space.low.ravel()) & (values <= space.high.ravel())).all())


def _on_circle(values: np.ndarray) -> np.ndarray:
    return np.abs(np.hypot(values[:, :-1], values[:, 1:]) - 1) < 3e-7


def _affine(raw: np.ndarray, last: np.ndarray) -> bool:
    """Whether three or more parallel envs show one map ``last = a * raw + b`` in each column, with a far from 1."""
    varied = np.array([len(np.unique(column)) >= 3 for column in raw.T])
    if not varied.any():
        return False
    x, y = (values[:, varied] - values[:, varied].mean(axis=0) for values in (raw, last))
    slopes = (x * y).sum(axis=0) / (x * x).sum(axis=0)
    return bool(np.allclose(slopes * x, y, atol=1e-5) and (slopes > 0).all() and (np.abs(np.log(slopes)) > 0.3).any())


def _read(path: Path, trust: bool) -> Normalize | None:
    if path.stat().st_size > MAX_BYTES:
        raise LimitError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for VecNormalize statistics. {_REMEDY}")
    try:
        data = path.read_bytes()
        record = read_pickle(data)
    except (OSError, *UNREADABLE) as error:
        raise DataError(f"Cannot read {path} as a pickle: {error}. {_REMEDY}") from error
    if not isinstance(record, Record) or (
        record.name.startswith("stable_baselines3.") and record.name != VEC_NORMALIZE
    ):
        raise DataError(f"{path} holds no VecNormalize statistics. {_REMEDY}")
    if record.name == VEC_NORMALIZE:
        try:
            return _frozen(record.state)
        except MALFORMED as error:
            raise DataError(f"The statistics in {path} are damaged: {error!r}. {_REMEDY}") from error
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
