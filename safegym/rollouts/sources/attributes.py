"""The attributes of an environment that a spec reads, such as ``env.vehicle.speed``. They travel in ``info``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from safegym.errors import SpecError


def read_attributes(names: Sequence[str], env: Any) -> dict[str, Any]:
    """A copy of each named attribute of the unwrapped env, which may change it in place at its next step.

    Raises:
        SpecError: If the env has no such attribute.
    """
    found = {}
    for name in names:
        value = env.unwrapped
        for part in name.split(".")[1:]:
            try:
                value = getattr(value, part)
            except AttributeError as error:
                raise SpecError(
                    f"The spec reads the unknown name `{name}`: {error}. Name an attribute that the unwrapped env has "
                    "after its reset."
                ) from None
        found[name] = value if value is None or isinstance(value, str) else np.array(value)
    return found


def unreadable(names: Sequence[str], why: str) -> SpecError:
    return SpecError(
        f"The spec reads `{names[0]}`, and this vector env {why}. Give an id or a function that makes one plain env, "
        "or put the value in info."
    )
