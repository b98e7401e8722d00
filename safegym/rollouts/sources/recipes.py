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
    """Record how an environment was made from its id.

    Args:
        name: The id, or an ``EnvSpec``.
        kwargs: The keyword arguments of ``gymnasium.make``.
        wrappers: The wrappers, as ``open_env`` takes them.

    Returns:
        JSON data with ``id``, ``kwargs`` and ``wrappers``. Where JSON would change an argument, such as a tuple or an
        integer key, ``literal`` also holds them as Python text. If an argument is any other object, ``id`` is ``None``
        and the ``kwargs`` are only text to show.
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
    """Read the arguments back from a recipe, without running any code from it.

    Args:
        recipe: What ``recipe_of`` returned, as stored in a certificate's ``env``.

    Returns:
        The ``env_kwargs`` and the ``wrappers`` for ``open_env``.

    Raises:
        DataError: If its ``literal`` is not a plain Python value.
    """
    try:
        exact = ast.literal_eval(recipe["literal"]) if "literal" in recipe else recipe
        return exact.get("kwargs") or {}, exact.get("wrappers", [])
    except (ValueError, TypeError, SyntaxError, AttributeError, RecursionError, MemoryError) as error:
        raise DataError("The environment's arguments are not plain values. Pass env= again.") from error
