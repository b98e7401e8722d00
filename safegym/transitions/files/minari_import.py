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

from safegym.errors import DataError, SafeGymError
from safegym.frames import Layout
from safegym.transitions import checks
from safegym.transitions.files.options import Options
from safegym.transitions.joining import join_info
from safegym.transitions.log import Transitions

NOTES = "safegym"
"""The key of the metadata under which an export keeps what Minari has no place for."""
STEP_KEYS = {"rewards": "rewards", "terminated": "terminations", "truncated": "truncations"}


@contextmanager
def reporting(action: str, remedy: str) -> Iterator[None]:
    """Minari, h5py and pyarrow raise errors of every kind, assertions included."""
    try:
        yield
    except SafeGymError:
        raise
    except ImportError as error:
        raise DataError(f'Cannot {action}: {error}. In safegym\'s checkout, run pip install ".[minari]".') from error
    except Exception as error:
        raise DataError(f"Cannot {action}: {error!r:.300}. {remedy}") from error


def default_root() -> Path:
    """Where Minari keeps datasets. Its own function for this creates the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def from_id(dataset_id: str, options: Options) -> Transitions:
    folder = default_root() / dataset_id
    if not folder.is_dir():
        raise DataError(
            f"The log {dataset_id} does not exist, as a path or as a Minari dataset in {default_root()}. "
            f"Check the name, or fetch the dataset with: minari download {dataset_id}"
        )
    return from_folder(folder, options)


def from_folder(folder: Path, options: Options) -> Transitions:
    data = next((place for place in (folder / "data", folder) if (place / "metadata.json").is_file()), None)
    if data is None:
        raise DataError(f"The folder {folder} is not a Minari dataset: it has no data/metadata.json. Give a log file.")
    with reporting(f"read the Minari dataset {folder}", "Copy or create it again."):
        from minari.dataset.minari_storage import MinariStorage

        metadata = MinariStorage.read_raw_metadata(data)
        if not options.trust and not {"observation_space", "action_space"} <= metadata.keys():
            raise DataError(
                f"The Minari dataset {folder} does not store its spaces, so Minari would run the code that its "
                "metadata names to find them. If you trust its source, give trust=True (--trust)."
            )
        storage = MinariStorage.read(data)
        return _convert(storage, storage.get_episodes(range(storage.total_episodes)))


def from_dataset(dataset: Any) -> Transitions:
    with reporting("read the Minari dataset", "Copy or create it again."):
        return _convert(dataset.storage, dataset.storage.get_episodes(dataset.episode_indices))


def _convert(storage: Any, episodes: Iterable[Mapping[str, Any]]) -> Transitions:
    notes = storage.metadata.get(NOTES, {})
    layout, action_layout = (
        Layout.of(storage.observation_space, notes.get("names", ())),
        Layout.of(storage.action_space),
    )
    parts, infos = [], []
    for episode in episodes:
        steps = len(episode["rewards"])
        _check(episode, layout, action_layout, steps)
        if steps:
            states = layout.flatten(episode["observations"])
            part = {"states": states[:-1], "actions": action_layout.flatten(episode["actions"])}
            part |= {"next_states": states[1:], "episode": np.full(steps, episode["id"])}
            parts.append(part | {name: np.reshape(episode[key], steps) for name, key in STEP_KEYS.items()})
            infos.append(_info(episode["infos"] or {}, steps))
    if not parts:
        raise DataError("The Minari dataset is empty. Collect at least one step.")
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if notes.get("rewards") is False and not columns["rewards"].any():
        del columns["rewards"]
    info = join_info(infos, [len(part["states"]) for part in parts])
    partial = notes.get("partial", ())
    return Transitions.from_columns(columns, info=info, layout=layout, action_layout=action_layout, partial=partial)


def _check(episode: Mapping[str, Any], layout: Layout, action_layout: Layout, steps: int) -> None:
    """Minari stores and loads an episode whatever the lengths of its parts."""
    where = f"Episode {episode['id']} of the Minari dataset"
    lengths = [(key, len(episode[key])) for key in STEP_KEYS.values()]
    for key, parts in ("actions", action_layout.fields), ("observations", layout.fields):
        lengths += [(key, len(reduce(getitem, part.path, episode[key]))) for part in parts]
    for key, length in lengths:
        if length != steps + (key == "observations"):
            raise DataError(
                f"{where} has {length} {key} for {steps} steps. An episode of n steps needs n + 1 observations, "
                "the final one included, and n of everything else. Mend or remove the episode."
            )


def _info(infos: Mapping[str, Any], steps: int) -> dict[str, np.ndarray]:
    """The entries that have a value for each step. Minari's collector puts the reset's info before them."""
    columns = {}
    for path, stored in checks.leaves(infos):
        values = np.asarray(stored)
        if values.ndim and len(values) in (steps, steps + 1):
            if values.dtype.kind in "OS" and isinstance(values.flat[0], bytes):
                values = np.strings.decode(values.astype(bytes), "utf-8")
            if values.dtype.kind in "biufU":
                columns["/".join(path)] = values[-steps:]
    return columns
