"""A line of progress on standard error, for runs that take a while."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

_DELAY_SECONDS = 2
"""A shorter run shows no progress."""
_LIVE_INTERVAL_SECONDS = 0.25
_LOG_INTERVAL_SECONDS = 10


class Progress:
    """A status line that overwrites itself in a terminal or a notebook, and is printed at longer intervals in a log.

    Args:
        show: Whether to show it. ``None`` shows it only in a terminal or a notebook.
    """

    def __init__(self, show: bool | None) -> None:
        self._live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._show = self._live if show is None else show
        self._began = time.monotonic()
        self._width = 0
        self._due = self._began + _DELAY_SECONDS

    def update(self, describe: Callable[[], str]) -> None:
        """Show the text that ``describe`` returns, with the elapsed time. It is called only when an update is due."""
        now = time.monotonic()
        if self._show and now >= self._due:
            line = f"{describe()} ({now - self._began:.0f} s)"
            self._due = now + (_LIVE_INTERVAL_SECONDS if self._live else _LOG_INTERVAL_SECONDS)
            self._width = max(self._width, len(line))
            print(f"\r{line:{self._width}}" if self._live else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Erase the line, in a terminal or a notebook."""
        if self._live and self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
