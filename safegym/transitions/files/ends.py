"""Ends of episodes that a source records only in part.

Two things go missing: whether an end was a termination or a time limit, and the final state. Guessing either
gives a wrong number with no sign of it, so the user says how to read them, with ``ends=``.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safegym.errors import DataError
from safegym.transitions.episodes import grouped, jumps
from safegym.transitions.files import info_timing
from safegym.transitions.log import Transitions

MAX_ENVS = 4096
MIN_STILL_STEPS = 16
"""In a shorter log, states may stand still by chance."""


def from_done(done: np.ndarray, known: dict[str, np.ndarray], ends: str | None, what: str) -> dict[str, np.ndarray]:
    """``terminated`` and ``truncated``, from a flag for either and those of the two that are ``known``."""
    if not known and ends is None and done.any():
        raise DataError(
            f"{what} does not tell a termination from a time limit. If every end is a termination, give "
            'ends="terminated"; if every end is a time limit, ends="truncated". Otherwise log the two apart.'
        )
    if not known:
        return {ends or "terminated": done}
    return {name: done & ~next(iter(known.values())) for name in ("terminated", "truncated")} | known


def resets(columns: dict[str, np.ndarray], ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``(n,)`` booleans each: the ends whose next state is really a new start, and the rows that are a reset alone.

    A vector env that resets by itself leaves one kind or the other. Each of its ends leads into the same env's next
    row, as in a system that simply goes on. But a reset is a longer step than nearly all others.
    """
    states, next_states, none = columns["states"], columns["next_states"], np.zeros(len(ended), bool)
    rows = np.flatnonzero(ended[:-1])
    if len(rows) < 2 or ended.all():
        return none, none
    envs = 1 + int(jumps(next_states[rows[:1]], states[rows[0] + 1 :][:MAX_ENVS]).argmin())
    rows = rows[rows + envs < len(ended)]
    if len(rows) < 2 or jumps(next_states[rows], states[rows + envs]).any():
        return none, none
    following = np.isin(np.arange(len(ended)), rows + envs)
    if (ordinary := ~ended & ~following).any():
        with np.errstate(all="ignore"):
            steps = np.abs(np.subtract(next_states, states, dtype=np.float32))
            usual = 2 * np.quantile(steps[ordinary], 0.99, axis=0)
        if (np.median(steps[rows], axis=0) > usual).any() and _may_be_starts(next_states[rows], states):
            return ended, none
        leaps = (np.median(steps[following], axis=0) > usual).any()
        to_the_start = not jumps(next_states[following], states[:1]).any()
        rewards = columns.get("rewards", np.zeros(len(ended)))
        unpaid = len(rows) > 5 and np.mean(rewards[ordinary] == 0) < 0.1
        if (leaps or to_the_start or unpaid) and not rewards[following].any() and not ended[following].any():
            return none, following
    return none, none


def _may_be_starts(finals: np.ndarray, states: np.ndarray) -> bool:
    """On a grid, a fall that always leads back to the one start is a true step, as in CliffWalking."""
    return bool((finals != finals[0]).any() or (states != np.rint(states)).any())


def _check_motion(states: np.ndarray, next_states: np.ndarray, ended: np.ndarray) -> None:
    """Refuse a log in which states differ from row to row, yet no step changes one. A bandit's steps all end."""
    if states.dtype.kind != "f" or len(states) < MIN_STILL_STEPS or ended.all():
        return
    if not np.array_equal(states[:MIN_STILL_STEPS], next_states[:MIN_STILL_STEPS]):
        return  # as nearly every log does, before all of it is compared
    if np.array_equal(states, next_states) and (states != states[0]).any():
        raise DataError(
            "Every step of the log ends in the state where it began, as when an environment returns one array and the "
            "logger keeps it without a copy. Record it again with copies. If the states truly never move, build the "
            "log with Transitions(states, actions, next_states)."
        )


@dataclass
class Draft:
    """The columns of a log, as ``Transitions.columns`` gives them, of which some rows lack their next state."""

    columns: dict[str, np.ndarray]
    info: dict[str, np.ndarray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    partial: list[int] = field(default_factory=list)
    continued: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in "terminated", "truncated":
            self.columns.setdefault(name, np.zeros(len(self.columns["states"]), bool))

    @property
    def ended(self) -> np.ndarray:
        return self.columns["terminated"] | self.columns["truncated"]

    def settle(self, lost: np.ndarray, ends: str | None, cause: str) -> None:
        """Keep the ``lost`` rows, which may be failures, as failures; or drop them, if ``ends`` says so."""
        if not lost.any():
            return
        if ends is None:
            raise DataError(
                f"{cause}, so the final state of {lost.sum():,} episodes is unknown. "
                'Give ends="terminated" to count these ends as failures, or ends="truncated" to leave their last '
                "steps out, if none was a failure. RecordTransitions and RecordingCallback keep true final states."
            )
        if ends == "truncated":
            self.drop(lost)
            return
        self.columns["next_states"] = np.where(lost[:, None], np.float32("nan"), self.columns["next_states"])
        self.columns["terminated"] = self.columns["terminated"] | lost

    def drop(self, rows: np.ndarray) -> None:
        """Remove the last steps of episodes, whose rows lie together. An end moves up a row, as a truncation."""
        ended, episode = self.ended, self.columns.get("episode")
        moves = (rows & ended)[1:] & ~ended[:-1] & (episode is None or episode[1:] == episode[:-1])
        self.columns["truncated"] = self.columns["truncated"] | np.append(moves, False)
        self.keep(~rows)

    def keep(self, rows: np.ndarray) -> None:
        self.columns = {name: values[rows] for name, values in self.columns.items()}
        self.info = {key: values[rows] for key, values in self.info.items()}

    def mend_resets(self, ends: str | None, source: str) -> None:
        lost, idle = resets(self.columns, self.ended)
        if idle.any():
            self.keep(~idle)
        self.settle(lost, ends, f"{source}: the next state at each end is the first state of the following episode")

    def align_info(self, named: list[str] | None, *, settled: Collection[str] = ()) -> None:
        """Move the keys of info that were recorded before each step. See ``info_timing.align`` for the arguments."""
        if not self.info and not named:
            return
        rows = info_timing.Rows(self.columns["states"], self.columns["next_states"], self._following)
        moved = info_timing.align(self.info, rows, named, settled=settled)
        self.info |= moved
        self.notes += info_timing.note(moved)

    def _following(self) -> np.ndarray:
        """``(n,)``: the row that goes on from where each row ends, or -1."""
        episode = self.columns.get("episode", np.zeros(len(self.ended), int))
        rows = grouped(episode)
        before = rows[:-1]
        after = rows[1:]
        linked = (episode[before] == episode[after]) & ~self.ended[before]
        linked &= ~jumps(self.columns["next_states"][before], self.columns["states"][after])
        following = np.full(len(rows), -1)
        following[before[linked]] = after[linked]
        return following

    def log(self, **options: Any) -> Transitions:
        _check_motion(self.columns["states"], self.columns["next_states"], self.ended)
        partial = [*self.partial, *options.pop("partial", ())]
        return Transitions.from_columns(
            self.columns, info=self.info, notes=self.notes, partial=partial, continued=self.continued, **options
        )
