"""A model's state as plain arrays, to keep its best checkpoints and to resume its training. No pickle is involved."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import torch

from safegym.policies.sb3.inputs import parts_of

Arrays = dict[str, np.ndarray]


def take(model: Any) -> Arrays:
    """The networks, their optimisers and the statistics of ``VecNormalize``, as a copy."""
    variables = {name: getattr(model, name) for name in _variable_names(model)}
    buffer = io.BytesIO()
    torch.save({"parameters": model.get_parameters(), "variables": variables}, buffer)
    arrays = {"torch": np.frombuffer(buffer.getvalue(), np.uint8)}
    for name, moments in _statistics(model).items():
        arrays |= {f"{name}/{part}": np.array(getattr(moments, part)) for part in ("mean", "var", "count")}
    return arrays


def restore(model: Any, arrays: Arrays) -> None:
    """Put back what ``take`` returned."""
    state = torch.load(io.BytesIO(arrays["torch"].tobytes()), map_location=model.device, weights_only=True)
    model.set_parameters(state["parameters"])
    for name, value in state["variables"].items():
        getattr(model, name).data = value.data
    for name, moments in _statistics(model).items():
        vars(moments).update({part: arrays[f"{name}/{part}"].copy()[()] for part in ("mean", "var", "count")})


def _variable_names(model: Any) -> list[str]:
    """Tensors that belong to no network, such as SAC's entropy coefficient."""
    return [name for name in model._get_torch_save_params()[1] if torch.is_tensor(getattr(model, name, None))]


def _statistics(model: Any) -> dict[str, Any]:
    normalizer = model.get_vec_normalize_env()
    if normalizer is None:
        return {}
    of_observations = parts_of(normalizer.obs_rms) if normalizer.norm_obs else {}
    return {"returns": normalizer.ret_rms, **{f"observations {key}": each for key, each in of_observations.items()}}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays whose names begin with ``prefix``, without it."""
    return {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    """The inverse of ``under``."""
    return {prefix + name: values for name, values in arrays.items()}
