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


def resets(states: np.ndarray, next_states: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """``(n,)`` booleans: the ends whose next state is really the start of the following episode.

    A vector env that resets by itself leaves such rows. They are told from the ends of a system that simply goes on
    in that all of them lead into the following row, at varied states, by longer steps than nearly all others.
    """
    rows = np.flatnonzero(ended[:-1])
    if len(rows) < 2 or ended.all() or jumps(next_states[rows], states[rows + 1]).any():
        return np.zeros(len(ended), bool)
    with np.errstate(all="ignore"):
        steps = np.abs(np.subtract(next_states, states, dtype=np.float32))
        longer = np.median(steps[rows], axis=0) > 2 * np.quantile(steps[~ended], 0.99, axis=0)
    return ended & (longer.any() and (next_states[rows] != next_states[rows[0]]).any())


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
        lost = resets(self.columns["states"], self.columns["next_states"], self.ended)
        self.settle(lost, ends, f"{source}: the next state at each end is the first state of the following episode")

    def log(self, **options: Any) -> Transitions:
        return Transitions.from_columns(self.columns, info=self.info, **options)
