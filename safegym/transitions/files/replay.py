"""Stable-Baselines3's replay buffers, live or pickled.

A buffer is a ring of shape ``(rows, n_envs, ...)`` whose oldest row is at ``pos`` once it is full. Its ``dones``
count time limits, and its Box actions are scaled to [-1, 1].
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import DataError, SafeGymError
from safegym.frames import Layout
from safegym.storage import kinds, pickles
from safegym.storage.files import read_bytes
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.episodes import discontinuities, order_by_episode
from safegym.transitions.files import clipping
from safegym.transitions.files.builder import LogBuilder
from safegym.transitions.files.ends import from_done
from safegym.transitions.files.options import LOG_KINDS, LoadOptions

ARRAYS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"
_OTHER_LIBRARIES = "numpy", "pandas", "polars", "torch", "collections", "builtins"
"""An object of theirs is not a replay buffer, so the error for one does not suggest ``trust=True``."""
ACTION_TOLERANCE = 1e-5
"""How far float32 rounding may take a scaled action outside [-1, 1]."""


def from_live(source: Any, options: LoadOptions) -> TransitionArrays:
    """From a buffer, or from a model, which also knows whether observations were normalised."""
    buffer = getattr(source, "replay_buffer", source)
    clip = _given_clip(options)
    if buffer is None:
        raise DataError("The model has no replay buffer. Train it, or call its load_replay_buffer, first.")
    if not hasattr(buffer, "optimize_memory_usage"):
        raise DataError(f"A {type(buffer).__name__} is not an SB3 replay buffer. Give model.replay_buffer.")
    normalizer = None
    if buffer is not source and source.get_env() is not None and clip is None:
        normalizer = source.get_vec_normalize_env()
        clip = normalizer.clip_obs if normalizer is not None and normalizer.norm_obs else math.inf
    frozen = normalizer if normalizer is not None and not normalizer.training else None
    return _convert(vars(buffer), "The replay buffer", options.ends, clip, frozen)


def from_file(path: Path, options: LoadOptions) -> TransitionArrays:
    """Read the file that ``model.save_replay_buffer`` wrote. None of its code runs, unless ``options.trust`` is set."""
    data = read_bytes(path, "replay buffer")
    clip = _given_clip(options) or clipping.clip_beside(path)
    if data and not data.startswith(pickle.PROTO) and not data.endswith(pickle.STOP) and b"\0" not in data:
        raise kinds.unsupported(path, "a text file", "replay buffer", "a file from model.save_replay_buffer")
    try:
        parts = (
            vars(pickle.loads(data))
            if options.trust
            else _buffer_attributes(pickles.read_pickle(data, str(path)), path)
        )
        return _convert(parts, str(path), options.ends, clip, None)
    except SafeGymError:
        raise
    except Exception as error:  # a trusted pickle can raise anything
        remedy = "" if options.trust else " If its class is your own, trust=True (--trust) lets the file run code."
        raise DataError(
            f"{path} is not a replay buffer as SB3 saves it ({error!r:.200}). "
            f"Give a file from model.save_replay_buffer.{remedy}"
        ) from error


def _given_clip(options: LoadOptions) -> float | None:
    return options.positive("clip_obs", "Give VecNormalize's, or inf.")


def _buffer_attributes(record: Any, path: Path) -> dict[str, Any]:
    """What ``vars(buffer)`` would give, rebuilt from a pickle that was read as data."""

    def arrays(value: Any) -> Any:
        return {key: pickles.array(v) for key, v in value.items()} if isinstance(value, dict) else pickles.array(value)

    name = record.name if isinstance(record, pickles.Pickled) else type(record).__name__
    is_foreign = not isinstance(record, pickles.Pickled) or record.module.partition(".")[0] in _OTHER_LIBRARIES
    if is_foreign or name == "VecNormalize":
        kind = "NumPy array" if name in ("_reconstruct", "_frombuffer") else name
        accepted = f"{LOG_KINDS}. In Python, a dict of arrays is a log too"
        raise kinds.unsupported(path, f"{kinds.PICKLE} of a {kind}", "log", accepted)
    parts = dict(record.state)
    parts |= {name: arrays(parts[name]) for name in ARRAYS if parts.get(name) is not None}
    return parts | {name: pickles.space(parts[name]) for name in ("observation_space", "action_space")}


def _convert(
    buffer: Mapping[str, Any], name: str, ends: str | None, clip: float | None, frozen: Any
) -> TransitionArrays:
    """Unroll the ring into episodes.

    Args:
        buffer: The buffer's attributes by name.
        name: The buffer in error messages.
        ends: The user's option, for ends that the buffer records only in part.
        clip: The ``clip_obs`` of training: infinite for none, ``None`` if unknown.
        frozen: The model's ``VecNormalize`` if it does not update its statistics, and otherwise ``None``.
    """
    size, envs = buffer["dones"].shape
    position = buffer["pos"]
    full = bool(buffer["full"])
    shared = bool(buffer["optimize_memory_usage"])  # one array holds observations and next observations
    if not 0 <= position < size:
        raise DataError(f"{name} is damaged: its position {position} is outside its {size} rows. Save it again.")
    # With shared memory, the row at pos has lost its observation to the newest next observation.
    rows = np.arange(position + shared, position + size) % size if full else np.arange(position)
    if not len(rows):
        raise DataError(f"{name} is empty. Save it after training; a model's zip does not hold its buffer.")
    layout = Layout.of(buffer["observation_space"])

    def flat(array: Any, rows: np.ndarray = rows) -> Any:
        """Ordered by time, then by environment."""
        if isinstance(array, dict):
            return {key: flat(values, rows) for key, values in array.items()}
        return array[rows].reshape(len(rows) * envs, *array.shape[2:])

    states = layout.flatten(flat(buffer["observations"]))
    following = flat(buffer["observations"], (rows + 1) % size) if shared else flat(buffer["next_observations"])
    next_states = layout.flatten(following)
    done = flat(buffer["dones"]) != 0
    if shared:
        missing_final = np.append(done[:-envs], np.zeros(envs, bool))  # the newest has not been overwritten yet
        cause = f"{name} was filled with optimize_memory_usage, which overwrites final observations"
    elif not layout.discrete.all() and _holds_starts_as_finals(states, next_states, done, envs):
        missing_final = done
        cause = f"{name} holds the next start in place of each final observation, as when an env reuses its array"
    elif frozen is None:
        missing_final = clipping.clipped_under_running_statistics(
            states, next_states, done, layout, envs=envs, clip=clip, wrapped=full, name=name
        )
        cause = (
            f"{name} holds final observations that VecNormalize seems to have clipped (clip_obs=inf says it did not)"
        )
    else:
        missing_final = clipping.clipped_under_frozen_statistics(next_states, done, layout, frozen)
        cause = f"{name} holds final observations that VecNormalize clipped"

    # A second call of learn resets the environment, and leaves no mark but the jump.
    interrupted = np.append(discontinuities(next_states[:-envs], states[envs:]), np.zeros(envs, bool)) & ~done
    starts = np.append(np.ones(envs, bool), (done | interrupted)[:-envs])
    # Episodes are numbered as they start, and each env carries its number forward in time.
    numbers = np.where(starts, np.cumsum(starts) - 1, 0).reshape(-1, envs)
    columns = {
        "states": states,
        "actions": _unscale_actions(flat(buffer["actions"]), buffer["action_space"], name),
        "next_states": next_states,
        "rewards": flat(buffer["rewards"]),
        "episode": np.maximum.accumulate(numbers).ravel(),
    }
    if buffer.get("handle_timeout_termination"):
        columns |= from_done(done, {"truncated": flat(buffer["timeouts"]) != 0}, ends, name)
    elif ends is not None or not missing_final.any():  # otherwise the error about the missing final states says more
        columns |= from_done(done, {}, ends, f"{name}, filled without handle_timeout_termination,")
    builder = LogBuilder(columns)
    builder.columns["truncated"] = builder.columns["truncated"] | interrupted
    order = order_by_episode(columns["episode"])
    builder.keep(order)
    builder.resolve_missing_finals(missing_final[order], ends, cause)
    partial = range(envs) if full else ()  # each env's oldest episode has been overwritten in part
    return builder.build(layout=layout, action_layout=Layout.of(buffer["action_space"]), partial=partial)


def _holds_starts_as_finals(states: np.ndarray, next_states: np.ndarray, done: np.ndarray, envs: int) -> bool:
    """Whether every episode ends in the next one's start, and most by a step unlike any other.

    SB3 reads the final observation after the reset, by when an env that returns one array has overwritten it.

    Args:
        states: ``(n, d)``, ordered by time and then by environment.
        next_states: ``(n, d)``.
        done: ``(n,)`` booleans.
        envs: The number of environments.
    """
    ends = np.flatnonzero(done[:-envs])
    # Under VecNormalize a final observation is normalised and restored, which rounds it.
    if not len(ends) or done.all() or not np.allclose(next_states[ends], states[ends + envs], rtol=1e-4, atol=1e-5):
        return False
    steps = np.subtract(next_states, states, dtype=np.float32)
    unlike = (steps[ends] < steps[~done].min(axis=0)) | (steps[ends] > steps[~done].max(axis=0))
    return bool(unlike.any(axis=1).mean() > 0.5)  # true of most ends


def _unscale_actions(actions: np.ndarray, space: spaces.Space[Any], name: str) -> np.ndarray:
    """The actions that the environment was given. SB3 stores those of a Box scaled to [-1, 1]."""
    if not isinstance(space, spaces.Box):
        return actions
    if np.abs(actions).max() > 1 + ACTION_TOLERANCE or not space.is_bounded():
        raise DataError(
            f"{name} holds actions that are not scaled to [-1, 1], so SB3 did not put them there. "
            "Build the log from your own arrays, with Transitions(states, actions, next_states)."
        )
    low = space.low.ravel()
    high = space.high.ravel()
    return low + 0.5 * (actions + 1.0) * (high - low)
