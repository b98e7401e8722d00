"""Where results go: text or JSON on standard output, files, and the exit status."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer

import safegym
from safegym.cli.parsing import split_agent
from safegym.errors import ArgumentError
from safegym.storage.files import writable, write_text
from safegym.storage.json_text import to_json

EXIT_STATUS = {"certified": 0, "proved": 0, None: 0, "refuted": 3, "inconclusive": 4}
INTERRUPTED = 130


@contextmanager
def working(*destinations: str | None, reads: Any = ()) -> Iterator[None]:
    """Around a command's work: first checks that its files can be written, then sends its prints to standard error.

    Args:
        *destinations: The files that it will write. ``None`` and ``"-"`` are skipped.
        reads: The paths that it reads, which no destination may replace.
    """
    files = [writable(destination) for destination in destinations if destination not in (None, "-")]
    for file in files:
        if files.count(file) > 1 or any(path and file.exists() and _same(file, path) for path in reads):
            raise ArgumentError(f"Writing {file.name} would replace another file of this command. Choose a new name.")
    with quiet():
        yield


@contextmanager
def quiet() -> Iterator[None]:
    """Sends what is printed to standard error, so that standard output holds the result alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)  # physics engines print from C
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def _same(file: Any, path: str) -> bool:
    try:
        return bool(file.samefile(split_agent(str(path))[0]))
    except OSError:
        return False


def emit(result: Any, json_file: str | None, report: str | None = None) -> None:
    """Print a result, and then save it. In that order, a file that cannot be written loses nothing.

    Args:
        result: Any result with ``to_dict``.
        json_file: Where to write it as JSON; ``"-"`` is standard output, and the text then goes to standard error.
        report: Where to write its HTML page.
    """
    typer.echo(str(result), err=json_file == "-")
    if json_file is not None:
        text = to_json(result.to_dict())
        if json_file == "-":
            sys.stdout.write(text)
        else:
            write_text(json_file, text)
    if report is not None:
        safegym.write_report(result, report, command=["safegym", *sys.argv[1:]])
        typer.echo(f"Wrote {report}", err=True)
