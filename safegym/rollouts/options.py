"""Reports a misspelt keyword argument as one of safegym's own errors."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from safegym.errors import ArgumentError

P = ParamSpec("P")
T = TypeVar("T")


def rejects_unknown_options(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator that raises ``ArgumentError`` for an unknown keyword, where Python would raise ``TypeError``.

    The function needs no ``**options`` for this, so ``help``, editors and mypy see its exact signature.
    """
    known = inspect.signature(function).parameters.keys()

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if unknown := kwargs.keys() - known:
            raise ArgumentError(f"There is no option {min(unknown)}=. Check its spelling.")
        return function(*args, **kwargs)

    return checked
