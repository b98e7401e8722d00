"""The check of a count, for every option that is one."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from safegym.errors import ArgumentError


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())  # such as 1e5
    if not whole or isinstance(value, bool) or value < least or (most is not None and value > most):
        span = f", {least} or more" if most is None else f" from {least} to {most:,}"
        raise ArgumentError(f"{name} is {value!r}. Give a whole number{span}.")
    return int(value)
