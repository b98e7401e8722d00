"""A log of transitions."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.arguments import checks_option_names
from safegym.errors import ArgumentError
from safegym.frames import Frame, InfoColumns
from safegym.storage.files import PathLike
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.episodes import split_episodes
from safegym.transitions.files import minari_export, npz
from safegym.transitions.files.csv.writing import write_csv
from safegym.transitions.files.loading import read_log
from safegym.transitions.files.options import Names
from safegym.transitions.joining import join

_NAMES_SHOWN = 8
"""How many state names a printed log lists."""


class LogWarning(UserWarning):
    """Reading a log split, moved or left out a part of it."""


class Transitions(TransitionArrays):
    """A log of n transitions, each a state, an action and a next state.

    States and actions must be finite, with one exception: a terminated row may have a next state that is not, and
    then a NaN reward. Such a row is kept and marked in ``diverged``. It fails every spec, which dropping it would hide.

    Args:
        states: ``(n, ...)`` observations, or a dict of such arrays.
        actions: ``(n, ...)`` actions, a dict of such arrays, or ``None`` for a system with no input.
        next_states: The observation after each step, in the form of ``states``.
        rewards: ``(n,)`` rewards.
        terminated: ``(n,)`` booleans, as ``env.step`` returns them. By default, all false.
        truncated: ``(n,)`` booleans, likewise.
        episode: ``(n,)`` episode numbers or names. The rows of one episode must be in order of time.
        info: ``(n, ...)`` values for each key of the steps' ``info``. NaN marks a step that lacks the key.
        names: A name for each column of the flattened states, for use in conditions.
        layout: How flat states map to the observation space. By default it follows from ``states``.
        action_layout: The same for actions.
        partial: The numbers of the episodes whose first steps are missing.
        continued: The numbers of those that follow a gap in another episode, and so are not episodes of their own.
        notes: Sentences on how the source was read.
        copy: With ``False`` the log takes over the arrays, and the caller must not change them.

    Attributes:
        states: ``(n, d)`` flattened states.
        actions: ``(n, m)`` flattened actions, or ``None``.
        next_states: ``(n, d)`` flattened next states.
        rewards: ``(n,)`` floats, or ``None``.
        terminated: ``(n,)`` booleans.
        truncated: ``(n,)`` booleans.
        diverged: ``(n,)`` booleans: where the next state is not finite.
        episode: ``(n,)`` integers, or ``None``.
        info: ``(n, ...)`` values by key, as each step returned them. A nested key is ``"outer/inner"``.
        info_before: For the keys that the source recorded before each step, their ``(n, ...)`` values at ``states``.
            For these keys, a NaN in ``info`` is a value that the source does not hold.

    Raises:
        DataError: If the arrays are empty, differ in length, or hold values that are not finite numbers.
    """

    def __repr__(self) -> str:
        size = f"{len(self):,} steps"
        if self.episode is not None:
            size += f" in {len(np.unique(self.episode)):,} episodes"
        states = f"states {self.layout}"
        if names := self.layout.names:
            more = ", ..." if len(names) > _NAMES_SHOWN else ""
            states += f" [{', '.join(names[:_NAMES_SHOWN])}{more}]"
        parts = [size, states, f"actions {self.action_layout}"]
        ends = {"terminated": self.terminated, "truncated": self.truncated, "diverged": self.diverged}
        parts += [f"{rows.sum():,} {name}" for name, rows in ends.items() if rows.any()]
        if self.info:
            parts.append(f"info {list(self.info)}")
        return "\n".join([f"Transitions({', '.join(parts)})", *(f"  Note: {note}" for note in self.notes)])

    def arrivals(self, rows: np.ndarray, step: int = 1) -> Frame:
        """Present logged steps as a spec sees live ones: each next state, with what its step returned.

        Args:
            rows: ``(k,)`` row indices.
            step: The time step that the frame reports.

        Returns:
            A frame of the ``(k, d)`` next states, with their rewards, end flags, ``info`` and actions.
        """
        columns: dict[str, Any] = dict(self.info)
        for key, values in self.info.items():
            if values.dtype.kind == "f" and values.ndim == 1 and key not in self.info_before:
                columns[f"_{key}"] = ~np.isnan(values)  # as in a vector env, "_key" marks the rows that have key
        reward = None if self.rewards is None else self.rewards[rows]
        ends = self.terminated[rows], self.truncated[rows]
        info = InfoColumns(columns, rows, typed=True)
        action = None if self.actions is None else self.actions[rows]
        return Frame(self.next_states[rows], self.layout, step, reward, *ends, info, action)

    def take(self, rows: ArrayLike | slice) -> Transitions:
        """Select rows.

        Args:
            rows: ``(k,)`` indices, an ``(n,)`` boolean mask, or a slice.

        Returns:
            A new log of those rows. An episode that loses its first row is listed in its ``partial``.

        Raises:
            ArgumentError: If ``rows`` is not a valid index.
            DataError: If it selects no row.
        """
        try:
            selector = rows if isinstance(rows, slice) else _indices(rows)
            index = np.atleast_1d(np.arange(len(self))[selector])
        except IndexError as error:
            raise ArgumentError(f"Cannot take those rows of {len(self):,}: {error}. Give indices or a mask.") from error
        partial: Iterable[int] = ()
        if self.episode is not None:
            numbers, first = np.unique(self.episode, return_index=True)
            lacks_start = ~np.isin(first, index) | np.isin(numbers, self.partial)
            partial = numbers[lacks_start & np.isin(numbers, self.episode[index])].tolist()
        return Transitions.from_columns(
            {name: values[index] for name, values in self.columns().items()},
            info={key: values[index] for key, values in self.info_columns().items()},
            layout=self.layout,
            action_layout=self.action_layout,
            partial=partial,
            continued=self._still_continued(index),
            notes=self.notes,
        )

    def _still_continued(self, index: np.ndarray) -> list[int]:
        """The parts after a gap that have a row among ``index``."""
        return [] if self.episode is None else np.intersect1d(self.continued, self.episode[index]).tolist()

    def episodes(self) -> list[np.ndarray]:
        """Group the rows by episode. Without episode numbers, terminations and truncations divide them.

        An episode in ``partial`` is left out. One whose last row is neither terminated nor truncated is kept: it was
        still running when the log stopped.

        Returns:
            For each episode, in the order in which they began, its row indices in order of time.

        Raises:
            DataError: If a step does not start where the previous one ended, or follows the end of its episode.
        """
        return split_episodes(self)

    def save(self, path: PathLike) -> None:
        """Write the log as a versioned ``.npz`` that holds no pickle. It keeps all but the bounds of the spaces.

        Args:
            path: Where to write. No suffix is added.

        Raises:
            DataError: If the file cannot be written. Any old file is then unchanged.
        """
        npz.write(self, path)

    @classmethod
    @checks_option_names()
    def load(
        cls,
        source: Any,
        *,
        states: Names = None,
        actions: Names = None,
        next_states: Names = None,
        rewards: Names = None,
        terminated: Names = None,
        truncated: Names = None,
        episode: Names = None,
        time: Names = None,
        info: Names = None,
        info_before: Names = None,
        header: Names = None,
        max_gap: float | str | None = None,
        decimal: str | None = None,
        results: str | None = None,
        action_timing: str | None = None,
        ends: str | None = None,
        clip_obs: float | str | None = None,
        trust: bool = False,
    ) -> Transitions:
        """Read a log from a file, a dataset or a replay buffer.

        Most sources need no option. One that names columns or arrays takes a name, a list of names, or ``"a,b"``;
        ``""`` says that there is none. In a CSV file with no header, the names are the positions, from 0.

        Args:
            source: The path of a safegym or D4RL-style ``.npz``, a CSV, gzipped CSV or Parquet file, a Minari folder
                or a pickled SB3 replay buffer; or a local Minari id, a ``MinariDataset``, a dict of arrays, a
                ``ReplayBuffer`` or an off-policy model. A ``Transitions`` is returned as it is.
            states: The columns of the state. For Minari, keys of a ``Dict`` observation.
            actions: The columns of the action.
            next_states: The columns of the next state, in the order of ``states``.
            rewards: The column of rewards.
            terminated: The column that flags terminations.
            truncated: The column that flags time limits.
            episode: The column that identifies an episode. In a table it may be several, as in ``"env,episode"``.
            time: The column that orders an episode's rows. ``""`` takes the rows as they stand.
            info: The columns to keep as ``info``. By default, all that have no other use.
            info_before: The keys of ``info`` that were recorded before each step. By default their values show it.
            header: A name for each column of a table, in order, in place of any header that it has.
            max_gap: The longest time between two rows that is still one step; in seconds, if the column holds dates.
            decimal: ``"."`` or ``","``, where the numbers of a CSV file do not show their decimal mark.
            results: With a time step a row, whether a row's reward, end flags and ``info`` belong to the step
                ``"leaving"`` its state, or to the step ``"arriving"`` at it.
            action_timing: The same choice for a row's action.
            ends: ``"terminated"`` or ``"truncated"``: how to read an episode's end that the source records in part.
            clip_obs: The ``clip_obs`` of the ``VecNormalize`` under which a buffer was filled, or ``inf`` for none.
            trust: Let a file run code. Only a custom replay buffer, or a Minari dataset without its spaces, needs it.

        Returns:
            The log. Whatever was split, moved or left out is in its ``notes``, and is issued as a ``LogWarning``.

        Raises:
            ArgumentError: If an option is unknown or invalid, or does not apply to this kind of source.
            DataError: If the source is missing or malformed, or is ambiguous without a further option.
            LimitError: If the file is too large.
        """
        options = {
            "states": states,
            "actions": actions,
            "next_states": next_states,
            "rewards": rewards,
            "terminated": terminated,
            "truncated": truncated,
            "episode": episode,
            "time": time,
            "info": info,
            "info_before": info_before,
            "header": header,
            "max_gap": max_gap,
            "decimal": decimal,
            "results": results,
            "action_timing": action_timing,
            "ends": ends,
            "clip_obs": clip_obs,
            "trust": trust,
        }
        arrays = read_log(source, options)
        if isinstance(arrays, Transitions):  # the source itself
            return arrays
        for note in arrays.notes:
            warnings.warn(note, LogWarning, stacklevel=2)
        return Transitions.from_arrays(arrays)

    @classmethod
    def join(cls, logs: Iterable[Transitions]) -> Transitions:
        """Concatenate logs of one system.

        Args:
            logs: One log or more. Named state columns are matched by name.

        Returns:
            A log of all their rows, in order, with episodes renumbered so that no two merge.

        Raises:
            DataError: If their states or actions differ in form, or only some have actions or rewards.
        """
        return Transitions.from_arrays(join(logs))

    def to_csv(self, path: PathLike) -> None:
        """Write a CSV file with one transition a row. Numbers read back exactly; a structured state is flattened.

        Args:
            path: Where to write.

        Raises:
            DataError: If the file cannot be written, or two keys of ``info`` would get the same column name.
        """
        write_csv(self, path)

    def to_minari(self, dataset_id: str, *, root: PathLike | None = None) -> Any:
        """Write a new Minari dataset. An episode that was still running is marked truncated.

        Args:
            dataset_id: A Minari id, such as ``"cartpole/random-v0"``.
            root: The folder of datasets. By default, Minari's own.

        Returns:
            The ``MinariDataset``.

        Raises:
            ArgumentError: If the id is malformed.
            DataError: If the dataset exists already, the log has no actions, or Minari is not installed.
        """
        return minari_export.write(self, dataset_id, root)


def _indices(rows: ArrayLike) -> np.ndarray:
    """Rows as an array. NumPy makes floats of an empty list, and those cannot index."""
    index = np.asarray(rows)
    return index if index.size else index.astype(int)
