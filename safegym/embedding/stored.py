"""The file of a model: its log, its seed and its method's settings. Loading fits it again."""

from __future__ import annotations

from typing import Any

import numpy as np

from safegym.embedding.classic import Classic, ClassicEstimator
from safegym.embedding.method import Estimator, Method
from safegym.embedding.residual import Residual, ResidualEstimator
from safegym.errors import ArgumentError, DataError
from safegym.storage.archive import Format
from safegym.storage.files import PathLike
from safegym.transitions import Transitions
from safegym.transitions.files import npz

FORMAT = Format("safegym model", 2)
METHODS: dict[str, type[Method]] = {"residual": Residual, "classic": Classic}
"""The methods, by their names in a file."""


def write(estimator: Estimator, path: PathLike) -> None:
    """Save what ``fit`` needs to give this model again."""
    header, arrays = npz.encode(estimator.log)
    FORMAT.save(path, {**_method_of(estimator), "seed": estimator.seed, **header}, arrays)


def _method_of(estimator: Estimator) -> dict[str, Any]:
    if isinstance(estimator, ClassicEstimator):
        settings = {"sigma": estimator.sigma, "regularization": estimator.regularization}
        return {"method": "classic", "settings": settings}
    if isinstance(estimator, ResidualEstimator) and not callable(estimator.kernel):
        return {"method": "residual", "settings": {"kernel": estimator.kernel}}
    raise ArgumentError(
        "The model holds your own kernel or method, and a model file holds no code. Save the log, and fit it again."
    )


def read(path: PathLike) -> tuple[Transitions, Method, int]:
    """The log, the method and the seed in a model file of any version. Raises ``DataError`` if it is damaged."""
    header, arrays = FORMAT.load(path)
    try:
        if header["version"] == 1:
            header, arrays = _from_version_1(header["model"], arrays)
        log = Transitions.from_arrays(npz.decode(header, arrays))
        method = METHODS[header["method"]](**header["settings"])
        seed = int(header["seed"])
    except npz.DECODING_ERRORS as error:
        raise DataError(f"The model {path} is damaged ({error!r}). Save or copy it again.") from error
    return log, method, seed


def _from_version_1(outline: Any, arrays: dict[str, np.ndarray]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Convert to the header and arrays of version 2. Version 1 stored the whole fitted model as a nested outline."""
    model = _resolve(outline, arrays)
    log = model["log"]
    info = dict(log.pop("info"))
    settings = {name: model[name] for name in ("sigma", "regularization") if name in model}
    header = {
        "method": "classic" if settings else "residual",
        "settings": settings or {"kernel": _kernel_of(model["dynamics"])},
        "seed": model["seed"],
        "layout": log.pop("layout"),
        "action_layout": log.pop("action_layout"),
        "info": list(info),
        "partial": log.pop("partial", ()),
        "continued": (),
    }
    return header, log | {f"info_{i}": values for i, values in enumerate(info.values())}


def _kernel_of(dynamics: dict[str, Any]) -> str | None:
    """Version 1 did not record ``kernel=``. Where all of its regressions had one kernel, the new fit keeps that."""
    bases = [mean["basis"] for residual_model in dynamics.get("motions", ()) for mean in residual_model["means"]]
    kernels = {basis["kernel"] if basis["centres"].size else "linear" for basis in bases}
    return kernels.pop() if len(kernels) == 1 else None


def _resolve(outline: Any, arrays: dict[str, np.ndarray]) -> Any:
    """A version 1 outline as plain lists and dicts, with the arrays in their places."""
    match outline:
        case list():
            return [_resolve(item, arrays) for item in outline]
        case {"array": name}:
            return arrays[name]
        case {"layout": layout}:
            return layout
        case {"parts": parts}:
            return {name: _resolve(part, arrays) for name, part in parts.items()}
    return outline
