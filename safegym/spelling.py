"""Names as people vary them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache
from typing import Any


@lru_cache(4096)
def key(name: str) -> str:
    """A name without letter case, spaces and punctuation: ``Next state`` is ``next_state``."""
    return re.sub(r"[\s_\-.\[\]()]", "", unicodedata.normalize("NFKC", name).casefold())


def spelled(name: str, names: Collection[Any]) -> str | None:
    """The one of ``names`` that is ``name``, or else the only one that differs from it in spelling alone."""
    if name in names:
        return name
    found = [other for other in names if isinstance(other, str) and key(other) == key(name)]
    return found[0] if len(found) == 1 else None
