"""Finds out whether some code draws from a global generator, while other threads may do so too."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safegym.introspection.generators import global_generators, positions

_PYTHON = "Python's random"
_NAMES = ("np.random", _PYTHON, None, "torch's generator")
"""In the order of ``global_generators``. The third only seeds new generators, as Gymnasium's spaces do unasked."""
_PYTHON_DRAWS = (random.random, random.getrandbits)
"""Every draw from Python's ``random`` ends in one of these. To save or restore its state calls neither."""


class GlobalDraws:
    """Watches stretches of code, one after another.

    The background threads of libraries such as Dask draw from Python's ``random``, so a change in its state does not
    show who drew. A profile hook does, but it slows every call. So it is used only once such a change has been seen.

    Args:
        uses_hook: Whether to use the hook from the first stretch on.
    """

    def __init__(self, *, uses_hook: bool = False) -> None:
        self._uses_hook = uses_hook

    @contextmanager
    def watch(self) -> Iterator[set[str]]:
        """A context that gives a set. On exit, that has the names of the generators from which this thread drew."""
        drawn: set[str] = set()
        is_shared = threading.active_count() > 1
        before = positions(global_generators())

        def hook(frame: Any, event: str, function: Any) -> None:
            if event == "c_call" and function in _PYTHON_DRAWS:
                drawn.add(_PYTHON)

        # A profiler that the user is running keeps its place.
        is_hooked = self._uses_hook and is_shared and sys.getprofile() is None
        if is_hooked:
            sys.setprofile(hook)
        try:
            yield drawn
        finally:
            if is_hooked:
                sys.setprofile(None)
        after = positions(global_generators())
        moved = {name for name, was, now in zip(_NAMES, before, after, strict=False) if name and was != now}
        if _PYTHON in moved and is_shared and (is_hooked or not self._uses_hook):
            moved.remove(_PYTHON)
            self._uses_hook = True
        drawn |= moved
