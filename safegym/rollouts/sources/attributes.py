"""The attributes of an environment that a spec reads, such as ``env.vehicle.speed``. They travel in ``info``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from safegym.errors import SpecError
from safegym.specs.references import attribute_path


def read_attributes(names: Sequence[str], env: Any) -> dict[str, Any]:
    """Read the attributes that a spec names from the unwrapped env.

    Args:
        names: The names as the spec writes them, such as ``"env.vehicle.speed"``.
        env: A plain Gymnasium env.

    Returns:
        A copy of each value by its name, since the env may modify it in place at its next step.

    Raises:
        SpecError: If the env has no such attribute.
    """
    found = {}
    for name in names:
        value = env.unwrapped
        for look_up in attribute_path(name):
            try:
                value = look_up(value)
            except (AttributeError, LookupError, TypeError) as error:
                raise SpecError(
                    f"The spec reads the unknown name `{name}`: {error}. Name an attribute that the unwrapped env has "
                    "after its reset."
                ) from None
        found[name] = value if value is None or isinstance(value, str) else np.array(value)
    return found


class _ReadingReset:
    """Replaces a sub-env's ``reset`` during one step of a vector env, to read the attributes before an autoreset."""

    def __init__(self, names: Sequence[str], env: Any) -> None:
        self.names = names
        self.env = env
        self.reset = env.reset
        self.was_patched = "reset" in vars(env)
        self.found: dict[str, Any] | Exception | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            self.found = read_attributes(self.names, self.env)
        except Exception as error:  # a subprocess would die of it
            self.found = error
        return self.reset(*arguments, **keywords)


def watch_reset(names: Sequence[str], env: Any) -> None:
    """Call it before a step in which the vector env may reset this sub-env, and ``read_watched`` after that step."""
    env.reset = _ReadingReset(names, env)


def stop_watching(env: Any) -> _ReadingReset:
    """Give the sub-env its own ``reset`` back."""
    watch: _ReadingReset = vars(env).pop("reset")
    if watch.was_patched:
        env.reset = watch.reset
    return watch


def read_watched(env: Any) -> dict[str, Any]:
    """The attributes as the sub-env's step left them, whether or not a reset followed."""
    watch = stop_watching(env)
    if isinstance(watch.found, Exception):
        raise watch.found
    return read_attributes(watch.names, env) if watch.found is None else watch.found


def unreadable(names: Sequence[str], why: str) -> SpecError:
    """The error for a vector env whose attributes cannot be read. ``why`` completes "this vector env ..."."""
    return SpecError(
        f"The spec reads `{names[0]}`, and this vector env {why}. Give an id or a function that makes one plain env, "
        "or put the value in info."
    )
