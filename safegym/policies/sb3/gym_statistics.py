"""The statistics of Gymnasium's ``NormalizeObservation``: from a live wrapper, or from a saved mean and variance."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from safegym.errors import DataError, PolicyError
from safegym.frames.layers import is_passive_wrapper
from safegym.policies.sb3.inputs import GymNormalize
from safegym.policies.sb3.network_spec import dotted
from safegym.policies.sb3.records import Record

EPSILON = 1e-8
"""The wrapper's default, which ``obs_rms`` does not hold."""
SAVED_CLASSES = (
    "gymnasium.wrappers.utils.RunningMeanStd",
    "gymnasium.wrappers.normalize.RunningMeanStd",  # before Gymnasium 1.0
    "gym.wrappers.normalize.RunningMeanStd",
    "stable_baselines3.common.running_mean_std.RunningMeanStd",
    "gymnasium.wrappers.stateful_observation.NormalizeObservation",
    "gymnasium.wrappers.vector.stateful_observation.NormalizeObservation",
)
"""Those whose pickles are read as data."""
REMEDY = (
    "Pass the wrapper's statistics as vecnormalize= (--vecnormalize PATH): its obs_rms, a pickle of that, or a dict, "
    '.npz or JSON with "mean" and "var", and with "clip" if the result was clipped.'
)

_PREFIXES = ("", "obs_", "obs_rms_", "obs_rms.")
"""Before ``mean``, ``var`` and ``count``, in the files that training scripts write."""
_SETTINGS = {"epsilon": "epsilon", "clip_obs": "clip", "clip": "clip"}
_NORMALIZERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
_KEEP_OBSERVATIONS = (
    gymnasium.RewardWrapper,
    gymnasium.ActionWrapper,
    gymnasium.vector.VectorRewardWrapper,
    gymnasium.vector.VectorActionWrapper,
    wrappers.NormalizeReward,
    wrappers.vector.NormalizeReward,
    wrappers.vector.DictInfoToList,
)


def normalizers_in(env: Any) -> list[Any]:
    """The ``NormalizeObservation`` wrappers of an env, a vector env or a ``VecEnv`` that this process holds."""
    return [chain[-1] for chain in _wrapper_chains(env)]


def from_env(env: Any) -> GymNormalize | None:
    """The statistics of the wrapper in an env, pooled over its sub-envs. ``None`` if there is none.

    Raises:
        PolicyError: If the statistics alone would not give the observations that the env gives.
    """
    chains = _wrapper_chains(env)
    for *outer, normalizer in chains:
        method = getattr(normalizer, "observation", None) or normalizer.observations
        if not dotted(method).startswith("gymnasium.") or _wrapper_chains(normalizer.env):
            raise PolicyError(
                f"{type(normalizer).__name__} does not normalise as one plain NormalizeObservation does. Certify in "
                "an environment that has the wrappers used in training."
            )
        for layer in outer:
            if not (is_passive_wrapper(layer) or isinstance(layer, _KEEP_OBSERVATIONS)):
                raise PolicyError(
                    f"{type(layer).__name__} lies outside NormalizeObservation, and may change the normalised "
                    f"observations. Certify in an environment that has both wrappers. Or, if it only clips them or "
                    f"leaves them alone: {REMEDY}"
                )
    wrapped = [chain[-1] for chain in chains]
    return from_values([{"obs_rms": w.obs_rms, "epsilon": w.epsilon, "clip": math.inf} for w in wrapped], "The env")


def from_values(values: Any, what: object) -> GymNormalize | None:
    """The statistics in an ``obs_rms``, in a mapping, or in a list with one of those for each sub-env.

    Args:
        values: Live objects, or what was read from a file.
        what: Names them in messages.

    Returns:
        ``None`` if they hold no mean and variance.

    Raises:
        DataError: If the numbers are not those of a mean and a variance.
        PolicyError: If the wrapper had seen no data.
    """
    found = [_entries(item) for item in (values if isinstance(values, list | tuple) else [values])]
    if not found or not all(found):
        return None
    try:
        mean, variance = _pooled(found)
        epsilon = float(found[0].get("epsilon", EPSILON))
        limit = float(found[0].get("clip", math.inf))
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} holds a mean and a variance that cannot be used: {error}. {REMEDY}") from error
    if not (np.isfinite([mean, variance]).all() and (variance >= 0).all() and 0 < epsilon < math.inf and limit > 0):
        raise DataError(f"{what} holds NaN, infinity, or a variance, epsilon or clip that is not positive. {REMEDY}")
    if (mean == 0).all() and (variance == 1).all():
        raise PolicyError(
            f"{what} holds the statistics of a NormalizeObservation that has seen no data: mean 0 and variance 1. "
            f"Those from training are needed. {REMEDY}"
        )
    scale = np.sqrt(variance + epsilon)
    return GymNormalize({None: mean}, {None: scale}, limit, variance, epsilon, limit_known="clip" in found[0])


def _wrapper_chains(env: Any) -> list[list[Any]]:
    """For each outermost ``NormalizeObservation``: the Gymnasium wrappers around it, and then itself."""
    if isinstance(env, _NORMALIZERS):
        return [[env]]
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        return [[env, *chain] for chain in _wrapper_chains(env.env)]
    if not hasattr(env, "num_envs"):
        return []
    inner = getattr(getattr(env, "unwrapped", None), "envs", None)  # sub-envs in other processes are out of reach
    return [chain for sub_env in inner or () for chain in _wrapper_chains(sub_env)]


def _entries(item: Any) -> dict[str, Any]:
    """``mean``, ``var`` and whichever of ``count`` and the settings it holds; empty without the first two."""
    entries = _attributes(item)
    settings = {name: entries[key] for key, name in _SETTINGS.items() if entries.get(key) is not None}
    for holder in (_attributes(entries.get("obs_rms")), entries):
        for prefix in _PREFIXES:
            moments = {name: holder[prefix + name] for name in ("mean", "var", "count") if prefix + name in holder}
            if {"mean", "var"} <= moments.keys():
                return moments | settings
    return {}


def _attributes(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Record):
        return item.state if item.name in SAVED_CLASSES and isinstance(item.state, dict) else {}
    return item if isinstance(item, Mapping) else getattr(item, "__dict__", {})


def _pooled(found: Sequence[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of all that the sub-envs saw. Equal statistics keep their values and their dtype.

    With weights w_i in proportion to the counts, mean = Σ w_i mean_i, and by the law of total variance, var = Σ w_i
    (var_i + (mean_i - mean)²).
    """
    means = _floats([entries["mean"] for entries in found])
    variances = _floats([entries["var"] for entries in found])
    if means.shape != variances.shape:
        raise ValueError(f"their shapes are {means.shape[1:]} and {variances.shape[1:]}")
    if (means == means[0]).all() and (variances == variances[0]).all():
        return means[0, ...], variances[0, ...]
    counts = [float(entries.get("count", 1)) for entries in found]
    mean = np.average(means, axis=0, weights=counts)
    return mean, np.average(variances + (means - mean) ** 2, axis=0, weights=counts)


def _floats(values: list[Any]) -> np.ndarray:
    """The wrapper computes in float32 or float64, as its observations are, so those two are kept."""
    array = np.array(values)
    return array if array.dtype == np.float32 else array.astype(np.float64)
