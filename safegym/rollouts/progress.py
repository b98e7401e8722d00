"""A line of progress on standard error, for runs that take a while."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable


class Progress:
    """``show=None`` shows it on a terminal or in a notebook, and ``True`` also in a log, at longer intervals."""

    def __init__(self, show: bool | None) -> None:
        self._live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._show = self._live if show is None else show
        self._began, self._width = time.monotonic(), 0
        self._due = self._began + 2

    def update(self, describe: Callable[[], str]) -> None:
        now = time.monotonic()
        if self._show and now >= self._due:
            line = f"{describe()} ({now - self._began:.0f} s)"
            self._due, self._width = now + (0.25 if self._live else 10), max(self._width, len(line))
            print(f"\r{line:{self._width}}" if self._live else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._live and self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
