"""Ends of episodes that a source records only in part.

Two things go missing: whether an end was a termination or a time limit, and the final state. Guessing either
gives a wrong number with no sign of it, so the user says how to read them, with ``ends=``.
"""

from __future__ import annotations

import numpy as np

from safegym.errors import DataError
from safegym.transitions.episodes import discontinuities

MAX_ENVS = 4096
"""The most interleaved environments that are looked for."""
LONG_STEP_QUANTILE = 0.99
RESET_FACTOR = 2
"""A change of state counts as a reset if it is over this many times that quantile of the ordinary steps."""
MIN_ZERO_REWARD_RESETS = 6
MAX_ZERO_REWARD_SHARE = 0.1
"""A reward of 0 after every end is evidence of a reset only with that many ends, and if few other steps have it."""


def from_done(done: np.ndarray, known: dict[str, np.ndarray], ends: str | None, what: str) -> dict[str, np.ndarray]:
    """Split the old Gym API's ``done`` into Gymnasium's ``terminated`` and ``truncated``.

    Args:
        done: ``(n,)`` booleans.
        known: Whichever of "terminated" and "truncated" the source also has, as ``(n,)`` booleans.
        ends: What the user says that every end is, if the source has neither.
        what: The flag's name in the error message.

    Returns:
        ``(n,)`` booleans by name. A flag that is left out is false throughout.

    Raises:
        DataError: If an episode ends, and neither ``known`` nor ``ends`` says how.
    """
    if known:
        other_ends = done & ~next(iter(known.values()))
        return {"terminated": other_ends, "truncated": other_ends} | known
    if ends is None and done.any():
        raise DataError(
            f"{what} does not tell a termination from a time limit. If every end is a termination, give "
            'ends="terminated"; if every end is a time limit, ends="truncated". Otherwise log the two apart.'
        )
    return {ends or "terminated": done}


def find_autoresets(columns: dict[str, np.ndarray], ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find resets that a vector env's logger recorded as if they were steps.

    With same-step autoreset, the next state of each end is really the next start. With next-step autoreset, the row
    after each end is only a reset. Either way each end leads into the same env's next row, as it also does in a system
    that simply goes on. What tells them apart is that a reset moves the state further than nearly any step.

    Args:
        columns: n transitions in order of time, with the rows of several envs interleaved.
        ended: ``(n,)`` booleans: terminated or truncated.

    Returns:
        Two arrays of ``(n,)`` booleans: the ends whose next state is a start, and the rows that are only a reset.
    """
    states = columns["states"]
    next_states = columns["next_states"]
    none = np.zeros(len(ended), bool)
    end_rows = np.flatnonzero(ended[:-1])
    if len(end_rows) < 2 or ended.all():
        return none, none

    # The number of envs is the distance from the first end to the row that starts in its next state.
    candidates = states[end_rows[0] + 1 :][:MAX_ENVS]
    envs = 1 + int(discontinuities(next_states[end_rows[:1]], candidates).argmin())
    end_rows = end_rows[end_rows + envs < len(ended)]
    if len(end_rows) < 2 or discontinuities(next_states[end_rows], states[end_rows + envs]).any():
        return none, none
    after_end = np.isin(np.arange(len(ended)), end_rows + envs)
    ordinary = ~ended & ~after_end
    if not ordinary.any():
        return none, none

    with np.errstate(all="ignore"):
        step_sizes = np.abs(np.subtract(next_states, states, dtype=np.float32))
        reset_size = RESET_FACTOR * np.quantile(step_sizes[ordinary], LONG_STEP_QUANTILE, axis=0)
    ends_jump = (np.median(step_sizes[end_rows], axis=0) > reset_size).any()
    if ends_jump and _may_be_starts(next_states[end_rows], states):
        return ended, none

    rewards = columns.get("rewards", np.zeros(len(ended)))
    if rewards[after_end].any() or ended[after_end].any():  # a reset has no reward, and ends nothing
        return none, none
    rows_jump = (np.median(step_sizes[after_end], axis=0) > reset_size).any()
    return_to_first_state = not discontinuities(next_states[after_end], states[:1]).any()
    zero_reward_is_rare = np.mean(rewards[ordinary] == 0) < MAX_ZERO_REWARD_SHARE
    if rows_jump or return_to_first_state or (zero_reward_is_rare and len(end_rows) >= MIN_ZERO_REWARD_RESETS):
        return none, after_end
    return none, none


def _may_be_starts(finals: np.ndarray, states: np.ndarray) -> bool:
    """On a grid, a fall that always leads back to the one start is a true step, as in CliffWalking."""
    return bool((finals != finals[0]).any() or (states != np.rint(states)).any())
