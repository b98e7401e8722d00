"""Cutting off an episode that hangs."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_REPEAT_SECONDS = 0.5
"""The alarm repeats, in case the user's code catches everything and tries again."""


class TimedOut(BaseException):
    """Not an ``Exception``, so that the user's ``except Exception`` lets it through."""


def deadline(seconds: float | None) -> AbstractContextManager[None]:
    """A context that interrupts the code inside it after a time limit.

    In the main thread on POSIX, a signal also ends a wait, such as ``sleep`` or a socket's ``recv``. Elsewhere only
    Python code is interrupted. A loop within a C extension is interrupted in neither case.

    Args:
        seconds: The limit in wall-clock time, or ``None`` for no limit.

    Raises:
        TimedOut: In the code inside, once the limit is reached.
    """
    if seconds is None:
        return nullcontext()
    if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
        return _by_signal(seconds)
    return _by_timer_thread(seconds)


@contextmanager
def _by_signal(seconds: float) -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        raise TimedOut

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


@contextmanager
def _by_timer_thread(seconds: float) -> Iterator[None]:
    thread = ctypes.c_ulong(threading.get_ident())
    timer = threading.Timer(seconds, ctypes.pythonapi.PyThreadState_SetAsyncExc, (thread, ctypes.py_object(TimedOut)))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
