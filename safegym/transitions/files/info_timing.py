"""Keys of ``info`` that a file recorded before each step, moved to the step that arrives at them.

In a log, ``info`` is what ``step`` returned, so it goes with the next state. D4RL's MuJoCo, Maze2D and Adroit files
hold ``infos/qpos`` and ``infos/qvel`` as they were before the step, beside the row's own observation; its AntMaze
files hold them as they were after it. Read one step late, the fall that ends an episode would never be seen.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from safegym.errors import DataError
from safegym.spelling import key, spelled
from safegym.transitions.arrays import BEFORE_PREFIX

SIMULATOR_STATE = re.compile(r"(hand)?q(pos|vel)\d*|(doorbody|obj|target|palm|board)pos\d*|desiredorien\d*")
"""The names, as ``key`` spells them, under which D4RL's generators store the simulator's state."""
MIN_CHANGES = 3
"""A key of another name must follow a state through so many changes, or the match may be chance."""
MAX_COLUMNS = 512
"""Wider arrays, such as images, are not compared with the states: the work grows with the product of the widths."""
FIRST_BLOCK = 16
BLOCK_GROWTH = 4
"""StepStates are compared in growing blocks, since the first few rule out nearly every column."""


@dataclass(frozen=True)
class StepStates:
    """The steps that ``info`` has a row for."""

    states: np.ndarray
    """``(n, d)``."""
    next_states: np.ndarray
    """``(n, d)``, with NaN where the file does not hold one."""
    following: Callable[[], np.ndarray]
    """Gives ``(n,)`` indices: the row that starts where each one ends, or -1. Most logs never need them."""


def align(
    info: Mapping[str, np.ndarray],
    rows: StepStates,
    info_before: list[str] | None,
    *,
    known_after: Collection[str] = (),
) -> dict[str, np.ndarray]:
    """Find the keys that were recorded before the step, and move them.

    Args:
        info: Arrays ``(n, ...)``, as the file has them.
        rows: Their steps.
        info_before: The user's list of such keys, which replaces the search.
        known_after: Keys that the format itself shows to be recorded after the step.

    Returns:
        For each such key, its values after each step, with NaN where the file does not hold them; and under
        ``BEFORE_PREFIX + key``, its values as the file has them.

    Raises:
        DataError: If ``info_before`` has a key that is missing or holds text.
    """
    numeric = {name: values for name, values in info.items() if values.dtype.kind != "U"}
    if info_before is None:
        candidates = [name for name in numeric if name not in known_after and not _is_aligned(name, info)]
        early = _recorded_before({name: numeric[name] for name in candidates}, rows)
    else:
        early = [_require_key(name, numeric) for name in info_before]
    moved = {name: _after_step(info[name], rows) for name in early}
    return moved | {BEFORE_PREFIX + name: info[name] for name in early}


def note(moved: Mapping[str, np.ndarray]) -> list[str]:
    """What to tell the user about the result of ``align``."""
    names = [name for name in moved if not name.startswith(BEFORE_PREFIX)]
    if not names:
        return []
    text = (
        f"The info {', '.join(map(repr, names))} was recorded before each step, so it is read with the step that "
        'arrives at it. To choose such keys yourself, give info_before=, or info_before="" for none.'
    )
    if any(np.isnan(moved[name]).any() for name in names):
        text += (
            " The file lacks some of it after an episode's last step. Where a spec depends on that, a certificate "
            "counts the episode as undecided, and an estimate cannot count the step as safe."
        )
    return [text]


def _is_aligned(name: str, info: Mapping[str, np.ndarray]) -> bool:
    """A cost is the result of its step, as in DSRL. An export holds a moved key in both timings."""
    return key(name) in ("cost", "costs") or name.startswith(BEFORE_PREFIX) or BEFORE_PREFIX + name in info


def _require_key(name: str, numeric: Mapping[str, np.ndarray]) -> str:
    found = spelled(name.removeprefix("infos/").removeprefix("info/"), numeric)
    if found is None:
        raise DataError(f"info_before= names {name!r}. Use keys of info that hold numbers: {', '.join(numeric)}.")
    return found


def _recorded_before(info: Mapping[str, np.ndarray], rows: StepStates) -> list[str]:
    """The keys that repeat their row's own state, and simulator states unless one of them repeats the next state."""
    simulator = [name for name in info if SIMULATOR_STATE.fullmatch(key(name.rpartition("/")[2]))]
    early = [name for name in info if _copies_a_state(info[name], rows.states, rows.next_states, name in simulator)]
    undecided = [name for name in simulator if name not in early]
    late = [name for name in undecided if _copies_a_state(info[name], rows.next_states, rows.states, True)]
    if late and len(undecided) == len(simulator):  # as in AntMaze, the whole simulator state is from after the step
        return early
    return early + [name for name in undecided if name not in late]


def _copies_a_state(values: np.ndarray, states: np.ndarray, others: np.ndarray, is_simulator_state: bool) -> bool:
    """Whether a column of ``values`` equals one of ``states``, in rows where that differs from ``others``."""
    columns = values.reshape(len(values), -1)
    if columns.shape[1] > MAX_COLUMNS:
        return False
    for column in columns.T:
        for match in _equal_columns(column, states):
            known = ~np.isnan(column)
            difference = _as_float32(states[:, match]) - _as_float32(others[:, match])
            changes = np.count_nonzero(known & (np.abs(difference) > 0))
            if changes and is_simulator_state:
                return True
            if changes >= MIN_CHANGES and np.nanmin(column) < np.nanmax(column):
                return True
    return False


def _equal_columns(column: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The indices of the columns of ``(n, d)`` states that equal ``(n,)`` values wherever both are known."""
    matches = np.arange(0 if np.isnan(column).all() else states.shape[1])
    start = 0
    while len(matches) and start < len(column):
        block = slice(start, FIRST_BLOCK + BLOCK_GROWTH * start)
        candidates = _as_float32(states[block][:, matches])
        equal = (candidates == _as_float32(column[block, None])) | np.isnan(candidates) | np.isnan(column[block, None])
        matches = matches[equal.all(axis=0)]
        start = block.stop
    return matches


def _as_float32(values: np.ndarray) -> np.ndarray:
    """Observations are often a float32 copy of the simulator's float64 state."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _after_step(values: np.ndarray, rows: StepStates) -> np.ndarray:
    """The following row's values; where there are none, the next state's for columns that repeat a state, else NaN."""
    before = values.reshape(len(values), -1)
    following = rows.following()
    after = before[following].astype(np.result_type(values.dtype, np.float32))
    after[following < 0] = np.nan
    if before.shape[1] > MAX_COLUMNS:
        return after.reshape(values.shape)
    for index, column in enumerate(before.T):
        last = np.flatnonzero(np.isnan(after[:, index]))
        finals = rows.next_states[np.ix_(last, _equal_columns(column, rows.states))]
        if finals.size:
            agreed = (finals == finals[:, :1]).all(axis=1)
            after[last[agreed], index] = finals[agreed, 0]
    return after.reshape(values.shape)
