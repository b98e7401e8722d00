"""Leaving the text out of a Minari dataset's spaces and values, such as MiniGrid's mission."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces


def numeric_part(space: spaces.Space[Any]) -> spaces.Space[Any] | None:
    """The space without its ``Text`` parts; ``None`` if nothing is left. Later parts of a ``Tuple`` move up."""
    if isinstance(space, spaces.Dict):
        by_key = [(key, kept) for key, part in space.items() if (kept := numeric_part(part)) is not None]
        return spaces.Dict(by_key) if by_key else None
    if isinstance(space, spaces.Tuple):
        in_order = [kept for part in space.spaces if (kept := numeric_part(part)) is not None]
        return spaces.Tuple(in_order) if in_order else None
    return None if isinstance(space, spaces.Text) else space


def leave_out(space: spaces.Space[Any], batch: Any) -> Any:
    """A batch of values of ``space``, as values of its ``numeric_part``."""
    if isinstance(space, spaces.Dict):
        return {key: leave_out(part, batch[key]) for key, part in space.items() if numeric_part(part) is not None}
    if isinstance(space, spaces.Tuple):
        pairs = zip(space.spaces, batch, strict=True)
        return tuple(leave_out(part, values) for part, values in pairs if numeric_part(part) is not None)
    return batch


def paths_of_text(space: spaces.Space[Any], path: str) -> Iterator[str]:
    """Where a space has text, as in ``observations['mission']``, where ``path`` is ``"observations"``."""
    if isinstance(space, spaces.Text):
        yield path
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from paths_of_text(part, f"{path}[{key!r}]")
