"""Limits BLAS to one thread.

Episodes and embeddings consist of many small matrix products. On a busy machine a multi-threaded BLAS is far slower at
those, and its rounding may vary with the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """A context or decorator in which BLAS uses one thread. The caller's setting is restored on exit."""
    with _libraries().limit(limits=1):
        yield
