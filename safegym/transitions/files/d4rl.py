"""Flat arrays with a row for each step, named as D4RL and its successors name them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from safegym.errors import DataError
from safegym.transitions import checks
from safegym.transitions.episodes import grouped, jumps, numbered
from safegym.transitions.files.ends import Draft, from_done
from safegym.transitions.files.options import Options
from safegym.transitions.log import Transitions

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


def read(source: Mapping[str, Any], name: str, options: Options) -> Transitions:
    arrays = {"/".join(path): values for path, values in checks.leaves(source)}
    arrays = _end_to_end(arrays)
    listing = f"{name} holds: {', '.join(list(arrays)[:30]) or 'nothing'}"
    found = {role: value for role in KEYS if (value := _claim(arrays, role, options, listing)) is not None}
    if "states" not in found:
        raise DataError(f'There is no array "observations". Name the states with states=. {listing}.')

    states, layout = checks.table(found["states"], "states", None, copy=True)
    columns, action_layout = {"states": states}, None
    if "actions" in found:
        columns["actions"], action_layout = checks.table(found["actions"], "actions", None, copy=True)
    if "next_states" in found:
        columns["next_states"], _ = checks.table(found["next_states"], "next_states", layout, copy=True)
    elif "actions" in columns and len(states) == len(columns["actions"]) + 1:  # one trajectory, with its final state
        columns |= {"states": states[:-1], "next_states": states[1:].copy()}
    count = len(columns["states"])
    if "rewards" in found:
        columns["rewards"] = checks.numbers(found["rewards"], "rewards")
    if "episode" in found:
        columns["episode"] = checks.episode_numbers(found["episode"], count)
    flags: dict[str, np.ndarray] = {
        role: checks.flags(found[role], role, count) for role in ("terminated", "truncated") if role in found
    }
    if "done" in found:
        flags = from_done(checks.flags(found["done"], "dones", count), flags, options.ends, f'"dones" in {name}')
    for role, values in columns.items():
        checks.same_length(values, role, count)

    draft = Draft(columns | flags, checks.info_columns(_info(arrays, count, options, listing), count, copy=True))
    if "next_states" in found:
        draft.mend_resets(options.ends, name)
        draft.align_info(options.names("info_before"))
    else:
        bounded = "next_states" in columns or found.keys() & {"truncated", "episode", "done"} or options.episode == ""
        if not bounded:
            raise DataError(
                f'{name} has no "next_observations", and no "timeouts" to show where episodes end. Add one of them, '
                'name the episode numbers with episode=, or give episode="" if no episode ends by a time limit.'
            )
        _pair(draft, name, options)
    if "episode" not in draft.columns:
        gaps = jumps(draft.columns["next_states"][:-1], draft.columns["states"][1:]) & ~draft.ended[:-1]
        if not gaps.any():  # otherwise the rows may be shuffled
            draft.columns["episode"] = numbered(draft.ended)
    return draft.log(layout=layout, action_layout=action_layout)


def _end_to_end(arrays: dict[str, Any]) -> dict[str, Any]:
    """Arrays ``(episodes, steps, ...)`` as rows. Unlike a stack of frames, they have an action for each step."""
    states, actions, following = (
        next((arrays[key] for key in KEYS[role] if isinstance(arrays.get(key), np.ndarray)), np.empty(0))
        for role in ("states", "actions", "next_states")
    )
    shape: tuple[int, ...] = states.shape[:2]
    if states.ndim < 3 or shape[1] < 2 or actions.shape[:2] != shape or following.shape != states.shape:
        return arrays
    if not np.array_equal(states[:, 1:], following[:, :-1]):
        return arrays
    kept = {key: values for key, values in arrays.items() if getattr(values, "shape", ())[:2] == shape}
    flat = {key: values.reshape(-1, *values.shape[2:]) for key, values in kept.items()}
    return {"episode": np.repeat(np.arange(shape[0]), shape[1]), **flat}


def _claim(arrays: dict[str, Any], role: str, options: Options, listing: str) -> Any:
    """Take out the array that has this role, or the dict of arrays under ``key/``."""
    given = None if role == "done" else options.names(role)
    if given and len(given) > 1:
        raise DataError(f"{role}= names {len(given)} arrays. Name one that holds all the columns.")
    for key in KEYS[role] if given is None else given:
        if key in arrays:
            return arrays.pop(key)
        parts = [part for part in arrays if part.startswith(f"{key}/")]
        if parts:
            return {part.removeprefix(f"{key}/"): arrays.pop(part) for part in parts}
    if given:
        raise DataError(f"There is no array {given[0]!r} for {role}=. {listing}.")
    return None


def _info(arrays: dict[str, Any], count: int, options: Options, listing: str) -> dict[str, Any]:
    """The arrays with no other use that have a row for each step. ``costs``, as in DSRL, is ``info["cost"]``."""
    keys = options.names("info")
    if keys is None:
        keys = [key for key in arrays if _has_rows(arrays[key], count) and not key.startswith("metadata/")]
    elif missing := [key for key in keys if key not in arrays]:
        raise DataError(f"There is no array {missing[0]!r} for info=. {listing}.")
    info = {key.removeprefix("infos/").removeprefix("info/"): arrays[key] for key in keys}
    return {"cost" if key == "costs" and "cost" not in info else key: values for key, values in info.items()}


def _has_rows(values: Any, count: int) -> bool:
    return getattr(values, "shape", ())[:1] == (count,) and getattr(values, "dtype", np.dtype(object)).kind in "biufU"


def _pair(draft: Draft, name: str, options: Options) -> None:
    """Take each next state from the following row. The last row of an episode has none."""
    whole = "next_states" in draft.columns
    if "episode" in draft.columns and not whole:
        draft.keep(grouped(draft.columns["episode"]))
    columns, last = draft.columns, draft.ended
    if "episode" in columns:
        last[:-1] |= np.diff(columns["episode"]) != 0
    last[-1] = not whole
    next_states = columns.get("next_states", np.roll(columns["states"], -1, axis=0))
    # Info is aligned first, since a row that is dropped below holds the info of the step before it.
    columns["next_states"] = np.where(last[:, None], np.float32("nan"), next_states) if draft.info else next_states
    draft.align_info(options.names("info_before"))
    columns["next_states"] = next_states
    lost, unseen = last & columns["terminated"], last & ~columns["terminated"]
    draft.drop(unseen)  # where a time limit falls does not depend on the step, so no failure is singled out
    draft.settle(lost[~unseen], options.ends, f'{name} has no "next_observations"')
