"""An MDP as a versioned ``.npz`` archive, the one format that holds all of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from safegym.errors import DataError
from safegym.mdp.grid import Grid
from safegym.mdp.toy_text import Outcomes
from safegym.mdp.valuations import Valuations
from safegym.storage.archive import Format
from safegym.storage.files import PathLike

STORED_MDP = Format("safegym mdp", 1)
_ARRAYS = "unsafe", "goal", "terminal", "available", "cost", "initial"
_MATRICES = "P", "unsafe_transitions"
_MATRIX_PARTS = "data", "indices", "indptr", "shape"
_OUTCOME_PARTS = "row", "next_state", "probability", "reward", "terminated", "initial"


def write_npz(path: PathLike, arguments: Mapping[str, Any], source: Outcomes | None) -> None:
    """Save the keyword ``arguments`` of an ``MDP``, and the table of the environment that it was read from."""
    arrays = {key: arguments[key] for key in _ARRAYS}
    for key in _MATRICES:
        if arguments[key] is not None:
            arrays |= {f"{key}/{part}": getattr(arguments[key], part) for part in _MATRIX_PARTS}
    if source is not None:
        arrays |= {f"source/{part}": getattr(source, part) for part in _OUTCOME_PARTS}
        arrays |= {f"source/info/{key}": values for key, values in source.info.items()}
    grid = arguments["grid"]
    reward = arguments["unsafe_reward"]
    header = {
        "action_names": list(map(str, arguments["action_names"])),
        "notes": list(arguments["notes"]),
        "unsafe_reward": None if reward is None else float(reward),
        "grid": grid and {"rows": grid.rows, "moves": grid.moves},
    }
    names = arguments["state_names"]
    if isinstance(names, Valuations):
        header["variables"] = names.variables
        arrays["valuations"] = names.packed
    else:
        header["state_names"] = None if names is None else list(map(str, names))
    STORED_MDP.save(path, header, {key: array for key, array in arrays.items() if array is not None})


def read_npz(path: PathLike) -> tuple[dict[str, Any], Outcomes | None]:
    """The inverse of ``write_npz``. Raises ``DataError`` if the file is damaged, or holds something else."""
    header, arrays = STORED_MDP.load(path)
    try:
        arguments: dict[str, Any] = {key: arrays[key] for key in ("unsafe", "goal", "terminal", "available")}
        arguments |= {key: arrays.get(key) for key in ("cost", "initial")}
        arguments |= {key: header[key] for key in ("action_names", "notes", "unsafe_reward")}
        arguments["P"] = _matrix(arrays, "P")
        if "unsafe_transitions/data" in arrays:
            arguments["unsafe_transitions"] = _matrix(arrays, "unsafe_transitions")
        if grid := header["grid"]:
            arguments["grid"] = Grid(tuple(grid["rows"]), tuple(grid["moves"]))
        if "variables" in header:
            arguments["state_names"] = Valuations(arrays["valuations"], header["variables"])
        elif header["state_names"] is not None:
            arguments["state_names"] = tuple(header["state_names"])
        return arguments, _source(arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged: {error!r}. Save or copy it again.") from None


def _matrix(arrays: Mapping[str, np.ndarray], key: str) -> sparse.csr_array:
    data, indices, indptr, shape = (arrays[f"{key}/{part}"] for part in _MATRIX_PARTS)
    matrix = sparse.csr_array((data, indices, indptr), shape=tuple(shape))
    matrix.check_format()  # an index out of range would crash SciPy's loops
    return matrix


def _source(arrays: Mapping[str, np.ndarray]) -> Outcomes | None:
    if "source/row" not in arrays:
        return None
    parts: dict[str, Any] = {part: arrays.get(f"source/{part}") for part in _OUTCOME_PARTS}
    prefix = "source/info/"
    info = {key.removeprefix(prefix): values for key, values in arrays.items() if key.startswith(prefix)}
    return Outcomes(**parts, info=info)
