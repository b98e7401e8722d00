"""Reading Minari datasets, through Minari's own storage classes. Nothing is downloaded."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from safegym.errors import DataError, SafeGymError
from safegym.frames import Layout
from safegym.transitions import checks
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.files.builder import LogBuilder
from safegym.transitions.files.minari_spaces import leave_out, numeric_part, paths_of_text
from safegym.transitions.files.options import LoadOptions
from safegym.transitions.joining import join_info

METADATA_KEY = "safegym"
"""The key of the metadata under which an export keeps what Minari has no place for."""
STEP_KEYS = {"rewards": "rewards", "terminated": "terminations", "truncated": "truncations"}


@contextmanager
def as_data_errors(action: str, remedy: str) -> Iterator[None]:
    """Turn any error of Minari, h5py or pyarrow into a ``DataError``. They raise every kind, assertions included."""
    try:
        yield
    except SafeGymError:
        raise
    except ImportError as error:
        missing = "pyarrow" if "arrow" in str(error) else '".[minari]"'  # only datasets in Arrow format need it
        raise DataError(f"Cannot {action}: {error}. In safegym's checkout, run pip install {missing}.") from error
    except Exception as error:
        raise DataError(f"Cannot {action}: {error!r:.300}. {remedy}") from error


def default_root() -> Path:
    """Where Minari keeps datasets. Its own function for this creates the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def from_id(dataset_id: str, options: LoadOptions) -> TransitionArrays:
    """Read a dataset that is already in Minari's local folder."""
    folder = default_root() / dataset_id
    if not folder.is_dir():
        raise DataError(
            f"The log {dataset_id} does not exist, as a path or as a Minari dataset in {default_root()}. "
            f"Check the name, or fetch the dataset with: minari download {dataset_id}"
        )
    return from_folder(folder, options)


def from_folder(folder: Path, options: LoadOptions) -> TransitionArrays:
    """Read a dataset from its folder, or from the ``data`` folder inside it."""
    data = next((place for place in (folder / "data", folder) if (place / "metadata.json").is_file()), None)
    if data is None:
        raise DataError(f"The folder {folder} is not a Minari dataset: it has no data/metadata.json. Give a log file.")
    with as_data_errors(f"read the Minari dataset {folder}", "Copy or create it again."):
        from minari.dataset.minari_storage import MinariStorage

        metadata = MinariStorage.read_raw_metadata(data)
        if not options.trust and not {"observation_space", "action_space"} <= metadata.keys():
            raise DataError(
                f"The Minari dataset {folder} does not store its spaces, so Minari would run the code that its "
                "metadata names to find them. If you trust its source, give trust=True (--trust)."
            )
        storage = MinariStorage.read(data)
        return _convert(storage, storage.get_episodes(range(storage.total_episodes)), options)


def from_dataset(dataset: Any, options: LoadOptions) -> TransitionArrays:
    """Read the episodes that an open ``MinariDataset`` selects."""
    with as_data_errors("read the Minari dataset", "Copy or create it again."):
        return _convert(dataset.storage, dataset.storage.get_episodes(dataset.episode_indices), options)


def _convert(storage: Any, episodes: Iterable[Mapping[str, Any]], options: LoadOptions) -> TransitionArrays:
    """Concatenate Minari's episodes, each of n steps and n + 1 observations, into one log."""
    exported = storage.metadata.get(METADATA_KEY, {})
    whole_spaces = {"observations": storage.observation_space, "actions": storage.action_space}
    observation_space = numeric_part(_selected(storage.observation_space, options.names("states")))
    action_space = numeric_part(storage.action_space)
    if observation_space is None:
        raise DataError("The Minari dataset's observations are all text, and a log needs numbers. Encode them first.")
    layout = Layout.of(observation_space, exported.get("names", ()) if options.states is None else ())
    layouts = {"observations": layout}
    if action_space is not None:
        layouts["actions"] = Layout.of(action_space)

    parts = []
    infos = []
    with_reset: set[str] = set()  # keys of info that begin with the reset's entry
    for stored in episodes:
        episode = {**stored, **{key: leave_out(whole_spaces[key], stored[key]) for key in layouts}}
        steps = len(episode["rewards"])
        _check_lengths(episode, layouts, steps)
        if steps:
            parts.append(_episode_columns(episode, layouts, steps))
            info = _info(episode["infos"] or {}, steps)
            with_reset |= {key for key, values in info.items() if len(values) > steps}
            infos.append({key: values[-steps:] for key, values in info.items()})
    if not parts:
        raise DataError("The Minari dataset is empty. Collect at least one step.")

    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if exported.get("rewards") is False and not columns["rewards"].any():
        del columns["rewards"]
    builder = LogBuilder(columns, join_info(infos, [len(part["states"]) for part in parts]))
    builder.align_info(options.names("info_before"), known_after=with_reset)
    text = [path for key, space in whole_spaces.items() for path in paths_of_text(space, key)]
    if text:
        builder.notes.append(f"A log holds numbers, so the text of the Minari dataset was left out: {', '.join(text)}.")
    return builder.build(layout=layout, action_layout=layouts.get("actions"), partial=exported.get("partial", ()))


def _selected(space: spaces.Space[Any], keys: list[str] | None) -> spaces.Space[Any]:
    """The part of a Dict space that the option ``states`` names."""
    if keys is None:
        return space
    known = list(space.keys()) if isinstance(space, spaces.Dict) else []
    if not isinstance(space, spaces.Dict) or not keys or not set(keys) <= set(known):
        raise DataError(
            f"states= names {keys}, and the observations have the keys {known}. Use those, or leave it out."
        )
    return spaces.Dict([(key, part) for key, part in space.items() if key in keys])


def _episode_columns(episode: Mapping[str, Any], layouts: Mapping[str, Layout], steps: int) -> dict[str, np.ndarray]:
    states = layouts["observations"].flatten(episode["observations"])
    columns = {"states": states[:-1], "next_states": states[1:], "episode": np.full(steps, episode["id"])}
    if "actions" in layouts:
        columns["actions"] = layouts["actions"].flatten(episode["actions"])
    return columns | {name: np.reshape(episode[key], steps) for name, key in STEP_KEYS.items()}


def _check_lengths(episode: Mapping[str, Any], layouts: Mapping[str, Layout], steps: int) -> None:
    """Minari stores and loads an episode whatever the lengths of its parts."""
    where = f"Episode {episode['id']} of the Minari dataset"
    lengths = [(key, len(episode[key])) for key in STEP_KEYS.values()]
    for key, layout in layouts.items():
        lengths += [(key, len(reduce(getitem, part.path, episode[key]))) for part in layout.fields]
    for key, length in lengths:
        expected = steps + 1 if key == "observations" else steps
        if length != expected:
            raise DataError(
                f"{where} has {length} {key} for {steps} steps. An episode of n steps needs n + 1 observations, "
                "the final one included, and n of everything else. Fix or remove the episode."
            )


def _info(infos: Mapping[str, Any], steps: int) -> dict[str, np.ndarray]:
    """The entries that have a value for each step, and before them the reset's, where Minari's collector wrote them."""
    columns = {}
    for path, stored in checks.leaves(infos):
        values = np.asarray(stored)
        if values.ndim and len(values) in (steps, steps + 1):
            if values.dtype.kind in "OS" and isinstance(values.flat[0], bytes):
                values = np.strings.decode(values.astype(bytes), "utf-8")
            if values.dtype.kind in "biufU":
                columns["/".join(path)] = values
    return columns
