"""Episodes and embeddings are many small matrix products.

On a busy machine, a BLAS with several threads takes far longer over them. Its rounding may vary, too.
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
    """Also a decorator. The caller's setting is put back afterwards."""
    with _libraries().limit(limits=1):
        yield
