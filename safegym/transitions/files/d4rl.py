"""Flat arrays with a row for each step, named as D4RL and its successors name them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from safegym.errors import DataError
from safegym.transitions import checks
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.episodes import discontinuities, number_by_ends, order_by_episode
from safegym.transitions.files.builder import LogBuilder
from safegym.transitions.files.ends import from_done
from safegym.transitions.files.options import LoadOptions

_STATES = "observations", "observation", "obs", "states", "state"
KEYS = {
    "states": _STATES,
    "actions": ("actions", "action", "acts", "act"),
    "next_states": tuple(form.format(name) for name in _STATES for form in ("next_{}", "{}_next")),
    "rewards": ("rewards", "reward", "rews"),
    "terminated": ("terminals", "terminal", "terminated", "terminations"),
    "truncated": ("timeouts", "timeout", "truncated", "truncations"),
    "episode": ("episode", "episodes", "episode_id", "episode_ids"),
    "done": ("dones", "done"),
}
"""For each role, the names under which its array is found, in order of preference."""


def read(source: Mapping[str, Any], name: str, options: LoadOptions) -> TransitionArrays:
    """Read a log from named arrays.

    Args:
        source: ``(n, ...)`` arrays by name, possibly in nested dicts.
        name: The source in error messages.
        options: The user's options, which overrule the names in ``KEYS``.

    Raises:
        DataError: If an array is missing or malformed, or the ends of episodes are ambiguous.
    """
    arrays = {"/".join(path): values for path, values in checks.leaves(source)}
    arrays = _concatenate_episodes(arrays)
    listing = f"{name} holds: {', '.join(list(arrays)[:30]) or 'nothing'}"
    found = {role: value for role in KEYS if (value := _pop_role(arrays, role, options, listing)) is not None}
    if "states" not in found:
        raise DataError(f'There is no array "observations". Name the states with states=. {listing}.')

    states, layout = checks.flat_rows(found["states"], "states", None, copy=True)
    columns = {"states": states}
    action_layout = None
    if "actions" in found:
        columns["actions"], action_layout = checks.flat_rows(found["actions"], "actions", None, copy=True)
    if "next_states" in found:
        columns["next_states"], _ = checks.flat_rows(found["next_states"], "next_states", layout, copy=True)
    elif "actions" in columns and len(states) == len(columns["actions"]) + 1:  # one trajectory, with its final state
        columns |= {"states": states[:-1], "next_states": states[1:].copy()}
    count = len(columns["states"])
    if "rewards" in found:
        columns["rewards"] = checks.numeric_array(found["rewards"], "rewards")
    if "episode" in found:
        columns["episode"] = checks.episode_numbers(found["episode"], count)
    flags: dict[str, np.ndarray] = {
        role: checks.flags(found[role], role, count) for role in ("terminated", "truncated") if role in found
    }
    if "done" in found:
        flags = from_done(checks.flags(found["done"], "dones", count), flags, options.ends, f'"dones" in {name}')
    for role, values in columns.items():
        checks.same_length(values, role, count)

    builder = LogBuilder(columns | flags, checks.info_columns(_info(arrays, count, options, listing), count, copy=True))
    if "next_states" in found:
        builder.undo_autoresets(options.ends, name)
        builder.align_info(options.names("info_before"))
    else:
        shows_ends = (
            "next_states" in columns or found.keys() & {"truncated", "episode", "done"} or options.episode == ""
        )
        if not shows_ends:
            raise DataError(
                f'{name} has no "next_observations", and no "timeouts" to show where episodes end. Add one of them, '
                'name the episode numbers with episode=, or give episode="" if no episode ends by a time limit.'
            )
        _derive_next_states(builder, name, options)
    if "episode" not in builder.columns:
        gaps = discontinuities(builder.columns["next_states"][:-1], builder.columns["states"][1:]) & ~builder.ended[:-1]
        if not gaps.any():  # otherwise the rows may be shuffled
            builder.columns["episode"] = number_by_ends(builder.ended)
    return builder.build(layout=layout, action_layout=action_layout)


def _concatenate_episodes(arrays: dict[str, Any]) -> dict[str, Any]:
    """Flatten arrays of shape ``(episodes, steps, ...)`` to rows, and number the episodes. Return others unchanged.

    Stacked frames also have three axes or more. They differ in having no action for each entry of the second axis.
    """

    def first_array(role: str) -> np.ndarray:
        return next((arrays[key] for key in KEYS[role] if isinstance(arrays.get(key), np.ndarray)), np.empty(0))

    states = first_array("states")
    actions = first_array("actions")
    following = first_array("next_states")
    shape: tuple[int, ...] = states.shape[:2]
    if states.ndim < 3 or shape[1] < 2 or actions.shape[:2] != shape or following.shape != states.shape:
        return arrays
    if not np.array_equal(states[:, 1:], following[:, :-1]):
        return arrays
    kept = {key: values for key, values in arrays.items() if getattr(values, "shape", ())[:2] == shape}
    flat = {key: values.reshape(-1, *values.shape[2:]) for key, values in kept.items()}
    return {"episode": np.repeat(np.arange(shape[0]), shape[1]), **flat}


def _pop_role(arrays: dict[str, Any], role: str, options: LoadOptions, listing: str) -> Any:
    """Take out the array that has this role, or the dict of arrays under ``key/``."""
    given = None if role == "done" else options.names(role)
    if given and len(given) > 1:
        raise DataError(f"{role}= names {len(given)} arrays. Name one that holds all the columns.")
    candidates = KEYS[role] if given is None else given
    for key in candidates:
        if key in arrays:
            return arrays.pop(key)
        parts = [part for part in arrays if part.startswith(f"{key}/")]
        if parts:
            return {part.removeprefix(f"{key}/"): arrays.pop(part) for part in parts}
    if given:
        raise DataError(f"There is no array {given[0]!r} for {role}=. {listing}.")
    return None


def _info(arrays: dict[str, Any], count: int, options: LoadOptions, listing: str) -> dict[str, Any]:
    """The arrays with no other use that have a row for each step. ``costs``, as in DSRL, is ``info["cost"]``."""
    keys = options.names("info")
    if keys is None:
        keys = [key for key in arrays if _has_rows(arrays[key], count) and not key.startswith("metadata/")]
    elif missing := [key for key in keys if key not in arrays]:
        raise DataError(f"There is no array {missing[0]!r} for info=. {listing}.")
    info = {key.removeprefix("infos/").removeprefix("info/"): arrays[key] for key in keys}
    renamed = {} if "cost" in info else {"costs": "cost"}
    return {renamed.get(key, key): values for key, values in info.items()}


def _has_rows(values: Any, count: int) -> bool:
    """Whether this is an array of numbers or text with ``count`` rows."""
    return getattr(values, "shape", ())[:1] == (count,) and getattr(values, "dtype", np.dtype(object)).kind in "biufU"


def _derive_next_states(builder: LogBuilder, name: str, options: LoadOptions) -> None:
    """Take each next state from the following row. The last row of an episode has none."""
    has_final_state = "next_states" in builder.columns
    if "episode" in builder.columns and not has_final_state:
        builder.keep(order_by_episode(builder.columns["episode"]))
    columns = builder.columns
    last = builder.ended  # the rows with no next state
    if "episode" in columns:
        last[:-1] |= np.diff(columns["episode"]) != 0
    last[-1] = not has_final_state
    next_states = columns.get("next_states", np.roll(columns["states"], -1, axis=0))
    # Info is aligned first, since a row that is dropped below holds the info of the step before it.
    columns["next_states"] = np.where(last[:, None], np.float32("nan"), next_states) if builder.info else next_states
    builder.align_info(options.names("info_before"))
    columns["next_states"] = next_states
    missing_final = last & columns["terminated"]
    cut_short = last & ~columns["terminated"]
    builder.drop(cut_short)  # time limits fall independently of a step's outcome, so this adds no bias
    builder.resolve_missing_finals(missing_final[~cut_short], options.ends, f'{name} has no "next_observations"')
