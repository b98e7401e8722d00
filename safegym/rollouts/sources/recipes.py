"""What a certificate notes about an environment's id, to make it again."""

from __future__ import annotations

import ast
import json
import pkgutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gymnasium.envs.registration import EnvSpec

from safegym.errors import DataError
from safegym.rollouts.sources.description import show


def recipe_of(name: str | EnvSpec, kwargs: dict[str, Any], wrappers: Sequence[Any]) -> dict[str, Any]:
    """The arguments as JSON data. If one is an object, it is shown as text and ``id`` is None.

    JSON has no tuples, and no keys but text. Where that would change the arguments, ``literal`` spells them in Python.
    """
    pairs = [item if isinstance(item, tuple | list) else (item, {}) for item in wrappers]
    recipe = {"kwargs": kwargs, "wrappers": [[_import_path(wrapper), keywords] for wrapper, keywords in pairs]}
    try:
        data = json.loads(json.dumps(recipe, allow_nan=False))
        if data != recipe:
            data["literal"] = repr(recipe)
            arguments_of(data)
        return {"id": name if isinstance(name, str) else None, **data}
    except (TypeError, ValueError):
        return {"id": None, "kwargs": {key: show(key, value) for key, value in kwargs.items()}}


def _import_path(wrapper: Any) -> Any:
    """``module:Class`` for a class that another process can import. Anything else stays as it is."""
    if isinstance(wrapper, type) and wrapper.__module__ != "__main__":
        path = f"{wrapper.__module__}:{wrapper.__qualname__}"
        with suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(path) is wrapper:
                return path
    return wrapper


def arguments_of(recipe: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The keywords and the wrappers that a recipe records."""
    try:
        exact = ast.literal_eval(recipe["literal"]) if "literal" in recipe else recipe
        return exact.get("kwargs") or {}, exact.get("wrappers", [])
    except (ValueError, TypeError, SyntaxError, AttributeError, RecursionError, MemoryError) as error:
        raise DataError("The environment's arguments are not plain values. Pass env= again.") from error
