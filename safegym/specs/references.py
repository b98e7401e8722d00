"""The values that a condition reads from a frame: ``x[0]``, a state's name, ``reward``, ``info["key"]``."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from safegym.errors import SpecError
from safegym.frames import Frame, Layout
from safegym.specs.scope import Scope
from safegym.specs.sets import MissingValue
from safegym.spelling import spelled

_MAX_NAMES_SHOWN = 20
"""Of the state's columns, in the message for an unknown name."""


class NeedsTransition(Exception):
    """Raised on reading a value that only a transition gives, such as ``reward`` at x_0. The test is then skipped."""

    def __init__(self, present: np.ndarray | None = None) -> None:
        self.present = present
        """``(n,)`` booleans: the rows whose reset gave it all the same."""

    def rows_left(self, count: int) -> np.ndarray:
        """The indices of the rows, out of ``count``, that have the value. Empty if a retry would raise again."""
        rows = np.flatnonzero([] if self.present is None else self.present)
        return rows if len(rows) < count else rows[:0]


@dataclass(frozen=True)
class Reference:
    """One value that a condition reads. Calling it on a frame gives that value.

    Attributes:
        root: The name that it starts from: ``"x"``, a column's name, ``"reward"``, ``"info"``, ``"total"``, and so on.
        keys: The indices and keys that follow the name. ``x[0, 1]`` has the one key ``(0, 1)``.
        text: As it was written, for messages.
    """

    root: str
    keys: tuple[Any, ...]
    text: str
    default: Any = None
    """From ``info.get(key, default)``."""

    @classmethod
    def parse(cls, node: ast.expr) -> Reference:
        """Read a name with any indices, or ``info.get(key, default)``.

        Raises:
            SpecError: If the node is anything else.
        """
        text = ast.unparse(node)
        default = None
        keys: list[Any] = []
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "get":
            if not 1 <= len(node.args) <= 2 or node.keywords:
                raise SpecError(f'`{text}` takes a key and a default, such as info.get("cost", 0).')
            keys = [_literal(node.args[0])]
            default = _literal(node.args[1]) if node.args[1:] else 0
            node = node.func.value
        while isinstance(node, ast.Subscript):
            indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            group = tuple(map(_index, indices))
            keys = [group if len(group) > 1 else group[0], *keys]
            node = node.value
        if not isinstance(node, ast.Name) or (default is not None and node.id != "info"):
            raise SpecError(
                f'A condition cannot hold `{text}`. It may use x[i], x["key"][i], the names of the state\'s columns, '
                'reward, terminated, info["key"], total(...), numbers, arithmetic and functions such as abs.'
            )
        if node.id == "info" and not (keys and isinstance(keys[0], str)):
            raise SpecError(f'`{text}` needs a key in quotes, such as info["cost"].')
        return cls(node.id, tuple(keys), text, default)

    @classmethod
    def parse_attribute(cls, node: ast.expr) -> Reference:
        """``env.a.b[0]``. The episode loop puts the attribute's value in ``info``, under the key ``"env.a.b"``."""
        attribute = node
        while isinstance(attribute, ast.Subscript) and not is_text(attribute.slice):
            attribute = attribute.value
        name = ast.unparse(attribute)
        text = ast.unparse(node)
        if not name.startswith("env."):
            raise _no_attribute(text)
        attribute_path(name)
        indexed = cls.parse(ast.parse(f"info[{name!r}]{text.removeprefix(name)}", mode="eval").body)
        return cls("info", indexed.keys, text)

    @property
    def is_attribute(self) -> bool:
        """Whether it was written as ``env.name``."""
        return self.root == "info" and self.text.startswith("env.")

    @property
    def info_path(self) -> tuple[str, ...]:
        """The nested keys that lead to its value in ``info``, without the indices that follow them."""
        return tuple(takewhile(lambda key: isinstance(key, str), self.keys))

    def __call__(self, frame: Frame) -> np.ndarray:
        """``(n, k)`` floats. Floats keep their precision, so that ``float32(0.1) <= 0.1``."""
        values = self._read(frame)
        if values.dtype.kind not in "biuf":
            raise SpecError(f'`{self.text}` is not a number. Compare text with ==, as in {self.text} == "word".')
        return values if values.dtype.kind == "f" else values.astype(float)

    def text_values(self, frame: Frame) -> np.ndarray:
        """``(n, k)`` strings, for a comparison with text."""
        values = self._read(frame)
        if values.dtype.kind != "U":
            raise SpecError(f"`{self.text}` is not text. Compare it with a number, without quotes.")
        return values

    def _read(self, frame: Frame) -> np.ndarray:
        values, keys = self._root(frame)
        for group in keys:
            axis = 1
            for key in group if isinstance(group, tuple) else [group]:
                values = self._descend(values, key, axis)
                if isinstance(key, slice):  # a slice keeps its axis, so the next index applies to the one after
                    axis += 1
        if isinstance(values, dict | tuple):
            if keys:
                raise SpecError(f"`{self.text}` has parts of its own. Name one of them.")
            values = frame.states
        if len(frame) and not values.size:
            raise SpecError(f"`{self.text}` is an empty list. Put a number in its place, such as its length.")
        return values.reshape(len(frame), values.size // max(len(frame), 1))

    def _root(self, frame: Frame) -> tuple[Any, tuple[Any, ...]]:
        """The batch of values that the name stands for, and the keys that are still to be applied to it."""
        layout = frame.layout
        root = self.root
        if root == "info":
            return self._info(frame), self.keys[len(self.info_path) :]
        if self.text.startswith(("total(", "prev(")):
            return self._recalled(frame), ()
        if root == "terminated":
            terminated = np.zeros(len(frame)) if frame.terminated is None else frame.terminated
            return terminated, self.keys
        if root == "reward" and frame.reward is not None:
            return frame.reward, self.keys
        if root == "reward":
            if frame.stepped:
                raise SpecError(f"The condition reads `{self.text}`, which the log does not hold. Log it too.")
            raise NeedsTransition
        if (name := self._state_name(layout)) is not None:
            return frame.states[:, layout.names.index(name)], ()
        if root == "x":
            structured = layout.nested or len(layout.fields[0].shape) > 1
            states = layout.unflatten(frame.states) if structured else frame.states
            return states, self.keys
        names = ", ".join([*layout.names[:_MAX_NAMES_SHOWN], "x", "reward", "terminated", "info"])
        hint = f" In a formula of safegym.Spec, `{root}` has a meaning." if root in ("step", "action") else ""
        raise SpecError(f"The condition uses the unknown name `{self.text}`. Use one of: {names}.{hint}")

    def _recalled(self, frame: Frame) -> np.ndarray:
        """The value of a ``total(...)`` or a ``prev(...)``, which the monitor has put in the frame."""
        recalled = frame.recalled.get(f"{self.root}({self.keys[0]})") if isinstance(frame, Scope) else None
        if recalled is None:
            if frame.stepped and not isinstance(frame, Scope):
                raise SpecError(f"`{self.text}` depends on earlier steps, so it takes the spec's monitor to judge it.")
            raise NeedsTransition
        if recalled.present is not None and not recalled.present.all():
            raise NeedsTransition(recalled.present)
        return recalled.values

    def _state_name(self, layout: Layout) -> str | None:
        """The column of the state that it names, if any. Spelling may vary, unless that could hide ``x`` or a key of
        it.
        """
        named = self.root == "x" and len(self.keys) == 1 and isinstance(self.keys[0], str)
        if self.keys and not named:
            return None
        name = self.keys[0] if named else self.root
        if name in layout.names:
            return str(name)
        if self.root == "x" and (layout.nested or not named):
            return None
        return spelled(name, layout.names)

    def _info(self, frame: Frame) -> np.ndarray:
        if self.default is not None and frame.info and (other := frame.info.mistaken(self.info_path[0])):
            raise SpecError(f"`{self.text}` would take its default, but info holds {other!r}. Spell the key that way.")
        try:
            if frame.info is None:
                raise KeyError
            return frame.info.column(self.info_path, self.default if frame.stepped else None)
        except KeyError:
            if not frame.stepped:
                raise NeedsTransition(None if frame.info is None else frame.info.has(self.info_path)) from None
        except ValueError:
            raise SpecError(f"`{self.text}` is a list whose length varies. Put its length in info instead.") from None
        if self.is_attribute:
            raise MissingValue(
                f"`{self.text}` is missing or None at step {frame.step}. An env must give it a value at every step, "
                f"and a log must hold it in info, under the key {self.keys[0]!r}."
            )
        known = ", ".join("/".join(path) for path in frame.info.paths()) if frame.info is not None else ""
        raise MissingValue(
            f"`{self.text}` is missing or None at step {frame.step}; info holds: {known or 'nothing'}. Check the key. "
            f'If only some steps have it, give a default: info.get("{self.info_path[-1]}", 0).'
        )

    def _descend(self, values: Any, key: Any, axis: int) -> Any:
        """Apply one key, index or slice to a batch of values. In an array, it applies to ``axis``."""
        if isinstance(values, dict):
            if not isinstance(key, str) or key not in values:
                raise SpecError(f"`{self.text}`: the state has no key {key!r}. Use one of: {', '.join(values)}.")
            return values[key]
        if isinstance(key, str):
            raise SpecError(f"`{self.text}`: the value has no key {key!r}. Index it by position, as in x[0].")
        if isinstance(values, np.ndarray) and values.ndim == axis:
            values = values[..., None]
        size = len(values) if isinstance(values, tuple) else values.shape[axis]
        ends = (key.start or 0, (key.stop or 1) - 1) if isinstance(key, slice) else (key,)
        is_empty = isinstance(key, slice) and not range(size)[key]
        if is_empty or not all(-size <= end < size for end in ends):  # NumPy would shorten such a slice silently
            raise SpecError(f"`{self.text}` is past the end: the size is {size}. Use an index from 0 to {size - 1}.")
        if isinstance(values, tuple):
            return np.column_stack(values[key]) if isinstance(key, slice) else values[key]
        return values[(slice(None),) * axis + (key,)]


class ActionReference(Reference):
    """``action`` or a part of it, as the action that led to the frame."""

    def _root(self, frame: Frame) -> tuple[Any, tuple[Any, ...]]:
        if frame.action is None and not frame.stepped:
            raise NeedsTransition
        if frame.action is None or not frame.action.shape[1]:
            raise SpecError(f"The formula reads `{self.text}`, and the log holds no actions. Log them too.")
        return frame.action, self.keys


@lru_cache(maxsize=256)
def attribute_path(name: str) -> tuple[Callable[[Any], Any], ...]:
    """Compile the way from an env to one of its attributes.

    Args:
        name: Such as ``env.vehicles[0].speed`` or ``env.config['lanes']``.

    Returns:
        Getters to apply in order, starting from the unwrapped env.

    Raises:
        SpecError: If an index is not a literal, or an attribute begins with two underscores.
    """
    path: list[Callable[[Any], Any]] = []
    node = ast.parse(name, mode="eval").body
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Subscript):
            path.append(itemgetter(_literal(node.slice)))
        elif node.attr.startswith("__"):
            raise _no_attribute(name)
        else:
            path.append(attrgetter(node.attr))
        node = node.value
    return tuple(reversed(path))


def _no_attribute(text: str) -> SpecError:
    return SpecError(f"`{text}` is no attribute of the env. Write one such as env.vehicle.speed or env.state[0].")


def is_text(node: ast.expr) -> bool:
    """Whether the node is a string literal."""
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def is_rooted_at(node: ast.expr, name: str) -> bool:
    """Whether it is this name, or an index or attribute of it."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id == name


def _literal(node: ast.expr) -> Any:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        value = None
    if not isinstance(value, int | float | str):
        raise SpecError(f"`{ast.unparse(node)}` is not a plain number or text in quotes, as an index or key must be.")
    return value


def _index(node: ast.expr) -> Any:
    if isinstance(node, ast.Slice):
        parts = [None if part is None else _literal(part) for part in (node.lower, node.upper, node.step)]
        if all(part is None or type(part) is int for part in parts) and parts[2] != 0:
            return slice(*parts)
    elif type(value := _literal(node)) in (int, str):
        return value
    raise SpecError(f"`{ast.unparse(node)}` is not an index. Use whole numbers, or a key in quotes.")
