"""Exit status 0 means certified, so the user's code must not be able to end the process with it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from safegym.errors import SafeGymError

_ERROR_STATUS = 1


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """A command ends through Typer, so a ``sys.exit`` within it comes from the user's code."""
    try:
        yield
    except SystemExit as error:
        raise SafeGymError(
            f"The environment, the agent or another of your functions called sys.exit({error.code!r}), so there is no "
            "result. Take that call out, and run again."
        ) from error


@contextmanager
def only_our_exit_status() -> Iterator[None]:
    """Around a whole process: ``os._exit``, or ``exit`` in a simulator's C code, gives the status of an error."""
    process = os.getpid()
    hard_exit = os._exit

    def exit_with_error(status: int) -> NoReturn:
        if os.getpid() == process:  # a forked child ends this way as a rule
            print(f"Error: The environment or the agent called os._exit({status}).", file=sys.stderr, flush=True)
            status = _ERROR_STATUS
        hard_exit(status)

    os._exit = exit_with_error
    _set_status_of_c_exit(_ERROR_STATUS)
    try:
        yield
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            _set_status_of_c_exit(stop.code or 0)
        raise
    finally:
        os._exit = hard_exit


def _set_status_of_c_exit(status: int) -> None:
    """C's ``exit`` runs the handler that was registered last first, and this one ends the process."""
    if os.name == "posix":
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)
        libc["__cxa_atexit"](libc["fflush"], None, None)
