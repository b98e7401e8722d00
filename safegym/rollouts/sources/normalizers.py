"""Gymnasium's ``NormalizeObservation`` and ``NormalizeReward``, which go on learning unless they are frozen."""

from __future__ import annotations

from typing import Any

import numpy as np

from safegym.frames.layers import layers


def set_learning(learning: bool, env: Any, only: frozenset[int] | None = None) -> frozenset[int]:
    """Turn the updating of an env's normalisation statistics on or off.

    Args:
        learning: The new value of each normaliser's ``update_running_mean``.
        env: A plain or a vector env.
        only: The ids of the wrappers to change. By default, all.

    Returns:
        The ids of the wrappers that changed.
    """
    changed = set()
    for layer in layers(env):
        if getattr(type(layer), "update_running_mean", None) is None or layer.update_running_mean == learning:
            continue
        if only is None or id(layer) in only:
            layer.update_running_mean = learning
            changed.add(id(layer))
    return frozenset(changed)


def unfreeze(frozen: frozenset[int], env: Any) -> None:
    """Let the normalisers with these ids learn again."""
    set_learning(True, env, frozen)


def observation_normalizers(env: Any) -> list[bool]:
    """For each ``NormalizeObservation`` of an env: whether it has statistics, learned or set by hand."""
    found = [
        layer.obs_rms for layer in layers(env) if "obs_rms" in vars(layer) and hasattr(layer, "update_running_mean")
    ]
    return [bool(np.any(statistics.mean != 0) or np.any(statistics.var != 1)) for statistics in found]
