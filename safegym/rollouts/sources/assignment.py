"""Sets attributes of an unwrapped environment for one episode, and puts them back."""

from __future__ import annotations

import ast
import copy
import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from safegym.errors import ArgumentError, EnvError

EXACT = "env."
"""A key with this prefix sets that attribute and nothing else, even if the constructor has a keyword of that name."""
MUJOCO_SCALES = {
    "mass_scale": ("model.body_mass", "model.body_inertia"),
    "friction_scale": ("model.geom_friction", "model.pair_friction"),
}
"""Keys that multiply whole arrays of a MuJoCo model. Inertia scales with mass, as for a denser body of one shape."""
_CART_POLE_DERIVED: dict[str, Callable[[Any], Any]] = {
    "total_mass": lambda env: env.masspole + env.masscart,
    "polemass_length": lambda env: env.masspole * env.length,
}
"""What CartPole's constructor computes from its other attributes."""
CART_POLE_INPUTS = ("masscart", "masspole", "length")


class _Link(NamedTuple):
    """One step of a path such as ``model.body_mass[1]``: an attribute's name, or an index."""

    get: Callable[[Any, Any], Any]
    set: Callable[[Any, Any, Any], Any]
    key: Any


@lru_cache(1024)
def _path(key: str) -> tuple[_Link, ...]:
    """The links from the env to the attribute. Raises ``ArgumentError`` for anything but names and literal indices."""
    links = []
    try:
        node = ast.parse(EXACT + key.removeprefix(EXACT), mode="eval").body
        while not isinstance(node, ast.Name):
            if isinstance(node, ast.Subscript):
                links.append(_Link(operator.getitem, operator.setitem, _index(node.slice)))
            elif isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
                links.append(_Link(getattr, setattr, node.attr))
            else:
                raise ValueError(key)
            node = node.value
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ArgumentError(
            f"{key!r:.80} is not the name of a parameter. Write one such as gravity or model.body_mass[1]."
        ) from None
    return tuple(reversed(links))


def _index(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_index, node.elts))
    if isinstance(node, ast.Slice):
        return slice(*(None if end is None else ast.literal_eval(end) for end in (node.lower, node.upper, node.step)))
    return ast.literal_eval(node)


def owner_of(env: Any, key: str) -> tuple[Any, Any]:
    """The deepest object on the key's path that exists, and the name or index that is looked up in it next."""
    holder = env
    *leading, last = _path(key)
    for link in leading:
        try:
            holder = link.get(holder, link.key)
        except (AttributeError, LookupError, TypeError):
            return holder, link.key
    return holder, last.key


def read(env: Any, key: str) -> Any:
    """The attribute's value. Raises ``AttributeError``, ``LookupError`` or ``TypeError`` if there is none."""
    value = env
    for link in _path(key):
        value = link.get(value, link.key)
    return value


def _write(env: Any, key: str, value: Any) -> None:
    holder, _ = owner_of(env, key)
    last = _path(key)[-1]
    try:
        last.set(holder, last.key, value)
    except (AttributeError, TypeError, ValueError) as error:
        raise EnvError(f"{key} cannot be set to {value!r:.60}: {error}. Vary another attribute.") from error


def is_mujoco(env: Any) -> bool:
    """Whether the unwrapped env holds a MuJoCo ``model`` and its ``data``, as Gymnasium's and most others do."""
    return type(getattr(env, "model", None)).__name__ == "MjModel" and hasattr(env, "data")


def is_cart_pole(env: Any) -> bool:
    """Whether it is Gymnasium's plain or vector CartPole, or a subclass."""
    return any(cls.__module__ == "gymnasium.envs.classic_control.cartpole" for cls in type(env).__mro__)


def is_scale(env: Any, key: str) -> bool:
    """Whether the key is one of ``MUJOCO_SCALES``, and not an attribute of the env's own."""
    return key in MUJOCO_SCALES and is_mujoco(env) and not hasattr(env, key)


def assign(env: Any, values: Mapping[str, Any], undo: ExitStack) -> dict[str, Any]:
    """Set attributes, and bring up to date what CartPole and MuJoCo derive from them.

    Args:
        env: An unwrapped env.
        values: The new values by key.
        undo: Receives the calls that put every old value back.

    Returns:
        A copy of what each attribute that was written now holds, by its path.

    Raises:
        EnvError: If an attribute cannot be set.
    """
    held = {}

    def change(path: str, value: Any) -> None:
        old = read(env, path)
        old = old.copy() if isinstance(old, np.ndarray) else old  # a slice is a view
        _write(env, path, copy.copy(value))
        undo.callback(_write, env, path, old)
        held[path] = copy.copy(read(env, path))

    changes_model = is_mujoco(env) and any(is_scale(env, key) or key.startswith("model.") for key in values)
    if changes_model:
        undo.callback(_update_mujoco_constants, env)
    for key, value in values.items():
        if not is_scale(env, key):
            change(key, value)
    for key, value in values.items():
        for path in MUJOCO_SCALES[key] if is_scale(env, key) else ():
            change(f"{path}[:]", read(env, path) * value)
    if changes_model:
        _update_mujoco_constants(env)
    if is_cart_pole(env) and values.keys() & CART_POLE_INPUTS:
        for key in _CART_POLE_DERIVED.keys() - values.keys():
            change(key, _CART_POLE_DERIVED[key](env))
    return held


def _update_mujoco_constants(env: Any) -> None:
    """MuJoCo's compiler derives fields such as ``body_subtreemass``. Its manual asks for this call after a change."""
    import mujoco

    mujoco.mj_setConst(env.model, env.data)


def first_changed(env: Any, held: Mapping[str, Any]) -> str | None:
    """The path of an attribute that no longer holds what ``assign`` returned for it, if there is one."""
    for path, value in held.items():
        now = read(env, path)
        is_plain_data = isinstance(value, int | float | str | list | tuple | np.generic | np.ndarray)
        if is_plain_data and not np.array_equal(np.array(now, object), np.array(value, object)):
            return path
    return None
