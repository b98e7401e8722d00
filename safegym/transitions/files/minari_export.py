"""Writing a log as a Minari dataset."""

from __future__ import annotations

import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import ArgumentError, DataError
from safegym.frames import Field, Layout
from safegym.storage.files import PathLike
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.episodes import runs
from safegym.transitions.files.minari_import import METADATA_KEY, as_data_errors, default_root


def write(log: TransitionArrays, dataset_id: str, root: PathLike | None) -> Any:
    """Write the dataset into a temporary folder, and rename it once complete. See ``Transitions.to_minari``."""
    if not isinstance(dataset_id, str) or not re.fullmatch(r"([-\w]{2,}/)*[-\w]+-v\d+", dataset_id):
        raise ArgumentError(f'{dataset_id!r} is not a Minari id. Give one such as "cartpole/random-v0".')
    if log.actions is None or log.action_layout is None:
        raise DataError("Minari needs actions, and the log has none. Write it with to_csv or save instead.")
    folder = (default_root() if root is None else Path(root).expanduser()) / dataset_id
    if folder.exists():
        raise DataError(f"The Minari dataset {folder} already exists. Give a new name or version.")
    numbers, partial = runs(log)
    temporary = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.tmp")
    with as_data_errors(f"write the Minari dataset {folder}", "Nothing was written; try another place."):
        import minari
        from minari.dataset.minari_storage import MinariStorage

        try:
            temporary.mkdir(parents=True)
            storage = MinariStorage.new(
                temporary / "data",
                _space(log.layout),
                _space(log.action_layout),
                data_format="hdf5",
                jpeg_encoding=False,
            )
            notes = {"names": log.layout.names, "partial": partial.tolist(), "rewards": log.rewards is not None}
            storage.update_metadata(
                {"dataset_id": dataset_id, "minari_version": minari.__version__, METADATA_KEY: notes}
            )
            storage.update_episodes(_episodes(log, log.actions, log.action_layout, numbers))
            temporary.rename(folder)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        return minari.MinariDataset(folder / "data")


def _episodes(log: TransitionArrays, actions: np.ndarray, action_layout: Layout, numbers: np.ndarray) -> Iterator[Any]:
    """Minari stores each state once, so an episode is cut wherever a step does not start where the last ended."""
    from minari.data_collector import EpisodeBuffer

    order = np.argsort(numbers, kind="stable")
    for number, rows in enumerate(np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)):
        truncated = log.truncated[rows]
        truncated[-1] |= not log.terminated[rows[-1]]  # as Minari's own collector closes an episode
        states = np.concatenate([log.states[rows[:1]], log.next_states[rows]])
        if log.layout.discrete.any() and log.diverged[rows[-1]]:
            raise DataError(f"Row {rows[-1]} has a NaN state, which a discrete space cannot hold. Use save instead.")
        yield EpisodeBuffer(
            id=number,
            observations=log.layout.unflatten(states),
            actions=action_layout.unflatten(actions[rows]),
            rewards=np.zeros(len(rows)) if log.rewards is None else log.rewards[rows],
            terminations=log.terminated[rows],
            truncations=truncated,
            infos={key: _with_reset(values[rows]) for key, values in log.info_columns().items()},
        )


def _with_reset(values: np.ndarray) -> Any:
    """Minari's infos begin with that of the reset, which a log does not keep."""
    filler = np.full_like(values[:1], {"f": np.nan, "U": ""}.get(values.dtype.kind, 0))
    values = np.concatenate([filler, values])
    return values.tolist() if values.dtype.kind == "U" else values


def _space(layout: Layout) -> spaces.Space[Any]:
    """The layout's space; for a stored log, which has no bounds, the widest one that fits."""

    def nest(parts: list[Field], depth: int) -> spaces.Space[Any]:
        if len(parts[0].path) == depth:
            return _leaf_space(parts[0])
        keys = dict.fromkeys(part.path[depth] for part in parts)
        children = [(key, nest([part for part in parts if part.path[depth] == key], depth + 1)) for key in keys]
        if isinstance(children[0][0], str):
            return spaces.Dict([(str(key), child) for key, child in children])
        return spaces.Tuple(child for _, child in children)

    return nest(list(layout.fields), 0) if layout.space is None else layout.space


def _leaf_space(part: Field) -> spaces.Space[Any]:
    """The widest Box, Discrete, MultiBinary or MultiDiscrete space that holds one field of a layout."""
    dtype = np.dtype(part.dtype)
    if part.counts is None or part.first is None:
        if dtype.kind == "b":
            return spaces.Box(0, 1, part.shape, dtype.type)
        if dtype.kind in "iu":
            return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, part.shape, dtype.type)
        return spaces.Box(-np.inf, np.inf, part.shape, dtype.type)
    if not part.shape:
        return spaces.Discrete(part.counts[0], start=part.first[0])
    if dtype == np.int8 and set(part.counts) == {2} and not any(part.first):
        return spaces.MultiBinary(part.shape if len(part.shape) > 1 else part.size)
    counts = np.reshape(part.counts, part.shape)
    first = np.reshape(part.first, part.shape)
    return spaces.MultiDiscrete(counts, dtype.type, start=first)
