"""The checks of a count and of a probability, for every option that is one."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

from safegym.errors import ArgumentError


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())  # such as 1e5
    if not whole or isinstance(value, bool) or value < least or (most is not None and value > most):
        span = f", {least} or more" if most is None else f" from {least} to {most:,}"
        raise ArgumentError(f"{name} is {value!r}. Give a whole number{span}.")
    return int(value)


def probability(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} is {value!r}. Give a probability from 0 to 1, such as 0.95.")
    return float(value)


def level(name: str, value: Any, least: float = 0) -> float:
    """A probability that samples are to show, such as a confidence or a threshold: neither 0 nor 1."""
    if not isinstance(value, Real) or not least <= float(value) < 1 - 1e-12 or not value:
        why = " No number of episodes can show a probability of 1." if value == 1 else ""
        raise ArgumentError(f"The {name} is {value!r}. Give a probability between {least} and 1, such as 0.95.{why}")
    return float(value)
