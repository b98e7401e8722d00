"""The columns of a log while a reader is still repairing them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from safegym.errors import DataError
from safegym.frames import Layout
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.episodes import discontinuities, order_by_episode
from safegym.transitions.files import info_timing
from safegym.transitions.files.ends import find_autoresets

MIN_STILL_STEPS = 16
"""In a shorter log, states may stand still by chance."""


def _check_states_change(states: np.ndarray, next_states: np.ndarray, ended: np.ndarray) -> None:
    """Refuse a log in which states differ from row to row, yet no step changes one. A bandit's steps all end."""
    if states.dtype.kind != "f" or len(states) < MIN_STILL_STEPS or ended.all():
        return
    if not np.array_equal(states[:MIN_STILL_STEPS], next_states[:MIN_STILL_STEPS]):
        return  # the usual case, decided without comparing the whole log
    if np.array_equal(states, next_states) and (states != states[0]).any():
        raise DataError(
            "Every step of the log ends in the state where it began, as when an environment returns one array and the "
            "logger keeps it without a copy. Record it again with copies. If the states truly never move, build the "
            "log with Transitions(states, actions, next_states)."
        )


@dataclass
class LogBuilder:
    """The arrays of a log before they are checked, with the repairs that the readers share.

    ``columns`` is keyed as ``Transitions.columns`` is. The other fields become the log's attributes of the same names.
    """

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
        """A new ``(n,)`` array of booleans: the rows that are terminated or truncated."""
        return self.columns["terminated"] | self.columns["truncated"]

    def resolve_missing_finals(self, missing_final: np.ndarray, ends: str | None, cause: str) -> None:
        """Deal with last steps whose next state the source has lost.

        Args:
            missing_final: ``(n,)`` booleans that mark those steps.
            ends: The user's choice. "terminated" keeps them as failures, with a NaN next state. "truncated" drops them.
            cause: Why the states are missing, as the start of the error message.

        Raises:
            DataError: If there are such steps and ``ends`` is ``None``.
        """
        if not missing_final.any():
            return
        if ends is None:
            raise DataError(
                f"{cause}, so the final state of {missing_final.sum():,} episodes is unknown. "
                'Give ends="terminated" to count these ends as failures, or ends="truncated" to leave their last '
                "steps out, if none was a failure. RecordTransitions and RecordingCallback keep true final states."
            )
        if ends == "truncated":
            self.drop(missing_final)
            return
        self.columns["next_states"] = np.where(missing_final[:, None], np.float32("nan"), self.columns["next_states"])
        self.columns["terminated"] = self.columns["terminated"] | missing_final

    def drop(self, rows: np.ndarray) -> None:
        """Remove last steps of episodes, marked by ``(n,)`` booleans. The step before a removed end becomes truncated.

        The rows of each episode must be consecutive.
        """
        ended = self.ended
        becomes_last = (rows & ended)[1:] & ~ended[:-1]
        episode = self.columns.get("episode")
        if episode is not None:
            becomes_last &= episode[1:] == episode[:-1]
        self.columns["truncated"] = self.columns["truncated"] | np.append(becomes_last, False)
        self.keep(~rows)

    def keep(self, rows: np.ndarray) -> None:
        """Select or reorder the rows of every array, by a mask or by indices."""
        self.columns = {name: values[rows] for name, values in self.columns.items()}
        self.info = {key: values[rows] for key, values in self.info.items()}

    def undo_autoresets(self, ends: str | None, source: str) -> None:
        """Repair what a vector env's automatic resets left in the log. ``source`` names it in the error message."""
        missing_final, reset_only = find_autoresets(self.columns, self.ended)
        if reset_only.any():
            self.keep(~reset_only)
        self.resolve_missing_finals(
            missing_final, ends, f"{source}: the next state at each end is the first state of the following episode"
        )

    def align_info(self, info_before: list[str] | None, *, known_after: Collection[str] = ()) -> None:
        """Move the keys of info that were recorded before each step. See ``info_timing.align`` for the arguments."""
        if not self.info and not info_before:
            return
        rows = info_timing.StepStates(self.columns["states"], self.columns["next_states"], self._following)
        moved = info_timing.align(self.info, rows, info_before, known_after=known_after)
        self.info |= moved
        self.notes += info_timing.note(moved)

    def _following(self) -> np.ndarray:
        """``(n,)``: the row that goes on from where each row ends, or -1."""
        episode = self.columns.get("episode", np.zeros(len(self.ended), int))
        rows = order_by_episode(episode)
        before = rows[:-1]
        after = rows[1:]
        linked = (episode[before] == episode[after]) & ~self.ended[before]
        linked &= ~discontinuities(self.columns["next_states"][before], self.columns["states"][after])
        following = np.full(len(rows), -1)
        following[before[linked]] = after[linked]
        return following

    def build(
        self,
        *,
        layout: Layout | None,
        action_layout: Layout | None,
        names: Sequence[str] = (),
        partial: Iterable[int] = (),
    ) -> TransitionArrays:
        """Check the arrays and hand them over. The arguments are those of ``Transitions``."""
        _check_states_change(self.columns["states"], self.columns["next_states"], self.ended)
        return TransitionArrays.from_columns(
            self.columns,
            info=self.info,
            names=names,
            layout=layout,
            action_layout=action_layout,
            partial=[*self.partial, *partial],
            continued=self.continued,
            notes=self.notes,
        )
