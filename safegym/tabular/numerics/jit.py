"""Loops that run as plain Python while a job is small, and through Numba once it is not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

COMPILE_AFTER = 60_000
"""The array entries that a loop reads as plain Python before it is worth loading the compiled version."""


class LazyJit:
    """Decorates a loop, which runs as plain Python until it has read ``COMPILE_AFTER`` entries, and then compiled.

    Both versions do the same arithmetic in the same order, so results do not depend on which one ran.

    Attributes:
        plain: The Python function, which also works on decimals.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain = function
        self._compiled: Callable[..., Any] | None = None
        self._work = 0

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            self._work += max(getattr(argument, "size", 0) for argument in arguments)
            if self._work < COMPILE_AFTER:
                return self.plain(*arguments)
        return (self._compiled or self.compiled)(*arguments)

    @property
    def compiled(self) -> Callable[..., Any]:
        """The Numba version. The first use imports Numba, and compiles the loop or loads it from the cache."""
        if self._compiled is None:
            import numba

            self._compiled = numba.njit(cache=True, error_model="numpy")(self.plain)
        return self._compiled
