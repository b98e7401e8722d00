"""Several logs as one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from safegym.errors import DataError
from safegym.frames import Layout
from safegym.transitions.arrays import TransitionArrays
from safegym.transitions.episodes import runs


def join(given: Iterable[TransitionArrays]) -> TransitionArrays:
    """Concatenate logs. See ``Transitions.join``."""
    logs = list(given) if isinstance(given, Iterable) else []
    if not logs or not all(isinstance(log, TransitionArrays) for log in logs):
        raise DataError("Transitions.join takes a list of one or more logs. Load each with Transitions.load.")
    for name in "actions", "rewards":
        has = [getattr(log, name) is not None for log in logs]
        if any(has) and not all(has):
            raise DataError(
                f"Log {has.index(True)} has {name}, and log {has.index(False)} has none. "
                f"Add them to it, or set log.{name} = None on the others."
            )
    layout = _common_layout([log.layout for log in logs], "states")
    action_layouts = [log.action_layout for log in logs if log.action_layout and log.actions is not None]

    parts = [log.columns() for log in logs]
    partial: list[int] = []
    continued: list[int] = []
    offset = 0  # the first episode number that no earlier log has used
    for log, part in zip(logs, parts, strict=True):
        if log.layout.names not in ((), layout.names):
            order = [log.layout.names.index(name) for name in layout.names]
            part |= {name: part[name][:, order] for name in ("states", "next_states")}
        if any(other.episode is not None for other in logs):
            numbers, lacks_start, after_gap = _renumber_episodes(log)
            part["episode"] = numbers + offset
            partial += (lacks_start + offset).tolist()
            continued += (after_gap + offset).tolist()
            offset += int(max(numbers.max(), lacks_start.max(initial=0))) + 1
    return TransitionArrays.from_columns(
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]},
        info=join_info([log.info_columns() for log in logs], [len(log) for log in logs]),
        layout=layout,
        action_layout=_common_layout(action_layouts, "actions") if action_layouts else None,
        partial=partial,
        continued=continued,
        notes=[note for log in logs for note in log.notes],
    )


def _renumber_episodes(log: TransitionArrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Episode numbers from 0 for each row, those of the partial episodes, and those of the continued ones."""
    if log.episode is None:
        return *runs(log), np.zeros(0, int)
    labels = np.union1d(log.episode, np.array(log.partial, np.int64))  # a partial episode may have no row left
    return labels.searchsorted(log.episode), labels.searchsorted(log.partial), labels.searchsorted(log.continued)


def _common_layout(layouts: Sequence[Layout], what: str) -> Layout:
    """The most specific of these layouts, if they agree. A plain vector, as from a CSV file, fits any of its size."""

    def structure(layout: Layout) -> list[object] | None:
        plain = not layout.nested and len(layout.fields[0].shape) == 1 and not layout.discrete.any()
        return None if plain else [(part.path, part.shape, part.counts, part.first) for part in layout.fields]

    best = next((layout for layout in layouts if structure(layout)), layouts[0])
    names = next((layout.names for layout in layouts if layout.names), ())
    for index, layout in enumerate(layouts):
        if layout.size != best.size or structure(layout) not in (None, structure(best)):
            raise DataError(f"The {what} of log {index} are {layout}, and others are {best}. Join logs of one system.")
        if layout.names and set(layout.names) != set(names):
            raise DataError(
                f"The {what} of log {index} are named {layout.names}, and others {names}. Give them the same names."
            )
    return Layout(best.fields, names, best.space)


def join_info(parts: Sequence[Mapping[str, np.ndarray]], lengths: Sequence[int]) -> dict[str, np.ndarray]:
    """Concatenate the info of several parts of a log.

    Args:
        parts: For each part, its ``(length, ...)`` arrays by key.
        lengths: The number of rows of each part.

    Returns:
        One array for each key, with NaN, or empty text, in the rows of the parts that lack it.

    Raises:
        DataError: If a key's shape or type differs between parts.
    """
    joined = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        forms = {(part[key].shape[1:], part[key].dtype.kind == "U") for part in parts if key in part}
        if len(forms) > 1:
            raise DataError(f'info["{key}"] changes its shape or type from one part to the next. Remove or rename it.')
        shape, is_text = forms.pop()
        filler = "" if is_text else np.float32("nan")
        pieces = zip(parts, lengths, strict=True)
        joined[key] = np.concatenate([part[key] if key in part else np.full((n, *shape), filler) for part, n in pieces])
    return joined
