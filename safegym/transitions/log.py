"""A log of transitions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safegym.errors import ArgumentError
from safegym.frames import Frame, InfoColumns, Layout
from safegym.storage.files import PathLike
from safegym.transitions import checks

Batch = ArrayLike | Mapping[str, Any]
BEFORE = "info_before/"
"""In the argument ``info`` and in files, the prefix of the keys that go to ``Transitions.info_before``."""


class LogWarning(UserWarning):
    """Reading a log split, moved or left out a part of it."""


class Transitions:
    """n transitions: ``states`` and ``next_states`` ``(n, d)``, ``actions`` ``(n, m)`` or ``None``.

    ``rewards`` and ``episode`` are ``(n,)`` or ``None``; ``terminated`` and ``truncated`` are ``(n,)`` booleans.
    ``info`` maps a key to its values, batch first; a nested key is ``"outer/inner"`` and NaN marks a step without it.
    The rows of one episode are in order of time. ``partial`` numbers the episodes whose first steps are missing.
    ``continued`` numbers those of them that follow a gap in another episode, and so are no episodes of their own.

    ``info_before`` holds, for the keys that the source recorded before each step, their values at ``states``. For
    these keys a NaN in ``info`` is a value that the source does not hold. ``notes`` say how the source was read.

    States and actions are finite, with one exception: a terminated row keeps a next state that is not finite, and
    then may have a NaN reward. ``diverged`` marks such rows. They fail every spec, and dropping them would hide that.

    The arrays are copied, unless ``copy=False`` hands them over.
    """

    def __init__(
        self,
        states: Batch,
        actions: Batch | None,
        next_states: Batch,
        *,
        rewards: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        episode: ArrayLike | None = None,
        info: Mapping[str, ArrayLike] | None = None,
        names: Sequence[str] = (),
        layout: Layout | None = None,
        action_layout: Layout | None = None,
        partial: Iterable[int] = (),
        continued: Iterable[int] = (),
        notes: Iterable[str] = (),
        copy: bool = True,
    ) -> None:
        self.states, layout = checks.table(states, "states", layout, copy=copy)
        self.layout, count = checks.named(layout, names), len(self.states)
        next_states, _ = checks.table(next_states, "next_states", layout, copy=copy)
        self.next_states = checks.same_length(next_states, "next_states", count)
        self.actions: np.ndarray | None = None
        self.action_layout: Layout | None = None
        if actions is not None:
            actions, self.action_layout = checks.table(actions, "actions", action_layout, copy=copy)
            self.actions = checks.same_length(actions, "actions", count)
        self.rewards: np.ndarray | None = None
        if rewards is not None:
            self.rewards = checks.column(checks.numbers(rewards, "rewards", copy=False), "rewards", count).astype(float)
        self.terminated = checks.flags(terminated, "terminated", count)
        self.truncated = checks.flags(truncated, "truncated", count)
        self.episode = None if episode is None else checks.episode_numbers(episode, count)
        given = checks.info_columns({} if info is None else info, count, copy=copy)
        self.info = {key: values for key, values in given.items() if not key.startswith(BEFORE)}
        self.info_before = {key.removeprefix(BEFORE): given[key] for key in given if key.startswith(BEFORE)}
        self.continued = tuple(sorted({int(number) for number in continued}))
        self.partial = tuple(sorted({int(number) for number in (*partial, *self.continued)}))
        self.notes = tuple(dict.fromkeys(map(str, notes)))
        self.diverged = checks.not_finite(self.next_states)
        self._check_finite()

    def _check_finite(self) -> None:
        names = self.layout.names
        remedy = " If the system diverged there, mark the row terminated: it then counts as a failure."
        checks.refuse(checks.not_finite(self.states), self.states, "states", names)
        checks.refuse(self.diverged & ~self.terminated, self.next_states, "next_states", names, remedy)
        if self.actions is not None:
            checks.refuse(checks.not_finite(self.actions), self.actions, "actions")
        if self.rewards is not None:
            checks.refuse(np.isnan(self.rewards) & ~self.diverged, self.rewards, "rewards")

    def __len__(self) -> int:
        return len(self.states)

    def __repr__(self) -> str:
        names = self.layout.names
        listed = f" [{', '.join(names[:8])}{', ...' * (len(names) > 8)}]" if names else ""
        size = f"{len(self):,} steps"
        if self.episode is not None:
            size += f" in {len(np.unique(self.episode)):,} episodes"
        ends = {"terminated": self.terminated, "truncated": self.truncated, "diverged": self.diverged}
        parts = [size, f"states {self.layout}{listed}", f"actions {self.action_layout}"]
        parts += [f"{rows.sum():,} {name}" for name, rows in ends.items() if rows.any()]
        if self.info:
            parts.append(f"info {list(self.info)}")
        return "\n".join([f"Transitions({', '.join(parts)})", *(f"  Note: {note}" for note in self.notes)])

    def arrivals(self, rows: np.ndarray, step: int = 1) -> Frame:
        """The next states of the rows with these indices, with what their steps returned."""
        columns: dict[str, Any] = dict(self.info)
        for key, values in self.info.items():
            if values.dtype.kind == "f" and values.ndim == 1 and key not in self.info_before:
                columns[f"_{key}"] = ~np.isnan(values)
        reward = None if self.rewards is None else self.rewards[rows]
        ends = self.terminated[rows], self.truncated[rows]
        info = InfoColumns(columns, rows, typed=True)
        action = None if self.actions is None else self.actions[rows]
        return Frame(self.next_states[rows], self.layout, step, reward, *ends, info, action)

    def columns(self) -> dict[str, np.ndarray]:
        """The arrays that the log has, apart from ``info``, by the name of their argument."""
        names = "states", "actions", "next_states", "rewards", "terminated", "truncated", "episode"
        return {name: values for name in names if (values := getattr(self, name)) is not None}

    def info_columns(self) -> dict[str, np.ndarray]:
        """``info`` and ``info_before`` together, as the argument ``info`` takes them."""
        return self.info | {BEFORE + key: values for key, values in self.info_before.items()}

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any], **options: Any) -> Transitions:
        """The inverse of ``columns``. It takes over the arrays."""
        return cls(**{"actions": None, **columns, **options, "copy": False})

    def take(self, rows: ArrayLike | slice) -> Transitions:
        """A new log of some rows, given as indices, a mask or a slice."""
        try:
            index = np.atleast_1d(np.arange(len(self))[rows if isinstance(rows, slice) else _indices(rows)])
        except IndexError as error:
            raise ArgumentError(f"Cannot take those rows of {len(self):,}: {error}. Give indices or a mask.") from error
        partial: Iterable[int] = ()
        if self.episode is not None:
            numbers, first = np.unique(self.episode, return_index=True)
            cut = ~np.isin(first, index) | np.isin(numbers, self.partial)
            partial = numbers[cut & np.isin(numbers, self.episode[index])].tolist()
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
        """The rows of each episode, in order of time; episodes come in the order in which they began.

        Each step must start where the last one ended, and none may follow a termination or a truncation. Without
        episode numbers, those ends divide the rows. An episode in ``partial`` is left out. One whose last row is
        neither terminated nor truncated is kept: it was still running when the log stopped.
        """
        from safegym.transitions.episodes import split

        return split(self)

    def save(self, path: PathLike) -> None:
        """Write a versioned ``.npz`` that holds no pickle."""
        from safegym.transitions.files import npz

        npz.write(self, path)

    @classmethod
    def load(cls, source: Any, **options: Any) -> Transitions:
        """Read our ``.npz``, a D4RL-style ``.npz``, a CSV or Parquet file, a Minari dataset or an SB3 replay buffer.

        ``source`` is a path, a local Minari id, a ``MinariDataset``, a ``ReplayBuffer`` or an off-policy model.
        The options are the fields of ``safegym.transitions.files.options.Options``. One that is ``None`` is not given.

        Whatever reading changed, split or left out is in the log's ``notes``, and is given as a ``LogWarning``.
        """
        from safegym.transitions.files.loading import load

        return load(source, options)

    @classmethod
    def join(cls, logs: Iterable[Transitions]) -> Transitions:
        """One log of all these logs' rows, in order, with episodes numbered afresh so that no two merge."""
        from safegym.transitions.joining import join

        return join(logs)

    def to_csv(self, path: PathLike) -> None:
        """Write one transition a row. Numbers read back exactly; a structured state is written flat."""
        from safegym.transitions.files.csv.writing import write_csv

        write_csv(self, path)

    def to_minari(self, dataset_id: str, *, root: PathLike | None = None) -> Any:
        """Write a new Minari dataset under ``root``, by default Minari's own folder, and return it."""
        from safegym.transitions.files import minari_export

        return minari_export.write(self, dataset_id, root)


def _indices(rows: ArrayLike) -> np.ndarray:
    index = np.asarray(rows)
    return index if index.size else index.astype(int)
