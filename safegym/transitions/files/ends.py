"""Ends of episodes that a source records only in part.

Two things go missing: whether an end was a termination or a time limit, and the final state. Guessing either
gives a wrong number with no sign of it, so the user says how to read them, with ``ends=``.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safegym.errors import DataError
from safegym.transitions.episodes import jumps
from safegym.transitions.log import Transitions

MAX_ENVS = 4096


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
        if (np.median(steps[rows], axis=0) > usual).any() and (next_states[rows] != next_states[rows[0]]).any():
            return ended, none
        leaps = (np.median(steps[following], axis=0) > usual).any()
        to_the_start = not jumps(next_states[following], states[:1]).any()
        rewards = columns.get("rewards", np.zeros(len(ended)))
        unpaid = len(rows) > 5 and np.mean(rewards[ordinary] == 0) < 0.1
        if (leaps or to_the_start or unpaid) and not rewards[following].any() and not ended[following].any():
            return none, following
    return none, none


@dataclass
class Draft:
    """The columns of a log, as ``Transitions.columns`` gives them, of which some rows lack their next state."""

    columns: dict[str, np.ndarray]
    info: dict[str, np.ndarray] = field(default_factory=dict)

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

    def log(self, **options: Any) -> Transitions:
        return Transitions.from_columns(self.columns, info=self.info, **options)
