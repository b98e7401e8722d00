"""What a certificate notes about an environment, to make it again and to tell whether it has changed."""

from __future__ import annotations

import ast
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.envs.registration import EnvSpec

from safegym.envs.single import SystemEnv
from safegym.errors import DataError
from safegym.frames.layers import layers


def recipe_of(name: str | EnvSpec, kwargs: dict[str, Any], wrappers: Sequence[Any]) -> dict[str, Any]:
    """The arguments as JSON data. If one is an object, it is shown as text and ``id`` is None.

    JSON has no tuples, and no keys but text. Where that would change the arguments, ``literal`` spells them in Python.
    """
    recipe = {"kwargs": kwargs, "wrappers": [list(w) if isinstance(w, tuple | list) else [w, {}] for w in wrappers]}
    try:
        data = json.loads(json.dumps(recipe, allow_nan=False))
        if data != recipe:
            data["literal"] = repr(recipe)
            arguments_of(data)
        return {"id": name if isinstance(name, str) else None, **data}
    except (TypeError, ValueError):
        return {"id": None, "kwargs": {key: f"{value!r:.200}" for key, value in kwargs.items()}}


def arguments_of(recipe: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The keywords and the wrappers that a recipe records."""
    try:
        exact = ast.literal_eval(recipe["literal"]) if "literal" in recipe else recipe
        return exact.get("kwargs") or {}, exact.get("wrappers", [])
    except (ValueError, TypeError, SyntaxError, AttributeError, RecursionError, MemoryError) as error:
        raise DataError("The environment's arguments are not plain values. Pass env= again.") from error


def settings_of(env: Any) -> str:
    """Attributes named after a constructor's arguments. Others may hold what an episode or a clock left there."""
    found = []
    for layer in layers(env):
        holder = layer.system if isinstance(layer, SystemEnv) else layer
        for name in inspect.signature(type(holder).__init__).parameters:
            value = vars(holder).get(name, vars(holder).get(f"_{name}"))
            if isinstance(value, str | int | float) and name != "render_mode":
                found.append(f"{name}={value!r}")
    return ", ".join(found)
