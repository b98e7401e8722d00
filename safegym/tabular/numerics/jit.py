"""Loops that run as plain Python until compiling them with Numba pays."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

# Work is counted in array entries. Plain Python reads about 4 million a second.
LOAD_AFTER = 60_000
"""The work after which a loop is loaded from Numba's cache."""
COMPILE_AFTER = 25_000_000
"""The work of all loops after which they are compiled. It takes about as long as compiling them does."""
LARGE_STEP = 1_000_000
"""A single step with this much work belongs to a job that will pass ``COMPILE_AFTER``, or be run again."""


class Budget:
    """Counts the work that this process has done without the compiler.

    Attributes:
        is_spent: Whether the process has turned to Numba.
    """

    def __init__(self) -> None:
        self.is_spent = False
        self._work = 0.0

    def pays_to_compile(self, work: float, loop: str) -> bool:
        """Count a step's ``work``, and say whether to compile for it. ``loop`` is named as ``module.function``."""
        self._work += work
        self.is_spent |= work > LARGE_STEP or self._work > COMPILE_AFTER
        self.is_spent |= self._work > LOAD_AFTER and _is_cached(loop)
        return self.is_spent


BUDGET = Budget()
_INNER_LOOPS: list[Callable[..., Any]] = []
_Function = TypeVar("_Function", bound=Callable[..., Any])


@cache
def _is_cached(loop: str) -> bool:
    """Whether Numba's cache has an index for a loop that is newer than its source. A wrong answer only costs time."""
    package = Path(__file__).parents[1]
    module = loop.partition(".")[0]
    changed = max((source.stat().st_mtime for source in package.glob(f"*/{module}.py")), default=0)
    folder = os.environ.get("NUMBA_CACHE_DIR")
    indexes = Path(folder).glob(f"*/{loop}-*.nbi") if folder else package.glob(f"*/__pycache__/{loop}-*.nbi")
    return any(index.stat().st_mtime >= changed for index in indexes)


def inner_loop(function: _Function) -> _Function:
    """Decorates a function that an ``InPlaceLazyJit`` loop calls, so that it is compiled with that loop."""
    _INNER_LOOPS.append(function)
    return function


def compile_loop(function: Callable[..., Any], **options: Any) -> Any:
    """Numba's version of a function, which is cached on disk if some folder can be written."""
    import numba.extending

    while _INNER_LOOPS:
        numba.extending.register_jitable(error_model="numpy", forceinline=True, _nrt=False)(_INNER_LOOPS.pop())
    try:
        return numba.njit(cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # a read-only install with no home folder
        return numba.njit(error_model="numpy", **options)(function)


class LazyJit:
    """Decorates a loop, which runs as plain Python until it has read ``LOAD_AFTER`` entries, and then compiled.

    Both versions do the same arithmetic in the same order, so results do not depend on which one ran.

    Attributes:
        plain: The Python function, which also works on decimals.
    """

    _allocates = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain = function
        self._compiled: Callable[..., Any] | None = None
        self._work = 0.0

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            self.expect(_entries(arguments))
        return self._interpret(arguments) if self._compiled is None else self._compiled(*arguments)

    def expect(self, work: float) -> None:
        """Count work that is about to be done, and compile if that pays. A call counts its largest array by itself."""
        self._work += work
        if self._compiled is None and self._is_worth_it(work):
            self._compiled = self.compiled

    def _is_worth_it(self, work: float) -> bool:
        return self._work >= LOAD_AFTER

    def _interpret(self, arguments: tuple[Any, ...]) -> Any:
        return self.plain(*arguments)

    @property
    def compiled(self) -> Callable[..., Any]:
        """The Numba version. The first use imports Numba, and compiles the loop or loads it from the cache."""
        if self._compiled is None:
            self._compiled = compile_loop(self.plain, _nrt=self._allocates)
        return self._compiled


class ScalarLazyJit(LazyJit):
    """``LazyJit`` for a loop that only indexes its arrays, and never divides by 0.

    As plain Python it is given memory views, whose entries are Python's own numbers and three times as fast. So it
    also waits until ``BUDGET`` says that compiling pays.
    """

    def _is_worth_it(self, work: float) -> bool:
        name = f"{self.plain.__module__.rpartition('.')[2]}.{self.plain.__name__}"
        return BUDGET.pays_to_compile(work, name) and super()._is_worth_it(work)

    def _interpret(self, arguments: tuple[Any, ...]) -> Any:
        return self.plain(*_viewed(arguments))


class InPlaceLazyJit(ScalarLazyJit):
    """``ScalarLazyJit`` for a loop that allocates no array, so that Numba need count no references."""

    _allocates = False


def _entries(argument: Any) -> int:
    return max(map(_entries, argument)) if isinstance(argument, tuple) else getattr(argument, "size", 0)


def _viewed(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_viewed, argument))
    return argument.data if isinstance(argument, np.ndarray) else argument
