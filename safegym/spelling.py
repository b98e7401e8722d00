"""Matching names whatever their letter case, spaces and punctuation."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache
from typing import Any


@lru_cache(4096)
def key(name: str) -> str:
    """Normalise a name for comparison: ``Next state`` and ``next_state`` both give ``nextstate``.

    Args:
        name: Such as the header of a column, or a key of ``info``.

    Returns:
        The name in lower case and in Unicode's NFKC form, without white space and any of ``_-.[]()``.
    """
    return re.sub(r"[\s_\-.\[\]()]", "", unicodedata.normalize("NFKC", name).casefold())


def spelled(name: str, names: Collection[Any]) -> str | None:
    """Find how a name is spelled among the known ones.

    Args:
        name: As the user wrote it.
        names: The known names. Entries that are not text are ignored.

    Returns:
        ``name`` if it is known, or else the only known name with the same ``key``. ``None`` if none or several match.
    """
    if name in names:
        return name
    found = [other for other in names if isinstance(other, str) and key(other) == key(name)]
    return found[0] if len(found) == 1 else None
